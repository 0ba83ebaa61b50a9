import itertools

import pytest

from torchshim import DistributedRandomSampler

pytestmark = pytest.mark.isolated


def test_members():
    sampler = DistributedRandomSampler(10, 2, 1)
    assert (len(sampler), sampler.index, sampler.epoch) == (5, 5, 0)
    first = sampler.next(3)
    order = list(sampler)
    assert first + sampler.next(2**64 - 1) == order and sampler.index == 10
    assert sampler.next(1) is None
    sampler.set_epoch(4)
    assert sampler.epoch == 4 and sampler.next(5) == list(sampler) != order
    sampler.set_epoch(2**32)  # libtorch seeds a 32-bit generator with the epoch
    assert list(sampler) == order
    sampler.reset(20)
    assert len(sampler) == 10 and len(sampler.next(99)) == 10


def test_ranks_cover_every_row_and_stay_in_range():
    for size, replicas in itertools.product(range(12), range(1, 9)):
        shards = [DistributedRandomSampler(size, replicas, rank) for rank in range(replicas)]
        assert {len(list(shard)) for shard in shards} == {-(-size // replicas)}
        assert {row for shard in shards for row in shard} == set(range(size))
        assert all((shard.next(99) or []) == list(shard) for shard in shards)


def test_libtorch_pads_and_drops_the_same_rows_in_every_epoch():
    for epoch, duplicates in itertools.product(range(5), (True, False)):
        shards = [DistributedRandomSampler(10, 4, rank, duplicates) for rank in range(4)]
        for shard in shards:
            shard.set_epoch(epoch)
        expected = [0, 0, 1, 1, *range(2, 10)] if duplicates else list(range(8))
        assert sorted(itertools.chain(*shards)) == expected


@pytest.mark.parametrize("arguments", [(5, 0), (5, 2, 2), (5, 2, -1), (-1,), (10**10,), (5, -1)])
def test_bad_layouts(arguments):
    with pytest.raises(ValueError):
        DistributedRandomSampler(*arguments)


def test_bad_numbers():
    sampler = DistributedRandomSampler(4)
    for call, value in [
        (sampler.next, 0),
        (sampler.next, -1),
        (sampler.reset, -1),
        (sampler.set_epoch, -1),
    ]:
        with pytest.raises(ValueError):
            call(value)
        with pytest.raises(TypeError):
            call(1.5)
    assert sorted(sampler) == [0, 1, 2, 3]
