"""A `DataLoader` that is stopped and made anew, against one that runs on."""

import itertools
import json
import os
import pickle

import pytest
import torch
from loading import (
    SAMPLINGS,
    LazySampler,
    PythonRows,
    SavesItself,
    loader_of,
    plain,
    seed_all,
    set_epoch,
)
from torch.utils import data

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATASETS = {"native": data.TensorDataset(torch.arange(22)), "python": PythonRows(22)}
REPLAYABLE = [name for name in SAMPLINGS if name != "lazy"]


def train(loader, first_epoch=0, checkpoints=None):
    """The usual loop. A checkpoint follows each batch, and each epoch."""
    events = []

    def save(epoch):
        if checkpoints is not None:
            state = json.loads(json.dumps(loader.state_dict()))
            checkpoints.append((len(events), epoch, state, torch.get_rng_state()))

    for epoch in range(first_epoch, 3):
        set_epoch(loader, epoch)
        for batch in loader:
            events.append((epoch, plain(batch), torch.rand(()).item()))
            save(epoch)
        save(epoch + 1)
    return events


def resumed_runs(make, every=1):
    """From each checkpoint: the rest of the whole run, and the run that resumes there."""
    seed_all(1)
    checkpoints = []
    whole = train(make(), checkpoints=checkpoints)
    for done, epoch, state, generator_state in checkpoints[::every]:
        seed_all(99)
        loader = make()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        torch.set_rng_state(generator_state)
        yield whole[done:], train(loader, epoch)


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("sampling", sorted(set(REPLAYABLE) - {"python", "numpy"}))
@pytest.mark.parametrize("batch_size", [5, 11])
def test_the_run_goes_on_as_if_never_stopped(kind, sampling, batch_size):
    make = lambda: loader_of(ts.DataLoader, DATASETS[kind], sampling, batch_size)  # noqa: E731
    for expected, resumed in resumed_runs(make):
        assert resumed == expected


@pytest.mark.isolated
@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("sampling", ["generator", "elastic"])
def test_workers_that_read_ahead_lose_nothing(kind, sampling):
    workers = dict(num_workers=1, multiprocessing_context="fork")
    make = lambda: loader_of(ts.DataLoader, DATASETS[kind], sampling, 3, **workers)  # noqa: E731
    for expected, resumed in resumed_runs(make, every=3):
        assert resumed == expected


@pytest.mark.parametrize("sampling", REPLAYABLE)
def test_the_pass_resumes_whatever_the_global_generators_hold(sampling):
    make = lambda: loader_of(ts.DataLoader, DATASETS["native"], sampling)  # noqa: E731
    for cut in (None, 0, 1, 3):
        seed_all(1)
        loader = make()
        if cut and cut >= len(loader):
            continue
        list(loader)
        set_epoch(loader, 1)
        batches = loader if cut is None else iter(loader)
        list(itertools.islice(batches, cut) if cut else ())
        state, rest = loader.state_dict(), plain(list(batches))
        seed_all(2)
        before, resumed = torch.get_rng_state(), make()
        resumed.load_state_dict(state)
        assert plain(list(resumed)) == rest
        if cut and sampling != "default generator":  # which torch draws from at the end
            assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("sampling", ["shuffle", "distributed", "elastic", "saves itself"])
def test_a_resumed_pass_can_be_resumed(sampling):
    make = lambda: loader_of(ts.DataLoader, DATASETS["native"], sampling, 2)  # noqa: E731
    seed_all(1)
    expected = plain(list(make()))
    seed_all(1)
    loader, seen = make(), []
    for _ in expected[1]:
        seen.append(next(iter(loader)))
        state, loader = loader.state_dict(), make()
        loader.load_state_dict(state)
        loader = pickle.loads(pickle.dumps(loader))
    assert plain(seen) == expected


def test_a_later_epoch_starts_afresh_and_an_earlier_one_resumes():
    make = lambda: loader_of(ts.DataLoader, DATASETS["native"], "distributed", 2)  # noqa: E731
    loader = make()
    set_epoch(loader, 4)
    next(iter(loader))
    state = loader.state_dict()
    for named, epoch, skipped in [(5, 5, 0), (4, 4, 1), (0, 4, 1)]:
        loader.load_state_dict(state)
        batches = iter(loader)
        set_epoch(loader, named)
        set_epoch(reference := make(), epoch)
        assert plain(list(batches)) == plain(list(reference)[skipped:])


def test_an_elastic_sampler_resumes_on_other_ranks_and_in_the_other_loader():
    def make(replicas, rank, batch_size):
        sampler = ts.ElasticSampler(60, replicas, rank)
        return ts.DataLoader(torch.arange(60), batch_size, sampler=sampler)

    first = [make(2, rank, 4) for rank in range(2)]
    seen = [batch for loader in first for batch in itertools.islice(loader, 3)]
    second = [make(3, 0, 5), make(3, 1, 5)]
    second.append(ts.make_data_loader(torch.arange(60), 5, num_replicas=3, rank=2))
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
        seen += loader
    assert sorted(torch.cat(seen).tolist()) == list(range(60))


def test_a_failed_batch_is_done_only_once_the_loop_goes_on():
    def transform(batch):
        if batch[0] == 2:
            raise OSError
        return batch

    loader = ts.DataLoader(torch.arange(8), 2, transform=transform)
    batches = iter(loader)
    next(batches)
    with pytest.raises(OSError):
        next(batches)
    assert loader.state_dict()["batches"] == 1
    next(batches)
    assert loader.state_dict()["batches"] == 3


class Unrepeatable(LazySampler):
    def __iter__(self):
        return iter(sorted(range(self.rows), key=lambda _: os.urandom(8)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(40))


def interrupted(make):
    loader = make()
    batches = iter(loader)
    for _ in range(3):
        torch.rand(1)
        next(batches)
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    return resumed, list(batches)


def test_what_cannot_be_resumed_exactly_says_so():
    rows = torch.arange(40)
    resumed, _ = interrupted(lambda: ts.DataLoader(rows, 8, sampler=Unrepeatable(40)))
    with pytest.warns(UserWarning, match="skips nothing"):
        assert sorted(torch.cat(list(resumed)).tolist()) == rows.tolist()
    resumed, rest = interrupted(lambda: ts.DataLoader(rows, 8, sampler=LazySampler(40)))
    with pytest.warns(UserWarning, match="generator of its own"):
        assert len(list(resumed)) == len(rest)
    resumed, rest = interrupted(lambda: ts.DataLoader(Stream(), 8))
    with pytest.warns(UserWarning, match="IterableDataset"):
        assert plain(list(resumed)) == plain(rest)


def test_another_ranks_shuffle_is_not_taken_on_trust():
    loader = ts.DataLoader(torch.arange(9), 3, True)
    next(iter(loader))
    state = loader.state_dict()
    state["rank_1"] = state.pop("rank_0")
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="another rank"):
        assert len(list(loader)) == 2


def test_a_state_of_other_batches_is_refused_and_changes_nothing():
    rows = torch.arange(9)
    loader = ts.DataLoader(rows, 3, True)
    next(iter(loader))
    state = loader.state_dict()
    others = {
        "batch_size": ts.DataLoader(rows, 2, True),
        "rows": ts.DataLoader(rows[1:], 3, True),
        "samplers": ts.DataLoader(rows, 3),
        "drop_last": ts.DataLoader(rows, 3, True, drop_last=True),
        "make_data_loader": ts.make_data_loader(rows, 3),
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=cause):
            loader.load_state_dict(other.state_dict())
    for key, value in itertools.product(state, [None, -1, "x", "[]", "[1, 2, 3]", {}]):
        if key != "epoch":
            with pytest.raises((ValueError, TypeError)):
                loader.load_state_dict({**state, key: value})
    with pytest.raises(ValueError, match="its 'epochs' is not JSON"):
        loader.load_state_dict({**state, "epochs": "x"})
    for key in state:
        with pytest.raises(ValueError):
            loader.load_state_dict({name: v for name, v in state.items() if name != key})
    assert loader.state_dict() == state


@pytest.mark.isolated
def test_a_stream_that_is_shorter_than_the_saved_place_just_ends():
    loader = ts.DataLoader(Stream(), 8)
    next(iter(loader))
    loader.load_state_dict({**loader.state_dict(), "batches": 2**62, "drawn": 2**62})
    with pytest.warns(UserWarning, match="IterableDataset"):
        assert list(loader) == []


@pytest.mark.parametrize("moment", range(3))
def test_damaged_epochs_and_generators_are_refused_and_change_nothing(moment):
    loader = ts.DataLoader(torch.arange(4), 2, sampler=(3, 1, 2, 0), generator=torch.Generator())
    next(batches := iter(loader))
    state = loader.state_dict()
    own = state["rank_0"]

    def edited(text, item):
        items = json.loads(text)
        items[moment] = item
        return json.dumps(items)

    damaged = [{"epochs": edited(state["epochs"], item)} for item in (7, ["a"], [None, 7])]
    for item in ([["00"], []], [[], ["00"]], [[], [7]], [None, []]):
        damaged.append({"rank_0": {**own, "generators": edited(own["generators"], item)}})
    for damage in damaged:
        with pytest.raises(ValueError, match="the state"):
            loader.load_state_dict(state | damage)
    assert loader.state_dict() == state and next(batches).tolist() == [2, 0]


@pytest.mark.parametrize("sampling", ["shuffle", "elastic"])
def test_other_passes_over_the_loader_do_not_move_its_place(sampling):
    make = lambda: loader_of(ts.DataLoader, DATASETS["native"], sampling, 2)  # noqa: E731
    loader, resumed = make(), make()
    next(lingering := iter(loader))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == len(lingering)
    batches = iter(loader)
    for look in (list, lambda loader: next(iter(loader))):
        next(batches), next(batches), look(loader)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == plain(list(batches))


def test_a_sampler_without_a_state_yet_is_read_all_the_same():
    class Late(SavesItself):
        def state_dict(self):
            return {"passes": vars(self)["passes"]}

    assert len(list(ts.DataLoader(torch.arange(6), 2, sampler=Late(6)))) == 3


def test_a_pass_that_zip_has_dropped_at_its_end_is_over():
    loader, resumed = (ts.DataLoader(torch.arange(10), 2, True) for _ in range(2))
    list(zip(range(5), loader, strict=False))
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 5


def test_an_iterator_that_is_left_lying_stops_counting():
    loader = ts.DataLoader(torch.arange(10), 2, True)
    left = iter(loader)
    next(left), next(left), list(loader), list(loader)
    assert not loader.state_dict()["under_way"]
    next(left)
    assert loader.state_dict()["batches"] == 3


@pytest.mark.parametrize("sampling", ["shuffle", "generator", "distributed", "elastic"])
def test_a_peek_does_not_use_a_loaded_state_up(sampling):
    resumed, rest = interrupted(lambda: loader_of(ts.DataLoader, torch.arange(40), sampling, 2))
    next(iter(resumed))
    assert plain(list(resumed)) == plain(rest) and len(list(resumed)) == len(resumed)
