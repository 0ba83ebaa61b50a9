"""Random trees of layers with nested grad modes, which often compute one thing in both."""

import random

import pytest
import torch
from support import reloaded
from torch import nn
from torch.testing import assert_close

import torchshim as ts

STEPS = [
    lambda layer, a, _: layer.linear(a),
    lambda layer, a, _: a @ layer.weight.t(),
    lambda layer, a, _: layer.first(a),
    lambda layer, a, _: layer.second(a),
    lambda layer, a, _: a.float() + torch.ones(a.size(0), 3) @ layer.weight,
    lambda _, a, b: (a * b).tanh(),
    lambda _, a, b: torch.cat([a, b], 1)[:, 1:4].clone(),
    lambda _, a, b: (a * 1).sin(),
    lambda _, a, b: (a + 0).relu_(),
]


def random_steps(draw, depth):
    return [
        (draw.choice([torch.no_grad, torch.enable_grad]), random_steps(draw, depth - 1))
        if depth and draw.random() < 0.35
        else (draw.choice(STEPS), (draw.randrange(9), draw.randrange(9)))
        for _ in range(draw.randint(1, 4))
    ]


class Layer(nn.Module):
    def __init__(self, draw, depth):
        super().__init__()
        self.weight, self.linear = nn.Parameter(torch.randn(3, 3) / 2), nn.Linear(3, 3)
        self.first, self.second = (Layer(draw, depth - 1) if depth else nn.Tanh() for _ in "ab")
        self.steps = random_steps(draw, 2)

    def run(self, steps, values):
        for action, details in steps:
            if action in STEPS:
                values.append(action(self, *(values[each % len(values)] for each in details)))
            else:
                with action():
                    self.run(details, values)
        return values

    def forward(self, x):
        return sum(self.run(self.steps, [x])) / 3


def gradients(model, x):
    x = x.clone().requires_grad_()
    names, tensors = zip(("x", x), *model.named_parameters(), strict=True)
    found = torch.autograd.grad(model(x).square().sum(), tensors, materialize_grads=True)
    return dict(zip(names, found, strict=True))


@pytest.mark.isolated
def test_gradients_equal_those_of_eager_torch():
    torch._C._jit_set_texpr_fuser_enabled(False)  # compiling kernels would take most of the time
    for seed in range(20):
        model = Layer(random.Random(seed), 1)
        with torch.set_grad_enabled(seed % 2 == 0):
            loaded = reloaded(ts.trace(model, torch.randn(2, 3))).to_torch()
        for x in torch.randn(3, 4, 3):
            assert_close(gradients(loaded, x), gradients(model, x), atol=1e-4, rtol=1e-3)
