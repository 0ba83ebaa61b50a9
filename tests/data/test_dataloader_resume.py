"""A `DataLoader` that is stopped and made anew, against one that runs on."""

import functools
import itertools
import multiprocessing
import os
import pickle
import types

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
from random_runs import Augmented, generator_states, noise
from torch.utils import data

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATASETS = {"native": data.TensorDataset(torch.arange(22)), "python": PythonRows(22)}


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_pass_resumes_whatever_the_global_generators_hold(sampling):
    make = lambda: loader_of(ts.DataLoader, DATASETS["native"], sampling)  # noqa: E731
    for cut in (0, 1, 3):
        seed_all(1)
        loader = make()
        if cut >= len(loader):
            continue
        list(loader)
        set_epoch(loader, 1)
        batches = iter(loader)
        list(itertools.islice(batches, cut))
        state, rest = loader.state_dict(), plain(list(batches))
        seed_all(2)
        (resumed := make()).load_state_dict(state)
        assert resumed.state_dict() == state
        noise()  # as making the model would
        assert plain(list(resumed)) == rest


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


@pytest.mark.parametrize(
    "make", [ts.DataLoader, functools.partial(ts.make_data_loader, shuffle=False)]
)
@pytest.mark.parametrize("failing", [2, 6])
def test_a_failed_batch_is_done_only_once_the_loop_goes_on(make, failing):
    def transform(batch):
        if batch[0] == failing:
            raise OSError
        return batch

    def first_row_after_resuming():
        (resumed := make(torch.arange(8), 2, transform=abs)).load_state_dict(loader.state_dict())
        return int(next(iter(resumed))[0])

    batches = iter(loader := make(torch.arange(8), 2, transform=transform))
    with pytest.raises(OSError):
        list(batches)
    assert first_row_after_resuming() == failing
    next(batches, None)
    assert first_row_after_resuming() == (6 if failing == 2 else 0)


class Unrepeatable(LazySampler):
    def __iter__(self):
        return iter(sorted(range(self.rows), key=lambda _: os.urandom(8)))


class UnrepeatableStream(data.IterableDataset):
    def __iter__(self):
        return iter(Unrepeatable(40))


class SharedBuffer(data.IterableDataset):
    def __iter__(self):
        rows = list(range(400))
        while rows:
            yield rows.pop(torch.randint(len(rows), ()))


def interrupted(make, steps=3):
    loader = make()
    batches = iter(loader)
    for _ in range(steps):
        torch.rand(1)
        next(batches)
    resumed = make()
    resumed.load_state_dict(loader.state_dict())
    return resumed, list(batches)


@pytest.mark.parametrize(
    ("make", "steps", "advice"),
    [
        (lambda: ts.DataLoader(range(40), 8, sampler=Unrepeatable(40)), 3, "may need a seed"),
        (lambda: ts.DataLoader(range(400), 2, sampler=LazySampler(400)), 99, "one of its own"),
        (lambda: ts.DataLoader(UnrepeatableStream(), 8), 3, "Seed it"),
        (lambda: ts.DataLoader(SharedBuffer(), 8), 20, "generator of its own"),
    ],
)
def test_what_cannot_be_resumed_exactly_is_refused(make, steps, advice):
    resumed, _ = interrupted(make, steps)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"miss or repeat rows.*{advice}"):
            next(iter(resumed))


def test_changed_weights_are_refused():
    def make():
        weights = torch.rand(40, generator=generator)
        return ts.DataLoader(torch.arange(40), 4, sampler=data.WeightedRandomSampler(weights, 40))

    generator = torch.Generator()
    with pytest.raises(ValueError, match="saved pass's order"):
        list(interrupted(make)[0])


@pytest.mark.parametrize("dataset", [torch.arange(1), range(1)], ids=["native", "python"])
def test_resuming_takes_no_longer_late_in_a_long_pass(dataset, monkeypatch):
    def make():
        return ts.DataLoader(dataset, 4096, sampler=data.RandomSampler(dataset, True, 10**15))

    next(batches := iter(loader := make()))
    list(itertools.islice(batches, 100))
    (resumed := make()).load_state_dict(loader.state_dict())
    draws, randint = [], torch.randint
    monkeypatch.setattr(torch, "randint", lambda *a, **k: draws.append(1) or randint(*a, **k))
    next(iter(resumed))
    assert len(draws) == 1


@pytest.mark.isolated
def test_unordered_workers_lose_no_row():
    overtaken = multiprocessing.get_context("fork").Event()

    class SlowFirstRow(PythonRows):
        def __getitem__(self, row):
            assert row or overtaken.wait(60)
            return row

    options = dict(num_workers=2, in_order=False, multiprocessing_context="fork")
    loader = ts.DataLoader(SlowFirstRow(30), 2, **options)
    seen = list(itertools.islice(batches := iter(loader), 5))
    state = loader.state_dict()
    overtaken.set()
    for resumed in (ts.DataLoader(SlowFirstRow(30), 2, **each) for each in (options, {})):
        resumed.load_state_dict(state)
        assert sorted(torch.cat([*seen, *resumed]).tolist()) == list(range(30))
    assert len(list(batches)) == 10


@pytest.mark.parametrize("make", [ts.DataLoader, ts.make_data_loader])
@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: data.StackDataset(s, range(4500))])
def test_another_split_is_refused(make, wrap):
    def loader_for(seed):
        splits = data.random_split(
            torch.arange(5000), [0.9, 0.1], torch.Generator().manual_seed(seed)
        )
        return make(wrap(splits[0]), 9)

    state = loader_for(0).state_dict()
    loader_for(0).load_state_dict(state)
    with pytest.raises(ValueError, match="another split"):
        loader_for(1).load_state_dict(state)


def test_another_split_by_a_sampler_is_refused():
    def make(rows):
        return ts.DataLoader(torch.arange(9), 2, sampler=data.SubsetRandomSampler(rows))

    with pytest.raises(ValueError, match="another split"):
        make([0, 1, 3]).load_state_dict(make([0, 1, 2]).state_dict())


def test_a_pass_that_was_opened_before_the_load_resumes():
    class Repeating(ts.DataLoader):
        def __init__(self):
            super().__init__(Augmented(), 4, True)
            self.batches = super().__iter__()

    loader, resumed = Repeating(), Repeating()
    next(loader.batches)
    state, rest = loader.state_dict(), plain(list(loader.batches))
    resumed.load_state_dict(state)
    assert plain(list(resumed.batches)) == rest


def test_the_batches_of_a_stream_may_be_anything():
    def make(collate_fn):
        return ts.DataLoader(UnrepeatableStream(), 8, collate_fn=collate_fn)

    assert len(list(make(lambda _: [10**5000, torch.empty(1, dtype=torch.bits8)]))) == 5
    with pytest.raises(ValueError, match="Seed it"):
        list(interrupted(lambda: make(lambda rows: types.SimpleNamespace(rows=rows)))[0])


def test_a_loader_that_needs_no_generator_sets_none():
    resumed, _ = interrupted(lambda: ts.DataLoader(torch.arange(40), 4))
    seed_all(7)
    before = repr(generator_states())
    resumed.load_state_dict(resumed.state_dict())
    next(iter(resumed))
    assert repr(generator_states()) == before


@pytest.mark.parametrize("done", [8, 10])
def test_two_loaders_in_one_loop(done):
    def make():
        return [ts.DataLoader(Augmented(), size, True) for size in (3, 2)]

    def steps(loaders):
        return (plain(batches) for _ in range(3) for batches in zip(*loaders, strict=False))

    run = steps(loaders := make())
    list(itertools.islice(run, done))
    states, rest = [loader.state_dict() for loader in loaders], list(run)
    for loader, state in zip(loaders := make(), states, strict=True):
        loader.load_state_dict(state)
    assert list(steps(loaders))[: len(rest)] == rest


@pytest.mark.parametrize("reseeds", [False, True])
def test_set_up_after_loading_is_undone_but_a_new_seed_holds(reseeds):
    def epoch(loader, number):
        if reseeds:
            seed_all(number)
        return plain(list(loader))

    seed_all(0)
    epoch(loader := ts.DataLoader(Augmented(), 4, True), 0)
    state, expected = loader.state_dict(), epoch(loader, 1)
    (loader := ts.DataLoader(Augmented(), 4, True)).load_state_dict(state)
    noise()
    assert epoch(loader, 1) == expected


def test_a_sampler_is_left_as_it_was_once_the_loop_names_the_epoch():
    resumed, _ = interrupted(lambda: loader_of(ts.DataLoader, torch.arange(40), "distributed", 2))
    copied = pickle.dumps(resumed.sampler)
    set_epoch(resumed, 1)
    list(resumed)
    assert b"torchshim" not in copied and "set_epoch" not in vars(resumed.sampler)


@pytest.mark.isolated
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_a_state_reads_no_row_again(workers):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"x": range(400)}).to_iterable_dataset(num_shards=4)
        stream = stream.map(lambda row: read.append(row["x"]) or {"reads": len(read)})
        return ts.DataLoader(stream, 10, num_workers=workers, multiprocessing_context=context)

    read, context = [], "fork" if workers else None
    list(itertools.islice(batches := iter(loader := make()), 15))
    (resumed := make()).dataset.load_state_dict(loader.dataset.state_dict())  # by hand as well
    resumed.load_state_dict(loader.state_dict())
    rest = [batch["x"].tolist() for batch in batches]
    read.clear()
    first, *others = resumed
    assert first["reads"].tolist() == list(range(1, 11))
    assert [batch["x"].tolist() for batch in (first, *others)] == rest and len(list(resumed)) == 40
    if workers:
        with pytest.raises(ValueError, match="num_workers=2"):
            ts.DataLoader(loader.dataset, 10).load_state_dict(interrupted(make)[0].state_dict())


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
    own = state["rank_0"]
    damaged = [{**state, "rank_0": {**own, "generators": own["generators"].replace("3", "4")}}]
    for key in state.keys() - {"epochs"}:
        damaged += [{**state, key: value} for value in (-1, "x", "[]", "[1, 2, 3]", {})]
        damaged.append({name: value for name, value in state.items() if name != key})
    for each in damaged:
        with pytest.raises((ValueError, TypeError)):
            loader.load_state_dict(each)
    assert loader.state_dict() == state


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
