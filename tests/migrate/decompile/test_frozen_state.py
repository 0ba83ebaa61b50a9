"""Frozen streaming models, whose state starts from a constant that a kept method assigns."""

import copy

import pytest
import torch
from decompiling import assert_same_archive, assert_same_calls, round_trip
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 12).reshape(3, 1, 4)
CALLS = [("forward", (X,)), ("forward", (X,)), ("reset", ()), ("forward", (X,))]


class Streaming(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(4, 4)
        self.hidden, self.cell = torch.zeros(1, 1, 4), torch.zeros(1, 1, 4)

    def forward(self, x):
        y, self.hidden = self.layer(x, self.hidden)
        return y

    @torch.jit.export
    def reset(self):
        self.hidden = torch.zeros(1, 1, 4)


class WithCell(Streaming):
    def forward(self, x):
        y, (self.hidden, self.cell) = self.layer(x, (self.hidden, self.cell))
        return y


class ListBeforeWeights(Streaming):
    def forward(self, x):
        state = [self.hidden, self.cell]
        weights = [x[0].repeat(16, 1), self.layer.weight_hh_l0]
        y, self.hidden, self.cell = torch.lstm(
            x, state, weights, False, 1, 0.0, False, False, False
        )
        return y


@pytest.mark.parametrize(
    ("model", "layer"),
    [(Streaming, nn.GRU), (Streaming, nn.RNN), (WithCell, nn.LSTM), (ListBeforeWeights, nn.LSTM)],
)
def test_it_runs_takes_another_dtype_and_goes_back_to_torchscript(tmp_path, model, layer):
    archive = archive_of(stock("freeze")(stock("script")(model(layer).eval()), ["reset"]))
    plain = assert_same_calls(archive, CALLS)
    for dtype, tolerance in [(torch.float64, 1e-5), (torch.bfloat16, 0.05)]:
        cast = copy.deepcopy(plain).to(dtype)
        plain.reset(), cast.reset()
        assert_close(cast(X.to(dtype)), plain(X).to(dtype), atol=tolerance, rtol=0)
    assert_same_archive(archive, CALLS, round_trip(archive, tmp_path))
