"""Worker threads over a dataset that seeks in one open file, against reading it in a plain loop."""

import io
import mmap
import threading
import time
import zipfile

import numpy as np
import pytest
from torch.utils import data

import torchshim as ts

ROWS = 48


class Seeking:
    def __init__(self, path, holding):
        self.path, self.holding, self.files = path, holding, [None] * 100
        if holding == "file":
            self.file = io.FileIO(path)
        elif holding == "mmap":
            with open(path, "rb") as file:
                self.file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def opened(self):
        if self.holding == "long list":
            self.files[70] = self.files[70] or io.FileIO(self.path)
            return self.files[70]
        if not hasattr(self, "file"):
            self.file = io.FileIO(self.path)
        return self.file

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.opened().seek(row)
        time.sleep(0.001)
        return self.opened().read(1)[0]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(ROWS)))
    return tmp_path / "rows"


@pytest.mark.parametrize("holding", ["file", "mmap", "on the first read", "long list"])
def test_no_worker_gets_anothers_row(path, holding):
    dataset = Seeking(path, holding)
    ours = [batch.tolist() for batch in ts.make_data_loader(dataset, 4, shuffle=False, workers=3)]
    assert ours == [batch.tolist() for batch in data.DataLoader(dataset, 4)]
    dataset.opened().close()


def test_two_loaders_share_a_file(path):
    dataset = Seeking(path, "file")
    halves = [data.Subset(dataset, range(first, ROWS, 2)) for first in (0, 1)]
    loaders = [ts.make_data_loader(half, 4, shuffle=False, workers=1) for half in halves]
    expected = zip(*(data.DataLoader(half, 4) for half in halves), strict=True)
    ours = list(zip(*loaders, strict=True))
    assert np.array_equal(ours, list(expected))
    dataset.file.close()


def test_files_without_a_shared_position_are_read_in_parallel(path):
    class Meeting:
        def __len__(self):
            return 3

        def __getitem__(self, row):
            if self.has_read:
                self.barrier.wait(30)
            self.has_read = True
            return row

    zipfile.ZipFile(path.with_name("archive"), "w").close()
    dataset = Meeting()
    with (
        zipfile.ZipFile(path.with_name("archive")) as dataset.archive,
        open(path.with_name("log"), "w") as dataset.log,
    ):
        dataset.rows, dataset.barrier = np.memmap(path, mode="r"), threading.Barrier(2)
        dataset.has_read = False
        assert len(list(ts.make_data_loader(dataset, 1, workers=2))) == 3
