"""Recurrent layers over sequences whose lengths are known only when the program runs.

Torch finds the shapes of a layer's results by running each step, which fixes their number, and it
cannot follow a packed sequence at all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from torchshim.migrate.export.internals import torch_graphs, torch_symbols
from torchshim.migrate.export.refusal import Unsupported

_KINDS = "lstm", "gru", "rnn_tanh", "rnn_relu"
OPERATORS = (*_KINDS, "_pack_padded_sequence", "_pad_packed_sequence")


def _layers(kind: str, x: Tensor, hidden: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    """Records the operator without running it. Its last two options are as in its schema."""
    operator = getattr(torch.ops.aten, kind).input
    *_, is_bidirectional, is_batch_first = options
    states = list(hidden) if kind == "lstm" else [hidden]
    torch_symbols.expect(x.shape[2] == weights[0].shape[1])
    torch_symbols.expect(x.shape[1 if is_batch_first else 0] > 0)
    for state in states:
        torch_symbols.expect(state.shape[1] == x.shape[0 if is_batch_first else 1])

    def results() -> tuple[Tensor, ...]:
        steps, batch = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
        output = x.new_empty(steps, batch, states[0].shape[2] * (1 + is_bidirectional))
        last = (x.new_empty(state.shape) for state in states)
        return output.transpose(0, 1) if is_batch_first else output, *last

    given = x, states if kind == "lstm" else hidden, list(weights), *options
    return torch_graphs.recorded_without_running(operator, given, results)


def _steps(kind: str) -> Callable[..., Any]:
    return torch_graphs.decomposition_of(getattr(torch.ops.aten, kind).input)


class _Packing(NamedTuple):
    """Where the rows of a packed sequence lie in the padded one, whose first axis is time."""

    lengths: Tensor
    mask: Tensor
    rows: Tensor
    longest: Any

    def packed(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def padded(self, data: Tensor, fill: float = 0) -> Tensor:
        sources = self.mask.flatten().long().cumsum(0) - 1
        padded = data.index_select(0, sources).view(*self.mask.shape, *data.shape[1:])
        return padded.masked_fill(~self.mask.view(*self.mask.shape, *[1] * (data.dim() - 1)), fill)

    def reversed(self, padded: Tensor) -> Tensor:
        """Each sequence backwards, with its padding still at the end."""
        steps = torch.arange(padded.shape[0], device=padded.device).unsqueeze(1)
        sources = torch.where(self.mask, self.lengths - 1 - steps, steps)
        return padded.gather(0, sources.unsqueeze(2).expand(padded.shape))

    def last(self, padded: Tensor) -> Tensor:
        return padded.gather(0, (self.lengths - 1).view(1, -1, 1).expand(1, *padded.shape[1:]))


def _holding_the_cell(x: Tensor, weight: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Makes an LSTM keep its cell state through the padding after each sequence.

    It adds a feature that is 1 in the padding, where it closes the input gate and opens the forget
    gate.
    """
    huge = min(1e30, torch.finfo(weight.dtype).max / 4)
    ones = weight.new_ones(weight.shape[0] // 4, 1)
    column = torch.cat([ones * -huge, ones * huge, ones * 0, ones * 0])
    return torch.cat([x, (~mask).unsqueeze(2).to(x.dtype)], 2), torch.cat([weight, column], 1)


class Recurrent:
    """Replacements for recurrent operators in one run. Packed sequences are computed as padded."""

    def __init__(self, calls_autograd: bool) -> None:
        self._calls_autograd = calls_autograd
        self._packings: list[tuple[Tensor, _Packing]] = []

    def form_of(self, name: str, args: Sequence[Any]) -> Callable[..., Any]:
        if name in _KINDS and isinstance(args[3], (list, tuple)):
            return functools.partial(self._packed_layers, name)
        if name in _KINDS:
            # Autograd must see each step, and the fused kernel of an LSTM hides them.
            return _steps(name) if self._calls_autograd else functools.partial(_layers, name)
        return self._pack if name == "_pack_padded_sequence" else self._pad

    def _packing(self, batch_sizes: Tensor) -> _Packing:
        for known, packing in self._packings:
            if known is batch_sizes:
                return packing
        raise Unsupported("its packed sequence does not come straight from pack_padded_sequence")

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        torch_symbols.expect(lengths.shape[0] == x.shape[1])
        rules = {
            "each length must be greater than 0": lengths > 0,
            "a length is greater than the padded sequence's": lengths <= x.shape[0],
            "the lengths must be sorted in decreasing order": lengths <= _previous(lengths),
        }
        for message, holds in rules.items():
            torch_symbols.assert_when_run(holds.all(), message)
        longest: Any = lengths.max().item()
        torch_symbols.expect(longest >= 1)
        torch_symbols.expect(longest <= x.shape[0])
        mask = torch.arange(x.shape[0], device=lengths.device).unsqueeze(1) < lengths
        batch_sizes = mask.sum(1).narrow(0, 0, longest)
        lengths, mask = lengths.to(x.device), mask.to(x.device)
        rows = mask.flatten().nonzero()[:, 0]
        torch_symbols.expect(rows.shape[0] >= 1)
        self._packings.append((batch_sizes, packing := _Packing(lengths, mask, rows, longest)))
        return packing.packed(x), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: Any
    ) -> tuple[Tensor, Tensor]:
        packing = self._packing(batch_sizes)
        padded = packing.padded(data, fill)
        total = packing.longest if isinstance(total, int) and total <= 0 else total
        torch_symbols.expect(total >= packing.longest)
        # One more step, of padding only, stands for all those beyond the input's.
        padded = torch.cat([padded, padded.new_full((1, *padded.shape[1:]), fill)])
        steps = torch.arange(total, device=data.device).clamp(max=padded.shape[0] - 1)
        padded = padded.index_select(0, steps)
        return padded.transpose(0, 1) if batch_first else padded, packing.lengths.cpu().clone()

    def _packed_layers(
        self,
        kind: str,
        data: Tensor,
        batch_sizes: Tensor,
        hidden: Any,
        weights: Sequence[Tensor],
        has_biases: bool,
        depth: int,
        dropout: float,
        training: bool,
        is_bidirectional: bool,
    ) -> tuple[Tensor, ...]:
        if training and dropout and depth > 1:
            raise Unsupported("it applies dropout to a packed sequence: use evaluation mode")
        packing, directions = self._packing(batch_sizes), 1 + is_bidirectional
        x, count = packing.padded(data), len(weights) // (depth * directions)
        options, finals = (has_biases, 1, 0.0, training, False, False), []
        for layer in range(depth):
            outputs = []
            for direction in range(directions):
                index = layer * directions + direction
                given = packing.reversed(x) if direction else x
                own = list(weights[index * count : (index + 1) * count])
                if kind == "lstm":
                    given, own[0] = _holding_the_cell(given, own[0], packing.mask)
                    start: Any = [state[index : index + 1] for state in hidden]
                else:
                    start = hidden[index : index + 1]
                run = self.form_of(kind, (given, start, own, *options))
                output, _, *cell = run(given, start, own, *options)
                finals.append([packing.last(output), *cell])
                output = output.masked_fill(~packing.mask.unsqueeze(2), 0)
                outputs.append(packing.reversed(output) if direction else output)
            x = torch.cat(outputs, 2)
        return packing.packed(x), *(torch.cat(states) for states in zip(*finals, strict=True))

    def run_layer(self, layer: Any, sequence: PackedSequence, hx: Any = None) -> Any:
        """As the `forward` of torch's layer, which would fix the size of the batch."""
        data, batch_sizes, order, back = sequence
        count = layer.num_layers * (1 + layer.bidirectional)
        batch, kind = self._packing(batch_sizes).mask.shape[1], layer.mode.lower()
        if hx is None:
            h = data.new_zeros(count, batch, layer.proj_size or layer.hidden_size)
            hx = (h, data.new_zeros(count, batch, layer.hidden_size)) if kind == "lstm" else h
        else:
            hx = layer.permute_hidden(hx, order)
        options = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
        weights = [weight for group in layer.all_weights for weight in group]
        data, *last = self._packed_layers(kind, data, batch_sizes, hx, weights, *options)
        final = layer.permute_hidden(tuple(last) if kind == "lstm" else last[0], back)
        return PackedSequence(data, batch_sizes, order, back), final


def _previous(lengths: Tensor) -> Tensor:
    """For each length the one before it, and for the first itself."""
    places = torch.arange(lengths.shape[0], device=lengths.device)
    return lengths.index_select(0, (places - 1).clamp(min=0))


def accept_packed_sequences(model: torch.nn.Module, current: Callable[[], Recurrent]) -> None:
    def forward(layer: Any, input: Any, hx: Any = None) -> Any:
        if isinstance(input, tuple):
            return current().run_layer(layer, PackedSequence(*input), hx)
        return type(layer).forward(layer, input, hx)

    for layer in model.modules():
        if isinstance(layer, torch.nn.RNNBase):
            layer.forward = functools.partial(forward, layer)
