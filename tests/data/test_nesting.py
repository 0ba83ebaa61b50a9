"""torch's dataset classes in `make_data_loader`, with reading them through Python as the oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loading import plain, random_dataset
from torch.utils import data

import torchshim as ts


def in_python(examples):
    return data.default_collate(examples)


@settings(max_examples=150)
@given(
    st.integers(0, 10**6), st.integers(0, 60), st.integers(1, 9), st.integers(0, 2), st.booleans()
)
def test_any_nesting_gives_the_batches_of_default_collation(seed, rows, size, workers, with_mask):
    dataset = data.Subset(random_dataset(seed, rows), range(rows))
    options = dict(workers=workers, with_mask=with_mask, num_replicas=3, rank=2)
    expected = list(ts.make_data_loader(dataset, size, collate_fn=in_python, **options))
    loader = ts.make_data_loader(dataset, size, **options)
    assert plain(list(loader)) == plain(expected) and loader.dataset is dataset


@pytest.mark.isolated
@pytest.mark.parametrize("width", [1, 200, 600, 70_000])
def test_many_parts_in_large_jobs(width):
    torch.set_num_threads(3)
    values = torch.randint(256, (6_000_000 // (width + 200), width), dtype=torch.uint8)
    parts = [part.clone() for part in values.split(len(values) // 40)]
    dataset = data.StackDataset(torch.arange(len(values)), data.ConcatDataset(parts))
    batches = list(ts.make_data_loader(data.random_split(dataset, [0.9, 0.1])[0], 50))
    assert batches and all(torch.equal(batch, values[rows]) for rows, batch in batches)


@pytest.mark.parametrize("workers", [0, 1])
def test_changes_between_passes_are_seen(workers):
    inner = data.TensorDataset(torch.arange(5))
    subset = data.Subset(inner, [0, 1, 2])
    loader = ts.make_data_loader(subset, 3, shuffle=False, workers=workers)
    subset.indices[0] = 4
    assert [rows.tolist() for (rows,) in loader] == [[4, 1, 2]]
    inner.tensors = (torch.ones(5, requires_grad=True),)
    assert all(rows.requires_grad for (rows,) in loader)
    subset.indices.pop()
    with pytest.raises(ValueError, match="the dataset has 2"):
        iter(loader)


def test_a_wrong_index_raises_when_it_is_read():
    loader = ts.make_data_loader(data.Subset(torch.arange(3), [0, 3]), 1, shuffle=False)
    batches = iter(loader)
    assert next(batches).tolist() == [0]
    with pytest.raises(IndexError):
        next(batches)
