import os
import random
import time

import numpy as np
import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated


def batches_of(*columns, batch_size=7, workers=0):
    """Each batch with the rows that it should hold."""
    dataset = ts.TensorDataset(np.arange(columns[0].shape[0]), *columns)
    options = ts.DataLoaderOptions(batch_size, workers)
    return ts.DistributedRandomTensorDataLoader(
        dataset, ts.DistributedRandomSampler(len(dataset)), options
    )


def test_each_column_keeps_its_kind_and_leaves_autograd():
    values = torch.randn(20, 3, requires_grad=True)
    for rows, as_torch, as_tensor in batches_of(values, ts.Tensor(values)):
        assert (type(rows), type(as_torch), type(as_tensor)) == (
            np.ndarray,
            torch.Tensor,
            ts.Tensor,
        )
        assert torch.equal(as_torch, values[rows]) and torch.equal(as_tensor.torch(), as_torch)
        assert not as_torch.requires_grad


def random_bytes(rows, width):
    """Drawn eight at a time, which is much faster."""
    words = np.random.PCG64(0).random_raw(rows * width // 8 + 1)
    return torch.from_numpy(words.view(np.uint8)[: rows * width].reshape(rows, width))


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_every_row_width(workers):
    torch.set_num_threads(3)  # more than the workers, so the waiting loop helps them
    widths = [*range(70), 127, 128, 129, 511, 512, 513, 1000, 65_536, 65_537]
    columns = [torch.randint(256, (150, width), dtype=torch.uint8) for width in widths]
    for batch_size in (1, 64, 1000):
        for rows, *batch in batches_of(*columns, batch_size=batch_size, workers=workers):
            assert all(map(torch.equal, batch, (column[rows] for column in columns)))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("workers", [1, 3])
def test_workers_and_an_unsteady_loop_share_the_jobs(workers, ordered):
    torch.set_num_threads(os.cpu_count() + 1)  # no spare core, so a quick loop takes the jobs
    x, pace = random_bytes(400, 100_000), random.Random(0)
    options = ts.DataLoaderOptions(8, workers, enforce_ordering=ordered)
    dataset = ts.TensorDataset(torch.arange(len(x)), x)
    loader = ts.DistributedRandomTensorDataLoader(dataset, ts.ElasticSampler(len(x)), options)
    for _ in range(10):
        next(iter(loader))  # an abandoned pass leaves jobs behind
        kept = []
        for batch in loader:
            kept.append(batch)
            if pace.random() < 0.1:
                time.sleep(pace.uniform(0, 0.004))
        rows, values = map(torch.cat, zip(*kept, strict=True))
        assert sorted(rows.tolist()) == list(range(len(x)))
        assert np.array_equal(values, x.numpy()[rows.numpy()])


@pytest.mark.parametrize("width", [512, 513, 575, 1001, 4099, 65536, 65537, 150_531, 7_000_001])
# None, a part and all of such a batch is written past the cache.
@pytest.mark.parametrize("batch_bytes", [100_000, 9_000_000, 26_000_000])
def test_wide_rows_in_large_batches(width, batch_bytes):
    batch_size = batch_bytes // width + 3
    x = random_bytes(2 * batch_size + 1, width)
    batches = list(batches_of(x, batch_size=batch_size))
    assert sum(len(rows) for rows, _ in batches) == len(x)
    for rows, batch in batches:
        assert np.array_equal(batch, x.numpy()[rows])


def test_rows_are_views_and_bad_columns_are_refused():
    array = np.arange(6).reshape(3, 2)
    dataset = ts.TensorDataset(array, ts.Tensor(array))
    assert len(dataset) == 3 and all(
        np.shares_memory(np.asarray(row), array[2]) for row in dataset[-1]
    )
    with pytest.raises(IndexError):
        dataset[3]
    for columns in [(), (torch.tensor(1),), (np.ones(2), np.ones(3))]:
        with pytest.raises(ValueError):
            ts.TensorDataset(*columns)
    for column in (None, [1, 2], np.array(["a"])):
        with pytest.raises(TypeError):
            ts.TensorDataset(column)
