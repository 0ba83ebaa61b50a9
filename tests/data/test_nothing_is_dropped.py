"""A `DataLoader` uses its `worker_init_fn` and a loaded state, or raises."""

import itertools

import pytest
import torch
from loading import compare_with_torch, plain
from support import run_python
from torch.utils import data
from warm import warm_python

import torchshim as ts

FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def shift_by_worker(worker):
    dataset = data.get_worker_info().dataset
    dataset.tensors = (dataset.tensors[0] + 100 * worker,)


def test_worker_init_fn_may_change_a_tensor_dataset():
    dataset = data.TensorDataset(torch.arange(8))
    ours, theirs = (
        cls(dataset, 2, worker_init_fn=shift_by_worker, **FORKED)
        for cls in (ts.DataLoader, data.DataLoader)
    )
    assert ours.native and plain(list(ours)) == plain(list(theirs))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_saved_without_processes_resumes_with_them(shuffle, persistent):
    options = {"shuffle": shuffle, "persistent_workers": persistent, **FORKED}
    batches = iter(loader := ts.DataLoader(torch.arange(20), 2, **options))
    next(batches)
    state, expected = loader.state_dict(), [*batches, *loader]
    resumed = ts.DataLoader(torch.arange(20), 2, worker_init_fn=abs, **options)
    resumed.load_state_dict(state)
    assert plain([*resumed, *resumed]) == plain(expected)


class Carrying:
    def __init__(self):
        self.rows = itertools.cycle(range(10))

    def __iter__(self):
        return itertools.islice(self.rows, 4)


class Restarting(Carrying):
    def __iter__(self):
        self.rows = iter(range(4))
        return self.rows


def loader_with(sampler, cls=ts.DataLoader):
    return cls(torch.arange(10), 2, sampler=sampler())


def test_a_sampler_that_carries_an_iterator_is_refused_between_passes():
    list(loader := loader_with(Carrying))
    with pytest.raises(ValueError, match="carries the iterator `rows`"):
        loader_with(Carrying).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(("sampler", "had"), [(Carrying, 0), (Carrying, 1), (Restarting, 2)])
def test_other_states_of_a_sampler_with_an_iterator_resume(sampler, had):
    loader, resumed = loader_with(sampler), loader_with(sampler)
    if had:
        list(itertools.islice(loader, had if had < 2 else None))
    resumed.load_state_dict(loader.state_dict())
    theirs = loader_with(sampler, data.DataLoader)
    expected = [*theirs, *theirs, *theirs][had:]
    ours = [*resumed, *resumed]
    assert len(ours) > 2 and plain(ours) == plain(expected[: len(ours)])


def test_a_state_that_is_loaded_before_accelerate_prepares_the_loader():
    run_python(
        """
        import torch, torchshim
        from accelerate import Accelerator

        for shuffle in (False, True):
            for had in (2, 5, 7):
                make = lambda cls: cls(torch.arange(10), 2, shuffle)
                torch.manual_seed(0)
                theirs = Accelerator(cpu=True).prepare(make(torch.utils.data.DataLoader))
                expected = [batch.tolist() for _ in range(4) for batch in theirs]

                torch.manual_seed(0)
                prepared = Accelerator(cpu=True).prepare(loader := make(torchshim.DataLoader))
                states = [loader.state_dict() for _ in range(2) for _ in prepared]

                (loader := make(torchshim.DataLoader)).load_state_dict(states[had - 1])
                prepared = Accelerator(cpu=True).prepare(loader)
                ours = [batch.tolist() for _ in range(2) for batch in prepared]
                assert len(ours) > 5 and ours == expected[had:][: len(ours)], (shuffle, had, ours)
        """,
        python=warm_python("accelerate", "lightning", "transformers.trainer"),
    )


def edit_indices(dataset, step):
    dataset.indices[4] = 99 - step


def edit_rows(dataset, step):
    dataset.dataset.tensors[0].add_(1)


@pytest.mark.isolated
@pytest.mark.parametrize("sampler", [range(8), [-1, -8, 3, -4, 0, -2]])
def test_workers_keep_their_copy_for_negative_indices(sampler):
    def make():
        return data.Subset(data.TensorDataset(torch.arange(100)), list(range(-8, 0)))

    for change in (edit_indices, edit_rows):
        said = compare_with_torch(make, change, batch_size=2, sampler=sampler, **FORKED)
        assert said.startswith("Native")
