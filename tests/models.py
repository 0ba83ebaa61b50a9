"""Models that torch's own compiler turns into archives for the tests."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


class Summary(NamedTuple):
    total: Tensor
    label: str


class Box:
    def __init__(self, content: Tensor, weight: float):
        self.content = content
        self.weight = weight

    def weighted(self) -> Tensor:
        return self.content * self.weight


class Versatile(nn.Module):
    history: list[int]
    limit: torch.jit.Final[int]

    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(3, 3), nn.Dropout(0.5)
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.threshold, self.history, self.limit = 0.5, [], 10

    def forward(self, x: Tensor, scale: float = 2.0, shift: Tensor | None = None) -> Tensor:
        y = self.dropout(self.linear(x)) * scale
        return y if shift is None else y + shift

    @torch.jit.export
    def nested(self, table: dict[str, list[tuple[int, Tensor | None]]], key: str):
        return {key + "!": [(n + 1, t) for n, t in table.get(key, table["default"])]}, len(table)

    @torch.jit.export
    def count(self, step: int) -> int:
        self.history.append(step)
        self.steps = self.steps + step
        return int(self.steps)

    @torch.jit.export
    def pack(self, x: Tensor) -> Box:
        return Box(x, self.threshold)

    @torch.jit.export
    def summarize(self, box: Box, mode: Mode) -> Summary:
        values = box.weighted()
        return Summary(values.sum() if mode == Mode.SUM else values.mean(), mode.name)

    @torch.jit.export
    def check(self, n: int) -> None:
        if n > self.limit:
            raise ValueError("too large")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x: Tensor) -> Tensor:
        if x.sum() > 0:
            return x * self.gain
        return x - 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.table = torch.arange(9.0)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embed(ids))[0]) + self.table


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(2)
        )
        self.head = nn.Linear(16, 2)

    def forward(self, image: Tensor, temperature: float = 1.0) -> Tensor:
        features = self.features(image)
        flat = features.view(features.size(0) * 2, -1).reshape(image.shape[0], 16)
        return self.head(flat + torch.arange(flat.size(1), dtype=flat.dtype)) / temperature
