"""An `input_bound` finding names our loader only for a dataset that it would read natively."""

import time

import pytest
import torch
from ddp.recording.fake_clock import FakeClock
from ddp.recording.jobs import single_rank_model
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from torchshim import ddp


class Rows(torch.utils.data.Dataset):
    x = torch.zeros(24, 2)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] * 2 + 1


class Waits(Rows):
    def __getitem__(self, i):
        time.sleep(0.01)
        return self.x[i]


@pytest.mark.isolated
@pytest.mark.parametrize(("dataset", "would_help"), [("Rows", True), ("Waits", False)])
def test_the_advice_follows_the_dataset(tmp_path, dataset, would_help):
    FakeClock()
    fetch = _MapDatasetFetcher.fetch
    _MapDatasetFetcher.fetch = lambda *arguments: time.sleep(0.05) or fetch(*arguments)
    model = single_rank_model()
    with ddp.Recorder(model, tmp_path):
        for batch in torch.utils.data.DataLoader(globals()[dataset](), 2):
            model(batch).sum().backward()
    (finding,) = ddp.diagnose(ddp.read(tmp_path))
    assert finding.kind == "input_bound"
    assert ("torchshim.DataLoader would make the same batches" in finding.message) == would_help
