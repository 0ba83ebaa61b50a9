"""The data and the network. The digits are scikit-learn's copy of the UCI optical digits set."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def digits():
    """Training images, held-out images, training labels and held-out labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    return [torch.from_numpy(part) for part in parts]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.head = nn.Linear(16 * 4 * 4, 10)

    def forward(self, pixels):
        return self.head(self.features(pixels.view(pixels.size(0), 1, 8, 8)).flatten(1))
