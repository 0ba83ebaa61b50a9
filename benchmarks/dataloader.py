"""`torchshim.DataLoader` against torch's, over 90% of each set, in ms for one epoch."""

import torch
from torch.utils import data

import torchshim
from benchmarks import loader_peers as peers
from benchmarks.loader import WORKLOADS
from benchmarks.timing import interleaved, print_table

TABULAR, DIGITS, IMAGES = WORKLOADS.values()


def split(x, y):
    return data.random_split(data.TensorDataset(x, y), [0.9, 0.1])[0]


def nested(x, y):
    halves = [data.TensorDataset(*parts) for parts in zip(x.chunk(2), y.chunk(2), strict=True)]
    return data.random_split(data.ConcatDataset(halves), [0.9, 0.1])[0]


def shuffled(dataset):
    return {"shuffle": True}


def distributed(dataset):
    return {"sampler": data.DistributedSampler(dataset, 2, 0)}


def own_generator(dataset):
    return {"shuffle": True, "generator": torch.Generator()}


def own_sampler(dataset):
    return {"sampler": torch.randperm(len(dataset)).tolist()}


CASES = {
    "Tabular, `shuffle=True`": (TABULAR, split, shuffled),
    "Tabular, with a `generator`": (TABULAR, split, own_generator),
    "Tabular, `DistributedSampler` of two ranks": (TABULAR, split, distributed),
    "Tabular, a split of a `ConcatDataset`": (TABULAR, nested, shuffled),
    "Tabular, a list of indices as the sampler": (TABULAR, split, own_sampler),
    "Digits": (DIGITS, split, shuffled),
    "Images": (IMAGES, split, shuffled),
}


def epoch_of(loader):
    return lambda: peers.drain(loader)


def main():
    table = []
    for name, ((*shape, batch_size), make_dataset, options) in CASES.items():
        dataset = make_dataset(*peers.workload(*shape))
        loaders = {
            "torch": data.DataLoader(dataset, batch_size, **options(dataset)),
            "ours": torchshim.DataLoader(dataset, batch_size, **options(dataset)),
        }
        if options is shuffled:
            loaders["bound"] = torchshim.make_data_loader(dataset, batch_size)
        times = interleaved({name: epoch_of(loader) for name, loader in loaders.items()}, 9)
        ms = [
            f"{times[each] * 1000:.1f}" if each in times else ""
            for each in ("torch", "ours", "bound")
        ]
        table.append([name, *ms, f"**{times['torch'] / times['ours']:.3g}**"])
    header = ["torch's `DataLoader`", "`torchshim.DataLoader`", "`make_data_loader`"]
    print_table(["Work", *header, "torch's / torchshim's"], table)
