"""Recurrent layers and convolutions over sequences of any length."""

import pytest
import torch
from exported import DYNAMIC, assert_alike, saved_and_loaded
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Plain(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class Packed(Plain):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = self.layer(packed)
        return pad_packed_sequence(output, batch_first=True, padding_value=2.0), last


def test_time_and_batch_are_free():
    model = Plain(nn.GRU(3, 4, 2, batch_first=True, bidirectional=True))
    calls = [(torch.randn(n, steps, 3),) for n, steps in ((2, 5), (3, 9), (1, 1))]
    program, _ = saved_and_loaded(model, calls[0], [{0: DYNAMIC, 1: DYNAMIC}])
    assert_alike(program.module(), model, calls)


@pytest.mark.parametrize(
    "layer, shapes",
    [
        (nn.LSTM(3, 4, bidirectional=True), [{0: DYNAMIC, 1: DYNAMIC}, {0: DYNAMIC}]),
        (nn.GRU(3, 4, 2, bias=False), None),
    ],
)
def test_the_lengths_of_a_packed_sequence_are_inputs(layer, shapes):
    cases = [([7, 3], 7), ([2, 6], 7), ([1, 1], 7), *[([2, 4, 3], 9), ([1], 1)] * bool(shapes)]
    calls = [(torch.randn(len(each), steps, 3), torch.tensor(each)) for each, steps in cases]
    program, _ = saved_and_loaded(model := Packed(layer), calls[0], shapes)
    assert_alike(exported := program.module(), model, calls)
    with pytest.raises(RuntimeError, match="greater than 0"):
        exported(calls[0][0], torch.tensor([3, 0]))


class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.head = nn.Conv1d(1, 4, 8, stride=8), nn.Conv1d(4, 1, 1)
        self.memory = nn.LSTM(4, 4, batch_first=True)

    def forward(self, x):
        return self.head(self.memory(self.frames(x).transpose(1, 2))[0].transpose(1, 2))


def test_an_example_of_one_frame_does_not_fix_the_number_of_frames():
    model, calls = Frames(), [(torch.randn(1, 1, n),) for n in (8, 15, 16, 80)]
    program, _ = saved_and_loaded(model, calls[0], [{2: DYNAMIC}])
    assert_alike(program.module(), model, calls)


class CountsItsFrames(nn.Module):
    def forward(self, x):
        return x + x[::8].squeeze().dim()


def test_sizes_stay_rejected_if_one_frame_makes_a_difference():
    model, calls = CountsItsFrames(), [(torch.randn(n),) for n in (24, 9)]
    program, notes = saved_and_loaded(model, calls[0], [{0: DYNAMIC}])
    assert_alike(exported := program.module(), model, calls)
    with pytest.raises(AssertionError, match="Guard failed"):
        exported(torch.randn(8))
    assert "rejects inputs unless" in notes
