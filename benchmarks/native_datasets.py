"""`torchshim.DataLoader` against torch's on unchanged datasets. Times are in ms."""

import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.utils import data

import torchshim
from benchmarks.timing import interleaved, print_table
from benchmarks.written_datasets import CASES


def drain(batches):
    for _ in batches:
        pass


def plain_copy(loader):
    """Copies as many bytes as the loader's batches hold, between preallocated tensors."""
    batch = next(iter(loader))
    tensors = list(batch.values() if isinstance(batch, Mapping) else batch)
    size, count = sum(tensor.nbytes for tensor in tensors), len(loader)
    source, target = (
        torch.ones(count, size, dtype=torch.uint8),
        torch.empty(size, dtype=torch.uint8),
    )
    rows = list(source)
    return lambda: [target.copy_(row) for row in rows]


def measure(dataset, batch_size, collate_fn):
    options = {"batch_size": batch_size, "collate_fn": collate_fn}
    started = time.perf_counter()
    ours = torchshim.DataLoader(dataset, shuffle=True, **options)
    decided = time.perf_counter() - started
    if not ours.native:
        sys.exit(ours.explain())
    theirs = data.DataLoader(dataset, shuffle=True, **options)
    bound = torchshim.make_data_loader(dataset, **options)
    loaders = {"torch": theirs, "ours": ours, "bound": bound}
    runs = {name: lambda loader=loader: drain(loader) for name, loader in loaders.items()}
    return interleaved(runs | {"copy": plain_copy(ours)}, 5) | {"decided": decided}


def main(words=""):
    table = []
    list(torchshim.DataLoader(torch.arange(4), 2, True))  # which loads the shim
    with tempfile.TemporaryDirectory() as folder:
        for name, (make, batch_size, target) in CASES.items():
            if words not in name:
                continue
            made = make(Path(folder))
            dataset, collate_fn = made if isinstance(made, tuple) else (made, None)
            times = measure(dataset, batch_size, collate_fn)
            ratio = times["torch"] / times["ours"]
            ms = [f"{times[each] * 1000:.1f}" for each in ("torch", "ours", "bound", "decided")]
            distance = f"{times['ours'] / times['copy']:.1f}"
            table.append([name, str(batch_size), *ms, distance, f"**{ratio:.0f}**", str(target)])
    header = ["Dataset", "Batch", "torch", "`DataLoader`", "`make_data_loader`", "Deciding"]
    print_table([*header, "Times a plain copy", "Times as fast", "Target"], table)
