import collections

import numpy as np
import pytest
import torch
from models import Recurrent
from support import kinds, reloaded, small_network
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.isolated


def test_a_model_whose_parameters_require_gradients():
    model, example = small_network(), torch.randn(3, 4)
    with ts.TracingSession(model) as session:
        x = session.input(example, "x")
        assert x is example and ts.TracingState.current() is session.state
        session.output(model(x))
    assert [value.debug_name for value in session.graph.inputs] == ["self", "x"]
    assert kinds(session.graph).count("aten::linear") == 2 and session.findings == []
    other = torch.randn(7, 4)
    assert_close(ts.ExecutionPlan(session.graph)(session.module, other), model(other))
    for module in (session.module, reloaded(session.module), ts.trace(model, example)):
        assert_close(module(other), model(other))
        slots = dict(module.named_parameters() + module.named_buffers())
        assert slots.keys() == model.state_dict().keys()


def test_inputs_and_outputs_anywhere_in_the_block():
    with ts.TracingSession() as session:
        a = session.input(torch.ones(2))
        doubled = session.output(a * 2)
        b = session.input(torch.ones(2), "b")
        session.output(doubled - b)
    inputs = torch.tensor([5.0]), torch.tensor([1.0])
    expected = torch.tensor([10.0]), torch.tensor([9.0])
    assert_close(ts.ExecutionPlan(session.graph)(*inputs), expected)
    assert_close(reloaded(session.module)(inputs[0], b=inputs[1]), expected)


def test_nested_and_keyword_inputs():
    Pair = collections.namedtuple("Pair", "left right")

    def function(pair, *, table, items):
        return pair.left - pair.right, (table["a"] * table["b"][0], items[1][0] + items[0][0])

    def arguments():
        a, b, c, d, e, f = torch.randn(6, 2)
        return (Pair(a, b),), {"items": [(c,), (d,)], "table": {"b": e, "a": f}}

    module = reloaded(ts.trace(function, *arguments()))
    args, kwargs = arguments()
    kwargs["table"] = dict(reversed(kwargs["table"].items()))
    assert_close(module(*args, **kwargs), function(*args, **kwargs))


def test_the_same_tensor_twice_gives_two_inputs():
    x = torch.ones(1)
    module = ts.trace(lambda a, b: a - b, (x, x))
    assert module(torch.tensor([9.0]), torch.tensor([2.0])).item() == 7


def test_plain_arguments_are_fixed_and_checked():
    def function(x, power, mask=None, negate=False):
        return -(x**power) if negate else x**power

    module = reloaded(ts.trace(function, (torch.ones(1), 2), {"negate": True, "mask": None}))
    x = torch.tensor([3.0])
    assert module(x).item() == module(x, 2, negate=True).item() == -9
    with pytest.raises(ts.TorchError, match="only for power=2"):
        module(x, 3)


def test_list_and_dict_outputs():
    def function(x):
        return {"many": [x + 1, x + 2], "one": x * 2, "none": None}

    x = torch.ones(2)
    with pytest.raises(ts.TraceError, match="strict=False"):
        ts.trace(function, x)
    assert_close(reloaded(ts.trace(function, x, strict=False))(x + 1), function(x + 1))
    with pytest.warns(torch.jit.TracerWarning, match="list"):
        ts.trace(lambda x: [x + 1], x)


def test_tied_weights_buffers_lstm_and_gradients():
    class Model(Recurrent):
        def __init__(self):
            super().__init__()
            self.extras = nn.ParameterList([torch.ones(9)])
            self.register_buffer("scale", torch.tensor(2.0))
            self.register_buffer("offset", torch.tensor(1.0), persistent=False)

        def forward(self, ids):
            return super().forward(ids).mul_(self.scale) * self.extras[0] + self.offset

    model, ids = Model(), torch.randint(9, (3, 7))
    model(ids).sum().backward()
    module = reloaded(ts.trace(model, torch.randint(9, (2, 5))))
    assert (
        dict(module.named_parameters() + module.named_buffers()).keys() == model.state_dict().keys()
    )
    assert module["head.weight"] == module["embed.weight"]
    result = module(ids)
    assert_close(result, model(ids))
    result.sum().backward()
    for name, parameter in model.named_parameters():
        assert_close(module[name].torch().grad, parameter.grad)


def test_only_the_one_forward_pass_changes_anything():
    model, x, captured = nn.BatchNorm1d(2), torch.ones(3, 2), torch.ones(2)
    with ts.TracingSession(model) as session:
        session.output(model(session.input(x).add_(1)) + captured)
    assert x.tolist() == [[2, 2]] * 3 and model.num_batches_tracked == 1 and model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    captured += 100
    assert session.module(x).max() < 2 and x.tolist() == [[3, 3]] * 3


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError):
        ts.TracingSession(len)
    session, x = ts.TracingSession(), torch.ones(1)
    with pytest.raises(ts.TraceError, match="not recording"):
        session.input(x)
    with session:
        for example in (3, "text", None, np.ones(2), (x, 1), [x, (x,)]):
            with pytest.raises(TypeError):
                session.input(example)
        for name in ("self", "two words", "class", "1"):
            with pytest.raises(ValueError):
                session.input(x, name)
        with pytest.raises(ts.TraceError, match="after the `with` block"):
            _ = session.module
    assert session.graph.inputs == []
    with pytest.raises(ts.TraceError, match="no output"):
        _ = session.module
    with pytest.raises(ts.TraceError, match="records once"), session:
        pass


def test_a_weight_that_autocast_has_cast_before_the_trace_is_not_fixed():
    model, x = nn.Linear(4, 4), torch.randn(3, 4)
    for has_grad in (True, False):
        with torch.autocast("cpu"), torch.set_grad_enabled(has_grad):
            model(x)
            module = ts.trace(model, x)
        nn.init.normal_(model.weight)
        with torch.autocast("cpu"):
            expected = model(x)
        assert_close(module(x), expected)
