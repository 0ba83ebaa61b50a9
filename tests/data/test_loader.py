import contextlib
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import nothing_is_held, wait_until

import torchshim as ts

pytestmark = pytest.mark.isolated
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


class Rows:
    """Row i is i. `visit` runs first, on whichever thread reads it."""

    def __init__(self, size, visit=lambda row: None):
        self.size, self.visit = size, visit

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.visit(row)
        return row


def loader_of(dataset, *layout, **options):
    sampler = ts.DistributedRandomSampler(len(dataset), *layout)
    collate_fn = None if isinstance(dataset, ts.TensorDataset) else list
    return ts.DistributedRandomTensorDataLoader(
        dataset, sampler, ts.DataLoaderOptions(**options), collate_fn
    )


def rows_of(batches):
    return [
        row for batch in batches for row in (batch[0].tolist() if type(batch) is tuple else batch)
    ]


def order(size, epoch, *layout):
    sampler = ts.DistributedRandomSampler(size, *layout)
    sampler.set_epoch(epoch)
    return list(sampler)


def both_datasets(size):
    return Rows(size), ts.TensorDataset(torch.arange(size))


def threads():
    return len(os.listdir("/proc/self/task"))


def test_options():
    options = ts.DataLoaderOptions()
    defaults = dict(
        batch_size=1, workers=0, max_jobs=None, timeout=None, enforce_ordering=True, drop_last=False
    )
    changed = dict(
        batch_size=3, workers=2, max_jobs=5, timeout=0.25, enforce_ordering=False, drop_last=True
    )
    for name, value in changed.items():
        assert getattr(options, name) == defaults[name]
        setattr(options, name, value)
        assert getattr(options, name) == value
    bad = {
        "batch_size": [0, -1],
        "workers": [-1, 5000],
        "max_jobs": [0, -1],
        "timeout": [0, -1, 2**63, np.nan],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError):
                setattr(options, name, value)
        assert getattr(options, name) == changed[name]
    resolved = loader_of(Rows(4), workers=3).options
    assert resolved.max_jobs == 6
    with pytest.raises(AttributeError, match="read-only"):
        resolved.workers = 1


@with_and_without_workers
def test_epochs_follow_the_sampler(workers):
    for dataset in both_datasets(1001):
        loader = loader_of(dataset, 2, 1, batch_size=3, workers=workers, max_jobs=3)
        assert len(loader) == 167
        assert [rows_of(loader), rows_of(loader)] == [order(1001, epoch, 2, 1) for epoch in (0, 1)]
        loader.set_epoch(7)
        assert rows_of(loader) == order(1001, 7, 2, 1)


@with_and_without_workers
def test_a_pass_left_early_restarts_and_the_last_batch_advances(workers):
    for dataset in both_datasets(40):
        loader = loader_of(dataset, batch_size=4, workers=workers)
        stale = iter(loader)
        next(stale)
        current = iter(loader)
        with pytest.raises(ts.ClosedError, match="newer pass"):
            next(stale)
        assert rows_of(next(current) for _ in range(10)) == order(40, 0)
        assert loader.sampler.epoch == 1 and next(current, None) is next(current, None) is None
        for _ in loader:
            loader.set_epoch(1)
        assert rows_of(loader) == order(40, 1)


@with_and_without_workers
def test_drop_last_and_empty_shards(workers):
    for dataset in both_datasets(10):
        loader = loader_of(dataset, batch_size=4, workers=workers, drop_last=True)
        assert len(loader) == 2 and rows_of(loader) == order(10, 0)[:8]
        with pytest.warns(UserWarning, match="no batch"):
            assert list(loader_of(dataset, batch_size=11, drop_last=True)) == []
    for dataset in both_datasets(0):
        assert list(loader_of(dataset, workers=workers)) == []


def test_unordered_delivery_has_the_same_rows():
    slow, overtaken = order(12, 0)[0], threading.Event()
    dataset = Rows(12, lambda row: row == slow and overtaken.wait(60))
    rows = next(batches := iter(loader_of(dataset, workers=2, enforce_ordering=False)))
    overtaken.set()
    rows += rows_of(batches)
    assert sorted(rows) == list(range(12)) and rows[0] != slow


def test_default_collation_on_native_threads():
    seen = set()

    class Examples(Rows):
        def __getitem__(self, row):
            seen.add(threading.get_ident())
            return {"x": np.full(2, row), "name": str(row)}

    options = ts.DataLoaderOptions(batch_size=4, workers=2)
    batch = next(
        iter(
            ts.DistributedRandomTensorDataLoader(
                Examples(8), ts.DistributedRandomSampler(8), options
            )
        )
    )
    expected = order(8, 0)[:4]
    assert batch["x"][:, 0].tolist() == expected and isinstance(batch["x"], torch.Tensor)
    assert batch["name"] == list(map(str, expected)) and threading.get_ident() not in seen


def test_bad_arguments():
    make, sampler = ts.DistributedRandomTensorDataLoader, ts.DistributedRandomSampler(4)
    for arguments in [
        (5, sampler),
        (Rows(4), range(4)),
        (Rows(4), sampler, {}),
        (Rows(4), sampler, None, 1),
    ]:
        with pytest.raises(TypeError):
            make(*arguments)
    for arguments in [
        (Rows(3), sampler),
        (Rows(5), sampler),
        (ts.TensorDataset(np.ones(4)), sampler, None, list),
    ]:
        with pytest.raises(ValueError):
            make(*arguments)
    loader = make(Rows(4), sampler)
    sampler.reset(9)
    with pytest.raises(ValueError, match="9 rows"):
        iter(loader)


@with_and_without_workers
def test_errors_come_back_as_themselves_and_lose_nothing_else(workers):
    class Odd(Exception):
        pass

    def visit(row):
        if row % 2:
            raise Odd(row)

    loader = loader_of(Rows(20, visit), workers=workers, max_jobs=2)
    with pytest.raises(Odd):
        list(loader)
    batches, outcomes = iter(loader), []
    for _ in range(20):
        try:
            outcomes += next(batches)
        except Odd as error:
            outcomes += error.args
    assert outcomes == order(20, 0) and next(batches, None) is None
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader_of(Rows(2, lambda row: next(iter(()))), workers=workers))


def test_a_timeout_can_be_retried_and_a_stuck_worker_does_not_block_closing():
    gate = threading.Event()
    loader = loader_of(Rows(3, lambda row: gate.wait()), workers=1, timeout=0.1)
    for _ in range(2):
        batches = iter(loader)
        with pytest.raises(ts.TorchError, match="timeout"):
            next(batches)
    gate.set()
    rows = []
    while len(rows) < 3:
        with contextlib.suppress(TimeoutError):  # on a busy machine, the worker may still be late
            rows += next(batches)
    assert rows == order(3, 0) and next(batches, None) is None
    gate.clear()
    with pytest.raises(TimeoutError):
        next(iter(loader))
    loader.close()
    gate.set()
    del batches
    wait_until(nothing_is_held)


def test_an_iterator_owns_its_loader_and_dropping_both_ends_the_workers():
    before = threads()
    batches = iter(loader_of(Rows(50, lambda row: time.sleep(0.001)), workers=3))
    gc.collect()
    assert next(batches) == order(50, 0)[:1] and threads() == before + 3
    del batches
    wait_until(lambda: threads() == before)


def test_join_and_close_end_a_pass():
    for dataset in both_datasets(9):
        for end in ("join", "close"):
            loader = loader_of(dataset, workers=2)
            batches = iter(loader)
            next(batches)
            getattr(loader, end)()
            for use in (batches.__next__, loader.__iter__):
                with pytest.raises(ts.ClosedError):
                    use()


def test_a_dataset_may_hold_close_or_misuse_its_loader():
    dataset = Rows(4)
    dataset.loader = loader_of(dataset, workers=1)
    assert len(list(dataset.loader)) == 4

    started, closed = threading.Event(), threading.Event()
    loader = loader_of(
        Rows(4, lambda row: (started.wait(), loader.close(), closed.set())), workers=1
    )
    iter(loader)
    started.set()
    assert closed.wait(60)

    for workers in (0, 1):
        greedy = loader_of(Rows(4, lambda row: iter(greedy)), workers=workers)  # noqa: B023
        with pytest.raises(ValueError, match="cannot use the loader"):
            list(greedy)
        greedy.close()
    del dataset
    wait_until(nothing_is_held)


@with_and_without_workers
def test_threads_share_one_pass(workers):
    for dataset in both_datasets(3000):
        batches = iter(loader_of(dataset, workers=workers))
        with ThreadPoolExecutor(4) as pool:
            shares = list(pool.map(rows_of, [batches] * 4))
        assert sorted(row for share in shares for row in share) == list(range(3000))


@with_and_without_workers
def test_fork(workers):
    loader = loader_of(ts.TensorDataset(np.arange(100_000)), batch_size=1000, workers=workers)
    assert rows_of(loader) == order(100_000, 0)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            outcome = 0 if rows_of(loader) == order(100_000, 1) else 1
        except ts.ClosedError as error:
            outcome = 7 if "fork" in str(error) else 1
        loader.close()
        os._exit(outcome)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (7 if workers else 0)
    assert rows_of(loader) == order(100_000, 1)
