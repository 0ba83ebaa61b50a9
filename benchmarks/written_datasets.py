"""Datasets as people write them, and those of torchvision and Hugging Face, with made-up data."""

import importlib.util

import datasets
import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from torch.utils import data

ROWS = 200_000
RANDOM = np.random.default_rng(0)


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


class Converted(Pairs):
    def __getitem__(self, i):
        return torch.tensor(self.x[i], dtype=torch.float32), torch.tensor(self.y[i])


class Standardized(Pairs):
    def __init__(self, x, y):
        super().__init__(x, y)
        self.mean, self.std = torch.from_numpy(x.mean(0)), torch.from_numpy(x.std(0))

    def __getitem__(self, i):
        x = (torch.from_numpy(self.x[i]) - self.mean) / self.std
        return {"x": x, "label": torch.tensor(self.y[i], dtype=torch.long)}


class Pixels(Pairs):
    def __getitem__(self, i):
        return torch.from_numpy(self.x[i]).float().view(1, 28, 28) / 255, int(self.y[i])


class FrameRows(data.Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, i):
        row = self.frame.iloc[i]
        return torch.tensor(row.iloc[:-1].values, dtype=torch.float32), int(row["label"])


class Windows(data.Dataset):
    def __init__(self, series, length):
        self.series, self.length = series, length

    def __len__(self):
        return len(self.series) - self.length

    def __getitem__(self, i):
        past, future = self.series[i : i + self.length], self.series[i + self.length]
        return torch.tensor(past, dtype=torch.float32), torch.tensor(future, dtype=torch.float32)


class Tokens(Windows):
    def __getitem__(self, i):
        chunk = torch.from_numpy(self.series[i : i + self.length + 1].astype(np.int64))
        return chunk[:-1], chunk[1:]


def table(dtype=np.float32):
    return RANDOM.normal(size=(ROWS, 32)).astype(dtype), RANDOM.integers(0, 10, ROWS)


def images(*shape, rows=50_000):
    return RANDOM.integers(0, 256, (rows, *shape), np.uint8), RANDOM.integers(0, 10, rows)


def frame():
    x, y = table(np.float64)
    return pd.DataFrame(x[:10_000]).add_prefix("x").assign(label=y[:10_000])


def token_file(folder):
    RANDOM.integers(0, 50_000, ROWS, np.uint16).tofile(folder / "tokens.bin")
    return np.memmap(folder / "tokens.bin", np.uint16, "r")


def of_torchvision(name, transform):
    """Its own class, without the download."""
    import torchvision

    dataset = object.__new__(getattr(torchvision.datasets, name))
    dataset.transform, dataset.target_transform = transform, None
    if name == "MNIST":
        dataset.data, dataset.targets = map(torch.from_numpy, images(28, 28))
    elif name == "SVHN":
        dataset.data, dataset.labels = images(3, 32, 32)
    else:
        dataset.data, labels = images(32, 32, 3)
        dataset.targets = labels.tolist()
    return dataset


def vision_cases():
    if importlib.util.find_spec("torchvision") is None:
        return {}
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    statistics = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)

    def augmented(api, *converting):
        steps = api.RandomCrop(32, padding=4), api.RandomHorizontalFlip(), *converting
        return api.Compose([*steps, api.Normalize(*statistics)])

    transforms = {
        "MNIST, `ToTensor`": v1.ToTensor(),
        "MNIST, and `Normalize`": v1.Compose([v1.ToTensor(), v1.Normalize(0.13, 0.31)]),
        "CIFAR10, `ToTensor` and `Normalize`": v1.Compose(
            [v1.ToTensor(), v1.Normalize(*statistics)]
        ),
        "CIFAR10, with crop and flip": augmented(v1, v1.ToTensor()),
        "CIFAR10, the same in v2": augmented(v2, v2.ToImage(), v2.ToDtype(torch.float32, True)),
        "SVHN, with crop and flip": augmented(v1, v1.ToTensor()),
    }
    return {
        name: (lambda _, n=name, t=transform: of_torchvision(n.partition(",")[0], t), 128, 100)
        for name, transform in transforms.items()
    }


def hub_table():
    x, y = table()
    whole = datasets.Dataset.from_dict({"x": x, "label": y}).with_format("torch")
    return whole.shuffle(0).train_test_split(0.5, seed=0)["train"]


def hub_texts():
    ids = [RANDOM.integers(1, 30_000, n).tolist() for n in RANDOM.integers(8, 128, 10_000)]
    masks, labels = [[1] * len(row) for row in ids], RANDOM.integers(0, 2, len(ids))
    texts = datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": masks, "label": labels})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    return texts.shuffle(0).with_format("torch"), transformers.DataCollatorWithPadding(tokenizer)


def split(dataset):
    return data.random_split(dataset, [0.9, 0.1])[0]


# Each is (a function of a folder that gives the dataset, the batch size, the ratio aimed at).
CASES = {
    "Arrays, `torch.tensor` with a dtype": (lambda _: Converted(*table(np.float64)), 256, 100),
    "The same after `random_split`": (lambda _: split(Converted(*table(np.float64))), 256, 100),
    "Two of them in a `ConcatDataset`": (
        lambda _: Converted(*table()) + Converted(*table()),
        256,
        100,
    ),
    "Tensors, only indexed": (lambda _: Pairs(*map(torch.from_numpy, table())), 256, 100),
    "Arrays, standardized, as a dict": (lambda _: Standardized(*table()), 256, 100),
    "Bytes, reshaped and scaled": (lambda _: Pixels(*images(784)), 256, 100),
    "Lists of numbers": (lambda _: Converted(*(each.tolist() for each in table())), 256, 100),
    "A pandas frame, `iloc`": (lambda _: FrameRows(frame()), 256, 100),
    "Windows of 96 over a series of 7": (lambda _: Windows(table()[0][:, :7].copy(), 96), 64, 25),
    "Windows of 128 over a token memmap": (lambda folder: Tokens(token_file(folder), 128), 64, 25),
    **vision_cases(),
    "Hugging Face, shuffled and split": (lambda _: hub_table(), 256, 50),
    "Hugging Face, `DataCollatorWithPadding`": (lambda _: hub_texts(), 32, 20),
}
