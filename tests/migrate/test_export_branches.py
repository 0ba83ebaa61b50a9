"""Branches and checks that a tensor's values decide."""

import io

import pytest
import torch
from support import scripted
from torch import Tensor, nn
from torch.testing import assert_close

import torchshim as ts
from torchshim.migrate.export import chains
from torchshim.migrate.export.run import Run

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


class NegatesItsArgument(nn.Module):
    def forward(self, x):
        if x.sum() < 0:
            x.neg_()
        return x + 1


class WritesThroughViews(nn.Module):
    def forward(self, x):
        y, count = x * 2, torch.tensor(0.0)
        row, column = y[0], y[:, 1]
        if x.sum() < 0:
            row += 1
            count += 1
            if x.sum() < -9:
                row[2] = 7
        else:
            column.mul_(3)
            count += 2
        return y + 10 if count > 1 else y - count


class WritesToItsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.weight, self.norm = nn.Parameter(torch.ones(4)), nn.BatchNorm1d(4)

    def forward(self, x):
        if x.sum() > 0:
            self.total += x.sum(0)
            self.weight.data.mul_(2)
            x = self.norm(x)
        else:
            self.total[1:].zero_()
        return x * self.total + self.norm.running_mean + self.weight


class WritesToWhatOnlyOneNameReaches(nn.Module):
    def forward(self, x):
        y = x * 2
        if x.sum() < 0:
            y = y + 1
        return y.relu_()


@pytest.mark.parametrize(
    "cls",
    [NegatesItsArgument, WritesThroughViews, WritesToItsState, WritesToWhatOnlyOneNameReaches],
)
def test_a_write_in_place_happens_only_on_its_own_side(cls):
    program, model = reloaded(scripted(cls()).export(INPUTS[0])), cls()
    exported = program.run_decompositions({}).module()
    for x in INPUTS * 2:
        ours, theirs = x.clone(), x.clone()
        with torch.no_grad():
            assert_close((exported(ours), ours), (model(theirs), theirs))


class ReadsAnotherView(nn.Module):
    def forward(self, x):
        row = x[0]
        if x.sum() < 0:
            row.neg_()
            x = x * 2
        return x


class ChangesAShape(nn.Module):
    def forward(self, x):
        if x.sum() < 0:
            x.t_()
        return x


class ReadsAnAliasFromTwoBranchesBack(nn.Module):
    def forward(self, x):
        first = x * 2
        second = first if x.sum() < 0 else x * 3
        third = second if x.sum() < -1 else x * 4
        third += 1
        return first * 1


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


@pytest.mark.parametrize(
    "cls, message",
    [
        (ReadsAnotherView, r"if x.sum\(\) < 0: .* another view"),
        (ChangesAShape, r"if x.sum\(\) < 0: .* shape in place"),
        (ReadsAnAliasFromTwoBranchesBack, "third = second if .* later changed in place"),
        (Appends, r"if x.sum\(\) < 0: .* in place"),
        (ChangesAnAliasLater, "y = x if .* later changed in place"),
        (MayGiveNone, r"if x.sum\(\) < 0: .* two tensors or two numbers"),
    ],
)
def test_what_a_cond_cannot_do_is_refused_though_the_example_takes_the_other_side(cls, message):
    with pytest.raises(ts.TorchError, match=message):
        scripted(cls()).export(INPUTS[0])


def compiled(source):
    function = torch.jit.CompilationUnit(source).f
    return function, ts.load(io.BytesIO(function.save_to_buffer()))


def early_returns(count, condition="x.sum() > {}"):
    step = "  x, n = x + 1, x.size(0)\n  if {}:\n    return x.view(n, -1) * {}\n"
    steps = (step.format(condition.format(2 * count), index) for index in range(count))
    return f"def f(x):\n{''.join(steps)}  return -x\n"


def nested(depth):
    opened = [f"{' ' * n} x = x + 1\n{' ' * n} if x.sum() > {n}:\n" for n in range(depth)]
    closed = [f"{' ' * n} x = x * 0.5\n" for n in range(depth, -1, -1)]
    return f"def f(x):\n{''.join(opened + closed)} return x\n"


def test_a_long_chain_of_early_returns_stays_shallow(monkeypatch):
    monkeypatch.setattr(chains, "LONGEST", 2)
    monkeypatch.setattr(chains, "LINKS", 2)
    original, module = compiled(early_returns(6))
    program = module.export(torch.ones(2, 1), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert max(name.count("_graph_") for name, _ in program.graph_module.named_modules()) <= 4
    exported = reloaded(program).module()
    for start in range(-2, 8):
        assert_close(exported(x := torch.full((2, 1), float(start))), original(x))
    assert_close(exported(x[:1] + 10), original(x[:1] + 10))


def test_each_side_is_run_once(monkeypatch):
    branches, branch = [], Run.branch
    monkeypatch.setattr(Run, "branch", lambda *args: branches.append(0) or branch(*args))
    compiled(nested(5))[1].export(torch.ones(2))
    assert len(branches) == 5


def test_a_chain_just_under_the_limit_exports():
    original, module = compiled(early_returns(148, "x.size(1) > {}"))
    assert_close(reloaded(module.export(INPUTS[0])).module()(INPUTS[1]), original(INPUTS[1]))


@pytest.mark.parametrize("depth", [21, 90])
def test_deep_nesting_is_refused_with_its_reason(depth):
    with pytest.raises(ts.TorchError, match="nested (over 20 deep|too deeply)"):
        compiled(nested(depth))[1].export(torch.ones(2))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = torch.zeros(1), torch.ones(1), torch.full((1,), 2.0)


class Aliases(Stateful):
    def forward(self, x):
        self.b.add_(1)
        if x.sum() < 0:
            self.a = self.b
        return self.a * 1


class AliasesAViewTwoBranchesDeep(Stateful):
    def forward(self, x):
        self.b.data.add_(1)
        if x.sum() < 0:
            self.a = self.b[:] if x.sum() < -1 else self.a * 2
        return self.a * 1


class AliasesACallEarlier(Stateful):
    def forward(self, x):
        self.c.add_(1)
        result = self.a * 1
        self.c = self.b if x.sum() < 0 else self.c * 1
        self.b = self.a if x.sum() < -1 else self.b * 1
        return result


class GivesTwoTheSame(Stateful):
    def forward(self, x):
        self.a.add_(1)
        if x.sum() < 0:
            self.a = self.b = self.c * 2
        return self.b * 1


@pytest.mark.parametrize(
    "cls", [Aliases, AliasesAViewTwoBranchesDeep, AliasesACallEarlier, GivesTwoTheSame]
)
def test_attributes_that_may_become_one_tensor_and_change_in_place_are_refused(cls):
    with pytest.raises(ts.TorchError, match=r"branches\.py:\d+.* each its own copy"):
        scripted(cls()).export(torch.ones(1))


class Swaps(Stateful):
    def forward(self, x):
        self.a.add_(x)
        if x.sum() < 0:
            self.a, self.b = self.b, self.a
        return self.a + 10 * self.b


class SharesButNeverWrites(Stateful):
    def forward(self, x):
        self.c.add_(1)
        self.b = self.b + self.c
        if x.sum() < 0:
            self.a = self.b
        return self.a * 1


@pytest.mark.parametrize("cls", [Swaps, SharesButNeverWrites])
def test_attributes_whose_sharing_never_shows_are_exported(cls):
    exported, model = scripted(cls()).export(torch.ones(1)).module(), cls()
    for value in (1.0, -1.0, 2.0, 3.0, -2.0, -1.0, 1.0):
        assert_close(exported(x := torch.tensor([value])), model(x))
