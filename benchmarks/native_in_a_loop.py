"""One epoch of a loop with a 5 ms step, in ms, and the cost of a dataset that is not native."""

import time
from pathlib import Path

import numpy as np
import torch
from torch.utils import data

import torchshim
from benchmarks import written_datasets as written
from benchmarks.timing import interleaved, print_table

STEPS = 60
WORKERS = {"num_workers": 2}
PERSISTENT = WORKERS | {"persistent_workers": True}
OURS = {"no workers": {}, "2 workers": WORKERS, "2 persistent": PERSISTENT}


class Noisy(written.Pairs):
    def __getitem__(self, i):
        return self.x[i] + np.random.rand(), self.y[i]


def large_images(rows):
    return written.Pairs(*map(torch.from_numpy, written.images(3, 224, 224, rows=rows)))


def cases():
    yield "Arrays, batch 256", written.Converted(*written.table()), 256
    if case := written.CASES.get("CIFAR10, with crop and flip"):
        yield "CIFAR10 with crop and flip, batch 128", case[0](Path()), 128
    yield "3x224x224 bytes, 145 MiB, batch 16", large_images(1000), 16
    images = large_images(4000)
    yield "3x224x224 bytes, 574 MiB, batch 64", images, 64
    yield "The same as a `TensorDataset`", data.TensorDataset(images.x, images.y), 64


def busy():
    """Holds the GIL, as a step of many small operators does."""
    end = time.perf_counter() + 0.005
    while time.perf_counter() < end:
        pass


def loop(loader, step):
    def epoch():
        for _ in loader:
            step()

    return epoch


def main():
    table = []
    for name, dataset, batch_size in cases():
        sampler = data.RandomSampler(dataset, num_samples=STEPS * batch_size)
        for kind, step in {"sleeps": lambda: time.sleep(0.005), "computes": busy}.items():
            loaders = {"torch": data.DataLoader(dataset, batch_size, sampler=sampler, **PERSISTENT)}
            for title, options in OURS.items():
                loaders[title] = torchshim.DataLoader(
                    dataset, batch_size, sampler=sampler, **options
                )
            times = interleaved({title: loop(each, step) for title, each in loaders.items()}, 5)
            ratios = (f"{times[title] / times['torch']:.2f}" for title in OURS)
            table.append([name, kind, f"{times['torch'] * 1000:.0f}", *ratios])
    print_table(["Dataset", "The step", "torch, 2 persistent workers", *OURS], table)

    dataset, table = Noisy(*(each[:20_000] for each in written.table())), []
    for title, options in {"no workers": {}, "2 persistent workers": PERSISTENT}.items():
        classes = {"torch": data.DataLoader, "ours": torchshim.DataLoader}
        loaders = {name: cls(dataset, 64, True, **options) for name, cls in classes.items()}
        times = interleaved({name: loop(each, int) for name, each in loaders.items()})
        ratio = f"{times['ours'] / times['torch']:.2f}"
        table.append([f"Not native, {title}", f"{times['torch'] * 1000:.0f}", ratio])
    print_table(["Without a step", "torch", "torchshim / torch"], table)
