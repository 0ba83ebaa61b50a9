"""Random trees of layers that share, store, change and pass on tensors, traced beside eager."""

import os
import random

import pytest
import torch
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

COUNT = int(os.environ.get("TORCHSHIM_RANDOM_PROGRAMS", "100"))
STEPS = [
    lambda layer, a, b: a * 0.5 + b.sin(),
    lambda layer, a, b: a.contiguous(),
    lambda layer, a, b: a.float() - b,
    lambda layer, a, b: a.tanh_(),
    lambda layer, a, b: a.view(b.size(0), -1),
    lambda layer, a, b: a * layer.weight.to(a.dtype),
    lambda layer, a, b: a + layer.count.add_(1) * 0.1,
    lambda layer, a, b: a - layer.table,
    lambda layer, a, b: layer.board.append(a) or b,
    lambda layer, a, b: layer.board[len(layer.board) // 2] + a,
]


class Layer(nn.Module):
    def __init__(self, draw, depth, made, board, table):
        super().__init__()
        tied = made and draw.random() < 0.3
        self.weight = draw.choice(made).weight if tied else nn.Parameter(torch.rand(2))
        self.register_buffer("count", torch.zeros(()))
        self.board, self.table = board, table
        self.parts = nn.ModuleList(
            draw.choice(made)
            if made and draw.random() < 0.3
            else Layer(draw, depth - 1, made, board, table)
            for _ in range(draw.randint(1, 3) if depth else 0)
        )
        self.strangers = draw.sample(made, min(len(made), draw.randrange(2)))
        choices = STEPS + 5 * [*self.parts] + self.strangers
        self.plan = [(draw.choice(choices), draw.random(), draw.random()) for _ in range(4)]
        self.pick = draw.random()
        made.append(self)

    def forward(self, x, pair):
        values = [x, *pair]
        for step, first, second in self.plan:
            a, b = (values[int(pick * len(values))] for pick in (first, second))
            if isinstance(step, Layer):
                values += step(a, pair=(b, values[-1]))
            else:
                values.append(step(self, a, b))
        return values[-1], values[int(self.pick * len(values))]


class Root(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.board = []
        self.top = Layer(random.Random(seed), 3, [], self.board, torch.rand(2))

    def forward(self, x):
        self.board[:] = [x * 2]
        return *self.top(x + 1, (x - 1, -x)), self.board[-1]


@pytest.mark.parametrize("seed", range(COUNT))
@torch.no_grad()
def test_a_trace_and_its_archive_compute_what_the_model_does(seed):
    model, example, other = Root(seed), torch.randn(3, 2), torch.randn(4, 2)
    model(example)
    module = ts.trace(Root(seed), example)
    loaded = stock("load")(archive_of(module))
    for _ in range(3):
        expected = model(other)
        assert_close(module(other), expected)
        assert_close(loaded(other), expected)
