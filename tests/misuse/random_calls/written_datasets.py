"""Datasets with their own `__getitem__`, which are read natively while they are being changed."""

import numpy as np
import torch
from loading import plain
from misuse.random_calls.reach import HAS_TORCHVISION
from random_datasets import transform_chain
from torch.utils import data
from written import of_torchvision

import torchshim as ts


class Written(data.Dataset):
    def __init__(self, x):
        self.x, self.scale, self.order = x, 255, list(range(len(x)))

    def __len__(self):
        return len(self.order)


class Indirect(Written):
    def __getitem__(self, row):
        return {"x": self.x[self.order[row]] * self.scale, "row": row}


class Windows(Written):
    def __getitem__(self, row):
        return self.x[row // 2 : row // 2 + 2], self.order[row]


class Scaled(Written):
    def __getitem__(self, row):
        return self.x[row] / self.scale


class Normalized(Written):
    def __init__(self, x):
        super().__init__(x)
        self.mean = torch.linspace(0.1, 0.9, x.shape[-1]).view(-1, 1, 1)

    def __getitem__(self, row):
        image = torch.as_tensor(self.x[row]).permute(2, 0, 1).float()
        return (image / self.scale - self.mean) / 0.25


def images(c, size):
    """Bytes in many layouts. The widths straddle those of the image pass's vector loops."""
    height, width = c.choose((16, 16), (9, 31), (33, 8), (1, 263), (300, 1), (65, 67))
    shape = size, height, width, c.choose(1, 3, 3, 4)
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    pixels = c.pick(
        *[lambda: pixels] * 3,
        lambda: pixels.permute(0, 3, 1, 2).contiguous().permute(0, 2, 3, 1),
        lambda: pixels.repeat(2, 1, 2, 1)[::2, :, ::2],
        lambda: pixels[:1].expand(shape),
    )
    # A copy, because torch cannot resize memory that NumPy has seen.
    return pixels.numpy().copy("K")[:: c.choose(1, 1, -1)] if c.chance(0.3) else pixels


def written(c, size):
    if c.chance(0.5):
        return Normalized(images(c, size))
    x = c.pick(lambda: images(c, size), lambda: torch.rand(size, 3), lambda: np.arange(size))
    return c.choose(Indirect, Windows, Scaled, Scaled)(x)


def change_tensor(c, x):
    """Not for a dataset that workers may be reading, which would crash in torch too."""
    c.pick(
        lambda: x.set_(x.flip(0)),
        lambda: x.set_(x[1:].clone()),
        lambda: x.transpose_(1, -2),
        lambda: x.unsqueeze_(1),
        lambda: setattr(x, "data", x.double()),
        # Both move the memory. torch itself crashes if shared memory is resized.
        lambda: x.is_shared() or x.untyped_storage().resize_(2 * x.untyped_storage().nbytes()),
        x.share_memory_,
    )


def change(c, dataset):
    x, order = dataset.x, dataset.order
    c.pick(
        lambda: x.__setitem__(slice(1), 7),
        lambda: setattr(dataset, "x", c.choose(x[1:], x[:0], x[..., :1], images(c, len(order)))),
        lambda: setattr(dataset, "scale", c.choose(2, 0.5, 0, -1, 2**70, float("nan"))),
        lambda: order.__setitem__(-1, c.choose(0, -1, 99, 2**63, 0.5)),
        order.reverse,
        lambda: getattr(dataset, "mean", torch.ones(1)).mul_(2),
    )


def outcome(c, function, *arguments):
    batch = c.call(function, *arguments)
    return None if batch is None else plain(batch)


def read_while_changing(c):
    """Each batch is the one that the dataset's own code gives at that moment."""
    dataset, batch_size = written(c, 12), c.choose(1, 2, 5, 12)
    loader = ts.DataLoader(dataset, batch_size)
    batches = iter(loader)
    for rows in data.BatchSampler(range(12), batch_size, False):
        expected = outcome(c, lambda: data.default_collate([dataset[row] for row in rows]))  # noqa: B023
        assert outcome(c, next, batches) == expected, loader.explain()
        if c.chance(0.15) and torch.is_tensor(dataset.x):
            c.call(change_tensor, c, dataset.x)
        elif c.chance(0.15):
            c.call(change, c, dataset)
    c.reached["a written dataset, read natively"] += loader.native


def change_transform(c, dataset):
    name, value = c.choose(
        ("p", 0.9), ("size", (3, 40)), ("padding", 30), ("padding", -2), ("padding_mode", "reflect")
    )
    c.pick(
        lambda: [setattr(t, name, value) for t in dataset.transform.transforms if hasattr(t, name)],
        lambda: setattr(dataset, "data", c.choose(dataset.data[1:], dataset.data[:, 2:, 1:])),
    )


def augment_while_changing(c):
    """Only torchvision's transforms make the image pass pad, crop and flip."""
    name = c.choose("MNIST", "CIFAR10", "SVHN")
    chain, _ = transform_chain(c.random, 1 if name == "MNIST" else 3)
    dataset = of_torchvision(name, chain, 12, *c.choose((16, 19), (16, 19), (32, 32), (70, 129)))
    batches = iter(ts.DataLoader(dataset, c.choose(1, 5, 12), shuffle=True))
    for _ in range(6):
        c.call(next, batches)
        if c.chance(0.2):
            c.call(change_transform, c, dataset)


def step(c):
    c.close_blocks()  # a trace would record every comparison
    with c.allowing(ZeroDivisionError):
        (augment_while_changing if HAS_TORCHVISION and c.chance(0.3) else read_while_changing)(c)
