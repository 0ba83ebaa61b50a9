"""State that is no buffer of one shape, beside the eager model from its very first call."""

import copy
import io

import pytest
import torch
from exported import DYNAMIC, assert_alike, saved_and_loaded
from support import scripted
from torch import Tensor, nn

import torchshim as ts


def batches(*sizes):
    torch.manual_seed(0)
    return [(torch.randn(n, 4),) for n in sizes]


class Counters(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.negatives, self.gain, self.is_odd = 0, 0, 0.5, False

    def forward(self, x):
        self.steps += 1
        self.gain *= 1.5
        self.is_odd = not self.is_odd
        if x.sum() < 0:
            self.negatives += 1
        return (x if self.is_odd else -x) * self.gain / self.steps + self.negatives


class Window(nn.Module):
    rows: list[Tensor]

    def __init__(self):
        super().__init__()
        self.rows = []

    def forward(self, x):
        self.rows.append(x.sum(0))
        if len(self.rows) > 3:
            self.rows.pop(0)
        return torch.cat(self.rows), self.rows[-1] + torch.stack(self.rows, dim=1).mean(1)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.zeros(0, 4)

    def forward(self, x):
        self.keys = torch.cat([self.keys, x])
        return (x @ self.keys.t()).softmax(-1) @ self.keys


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(0)

    def forward(self, x):
        if self.mean.numel() == 0:
            self.mean = x.mean(0)
        else:
            self.mean.mul_(0.9).add_(x.mean(0))
        return x - self.mean


class Restarts(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.batch = torch.zeros(0), 0

    def forward(self, x):
        if self.batch != x.size(0):
            self.total = torch.zeros_like(x)
        self.total, self.batch = self.total + x, x.size(0)
        return self.total


@pytest.mark.parametrize("cls", [Counters, Window, Cache, Smoothing, Restarts])
def test_it_matches_from_the_first_call(cls):
    calls = batches(2, 2, 3, 1, 1, 5, 2, 2)
    program, _ = saved_and_loaded(cls(), calls[0], [{0: DYNAMIC}])
    assert_alike(program.module(), cls(), calls)


@pytest.mark.isolated
def test_a_loaded_flag_is_not_one_of_pythons_shared_bytes():
    (call,) = batches(2)
    program, _ = saved_and_loaded(Counters(), call)
    program.module()(*call)
    assert io.BytesIO(bytes(2)).read(1)[0] == 0


class Lazy(nn.Module):
    hidden: tuple[Tensor, Tensor] | None

    def __init__(self):
        super().__init__()
        self.hidden, self.cell = None, nn.LSTMCell(4, 3)

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden = hidden
        return hidden[0]


def test_state_that_takes_the_first_batch_size_rejects_another():
    model = Lazy()
    program, notes = saved_and_loaded(model, *batches(2), [{0: torch.export.Dim("n", max=8)}])
    assert_alike(exported := program.module(), copy.deepcopy(model), batches(5, 5, 5))
    with pytest.raises(RuntimeError, match="not as in the call before"):
        exported(*batches(2)[0])
    assert "not as in the call before" in notes and program.state_dict["hidden_0"].shape == (8, 3)


def test_a_full_buffer_rejects_the_call(monkeypatch):
    monkeypatch.setattr("torchshim.migrate.export.state_cells._SMALL", 0)
    monkeypatch.setattr("torchshim.migrate.export.state_cells._USUAL", 10)
    program, notes = saved_and_loaded(Cache(), *batches(1))
    limit = len(program.state_dict["keys"])
    assert_alike(exported := program.module(), Cache(), batches(*[1] * limit))
    with pytest.raises(RuntimeError, match=f"'keys' longer than {limit}"):
        exported(*batches(1)[0])
    assert f"'keys' longer than {limit}" in notes


class WarnsOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.has_warned, self.has_run = False, False

    def forward(self, x):
        if not self.has_warned:
            print("the first call")
            self.has_warned = True
        if not self.has_run:
            self.has_run = True
        return x + 1 if self.has_run else x


def test_a_flag_that_only_a_warning_reads_is_no_state():
    program, _ = saved_and_loaded(WarnsOnce(), *batches(2))
    assert_alike(program.module(), WarnsOnce(), batches(2, 2))
    assert not any("warned" in name for name in program.state_dict)


class AppendsItsTotal(Window):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.sum(0)
        self.rows.append(self.total)
        return torch.stack(self.rows).sum(0)


class SetsUpOneTensorTwice(Smoothing):
    def __init__(self):
        super().__init__()
        self.other = torch.zeros(0)

    def forward(self, x):
        if self.mean.numel() == 0:
            self.mean = self.other = x.mean(0)
        elif x.sum() < -100:
            self.mean.add_(1)
        return x + self.other


class GivesNothingAtFirst(Smoothing):
    def forward(self, x) -> Tensor | None:
        before, self.mean = self.mean, x.mean(0)
        return before if before.numel() > 0 else None


class LoopsOverItsList(Window):
    def forward(self, x):
        self.rows.append(x.sum(0))
        for row in self.rows:
            x = x + row
        return x


@pytest.mark.parametrize(
    "cls, message",
    [
        (AppendsItsTotal, r"self.rows.append.* its own copy"),
        (SetsUpOneTensorTwice, r"self.mean = self.other.* its own copy"),
        (GivesNothingAtFirst, "the first call.* --warm-up"),
        (LoopsOverItsList, r"for row in self.rows.* come from .*self.rows.append"),
    ],
)
def test_what_buffers_cannot_do_is_refused(cls, message):
    with pytest.raises(ts.TorchError, match=message):
        scripted(cls()).export(*batches(2))


class SetsData(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        before, y = self.total.data, x * 2
        self.total.data = self.total + x.data.sum(0)
        self.weight.data = self.weight * 2
        y.data[0] += 1
        y.data = y[:1]
        return self.total * self.weight + before, y


@pytest.mark.filterwarnings("ignore")
def test_data_is_read_written_and_set():
    model, calls = SetsData(), batches(2, 2, 2)
    module = ts.trace(model, calls[0])
    assert_alike(module.export(calls[0]).module(), copy.deepcopy(model), calls)
