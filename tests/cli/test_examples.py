"""`--input` makes its tensors where the model's weights are. `meta` stands in for a GPU."""

import argparse

import pytest
import torch
from support import stock
from torch import nn

import torchshim as ts
from torchshim.cli import examples
from torchshim.jit.sharing import compiled_module

pytestmark = pytest.mark.filterwarnings("ignore")


class Tables(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("scale", torch.tensor(2.0))
        self.register_buffer("table", torch.ones(2, device=device))

    def forward(self, x):
        return x * self.table * self.scale


def with_a_constant(device):
    table = torch.ones(2, device=device)
    return ts.trace(lambda x: x * table, torch.ones(2, device=device))


MODELS = {
    "parameters": lambda device: compiled_module(stock("script")(nn.Linear(2, 2, device=device))),
    "buffers": lambda device: compiled_module(stock("script")(Tables(device))),
    "constants": with_a_constant,
    "plain PyTorch": Tables,
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", MODELS)
def test_inputs_are_made_on_the_device_of_the_weights(kind, device):
    options = argparse.Namespace(input=["1x2", "2:int64", "=3"], inputs=None, device=None)
    model = MODELS[kind](device)
    floats, ints, number = examples.example_of(options, model).args
    assert (floats.device.type, ints.device.type, number) == (device, device, 3)
