"""A trace stops gradients where its source does, in every form that the trace takes."""

import contextlib
import copy
import functools
import inspect
import io

import pytest
import torch
from support import archive_of, kinds, on_thread, reloaded, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.isolated


class Net(nn.Module):
    def __init__(self, run, inner=None):
        super().__init__()
        self.run, self.inner = run, inner
        self.a, self.b = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.w = nn.Parameter(torch.randn(3, 3))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        return self.run(self, x)


def inside(manager):
    def run(self, x):
        with manager():
            t = self.a(x).sin()
        return self.b(x) * t.clone()

    return run


@contextlib.contextmanager
def saved_and_restored():
    previous = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    yield
    torch.set_grad_enabled(previous)


@contextlib.contextmanager
def off_and_on():
    torch.set_grad_enabled(False)
    yield
    torch.set_grad_enabled(True)


@contextlib.contextmanager
def in_a_stack(manager):
    with contextlib.ExitStack() as stack:
        stack.enter_context(manager())
        yield


def through_inner(self, x):
    return self.inner(self.a(x)) * self.b(x)


def enabled_again(self, x):
    with torch.no_grad():
        t = self.a(x)
        with torch.enable_grad():
            u = self.b(t)
        v = u @ self.w
    return u * v


def calls_inner_without(self, x):
    with torch.no_grad():
        t = self.inner(self.a(x))
    return t * self.b(x)


def target_first(self, x):
    with torch.no_grad():
        target = self.b(x * 1)
    return self.b(x) * target


def target_last(self, x):
    y = self.inner(x)
    with torch.no_grad():
        target = self.inner(x)
    return y * target + self.inner(x)


def updates_state(self, x):
    y = self.a(x)
    with torch.no_grad():
        self.mean.mul_(0.5).add_(y.mean(0))
        self.w.clamp_(-0.5, 0.5)
        y.clamp_(min=0)
    return (y - self.mean) @ self.w


def hands_back(self, x):
    y = self.a(x)
    with torch.no_grad():
        t = self.b(y.float().contiguous())
    return y * t


def switches_off(self, x):
    y = self.a(x)
    torch.set_grad_enabled(False)
    return self.b(y)


def switches_on(self, x):
    y = self.inner(x)
    t = self.a(y)
    torch.set_grad_enabled(True)
    return self.b(t)


def catches(self, x):
    with contextlib.suppress(KeyError), torch.no_grad():
        t = self.a(x)
        raise KeyError
    return self.b(x) * t


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def weights_alone(self, x):
    return x @ self.w.exp().t()


off = functools.partial(torch.set_grad_enabled, False)
MODELS = {
    "no_grad": lambda: Net(inside(torch.no_grad)),
    "set_grad_enabled": lambda: Net(inside(off)),
    "inference_mode": lambda: Net(inside(torch.inference_mode)),
    "saved and restored": lambda: Net(inside(saved_and_restored)),
    "off and on": lambda: Net(inside(off_and_on)),
    "exit stack": lambda: Net(inside(lambda: in_a_stack(off))),
    "decorator": lambda: Net(through_inner, Net(torch.no_grad()(weights_alone))),
    "set_grad_enabled as decorator": lambda: Net(through_inner, Net(off()(weights_alone))),
    "enable_grad inside": lambda: Net(enabled_again),
    "no_grad in a layer": lambda: Net(calls_inner_without, Net(torch.no_grad()(weights_alone))),
    "enable_grad in a layer": lambda: Net(
        calls_inner_without, Net(torch.enable_grad()(weights_alone))
    ),
    "same layer, target first": lambda: Net(target_first),
    "same weights, target last": lambda: Net(target_last, Net(weights_alone)),
    "same positions": lambda: Net(target_last, Net(lambda s, _: s.w[torch.arange(3)].sum(0))),
    "scripted layer": lambda: Net(target_last, stock("script")(nn.Linear(3, 3))),
    "state": lambda: Net(updates_state),
    "handed back": lambda: Net(hands_back),
    "across layers": lambda: Net(switches_on, Net(switches_off)),
    "caught error": lambda: Net(catches),
}


def outcome(model, x):
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x)
    y.square().sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return y, x.grad, gradients, dict(model.state_dict())


def assert_trains_alike(model, forms, batch=4):
    # The executor optimizes from the second call on.
    for x in torch.randn(3, batch, 3):
        expected = outcome(model, x)
        for form in forms:
            assert_close(outcome(form, x), expected)


def traced_under(enabled, model):
    with torch.set_grad_enabled(enabled):
        return ts.trace(model, torch.randn(2, 3))


@pytest.mark.parametrize("outer", [True, False], ids=["with gradients", "under no_grad"])
def test_gradients_stop_where_they_did(outer):
    for name, make in MODELS.items():
        print(name)
        model = make()
        module = traced_under(outer, model)
        forms = [module.copy().to_torch(), reloaded(module).to_torch()]
        assert_trains_alike(model, [*forms, stock("load")(archive_of(module))])
        with torch.no_grad():
            result = module(torch.randn(2, 3))
            assert not torch.is_grad_enabled()
        assert not result.requires_grad or name == "enable_grad in a layer"


def test_decompiled_code_keeps_the_blocks_and_the_stock_layers():
    for name, make in MODELS.items():
        print(name)
        model = make()
        plain = traced_under(False, model).to_python()
        source = inspect.getsource(inspect.getmodule(plain))
        assert "with torch.no_grad():" in source and "resolve_neg" not in source
        assert {type(plain.a), type(plain.b[0])} == {nn.Linear}
        assert_trains_alike(model, [plain])


def test_export():
    for name in ("same layer, target first", "no_grad in a layer", "enable_grad in a layer"):
        model, x, saved = MODELS[name](), torch.randn(2, 3), io.BytesIO()
        torch.export.save(traced_under(False, model).export(x), saved)
        saved.seek(0)
        assert_trains_alike(model, [torch.export.load(saved).module()], batch=2)


def test_the_flat_graph_and_a_layer_by_itself_keep_the_block():
    model = Net(calls_inner_without, Net(torch.no_grad()(weights_alone)))
    with ts.TracingSession(model) as session:
        x = session.input(torch.randn(2, 3))
        session.output((model(x), torch.no_grad()(model.a)(x)))
    results = ts.ExecutionPlan(session.graph)(session.module, x)
    assert [each.requires_grad for each in results] == [True, False]
    assert not session.module["inner"](x).requires_grad and session.module["a"](x).requires_grad


def test_a_failing_call_leaves_the_callers_mode():
    module = traced_under(True, Net(inside(torch.no_grad)))
    for form in (module, module.plan(), stock("load")(archive_of(module))):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            form(torch.ones(2, 5))
        assert torch.is_grad_enabled()


def test_a_block_that_cannot_change_a_gradient_is_left_out():
    def run(self, x):
        with torch.no_grad():
            angles = torch.arange(x.size(0))[:, None] * self.mean
        with torch.no_grad():
            pass
        with torch.enable_grad():
            return Doubling.apply(self.a(x)) + angles.cos()

    model = Net(run)
    module = traced_under(False, model)
    assert "prim::Enter" not in kinds(module.method("forward").inlined_graph)
    assert_trains_alike(copy.deepcopy(model), [module.to_torch()])


def trains_some_layers(self, x):
    x = self.b(x)
    for layer, trains in ((self.a, False), (self.b, True), (self.a, self.training)):
        with torch.set_grad_enabled(torch.is_grad_enabled() and trains):
            y = layer(x)
        x = x + y
    with torch.set_grad_enabled(x.requires_grad):
        return self.a(x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("outer", [torch.enable_grad, torch.no_grad])
def test_a_flag_that_depends_on_the_callers_mode(outer, training):
    model = Net(trains_some_layers).train(training)
    with outer():
        module = ts.trace(model, torch.randn(2, 3))
    assert_trains_alike(model, [module.to_torch()])


def test_a_session_cannot_tell_such_a_flag_under_no_grad():
    model = Net(trains_some_layers)
    with torch.no_grad(), pytest.raises(ts.TraceError, match="test_grad_modes.py.*cannot tell"):
        with ts.TracingSession(model) as session:
            session.output(model(session.input(torch.randn(2, 3))))


def test_other_threads_and_later_code_see_torchs_own_members():
    def members():
        return torch.no_grad.__enter__, torch.set_grad_enabled.__init__, torch.Tensor.data

    def run(self, x):
        assert on_thread(members) == before
        on_thread(lambda: torch.set_grad_enabled(False))
        return self.a(x)

    before = members()
    assert traced_under(True, Net(run))(torch.ones(3)).requires_grad
    assert members() == before and vars(torch.no_grad)["__enter__"] is before[0]


class Frozen(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            return x * 2


def test_torch_can_compile_no_grad_during_a_trace():
    def run(self, x):
        stock("script")(Frozen())
        return self.a(x)

    traced_under(True, Net(run))
    model = Net(lambda s, x: inside(torch.no_grad)(s, s.inner(x) + x), stock("script")(Frozen()))
    assert_trains_alike(model, [reloaded(traced_under(True, model)).to_torch()])


def test_a_custom_operator_after_an_error_that_left_inference_mode():
    @torch.library.custom_op("grad_modes::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def model(x):
        with contextlib.suppress(RuntimeError), torch.inference_mode():
            x.mm(x)
        return twice(x)

    with pytest.raises(ts.TraceError):
        ts.trace(model, torch.ones(2))
    with pytest.raises(ts.TraceError), ts.TracingState().activate():
        model(torch.ones(2))
