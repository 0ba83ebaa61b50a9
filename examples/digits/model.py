"""The data and the network. The digits are scikit-learn's copy of the UCI optical digits set."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def digits():
    """The training set, and every fourth digit as the held-out set."""
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = pixels.float() / 16
    is_held_out = torch.arange(len(labels)) % 4 == 0
    return [TensorDataset(images[part], labels[part]) for part in (~is_held_out, is_held_out)]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, pixels):
        return self.head(self.features(pixels.view(pixels.size(0), 1, 8, 8)).flatten(1))
