"""Torch's recurrent layers as ONNX's, one node for each layer.

Torch's exporter finds a layer's shapes by running its steps, which fails or fixes a size when the
batch or the time axis is free. A node whose shapes are stated needs no such run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchshim.migrate.export.internals import torch_graphs

_aten = torch.ops.aten

# ONNX's operator, the order in which it takes torch's gates, and a simple layer's activation.
KINDS: dict[Any, tuple[str, tuple[int, ...], str | None]] = {
    _aten.lstm.input: ("LSTM", (0, 3, 1, 2), None),
    _aten.gru.input: ("GRU", (1, 0, 2), None),
    _aten.rnn_tanh.input: ("RNN", (0,), "Tanh"),
    _aten.rnn_relu.input: ("RNN", (0,), "Relu"),
}


def _layer(
    operator: Any, x: Tensor, states: Sequence[Tensor], weights: Sequence[Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`weights` has those of each direction. The first axis of `x` and of the output is time."""
    name, gates, activation = KINDS[operator]
    directions, batch, width = states[0].shape

    def stacked(index: int) -> Tensor:
        parts = (each[index].chunk(len(gates)) for each in weights)
        return torch.stack([torch.cat([each[gate] for gate in gates]) for each in parts])

    bias = torch.cat([stacked(2), stacked(3)], 1) if len(weights[0]) == 4 else None
    options: dict[str, Any] = {"hidden_size": width}
    options |= {"direction": "bidirectional"} if directions == 2 else {}
    options |= {"activations": [activation] * directions} if activation else {}
    options |= {"linear_before_reset": 1} if name == "GRU" else {}
    output, *last = torch.onnx.ops.symbolic_multi_out(
        name,
        [x, stacked(0), stacked(1), bias, None, *states],
        options,
        dtypes=[x.dtype] * (1 + len(states)),
        shapes=[(x.shape[0], directions, batch, width), *(each.shape for each in states)],
    )
    return torch.cat(output.unbind(1), 2), *last


def recurrent(
    operator: Any, x: Tensor, hidden: Any, weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Takes the arguments of `operator`, which is one of `KINDS`."""
    has_biases, depth, dropout, training, is_bidirectional, is_batch_first = options
    directions, count = 1 + is_bidirectional, 2 + 2 * has_biases
    if len(weights) != depth * directions * count or (training and dropout and depth > 1):
        # ONNX's layers have no projections and no dropout.
        return tuple(torch_graphs.decomposition_of(operator)(x, hidden, weights, *options))
    states = [hidden] if isinstance(hidden, Tensor) else hidden
    groups = [weights[start : start + count] for start in range(0, len(weights), count)]
    x, finals = x.transpose(0, 1) if is_batch_first else x, []
    for start in range(0, depth * directions, directions):
        own = slice(start, start + directions)
        x, *last = _layer(operator, x, [each[own] for each in states], groups[own])
        finals.append(last)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*finals, strict=True))
