import collections
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from torchshim import ElasticSampler


def order(size, epoch=0, **options):
    sampler = ElasticSampler(size, **options)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize(
    "size, seed, epoch, start",
    [
        (10, 0, 0, [8, 9, 4, 1, 6, 3, 7, 5, 0, 2]),
        (4096, 1, 2, [2053, 1069, 1329]),
        (4097, 1, 2, [3174, 1214, 328]),
        (200000, 42, 7, [5700, 199015, 63735]),
        (
            1000000000000,
            18446744073709551615,
            1099511627776,
            [798331040113, 72120302379, 13909858676],
        ),
        (1152921504606846976, 3, 0, [352859174331427506, 191283002601244881, 1100248791082766760]),
    ],
)
def test_the_order_is_pinned(size, seed, epoch, start):
    sampler = ElasticSampler(size, seed=seed)
    sampler.set_epoch(epoch)
    assert sampler.next(len(start)) == start


@given(
    st.one_of(st.integers(0, 40), st.integers(4090, 9000)),
    st.integers(1, 9),
    st.integers(0, 2**64 - 1),
    st.sampled_from(["pad", "drop", "uneven"]),
)
def test_ranks_take_turns_at_one_order(size, replicas, seed, remainder):
    whole = order(size, 3, seed=seed)
    assert sorted(whole) == list(range(size))
    total = {"pad": size + -size % replicas, "drop": size - size % replicas, "uneven": size}[
        remainder
    ]
    dealt = list(itertools.islice(itertools.cycle(whole), total))
    for rank in range(replicas):
        sampler = ElasticSampler(size, replicas, rank, seed=seed, remainder=remainder)
        sampler.set_epoch(3)
        in_batches = itertools.chain.from_iterable(iter(lambda: sampler.next(7), None))  # noqa: B023
        assert list(sampler) == list(in_batches) == dealt[rank::replicas]
        assert sampler.index == (rank + 1) * len(sampler)


def test_without_shuffling():
    assert list(ElasticSampler(5, 2, 1, shuffle=False)) == [1, 3, 0]


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_few_rows_is_equally_likely(size):
    for orders in (
        [order(size, e) for e in range(6000)],
        [order(size, seed=s) for s in range(6000)],
    ):
        counts = collections.Counter(map(tuple, orders))
        assert counts.keys() == set(itertools.permutations(range(size)))
        assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("size", [4097, 10**6, 10**12])
def test_neighbours_in_a_long_order_are_independent(size):
    sampler, pairs = ElasticSampler(size), []
    for epoch in range(8000):
        sampler.set_epoch(epoch)
        pairs.append(sampler.next(2))
    first, second = np.array(pairs).T
    for cells in (first * 16 // size * 16 + second * 16 // size, first % 16 * 16 + second % 16):
        assert stats.chisquare(np.bincount(cells, minlength=256)).pvalue > 1e-3


@pytest.mark.parametrize("size", [4000, 20_000])
def test_seeds_and_epochs_are_unrelated(size):
    orders = np.array([range(size), *(order(size, e, seed=s) for s in range(4) for e in range(4))])
    assert np.abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 4.5 / size**0.5
    assert max((a == b).sum() for a, b in itertools.combinations(orders, 2)) < 10


def test_the_dropped_rows_change_with_the_epoch():
    def dropped(epoch):
        shards = (
            order(10, epoch, num_replicas=4, rank=rank, remainder="drop") for rank in range(4)
        )
        return set(range(10)).difference(*shards)

    assert set().union(*map(dropped, range(40))) == set(range(10))


def test_bad_arguments():
    for options in ({"seed": -1}, {"remainder": "wrap"}, {"rank": 1}, {"size": 2**61}):
        with pytest.raises(ValueError):
            ElasticSampler(**{"size": 4, **options})
    with pytest.raises(ValueError, match="at most"):
        ElasticSampler(10**12).next(10**12)
