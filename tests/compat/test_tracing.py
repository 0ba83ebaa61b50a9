"""`trace`, `trace_module` and `freeze`, beside torch's own."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Convolutional
from support import archive_of, kinds, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim import compat

OFFSET = 0.5


def through_torchs_loader(model):
    file = io.BytesIO()
    compat.save(model, file)
    file.seek(0)
    return stock("load")(file)


def test_trace_by_keyword_and_its_check():
    model, x = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    traced, script = compat.trace(model, example_kwarg_inputs={"image": x}), stock("script")(model)
    assert compat.trace(traced, x) is traced and compat.trace(script, x) is script
    for saved in (traced, script):
        assert_close(through_torchs_loader(saved)(x), model(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("function", [lambda x: x * len(x), lambda x: x if x.sum() < 3 else -x])
def test_a_trace_that_fails_its_check_is_refused_as_torch_refuses_it(function):
    options = {"example_inputs": torch.ones(2), "check_inputs": [(torch.ones(3),)]}
    with pytest.raises(torch.jit.TracingCheckError):
        stock("trace")(function, **options)
    with pytest.raises(ts.TraceError, match=r"does not match the original for float32\[3\]"):
        compat.trace(function, **options)
    compat.trace(function, **options, check_trace=False)


def test_a_trace_that_would_not_repeat_a_seed_is_refused():
    def function(x):
        torch.manual_seed(0)
        return x + torch.rand(2)

    with pytest.raises(ts.TraceError, match="seeds torch's generator"):
        compat.trace(function, torch.ones(2))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_a_shared_buffer_only_makes_the_check_warn():
    x, model = torch.ones(2), Counting()
    with pytest.warns(torch.jit.TracerWarning, match="does not match") as caught:
        traced = compat.trace(model, x)
    assert caught[-1].filename == __file__
    eager = copy.deepcopy(model)
    assert_close(traced(x), eager(x))


def doubled(x):
    return x * 2


def test_the_tools_take_what_torch_compiled(tmp_path):
    model, x = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    for original in (model, doubled):
        compiled = stock("script")(original)
        assert ts.verify(compiled, original, x, vary="values") == []
        assert ts.verify(compiled, torch.neg, x, vary=())[0].kind == "output_differs"
        assert_close(through_torchs_loader(compiled)(x), original(x))
        ts.decompile(compiled, tmp_path / "out", example_inputs=x, overwrite=True)


class Normalizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.clamp_(-1, 1)
        return self.linear(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_check_runs_without_gradients(mode):
    model, x = Normalizing(), torch.randn(3, 2)
    with mode():
        ours, theirs = compat.trace(model, x), stock("trace")(model, x)
    with torch.no_grad():
        assert_close(ours(-x), theirs(-x))
        assert not ours(x).requires_grad


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(nn.Linear(4, 2)), nn.Linear(2, 4)

    def forward(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self.encoder(x).tanh()

    def decode(self, code):
        return self.decoder(code)


def test_trace_module():
    model, x, code = Coder(), torch.randn(3, 4), torch.randn(3, 2)
    inputs = {"encode": x, "forward": x, "decode": (code,)}
    ours, theirs = compat.trace_module(model, inputs), stock("trace_module")(model, inputs)
    for traced in (ours, through_torchs_loader(ours)):
        for name, other in [("forward", -x), ("encode", -x), ("decode", -code)]:
            assert_close(getattr(traced, name)(other), getattr(theirs, name)(other))
    assert ours.decoder.weight is model.decoder.weight
    by_name = compat.trace_module(model, {"decode": {"code": code}}, example_inputs_is_kwarg=True)
    assert_close(by_name.decode(code=-code), model.decode(-code))
    model.decode = lambda code: code * int(code.size(0))
    with pytest.warns(torch.jit.TracerWarning), pytest.raises(ts.TraceError, match="of decode"):
        compat.trace_module(model, {"decode": code}, check_inputs=[{"decode": code[:1]}])


class Exporting(Coder):
    def __init__(self):
        super().__init__()
        self.labels, self.count = ["a", "b"], 0

    @torch.jit.export
    def score(self, x: torch.Tensor, sharp: bool = False) -> torch.Tensor:
        """Branches, and calls a helper and a layer by its index."""
        code = self.encode(x) + self.encoder[0](x) * OFFSET
        if sharp or bool(x.sum() > 0):
            return F.softmax(code / math.sqrt(2.0), dim=-1)
        return torch.relu(code)

    @torch.jit.export
    def next_label(self, step):
        # type: (int) -> str
        self.count += step
        return self.labels[self.count % 2]


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_exported_methods_are_compiled_and_saved(wrap, monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", 0.25)
    model, x = Exporting(), torch.ones(3, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = compat.trace(wrap(model), x)
    for traced in (through_torchs_loader(ours), ours):
        traced = next(each for each in traced.modules() if each.original_name == "Exporting")
        eager = copy.deepcopy(model)
        for args in [(x,), (-x,), (-x, True)]:
            assert_close(traced.score(*args), eager.score(*args))
            assert traced.next_label(1) == eager.next_label(1)


class NeedsPython(Coder):
    @torch.jit.export
    def unit(self, x):
        return F.normalize(self.encode(x))

    @torch.jit.export
    def unused_layer(self, x):
        return self.spare(x)


def test_an_exported_method_that_cannot_be_compiled_runs_and_says_so():
    model, x = NeedsPython(), torch.randn(3, 4)
    model.spare = nn.Linear(4, 1)
    theirs = stock("trace")(model, x)
    with pytest.warns(UserWarning, match="cannot be compiled.*trace_module") as caught:
        ours = compat.trace(model, x)
    assert len(caught) == 2 and "F.normalize" in str(caught[0].message)
    assert_close((ours.unit(-x), ours.unused_layer(x)), (theirs.unit(-x), theirs.unused_layer(x)))
    assert hasattr(through_torchs_loader(theirs), "unit")
    with pytest.raises(TypeError, match="no archive will hold it.*del traced.unit"):
        through_torchs_loader(ours)
    del ours.unit, ours.unused_layer
    assert_close(through_torchs_loader(ours)(x), model(x))
    with pytest.warns(UserWarning, match="cannot be compiled"):
        outer = compat.trace(nn.Sequential(model), x)
    with pytest.warns(UserWarning, match="no archive will hold it"):
        assert_close(through_torchs_loader(outer)(x), model(x))
    whole = compat.trace_module(model, dict.fromkeys(["forward", "unit", "unused_layer"], x))
    assert_close(through_torchs_loader(whole).unit(-x), model.unit(-x))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.ones(2))
        self.count = 0

    def forward(self, x):
        return x + self.offset

    @torch.jit.export
    def remember(self, x):
        self.offset = F.normalize(x + self.offset, dim=0)
        self.count += 1 if self.training else 10
        return self.count

    @torch.jit.export
    def twice(self):
        self.count *= 2
        return self.count


@pytest.mark.parametrize(
    "duplicate", [lambda view: view, copy.deepcopy, lambda view: pickle.loads(pickle.dumps(view))]
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_an_exported_method_that_runs_as_python_shares_the_traces_state(wrap, duplicate):
    def results(model):
        layer = next(each for each in model.modules() if hasattr(each, "count"))
        seen = [layer.remember(x), model(x), layer.twice(), layer.remember(x)]
        layer.offset = -x
        model.eval()
        return [*seen, layer.remember(2 * x), model(x), layer.count]

    x = torch.tensor([3.0, 4.0])
    with pytest.warns(UserWarning, match="remember cannot be compiled"):
        traced = compat.trace(wrap(Remembering()), x)
    assert_close(results(duplicate(traced)), results(wrap(Remembering())))


class Collecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.counts = [torch.ones(2)], {"rows": 1}

    def forward(self, x):
        return x + 1

    @torch.jit.export
    def collect(self, x):
        self.rows.append(F.normalize(x, dim=0))
        self.counts["rows"] += 1

    @torch.jit.export
    def mean(self):
        self.rows.append(self.rows[-1])
        return torch.stack(self.rows).sum(0) / self.counts["rows"]


def test_a_method_that_runs_as_python_shares_lists_and_dicts_with_compiled_ones():
    def results(model):
        return [(model.collect(x * step), model.mean()) for step in (1, -1, 2)]

    x = torch.tensor([3.0, 4.0])
    with pytest.warns(UserWarning, match="collect cannot be compiled") as heard:
        traced = compat.trace(Collecting(), x)
    assert not any("mean" in str(each.message) for each in heard)
    assert_close(results(traced), results(Collecting()))


class Scaling(nn.Module):
    def forward(self, x, factor: float = 1.0):
        return x * factor


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.scaling = Scaling()

    def forward(self, x):
        return self.scaling(x, 3.0)

    @torch.jit.export
    def plain(self, x):
        return self.scaling(x)


def test_an_exported_method_never_gets_a_layer_that_was_traced_with_other_settings():
    with pytest.warns(UserWarning, match="no general call of Scaling"):
        assert compat.trace(TwoWays(), torch.ones(1)).plain(torch.ones(1)) == 1


NEGATIVE = -2


class Branching(nn.Module):
    def forward(self, x):
        return x if x.dim() == 1 else -x


class Tricky(nn.Module):
    def __init__(self):
        super().__init__()
        self.branching, self.gain, self.rate = Branching(), torch.ones(1), 16000

    def forward(self, x):
        return self.branching(x) * self.gain

    @torch.jit.export
    def louder(self, x):
        self.gain = self.gain * NEGATIVE**2
        return x

    @torch.jit.export
    def activated(self, x):
        return F.elu(x, 1.0, False)

    @torch.jit.export
    def other_branch(self, x):
        return self.branching(x[None])


def test_exported_methods_that_could_be_compiled_wrongly():
    model, x = Tricky(), -torch.ones(2)
    with pytest.warns(UserWarning, match="cannot be compiled") as caught:
        traced, eager = compat.trace(model, x), copy.deepcopy(model)
    assert len(caught) == 2 and traced.rate == 16000
    for name in ("louder", "forward", "activated", "other_branch"):
        assert_close(getattr(traced, name)(x), getattr(eager, name)(x))


def test_freeze_gives_torchs_graph():
    model, x = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    script = stock("script")(model)
    theirs = stock("freeze")(stock("load")(archive_of(script)))
    view = compat.load(archive_of(script))
    assert kinds(compat.freeze(view).graph) == [
        node.kind() for node in theirs.graph.nodes() if node.kind() != "prim::Constant"
    ]
    for compiled in (view, script, compat.trace(model, x)):
        frozen = compat.freeze(compiled)
        assert not list(frozen.parameters()) and list(compiled.parameters())
        assert_close(through_torchs_loader(frozen)(x), model(x))
    for training in (view.train(), model.train()):
        with pytest.raises(RuntimeError, match="eval"):
            compat.freeze(training)


def test_freeze_preserves_what_it_is_told_to():
    traced = compat.trace(Exporting().eval(), torch.ones(1, 4))
    frozen = compat.freeze(traced, preserved_attrs=["next_label", "labels"])
    frozen.labels = ["x", "y"]
    assert frozen.next_label(1) == "y" and not hasattr(frozen, "score")
    with pytest.raises(RuntimeError, match="nothing"):
        compat.freeze(traced, ["nothing"])


def test_optimize_for_inference():
    model, x = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    traced = compat.trace(model, x)
    for given in (traced, compat.freeze(traced)):
        optimized = compat.optimize_for_inference(given)
        assert "aten::batch_norm" not in kinds(optimized.graph)
        with torch.profiler.profile() as profile:
            optimized(x)
        ran = {event.name for event in profile.events()}
        assert ("aten::to_mkldnn" in ran) == torch.backends.mkldnn.is_available()
        saved = map(through_torchs_loader, (optimized, compat.trace(nn.Sequential(optimized), x)))
        for each in (optimized, given, copy.deepcopy(optimized), *saved):
            assert_close(each(x), model(x))


def test_an_edited_constant_reaches_an_optimized_module():
    x = torch.tensor([[1.0, -2.0]])
    optimized = compat.optimize_for_inference(compat.trace(nn.LeakyReLU(0.25), x))
    twin = copy.copy(optimized)
    constants = optimized.graph.findAllNodes("prim::Constant")
    (slope,) = (node for node in constants if node.output().toIValue() == 0.25)
    slope.f_("value", 0.5)
    for each in (optimized, twin):
        assert_close(each(x), F.leaky_relu(x, 0.5))
