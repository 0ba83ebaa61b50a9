import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchshim as ts


def ranks_of(weights, replicas, batch_size):
    options = dict(weights=weights, with_mask=True, num_replicas=replicas, seed=3)
    dataset = ts.TensorDataset(np.arange(len(weights)))
    return [ts.make_data_loader(dataset, batch_size, rank=r, **options) for r in range(replicas)]


def draws_of(loaders, steps=None):
    """In the order of the epoch, in which the ranks take turns."""
    shares = [
        [row for rows, mask in itertools.islice(loader, steps) for row in rows[mask].tolist()]
        for loader in loaders
    ]
    return [row for turn in itertools.zip_longest(*shares) for row in turn if row is not None]


def test_rows_are_drawn_in_proportion():
    classes = np.repeat([0, 1, 2, 3, 4], [10, 100_000, 500, 3000, 10])
    weights = np.array([0, 1, 200, 100 / 3, 0])[classes] * 1e305
    (loader,) = ranks_of(weights, 1, 4096)
    first, second = draws_of([loader]), draws_of([loader])
    assert len(first) == len(classes) and np.mean(np.equal(first, second)) < 0.01
    shares = np.bincount(classes[first], minlength=5) / len(first)
    assert shares[0] == shares[4] == 0 and np.allclose(shares[1:4], 1 / 3, atol=0.01)
    within = np.bincount(first, minlength=len(classes))[classes == 2]
    assert 0.8 < within.var() / within.mean() < 1.2  # as for independent draws


@given(
    st.lists(st.sampled_from([0, 1e-9, 1, 7]), min_size=1, max_size=90).filter(any),
    *[st.tuples(st.integers(1, 5), st.integers(1, 6))] * 2,
    st.integers(0, 9),
)
def test_an_epoch_resumes_exactly_on_any_ranks(weights, before, after, steps):
    whole, first = draws_of(ranks_of(weights, 1, 7)), ranks_of(weights, *before)
    seen = draws_of(first, steps)
    second = ranks_of(torch.tensor(weights, dtype=torch.float64), *after)
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
        loader.set_epoch(0)
    assert seen + draws_of(second) == whole and all(weights[row] for row in whole)


def test_a_state_names_its_weights():
    loaders = [ts.make_data_loader(range(2), 1, weights=w) for w in (None, [1, 2], [2, 1])]
    for loader, other in itertools.permutations(loaders, 2):
        with pytest.raises(ValueError, match="weights"):
            loader.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ([1, 2], "class_weights"),
        ([[1, 2, 3]], "shape"),
        ([1, -1, 1], "row 1"),
        ([1, 1, np.nan], "row 2"),
        ([np.inf, 1, 1], "finite"),
        ([0, 0, 0], "all be 0"),
        (["1", "2", "3"], "numbers"),
    ],
)
def test_wrong_weights(weights, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ts.make_data_loader(range(3), 1, weights=weights)


def test_weights_need_a_shuffle_and_fix_the_size():
    with pytest.raises(ValueError, match="shuffle=True"):
        ts.make_data_loader(range(2), 1, weights=[1, 2], shuffle=False)
    with pytest.raises(ValueError, match="keeps its size"):
        ts.ElasticSampler(2, weights=[1, 2]).reset(9)
