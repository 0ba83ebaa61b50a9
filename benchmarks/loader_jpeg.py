"""A Python dataset of 512 JPEGs in batches of 32, beside DataLoader with persistent workers."""

import functools
import io

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import torchshim
from benchmarks.loader_peers import drain
from benchmarks.timing import interleaved, print_table


class Jpegs(torch.utils.data.Dataset):
    """`python_steps` stands for augmentation in pure Python, which holds the GIL."""

    def __init__(self, python_steps):
        self.python_steps, self.files = python_steps, []
        for photo in load_sample_images().images:
            Image.fromarray(photo).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __len__(self):
        return 512

    def __getitem__(self, row):
        image = Image.open(io.BytesIO(self.files[row % 2])).resize(
            (224, 224), Image.Resampling.BILINEAR
        )
        return torch.from_numpy(np.array(image)), sum(step % 3 for step in range(self.python_steps))


def main():
    table = []
    for name, dataset in [
        ("Decode and resize", Jpegs(0)),
        ("Plus 100,000 Python loop iterations per image", Jpegs(100_000)),
    ]:
        loaders = {}
        for workers in (0, 2):
            loaders[f"DataLoader, {workers} workers"] = torch.utils.data.DataLoader(
                dataset, 32, shuffle=True, num_workers=workers, persistent_workers=workers > 0
            )
            loaders[f"torchshim, {workers} workers"] = torchshim.make_data_loader(
                dataset, 32, workers=workers
            )
        seconds = interleaved(
            {n: functools.partial(drain, loader) for n, loader in loaders.items()}, 3
        )
        table.append([name, *(f"{len(dataset) / time:.0f}" for time in seconds.values())])
    print_table(["Images a second", *seconds], table)
