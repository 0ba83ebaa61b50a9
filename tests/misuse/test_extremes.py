"""Programs and states on which libtorch by itself crashes or answers wrongly."""

import copy
import io
import math
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
import torch
from support import line_of, reloaded, scripted
from torch import nn
from torch.jit._script import Attribute

import torchshim as ts

pytestmark = pytest.mark.isolated


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.held, self.gain = Attribute(1, Any), nn.Parameter(torch.ones(5000))

    def forward(self, x: torch.Tensor):
        return x + self.gain

    @torch.jit.export
    def hold(self, anything: Any):
        self.held = anything


@pytest.mark.memory
def test_a_long_chain_of_operators():
    """A small stack overflows with a shorter chain, which libtorch compiles far sooner."""
    threading.stack_size(2**20)
    with ThreadPoolExecutor() as pool:
        pool.submit(run_a_long_chain).result()


def run_a_long_chain():
    def chain(x):
        for _ in range(5_001):
            x = x.neg()
        return x

    module, x = ts.trace(chain, torch.ones(1)), torch.tensor([2.0])
    with torch.no_grad():
        for run in (
            module,
            module,
            module,
            module.plan(),
            module.plan(optimize=True),
            reloaded(module),
        ):
            assert run(x).item() == -2
    with pytest.raises(ts.TorchError, match="bool tensor"):
        module.plan()(x.bool())


@pytest.mark.skipif(sys.version_info[:3] == (3, 14, 0), reason="it aborts on a switched stack")
def test_a_long_chain_that_calls_back_into_python():
    class Describe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            # Nested containers make Python check how much stack is left.
            return x * len(repr([[[]]]))

    def chain(x):
        for _ in range(2_500):
            x = x.neg()
        return Describe.apply(x)

    module, x = ts.trace(chain, torch.ones(1)), torch.tensor([2.0])
    for run in (module, module.plan()):
        assert run(x) == chain(x)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(run, x).result() == chain(x)


def test_more_list_items_than_the_interpreter_can_count():
    with pytest.raises(ValueError, match="at most 65,535"):
        ts.trace(lambda x: x.unbind()[-1], torch.ones(65_536))


def test_a_module_that_its_own_code_put_inside_itself():
    module, other = scripted(Holder()), scripted(Holder())
    module.method("hold")(module)
    for use in (
        lambda: copy.deepcopy(module),
        lambda: module.save(io.BytesIO()),
        lambda: other.__setitem__("held", module),
    ):
        with pytest.raises(ValueError, match="contains itself"):
            use()
    module["held"] = 2
    assert reloaded(module)["held"] == 2


def test_a_parameter_whose_storage_was_freed():
    module, x = scripted(Holder()), torch.ones(5000)
    module["gain"] = gain = torch.ones(5000)
    plan, storage = module.plan(), gain.untyped_storage()
    storage.resize_(0)
    for use in (
        lambda: module(x),
        lambda: plan(x),
        lambda: reloaded(module),
        lambda: copy.deepcopy(module),
    ):
        with pytest.raises(ValueError, match="storage was resized"):
            use()
    storage.resize_(4 * 5000).fill_(0)
    assert torch.equal(module(x), x)


def test_a_constant_whose_storage_was_freed():
    constant, state = torch.ones(7), ts.TracingState()
    value = state.get_value(constant)
    state.graph.register_output(value)
    plan = ts.ExecutionPlan(state.graph)
    with pytest.raises(ValueError, match="storage was resized"), ts.TracingSession() as session:
        session.output(constant.add_(session.input(torch.ones(1))))
        constant.untyped_storage().resize_(0)
    for use in (plan, value.node.__str__, state.graph.__str__, state.graph.lint):
        with pytest.raises(ValueError, match="storage was resized"):
            use()


def test_a_constant_keeps_the_value_that_it_was_used_with():
    for overwrite in (lambda tensor: tensor.numpy().fill(5), lambda tensor: tensor.fill_(5)):
        scratch = torch.zeros(70_000)
        with ts.TracingSession() as session:
            session.output(session.input(torch.ones(1)) + scratch)
            with session.paused():
                overwrite(scratch)
        assert session.module(torch.tensor(2.0)).unique().item() == 2


def test_an_unrecorded_view_is_a_finding_and_views_of_a_constant_are_not():
    table = torch.ones(3, 2)
    first = table[0]

    def leaky(x):
        known = x + table[1] + first
        with session.paused():
            view = x.detach()
        return known + view

    with pytest.warns(torch.jit.TracerWarning), ts.TracingSession() as session:
        session.output(leaky(session.input(torch.ones(2))))
    assert [finding.line for finding in session.findings] == [line_of(leaky, "+ view")]


def test_a_bool_where_an_operator_takes_a_number():
    def function(x):
        mask = x > 1
        filled = torch.full(x.shape, True), torch.full_like(x, True), x.new_full((1,), False)
        return x * True, mask & True, mask.eq(False), mask.masked_fill(x < 0, True), filled

    x = torch.tensor([-1.0, 0.5, 2.0])
    module = ts.trace(function, torch.ones(2))
    for run in (module, reloaded(module)):
        torch.testing.assert_close(run(x), function(x))


def test_a_plain_argument_may_be_nan():
    x = torch.tensor([2.0])
    module = ts.trace(lambda x, fill: x + fill, (x, math.nan))
    assert module(x, math.nan).isnan()
    with pytest.raises(ts.TorchError, match="only for fill=nan"):
        module(x, 1.0)


def test_a_wrong_declared_type_is_not_blamed_on_torch():
    text = "graph(%x : Tensor):\n  %y : Tensor = aten::wait(%x)\n  return (%y)"
    with pytest.raises(ts.TorchError, match="not what its graph declares") as caught:
        ts.ExecutionPlan(ts.Graph.parse(text))(torch.ones(1))
    assert "report a bug" not in str(caught.value)


def test_names_that_an_archive_would_garble():
    x = torch.ones(1)
    for name in ("forward", 'a"b'):
        model = nn.Sequential()
        model._modules[name] = nn.Linear(1, 1)
        with pytest.raises(ValueError, match="cannot hold"):
            reloaded(ts.trace(model, x))
    with ts.TracingSession() as session:
        session.output(-session.input(x))
        session.graph.inputs[0].debug_name = "two words"
    assert reloaded(session.module)(x) == -1
    for name in ("", "a\0b"):
        session.module.extra_files = {name: "text"}
        with pytest.raises(ValueError, match="cannot name"):
            reloaded(session.module)


def test_a_lazy_module_must_have_run():
    with pytest.raises(ValueError, match="call the model once"):
        ts.trace(nn.LazyLinear(2), torch.ones(3))


def test_a_view_keeps_its_children_and_runs_under_torch_compile():
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    view = scripted(model).to_torch()
    with pytest.raises(AttributeError, match="fixed"):
        delattr(view, "0")
    compiled = torch.compile(nn.Sequential(view, nn.Tanh()), backend="eager")
    with warnings.catch_warnings(record=True) as caught:
        torch.testing.assert_close(compiled(x), model(x).tanh())
    assert [str(warning.message) for warning in caught if "ynamo" in str(warning.message)] == []
