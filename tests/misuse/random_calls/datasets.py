"""Datasets of every kind that a loader reads in its own way, and changes under a loader's feet."""

import numpy as np
import torch
from misuse.random_calls import written_datasets
from random_runs import CountsReads
from torch.utils import data

import torchshim as ts


class Rows(data.Dataset):
    def __init__(self, size, broken_row):
        self.size, self.broken_row = size, broken_row

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        if row == self.broken_row:
            raise KeyError(row)
        return row, np.ones(2)


class Images(data.Dataset):
    def __init__(self, size):
        self.images = torch.ones(size, 3, 10, 10, dtype=torch.uint8)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.images[row] / 255


def column(c, size):
    return c.pick(
        lambda: torch.arange(size),
        lambda: torch.ones(3, size).t(),
        lambda: torch.ones(size, 0),
        lambda: np.ones((size, 3)),
        lambda: np.arange(size)[::-1],
        lambda: ts.Tensor(torch.arange(size)),
    )


def table(c, size):
    columns = {"x": column(c, size), "y": c.one(np.arange(size), list(range(size)))}
    return columns if c.chance(0.5) else ts.TensorDataset.from_table(columns)


def flat(c, size):
    return c.pick(
        lambda: ts.TensorDataset(column(c, size), c.one(column(c, size))),
        lambda: ts.TensorDataset(x=column(c, size)),
        lambda: data.TensorDataset(torch.arange(size), torch.ones(size, 2)),
        lambda: data.TensorDataset(torch.arange(size), torch.ones(size, 2)),
        lambda: torch.arange(size),
        lambda: range(size),
        lambda: Images(size),
        lambda: written_datasets.written(c, size),
        lambda: data.Subset(CountsReads(), range(size)),
        lambda: Rows(size, c.choose(None, None, 3)),
    )


def nested(c, size, depth=2):
    if not (depth and size) or c.chance(0.5):
        return flat(c, size)
    inner = c.keep(nested(c, size, depth - 1), "dataset")
    rows = [c.random.randrange(-size, size + c.chance(0.1)) for _ in range(size)]
    return c.pick(
        lambda: data.Subset(inner, c.choose(list, np.array, torch.tensor)(rows)),
        lambda: data.ConcatDataset([data.Subset(inner, rows[:1]), data.Subset(inner, rows[1:])]),
        lambda: data.StackDataset(inner, flat(c, size)),
        lambda: data.StackDataset(a=inner, b=inner),
    )


def dataset(c, size):
    return c.one(table(c, size) if c.chance(0.15) else c.keep(nested(c, size), "dataset"))


def weights(c, size):
    return [np.arange(size) + 1.0, torch.ones(size), [0] * size, [1e308] * size, [1, -1]]


def grow(tensor):
    shape = tensor.shape
    try:
        tensor.resize_(len(tensor), 64)
    except RuntimeError:  # torch refuses for fixed memory only after it has set the new shape
        tensor.resize_(shape)


def change(c, dataset):
    if isinstance(dataset, data.Subset):
        dataset.indices = c.choose(list(dataset.indices)[::-1], dataset.indices[1:], [99], [])
    elif isinstance(dataset, data.TensorDataset):
        first, second = dataset.tensors
        c.pick(
            lambda: setattr(dataset, "tensors", (first.clone(), second)),
            lambda: setattr(dataset, "tensors", (first[1:], second)),
            lambda: first.add_(1),
            lambda: grow(second),
            lambda: second.set_(torch.ones(1)),
        )
    elif isinstance(dataset, Images):
        c.pick(lambda: dataset.images.set_(dataset.images[1:].clone()), dataset.images.zero_)
    elif isinstance(dataset, written_datasets.Written):
        written_datasets.change(c, dataset)
    elif isinstance(dataset, Rows):
        dataset.size = c.random.randrange(12)
    elif isinstance(dataset, ts.TensorDataset) and c.chance(0.2):
        dataset.close()


def step(c):
    if c.chance(0.5):
        c.apply(change, "dataset")
    else:
        c.keep(c.kept("dataset"))
        index = c.one(0, -1, 20, slice(1, None), slice(None, None, -2), [0, 0], np.array([True]))
        c.use("TensorDataset", "__getitem__", index)
