import pytest
import torch
from support import reloaded
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.isolated


def state_for(layer, batch):
    layers = layer.num_layers * (1 + layer.bidirectional)
    hidden = torch.randn(layers, batch, layer.proj_size or layer.hidden_size)
    is_lstm = isinstance(layer, nn.LSTM)
    return (hidden, torch.randn(layers, batch, layer.hidden_size)) if is_lstm else hidden


def test_a_trace_refuses_the_sizes_that_its_layer_refuses():
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    layers = [nn.LSTM(5, 64), nn.LSTM(5, 8, proj_size=3, **options), nn.GRU(5, 8, **options)]
    for layer in [*layers, nn.RNN(5, 8), nn.RNN(5, 8, nonlinearity="relu", bias=False)]:
        module = reloaded(ts.trace(layer, (torch.randn(2, 2, 5), state_for(layer, 2))))
        x, right = torch.randn(8, 8, 5), state_for(layer, 8)
        narrow = (right[0], right[1][..., :1]) if isinstance(right, tuple) else right[..., :1]
        wrong = [(x, state_for(layer, 1)), (x, state_for(layer, 9)), (x, narrow)]
        wrong += [(x[..., :2], right), (x[None], right)]
        for arguments in wrong:
            with pytest.raises((RuntimeError, ValueError)):
                layer(*arguments)
            for enabled in (False, True):
                with torch.set_grad_enabled(enabled), pytest.raises(ts.TorchError, match=" got "):
                    module(*arguments)
        assert_close(module(x, right), layer(x, right))


def test_a_packed_sequence():
    layer = nn.LSTM(5, 8).requires_grad_(False)

    def run(x, lengths, state):
        return layer(nn.utils.rnn.pack_padded_sequence(x, lengths), state)[1]

    x, lengths, state = torch.randn(4, 3, 5), torch.tensor([4, 2, 1]), state_for(layer, 3)
    module = ts.trace(run, (x, lengths, state))
    assert_close(module(x, lengths, state), run(x, lengths, state))
    with pytest.raises(ts.TorchError, match="for a batch of 3"):
        module(x, lengths, state_for(layer, 5))


def test_torchs_own_calls_keep_their_operator():
    layer, x = nn.GRU(5, 8), torch.randn(2, 3, 5)
    ts.trace(layer, x)(x)
    settings = True, 1, 0.0, False, False, False
    with pytest.raises(RuntimeError) as raised:
        torch.ops.aten.gru(x, torch.zeros(1, 2, 8), layer.all_weights[0], *settings)
    assert "expected a state" not in str(raised.value)
