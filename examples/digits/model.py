"""The data and the network. The digits are scikit-learn's copy of the UCI optical digits set."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset


class Digits(Dataset):
    """A dataset as people write one. torchshim.DataLoader reads it a whole batch at a time."""

    def __init__(self, pixels, labels):
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return torch.tensor(self.pixels[i], dtype=torch.float32) / 16, int(self.labels[i])


def digits():
    """The training set, and every fourth digit as the held-out set."""
    pixels, labels = load_digits(return_X_y=True)
    is_held_out = np.arange(len(labels)) % 4 == 0
    return [Digits(pixels[part], labels[part]) for part in (~is_held_out, is_held_out)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, pixels):
        return self.head(self.features(pixels.view(pixels.size(0), 1, 8, 8)).flatten(1))
