"""Branches and checks that a tensor's values decide."""

import io

import pytest
import torch
from support import scripted
from torch import Tensor, nn
from torch.testing import assert_close

import torchshim as ts

INPUTS = [torch.linspace(-1, 1, 8).view(2, 4) + shift for shift in (0.5, -0.5, 3.0, -3.0)]


def reloaded(program):
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    return torch.export.load(saved)


def conds_in(program):
    return [node for node in program.graph.nodes if node.target is torch.ops.higher_order.cond]


class EarlyReturns(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            if x.min() > 1:
                return x
            x = x * 2
        return x - x.size(0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def other(self, x):
        return self.second(x).relu_()

    def forward(self, x):
        for _ in range(2):
            x = self.first(x) if x.mean() > 0 else self.other(x)
        return x


class Numbers(nn.Module):
    def forward(self, x):
        scale, count, peak, is_high = 1.0, x.size(0), float(x.max()), bool(x.min() > 5)
        if peak > 2 and not is_high:
            scale, count, x = 0.5, 7, x / peak
        elif int(x.sum()) < -9:
            x = x + torch.tensor([1.0, 2.0, 3.0, 4.0])
        return x * scale + count


class Selection(nn.Module):
    def forward(self, x):
        kept = x[x > 0]
        if kept.numel() == 0:
            return {"sum": x.sum(), "x": x}
        return {"sum": kept.sum(), "x": x.t().contiguous().t()}


class Peaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        before = self.peak
        if x.max() > self.peak:
            self.peak = x.max()
        return x * before


@pytest.mark.parametrize("cls", [EarlyReturns, Experts, Numbers, Selection, Peaks])
def test_a_branch_on_a_tensor_becomes_a_cond(cls):
    torch.manual_seed(0)
    model = cls()
    program = scripted(model).export(INPUTS[0], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert conds_in(program)
    exported = reloaded(program).module()
    for x in [*INPUTS, INPUTS[0].repeat(3, 1)]:
        assert_close(exported(x), model(x))


def test_gradients_pass_through_a_cond_which_takes_only_what_it_reads():
    torch.manual_seed(0)
    model = Experts()
    program = scripted(model).export(INPUTS[0])
    assert [len(node.args[3]) for node in conds_in(program)] == [5, 5]
    exported = program.module()
    for each in (exported, model):
        each(INPUTS[2]).sum().backward()
    assert_close(exported.first.weight.grad, model.first.weight.grad)


class Guarded(nn.Module):
    def forward(self, x):
        assert x.dim() == 2, "need a matrix"
        if torch.isnan(x).any():
            raise ValueError("NaN in input")
        assert int(x.max()) < 100, "too large"
        if x.sum() < 0:  # noqa: SIM102
            if x.min() < -100:
                raise ValueError("too small")
        return x * 2


def test_checks_become_runtime_asserts():
    program = reloaded(scripted(Guarded()).export(INPUTS[0]))
    for exported in (program.module(), program.run_decompositions({}).module()):
        assert_close(exported(INPUTS[3]), INPUTS[3] * 2)
        for value, message in [(torch.nan, "NaN in input"), (200, "too large"), (-200, "small")]:
            with pytest.raises(RuntimeError, match=message):
                exported(torch.full((2, 4), float(value)))


class ChangesInPlace(nn.Module):
    def forward(self, x):
        if x.sum() < 0:
            x.neg_()
        return x


class Appends(nn.Module):
    def forward(self, x):
        parts = [x]
        if x.sum() < 0:
            parts.append(x)
        return torch.cat(parts)


class ChangesAnAliasLater(nn.Module):
    def forward(self, x):
        y = x if x.sum() < 0 else x * 2
        y += 1
        return x + y


class MayGiveNone(nn.Module):
    def forward(self, x) -> Tensor | None:
        if x.sum() < 0:
            return None
        return x


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.negatives = 0

    def forward(self, x):
        if x.sum() < 0:
            self.negatives += 1
        return x + self.negatives


@pytest.mark.parametrize(
    "cls, message",
    [
        (ChangesInPlace, r"if x.sum\(\) < 0: .* in place"),
        (Appends, r"if x.sum\(\) < 0: .* in place"),
        (ChangesAnAliasLater, "y = x if .* later changed in place"),
        (MayGiveNone, r"if x.sum\(\) < 0: .* two tensors or two numbers"),
        (Counts, r"self.negatives \+= 1: the model sets 'negatives'"),
    ],
)
def test_what_a_cond_cannot_do_is_refused_though_the_example_takes_the_other_side(cls, message):
    with pytest.raises(ts.TorchError, match=message):
        scripted(cls()).export(INPUTS[0])
