"""Datasets as people write them, and torchvision's with made-up images."""

import numpy as np
import torch
from torch.utils import data


class Pairs(data.Dataset):
    def __init__(self, x, y, transform=None):
        self.x, self.y, self.transform = x, y, transform

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        x = self.x[i]
        if self.transform is not None:
            x = self.transform(x)
        return x, self.y[i]


def of_torchvision(name, transform, rows=40, height=32, width=32):
    """Its own class, without the download."""
    import torchvision

    numbers = np.random.default_rng(0)
    images = numbers.integers(0, 256, (rows, height, width, 3), np.uint8)
    labels = numbers.integers(0, 10, rows)
    dataset = object.__new__(getattr(torchvision.datasets, name))
    dataset.transform, dataset.target_transform = transform, None
    if name.endswith("MNIST"):
        dataset.data, dataset.targets = torch.tensor(images[..., 0]), torch.tensor(labels)
    elif name == "SVHN":
        dataset.data, dataset.labels = images.transpose(0, 3, 1, 2), labels
    else:
        dataset.data, dataset.targets = images, labels.tolist()
    return dataset
