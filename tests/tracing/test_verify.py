import copy
import random

import numpy as np
import pytest
import torch
from models import Convolutional, Recurrent
from support import line_of, on_thread, reloaded
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def branch(x):
    y = x + 1
    if x.sum() > 0:  # culprit
        return y * 2
    return y * 3


def rare_branch(x):
    if x.max() > 100:  # culprit
        x = x.clamp(max=100)
    return x + 1


def item(x):
    largest = x.max().item()  # culprit
    return x / largest


def to_list(x):
    return x + sum(x[0].tolist())  # culprit


def length(x):
    return x.sum(0) / len(x)  # culprit


def int_of_shape(x):
    return x.reshape(int(x.shape[0]), -1)  # culprit


def loop(x):
    total = x[0] * 0
    for row in range(x.size(0)):  # culprit
        total = total + x[row]
    return total


def numel(x):
    return x.sum() / x.shape.numel()  # culprit


def rank(x):
    return x.sum(x.dim() - 1)  # culprit


def dtype(x):
    return x + torch.ones(1, dtype=x.dtype)  # culprit


def through_numpy(x):
    return torch.from_numpy(np.tanh(x.numpy())) + x  # culprit


def other_thread(x):
    return x + on_thread(lambda: x * 2)  # culprit


UNFAITHFUL = [branch, rare_branch, item, to_list, length, int_of_shape, loop, numel, rank, dtype]
UNFAITHFUL += [through_numpy, other_thread]


@pytest.mark.parametrize("function", UNFAITHFUL)
def test_finds_what_a_trace_gets_wrong(function):
    x = torch.randn(3, 4)
    module = reloaded(ts.trace(function, x))
    vary = {rank: ["ranks"], dtype: ["dtypes"]}.get(function, ["values", "sizes"])
    (finding,) = ts.verify(module, function, x, vary=vary)
    assert finding.kind in ("output_differs", "trace_fails")
    assert "float" in finding.message and len(finding.message) < 300
    assert (finding.file, finding.line) == (__file__, line_of(function, "# culprit"))
    if function in (rank, dtype):
        assert ts.verify(module, function, x) == []


def test_a_branch_is_reported_even_where_the_outputs_agree():
    def function(x):
        return x + x if x.sum() > 0 else x * 2

    x = torch.ones(2)
    assert [f.kind for f in ts.verify(ts.trace(function, x), function, x)] == ["graph_differs"]


def test_state_that_the_trace_does_not_carry_over():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model, x = Counting(), torch.ones(2)
    module = ts.trace(model, x)
    model.calls = 0
    assert "second time" in ts.verify(module, model, x)[0].message and model.calls == 0


@pytest.mark.parametrize(
    "layer", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.LSTM(4, 4, 2, dropout=0.5)]
)
def test_training_mode_is_seen_in_the_graph(layer):
    x = torch.randn(3, 4)
    assert [f.kind for f in ts.verify(ts.trace(layer.train(), x), layer, x)] == ["training_mode"]
    assert ts.verify(ts.trace(layer.eval(), x), layer, x) == []


FAITHFUL = {
    "shape arithmetic": lambda x: x.reshape(x.shape[0] * x.shape[1]) / x.shape[0] + x.shape[1] // 2,
    "returned size": lambda x: (x + 1, x.shape[0]),
    "where": lambda x: torch.where(x > 0, x, x * 0.1),
    "in place": lambda x: x.mul_(2).add_(1),
    "NaN": lambda x: x.log() / (x - x),
    "noise": lambda x: x + torch.randn_like(x),
    "tuple": lambda x: x.sort(1),
    "fixed width": nn.Linear(4, 2),
    "no dropout": nn.Dropout(0.0),
    "batch statistics": nn.BatchNorm1d(4, track_running_stats=False),
    "attention": nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
}


@pytest.mark.parametrize("name", FAITHFUL)
def test_reports_nothing_for_faithful_code(name):
    x = torch.randn(3, 4)
    assert ts.verify(ts.trace(FAITHFUL[name], x), FAITHFUL[name], x) == []


def test_token_ids_stay_valid_and_the_seed_fixes_the_inputs():
    model, ids, seen = Recurrent(), torch.tensor([[2, 5, 7], [3, 3, 4]]), []
    module = ts.trace(model, (), {"ids": ids})
    model.embed.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    runs = []
    for seed in (0, 0, 1):
        assert ts.verify(module, model, (), {"ids": ids}, seed=seed) == []
        runs.append(torch.cat([tensor.flatten() for tensor in seen]).tolist())
        seen.clear()
    assert runs[0] == runs[1] != runs[2] and set(runs[0]) == set(range(2, 8))


def test_nothing_is_left_changed():
    model, x = (
        nn.Sequential(nn.Dropout(0.5, inplace=True), Convolutional()),
        torch.randn(2, 3, 8, 8),
    )
    module = ts.trace(model, x.clone())
    state, example = copy.deepcopy(model.state_dict()), x.clone()
    generators = torch.get_rng_state(), np.random.get_state()[1].tolist(), random.getstate()
    with pytest.warns(UserWarning, match="no other dtypes"):
        findings = ts.verify(module, model, x, vary=("values", "sizes", "dtypes", "ranks"))
    assert {finding.kind for finding in findings} == {"training_mode"}
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (
        torch.equal(x, example)
        and model.training
        and torch.equal(torch.get_rng_state(), generators[0])
    )
    assert (np.random.get_state()[1].tolist(), random.getstate()) == generators[1:]


def test_bad_arguments():
    model, x = nn.Linear(2, 2), torch.ones(2)
    module = ts.trace(model, x)
    with pytest.raises(ValueError, match="choose from"):
        ts.verify(module, model, x, vary=["shapes"])
    with pytest.raises(TypeError):
        ts.verify(model, model, x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ts.verify(module, model, torch.ones(3))
    assert "the example" in ts.verify(module, nn.Linear(2, 2), x)[0].message


def only_probabilities(x):
    if not torch.allclose(x.sum(-1), torch.ones(())):
        raise ValueError("rows must add up to one")
    return x * x.max().item()


def test_what_could_not_be_checked_is_never_silence():
    x = torch.tensor([[0.25, 0.75]])
    (finding,) = ts.verify(ts.trace(only_probabilities, x), only_probabilities, x, vary="values")
    assert finding.kind == "unchecked" and "rows must add up to one" in finding.message

    layer, empty = nn.Linear(2, 2), torch.ones(0, 2)
    for function, example, vary, cause in [
        (layer, x[0], "sizes", "no other sizes were checked: the original rejected"),
        (layer, empty, "values", "no values"),
        (torch.sum, empty, "values", "none could be made"),
        (torch.neg, torch.ones(2, dtype=torch.cfloat), "dtypes", "none could be made"),
        (lambda x: x * torch.nan, x, "values", "all NaN"),
        (lambda x: x * torch.nan, x, (), "all NaN"),
        (lambda: x * torch.nan, (), "values", "all NaN"),
        (lambda x: x.cfloat() * torch.nan, x, "values", "all NaN"),
        (torch.neg, x.to("meta"), "values", "no values"),
        (lambda x: x.to_dense(), x.to_sparse(), "values", "sparse"),
    ]:
        (finding,) = ts.verify(ts.trace(function, example), function, example, vary=vary)
        assert finding.kind == "unchecked" and cause in finding.message


def test_a_size_that_the_original_fixes_is_a_warning():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with pytest.warns(UserWarning, match="no other sizes were checked") as caught:
        assert ts.verify(ts.trace(layer, x), layer, x) == []
    assert caught[0].filename == __file__


def test_an_output_or_input_that_was_never_exercised_is_a_warning():
    x = torch.ones(2)
    for function, example, gap in [
        (lambda x: (x + 1, x[x > 1e9]), x, r"output\[1\] had no values"),
        (lambda s, x: s.to_dense().sum() + x, (x.to_sparse(), x), "input was never changed"),
    ]:
        with pytest.warns(UserWarning, match=gap):
            assert ts.verify(ts.trace(function, example), function, example) == []


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "uint16", "uint64", "bool"])
def test_inputs_of_a_dtype_with_few_operators(dtype):
    def faithful(x):
        return x.float() + 1

    def unfaithful(x):
        return x.float() + x.float().sum().item()

    x = torch.tensor([0.0, 1, 1]).to(getattr(torch, dtype))
    assert ts.verify(ts.trace(faithful, x), faithful, x) == []
    assert ts.verify(ts.trace(unfaithful, x), unfaithful, x)[0].kind == "output_differs"


def test_a_model_with_a_generator_of_its_own():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.source = torch.Generator().manual_seed(1)

        def forward(self, x):
            return x + torch.randn(x.shape, generator=self.source)

    model, x = Noisy(), torch.ones(3)
    module = ts.trace(model, x)
    state = model.source.get_state()
    assert ts.verify(module, model, x) == []
    assert torch.equal(model.source.get_state(), state)
    assert "Generator(cpu)" in module.method("forward").graph.to_dot()


def test_a_trace_that_disagrees_with_itself_is_not_blamed():
    class Noise(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + source.random())

    source, x = random.Random(0), torch.ones(2)
    findings = ts.verify(ts.trace(Noise.apply, x), Noise.apply, x)
    assert [finding.kind for finding in findings] == ["unchecked"]
