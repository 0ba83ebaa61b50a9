"""The loops that people write around `make_data_loader`, and around our samplers."""

import itertools

import numpy as np
import pytest
import torch
from support import run_python
from torch.utils import data

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("error")


def loader_of(size=10, **options):
    return ts.make_data_loader(torch.arange(size), 4, **options)


def rows_of(batches):
    return [row for batch in batches for row in batch.tolist()]


def order(epoch, size=10, *ranks):
    (sampler := ts.ElasticSampler(size, *ranks)).set_epoch(epoch)
    return list(sampler)


def bound():
    loader = loader_of()
    return loader, loader


def through_torch():
    sampler = ts.ElasticSampler(10)
    return data.DataLoader(torch.arange(10), 4, sampler=sampler), sampler


@pytest.mark.parametrize("make", [bound, through_torch])
def test_the_usual_loop_resumes_from_any_checkpoint(make):
    def train(first_epoch, state):
        loader, keeper = make()
        if state:
            keeper.load_state_dict(state)
        for epoch in range(first_epoch, 3):
            keeper.set_epoch(epoch)
            for batch in loader:
                yield batch.tolist(), epoch, keeper.state_dict()
            yield [], epoch + 1, keeper.state_dict()

    whole = list(train(0, None))
    assert [row for rows, *_ in whole for row in rows] == order(0) + order(1) + order(2)
    for done, (_, epoch, state) in enumerate(whole, 1):
        assert list(train(epoch, state)) == whole[done:]


@pytest.mark.parametrize("workers", [0, 2])
def test_set_epoch_before_the_first_batch_names_that_pass(workers):
    loader = loader_of(workers=workers)
    batches = iter(loader)
    loader.set_epoch(5)
    assert loader.state_dict()["epoch"] == 5
    assert rows_of(batches) == order(5) and rows_of(loader) == order(6)
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "position": 4})
    loader.set_epoch(0)
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert rows_of(batches) == order(2)[4:] and rows_of(loader) == order(3)


def test_passes_that_are_left_early_reach_new_rows():
    loader = loader_of(100)
    next(iter(loader))
    assert [rows_of(itertools.islice(loader, 5)) for _ in range(3)] == [
        order(epoch, 100)[:20] for epoch in range(3)
    ]
    single = loader_of(100)
    assert len({tuple(next(iter(single)).tolist()) for _ in range(9)}) == 7
    in_order = loader_of(100, shuffle=False)
    assert rows_of(itertools.islice(in_order, 5)) == rows_of(itertools.islice(in_order, 5))


@pytest.mark.parametrize(("look", "length"), [(1, None), (3, None), (1, 5), (2, 5)])
def test_one_ranks_look_leaves_it_in_step(look, length):
    ranks, seen = [loader_of(100, num_replicas=2, rank=rank) for rank in range(2)], set()
    for _ in range(6):
        list(itertools.islice(ranks[0], look))
        rows = [row for loader in ranks for row in rows_of(itertools.islice(loader, length))]
        assert len(set(rows)) == len(rows) == (40 if length else 100)
        assert ranks[0].sampler.epoch == ranks[1].sampler.epoch
        seen.update(rows)
    assert len(seen) > 80


def test_a_loader_follows_a_process_group_that_starts_later():
    run_python("""
        import torch, torchshim as ts
        from torch.testing._internal.distributed.fake_pg import FakeStore

        rows = torch.arange(12)
        free, alone, ranked, waiting = (
            ts.make_data_loader(rows, 2, shuffle=False, **given)
            for given in ({}, {"num_replicas": 1}, {"num_replicas": 2, "rank": 0}, {})
        )
        sampler, whole = ts.ElasticSampler(12, shuffle=False), ts.ElasticSampler(12, 1)
        next(iter(free))
        batches = iter(waiting)
        torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
        assert [len(loader) for loader in (free, alone, ranked)] == [2, 6, 3]
        assert torch.cat(list(free)).tolist() == torch.cat(list(batches)).tolist() == [2, 5, 8, 11]
        assert (free.sampler.rank, ranked.sampler.rank) == (2, 0)
        assert list(sampler) == [2, 5, 8, 11] and len(whole) == 12
    """)


def test_a_samplers_state_fits_other_ranks_and_the_loader():
    first = [ts.ElasticSampler(9001, 2, rank) for rank in range(2)]
    seen = [row for sampler in first for row in itertools.islice(sampler, 4100)]
    second = [ts.ElasticSampler(9001, 3, rank) for rank in range(3)]
    for sampler in second:
        sampler.load_state_dict(first[1].state_dict())
    loader = ts.DistributedRandomTensorDataLoader(torch.arange(9001), second[2])
    batches = iter(loader)
    seen += [*second[0], *second[1], int(next(batches))]
    assert second[2].state_dict() == loader.state_dict() and loader.state_dict()["position"] == 8203
    assert sorted(seen + rows_of(batches)) == list(range(9001))
    assert list(second[0]) == order(0, 9001, 3, 0)
    with pytest.raises(ValueError, match="seed"):
        ts.ElasticSampler(9001, seed=1).load_state_dict(first[0].state_dict())


def test_a_random_transform_resumes_exactly_and_ctrl_c_loses_nothing():
    def transform(batch):
        if interruptions and interruptions.pop():
            raise KeyboardInterrupt
        return batch + torch.rand(())

    interruptions = []
    torch.manual_seed(0)
    expected = rows_of(loader_of(workers=1, transform=transform))
    torch.manual_seed(0)
    interruptions, seen = [False, True] * 3, []
    batches = iter(loader := loader_of(workers=1, transform=transform))
    for position in (0, 4, 8):
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        assert loader.state_dict()["position"] == position
        seen.append(next(batches))
    assert rows_of(seen) == expected and loader.sampler.epoch == 1
    with pytest.raises(TypeError, match="transform"):
        loader_of(transform=np.ones(1))
