"""A trace gives each submodule a method, and still computes what the model does."""

import threading
import warnings

import pytest
import torch
from models import Convolutional, Recurrent
from support import archive_of, kinds, on_thread, scripted, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


class Made(nn.Module):
    """A module from a function of (self, *inputs), and its attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def first_calls(model, *inputs):
    """The arguments and result of each layer's first call, as eager torch makes it."""
    calls = {}
    hooks = [
        layer.register_forward_hook(
            lambda _, args, result, name=name: calls.setdefault(name, (args, result)) and None
        )
        for name, layer in model.named_modules()
    ]
    model(*inputs)
    for hook in hooks:
        hook.remove()
    return calls


def assert_faithful(model, example, other):
    """Ours at once, and torch's own loader after a save, each beyond the profiling runs."""
    module = ts.trace(model, example)
    for traced in (module, stock("load")(archive_of(module))):
        for _ in range(3):
            assert_close(traced(other), model(other))
    return module


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (Convolutional, lambda n: torch.randn(n, 3, 8, 8)),
        (Recurrent, lambda n: torch.randint(9, (n, 5))),
        (
            lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), nn.Identity()),
            lambda n: torch.randn(n, 3),
        ),
    ],
)
def test_each_layer_is_callable_at_once_and_after_loading(make, draw):
    model = make().eval()
    module = ts.trace(model, draw(2))
    calls = first_calls(model, draw(3))
    assert len(calls) > 2
    for traced in (module.to_torch(), stock("load")(archive_of(module))):
        layers = dict(traced.named_modules())
        for name, (args, result) in calls.items():
            assert_close(layers[name](*args), result)


def test_the_layers_with_a_method_are_those_of_torchs_trace():
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    x = torch.randn(3, 2, 8)
    theirs = ts.load(archive_of(stock("trace")(model, x, check_trace=False)))
    ours = assert_faithful(model, x, torch.randn(5, 1, 8))
    assert {n: m.methods for n, m in ours.named_modules()} == {
        n: m.methods for n, m in theirs.named_modules()
    }
    assert not any(kind.startswith("aten::") for kind in kinds(ours.method("forward").graph))


def test_arguments_and_results_keep_their_names_and_containers():
    class Inner(nn.Module):
        def forward(self, pair, scale, items, *, named, mask=None):
            total = pair[0] * scale + pair[1] + items[0] + named["a"]
            return {"sum": total}, [total * mask], None, 3

    def outer(self, x):
        given = self.inner((x, -x), 2, [x + 1], mask=x > 0, named={"a": x * x})
        return given[0]["sum"] + given[1][0]

    model = Made(outer, inner=Inner())
    inner = assert_faithful(model, torch.randn(3), torch.randn(4))["inner"]
    a, b, c, d, mask = torch.randn(5, 2)
    assert_close(
        inner((a, b), items=[c], named={"a": d}, mask=mask),
        model.inner((a, b), 2, [c], named={"a": d}, mask=mask),
    )


def test_a_tensor_passed_twice_is_one_argument():
    model = Made(lambda self, x: self.minus(x, x) + x, minus=Made(lambda _, a, b: a - 2 * b))
    minus = assert_faithful(model, torch.randn(3), torch.randn(4))["minus"]
    with pytest.raises(TypeError, match="at most 1"):
        minus(torch.ones(1), torch.zeros(1))


def test_an_argument_after_a_skipped_one_is_taken_only_by_name():
    class Affine(nn.Module):
        def forward(self, x, bias=0, gain=1):
            return x * gain + bias

    model, x = Made(lambda self, x: self.affine(x, gain=x + 1), affine=Affine()), torch.randn(2)
    module = assert_faithful(model, -x, x)
    assert_close(module["affine"](x, gain=-x), -x * x)
    assert_close(module.to_python()(x), model(x))
    with pytest.raises(TypeError, match="at most 1 positional"):
        module["affine"](x, x)


def test_a_size_is_converted_in_the_method_that_uses_it():
    def outer(self, x):
        rows = x.size(0)
        return self.flat(self.tanh(x).view(rows, -1), rows)

    model = Made(outer, tanh=nn.Tanh(), flat=Made(lambda _, x, rows: x.reshape(rows, 1, -1)))
    module, x = assert_faithful(model, torch.randn(2, 2), torch.randn(3, 4)), torch.randn(6)
    assert_close(module["tanh"](x), x.tanh())
    assert module["flat"](x, torch.tensor(3)).shape == (3, 1, 2)


def test_only_a_call_that_differs_gets_another_method():
    def outer(self, x):
        for _ in range(3):
            x = self.scaled(self.norm(x), 2.0)
        return self.scaled(x, -0.0) + self.scaled(x, 0.0)

    model = Made(outer, scaled=Made(lambda _, x, factor: x * factor), norm=nn.BatchNorm1d(2))
    module = assert_faithful(model, torch.randn(3, 2), torch.randn(4, 2))
    assert module["scaled"].methods == ["forward", "forward1", "forward2"]
    assert [module["norm"].method(name).signature for name in module["norm"].methods] == [
        "forward(input: Tensor) -> Tensor"
    ]


def stores(self, x):
    self.kept = x.sin()
    return x + 1


def fails(self, x):
    self.kept = x.cos()
    raise LookupError


def catches(self, x):
    try:
        return self.inner(x)
    except LookupError:
        return self.last(self.inner.kept)


def writes_a_constant(self, x):
    self.table[0] = x.sum()
    return x


def sharing(make):
    return make(nn.Linear(2, 2))


TANGLES = {
    "result in an attribute": lambda: Made(
        lambda self, x: self.inner(x) * self.inner.inner.kept,
        inner=Made(lambda self, x: self.inner(x), inner=Made(stores)),
    ),
    "argument in an attribute": lambda: Made(
        lambda self, x: setattr(self.inner, "given", -x) or self.inner(),
        inner=Made(lambda self: self.given * 2),
    ),
    "a sibling is called": lambda: sharing(
        lambda layer: nn.Sequential(layer, Made(lambda self, x: self.all[0](x), all=[layer]))
    ),
    "one layer under two parents": lambda: sharing(
        lambda layer: nn.Sequential(nn.Sequential(layer), nn.Sequential(nn.Tanh(), layer))
    ),
    "recursion": lambda: nn.Sequential(Made(lambda s, x, n=2: s(x * 2, n - 1) + 1 if n else x)),
    "a caught error": lambda: nn.Sequential(Made(catches, inner=Made(fails), last=nn.Tanh())),
    "an argument changed in place": lambda: Made(
        lambda self, x: [self.inner(y := x + 1), y * 3][1],
        inner=Made(lambda _, y: [y.mul_(2), None][1]),
    ),
    "a layer made on the way": lambda: nn.Sequential(Made(lambda _, x: nn.Tanh()(x))),
    "names that an archive reserves": lambda: nn.Sequential(
        Made(
            lambda self, x: self.range(**{"torch": x, "in": -x, "a-b": x * 2}),
            range=Made(lambda _, **given: given["torch"] * given["in"] + given["a-b"]),
        )
    ),
}


@pytest.mark.parametrize("name", TANGLES)
def test_values_that_cross_calls(name):
    assert_faithful(TANGLES[name](), torch.randn(3, 2), torch.randn(4, 2))


def test_a_constant_that_another_layer_writes():
    table = torch.zeros(2)
    reads = Made(lambda self, x: x + self.table * 2, table=table)
    model = nn.Sequential(Made(writes_a_constant, table=table), reads)
    module = ts.trace(model, torch.randn(2))
    for x in torch.randn(4, 2):
        assert_close(module(x), model(x))


def test_an_argument_that_a_layer_only_converts_is_not_returned():
    model = Made(lambda self, x: self.inner(x) + x, inner=Made(lambda _, x: x.float().sin()))
    module, x = ts.trace(model, torch.randn(3)), torch.randn(3, dtype=torch.float64)
    assert_close(module["inner"](x), model.inner(x))
    assert_close(module(x), model(x))


def test_a_result_that_no_operator_made_is_still_refused_as_an_output():
    model = nn.Sequential(Made(lambda self, _: self.table, table=torch.ones(2)))
    with pytest.raises(ts.TraceError, match="never saw"):
        ts.trace(model, torch.ones(2))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(2, 2), 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) if bool(x.sum() > 0) else -x

    @torch.jit.export
    def twice(self, x):
        return self.linear(self.linear(x))


@pytest.mark.parametrize("compile", [stock("script"), lambda gate: scripted(gate).to_torch()])
def test_a_compiled_layer_keeps_its_branches_state_and_methods(compile):
    gate = compile(Gate())
    block = Made(lambda self, x: self.gate(x) + self.gate.twice(x), gate=gate)
    model = nn.Sequential(block, nn.Linear(2, 1))
    module = assert_faithful(model, torch.ones(1, 2), -torch.ones(3, 2))
    assert module["0.gate.calls"] == gate.calls == 10
    assert module["0.gate.linear.weight"].torch() is gate.linear.weight
    assert kinds(module["0"].method("forward").graph).count("prim::CallMethod") == 2
    assert_close(module.to_python()(torch.ones(2, 2)), model(torch.ones(2, 2)))


def test_a_quantized_model():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 3)))
    assert_faithful(model, torch.randn(3, 2), torch.randn(4, 2))


def test_a_session_shows_a_flat_graph_and_survives_edits():
    model, x = nn.Sequential(nn.Tanh(), nn.Sigmoid()), torch.randn(3)
    with ts.TracingSession(model) as session:
        given = session.input(x)
        model[0](given)
        session.graph.nodes[-1].destroy()
        with session.paused():
            model[0](x)
        session.output(model[1](given))
    assert kinds(session.graph) == ["aten::sigmoid"]
    assert (session.module["0"].methods, session.module["1"].methods) == ([], ["forward"])
    assert_close(session.module(-x), (-x).sigmoid())


def test_other_threads_and_later_calls_are_left_alone():
    seen = []

    def look(self, x):
        seen.append(on_thread(lambda: (self._compiled_call_impl, self.inner(torch.zeros(1)))))
        return self.inner(x)

    ts.trace(Made(look, inner=nn.Sigmoid()), torch.ones(1))
    assert seen == [(None, 0.5)] and vars(nn.Module)["_compiled_call_impl"] is None


def test_two_threads_trace_one_model():
    both, modules = threading.Barrier(2, timeout=60), []
    model = nn.Sequential(Made(lambda _, x: [both.wait(), x.sin()][1]), nn.Tanh())
    threads = [
        threading.Thread(target=lambda: modules.append(ts.trace(model, torch.ones(1))))
        for _ in range(2)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert [module["1"].methods for module in modules] == [["forward"]] * 2


@pytest.mark.parametrize("strict", [True, False])
def test_extra_keys_of_a_dict_input(strict):
    a = torch.ones(1)
    example = ((a, {"x": a + 1, "y": a + 2}),)
    module = ts.trace(lambda pair: sum(pair[1].values()), example, strict=strict)
    for traced in (module, ts.load(archive_of(module)), module.to_python()):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert traced((a, {"y": a, "x": a})) == 2
        refuses = pytest.raises((ts.TorchError, ValueError), match="extra keys.*'x', 'y'")
        with refuses if strict else pytest.warns(UserWarning, match="extra keys.*'x', 'y'"):
            traced((a, {"x": a, "y": a, "z": a}))
    assert module.export(example).module()((a, {"x": a, "y": a})) == 2


FLAG, FIRST = torch.tensor(True), torch.zeros(1, dtype=torch.long)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_bools_as_numbers(dtype):
    def function(x):
        return (
            *(x * True, False * x, x + True, x / True, x[1] * True, x * FLAG, x + FLAG, x / FLAG),
            *(torch.where(x > 0, True, False), x.scatter(0, FIRST, True), x == True),  # noqa: E712
            *(torch.scalar_tensor(True) * x, x.masked_fill(x > 0, False)),
            x.add(x, alpha=True if dtype == torch.bool else 1),
        )

    assert_faithful(function, torch.tensor([0, 1]).to(dtype), torch.tensor([1, 0, 3]).to(dtype))
