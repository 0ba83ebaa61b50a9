"""A trace repeats the assignments that its source makes to the model's tensors."""

import collections
import copy

import pytest
import torch
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim import compat

pytestmark = pytest.mark.filterwarnings(
    "error::torch.jit.TracerWarning", "ignore:torch.tensor results"
)

STEPS = [torch.tensor([[1.0, 2.0]]) * step for step in (1, -3, 5, 2)]
ZERO = torch.zeros(1, 2)


class Stateful(nn.Module):
    def __init__(self, step, buffers=(), **members):
        super().__init__()
        self.step = step
        for name, member in members.items():
            self.register_buffer(name, member) if name in buffers else setattr(self, name, member)

    def forward(self, x):
        return self.step(self, x)


def row(value=0.0):
    return torch.full((1, 2), value)


def accumulate(self, x):
    self.a = self.a + x
    return self.a * 2


def delay(self, x):
    before, self.a = self.a, x
    return before


def swap(self, x):
    self.a, self.b = self.b, self.a
    return x * self.a


def write_then_assign(self, x):
    self.a += x
    y = self.a * x
    self.a = torch.tensor([[1.0, 2.0]])
    return y


def recur(self, x):
    self.hidden = tuple(each.detach() for each in self.cell(x, self.hidden))
    return self.hidden[0]


def shift(self, x):
    oldest = self.frames[0]
    self.frames.append(x * 2)
    return oldest + x


def grow(self, x):
    self.cache["keys"] = torch.cat([self.cache["keys"], x])
    return self.cache["keys"].mean(0, keepdim=True)


def reset(self, x):
    y, self.a = x + self.a, ZERO
    return y


def read_in_fork(self, x):
    self.a = torch._C.wait(torch._C.fork(lambda y: y + self.a, x))
    return self.a * 2


def read_around_layer(self, x):
    before = self.inner.a
    return self.inner(self.inner(x)) + before * self.inner.a


MODELS = {
    "buffer": lambda: Stateful(accumulate, ["a"], a=row()),
    "attribute": lambda: Stateful(accumulate, a=row()),
    "delay": lambda: Stateful(delay, ["a"], a=row()),
    "swap": lambda: Stateful(swap, ["a"], a=row(1.0), b=row(2.0)),
    "write then assign": lambda: Stateful(write_then_assign, ["a"], a=row()),
    "tuple": lambda: Stateful(recur, cell=nn.LSTMCell(2, 2), hidden=(row(), row())),
    "deque": lambda: Stateful(shift, frames=collections.deque([row(1.0), row(2.0), row()], 3)),
    "dict": lambda: Stateful(grow, cache={"keys": row()}),
    "reset": lambda: Stateful(reset, a=row(3.0)),
    "fork": lambda: Stateful(read_in_fork, a=row()),
    "outer reader": lambda: Stateful(read_around_layer, inner=Stateful(accumulate, a=row())),
}
FORMS = {
    "trace": lambda module: module.to_torch(),
    "archive": lambda module: stock("load")(archive_of(module)),
    "decompiled": lambda module: module.to_python(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential], ids=["top", "inner"])
@pytest.mark.parametrize("name", MODELS)
def test_each_call_goes_on_from_the_last(name, wrap, form):
    source = wrap(MODELS[name]())
    eager = copy.deepcopy(source)
    eager(row(7.0))
    traced = FORMS[form](ts.trace(source, row(7.0)))
    assert_close([traced(x).clone() for x in STEPS], [eager(x).clone() for x in STEPS])
    assert_close(dict(traced.state_dict()), dict(eager.state_dict()))


@pytest.mark.parametrize("name", MODELS)
def test_verify_agrees(name):
    source = MODELS[name]()
    assert ts.verify(ts.trace(source, row(7.0)), source, row(3.0), vary=["values"]) == []


@pytest.mark.parametrize("buffers", [["a"], []])
def test_a_call_of_the_trace_leaves_the_models_assigned_state_alone(buffers):
    def step(self, x):
        self.a += x
        self.a = self.a * 2
        return self.a + 1

    source = Memory(step, buffers, a=row())
    examples = dict.fromkeys(["forward", "peek"], row(7.0))
    traced = compat.trace_module(source, examples, check_trace=False)  # the check calls both
    eager = copy.deepcopy(source)
    assert_close(*([(each(x), each.peek(x)) for x in STEPS] for each in (traced, eager)))
    assert_close(source.a, row(14.0))


def test_the_state_is_exported():
    source = nn.Sequential(MODELS["tuple"]())
    program = ts.trace(source, row(7.0)).export(row()).module()
    assert_close([program(x) for x in STEPS], [source(x) for x in STEPS])


def test_an_attribute_that_still_holds_the_example_is_not_the_input():
    def difference(self, x):
        change, self.previous = x - self.previous, x
        return change

    source, example = Stateful(difference, previous=row()), row(7.0)
    source(example)
    traced = ts.trace(source, example)
    assert_close([traced(x) for x in STEPS], [source(x) for x in STEPS])


def test_a_block_without_gradients_covers_state_that_will_have_one():
    def step(self, x):
        with torch.no_grad():
            scale = self.a * 2
        self.a = x * 3
        return x * scale

    traced, x = ts.trace(Stateful(step, ["a"], a=row()), row()), row(1.0).requires_grad_()
    traced(x)
    traced(x).sum().backward()
    assert_close(x.grad, row(6.0))


def test_an_attribute_that_is_assigned_but_never_read_is_no_state():
    model = nn.utils.spectral_norm(nn.Linear(2, 2)).eval()
    assert "SetAttr" not in str(ts.trace(model, row()).to_torch().graph)


def test_the_model_may_hold_anything_that_the_call_does_not_use():
    freed, loop = torch.ones(4), []
    freed.untyped_storage().resize_(0)
    loop += [loop, loop, row()]
    odd = [freed, row().to_sparse(), row().to("meta"), nn.UninitializedParameter(), loop]
    source = Stateful(accumulate, a=row(), odd=odd)
    traced = ts.trace(source, row(7.0))
    assert_close([traced(x) for x in STEPS], [source(x) for x in STEPS])


def prepare_once(self, x):
    if not self.is_ready:
        self.a, self.is_ready = self.a * 2, True
    return x * self.a


@pytest.mark.parametrize("buffers", [["a"], []])
def test_an_assignment_that_only_the_first_call_makes_is_not_repeated(buffers):
    source = Stateful(prepare_once, buffers, a=row(3.0), is_ready=False)
    with pytest.warns(torch.jit.TracerWarning, match=r"Stateful\.a, which a second call does not"):
        traced = ts.trace(source, row())
    assert_close([traced(x) for x in STEPS], [source(x) for x in STEPS])


def start_from_none(self, x):
    self.a = x if self.a is None else self.a + x
    return self.a * 2


def subtract_previous(self, x):
    change, self.a = x - (x if self.a is None else self.a), x * 1
    return change


def fit_once(self, x):
    if not self.is_ready:
        self.b, self.is_ready = x.mean(1, keepdim=True).expand(1, 2), True
    return x - self.b


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("step", [start_from_none, subtract_previous, fit_once])
def test_a_first_call_that_is_unlike_the_later_ones_is_refused(step):
    source = Stateful(step, ["b"], a=None, b=row(), is_ready=False)
    eager = copy.deepcopy(source)
    with pytest.raises(ts.TraceError, match=r"set up Stateful\.[ab].*call the model once"):
        ts.trace(source, row(7.0))
    traced = ts.trace(source, row(7.0))
    eager(row(7.0)), eager(row(7.0))
    assert_close([traced(x) for x in STEPS], [eager(x) for x in STEPS])


def fill_cache(self, x):
    if self.a is None:
        self.a = torch.arange(2.0)
    return x * self.a


def keep_for_plotting(self, x):
    self.a = x.softmax(1)
    return self.a * x


def start_afresh(self, x):
    self.a = None
    return start_from_none(self, x) + start_from_none(self, x)


@pytest.mark.parametrize("step", [fill_cache, keep_for_plotting, start_afresh])
def test_a_first_call_may_store_a_tensor_that_changes_no_result(step):
    source, eager = Stateful(step, a=None), Stateful(step, a=None)
    traced = ts.trace(source, row(7.0))
    eager(row(7.0))
    assert_close(source.a, eager.a)
    assert_close([traced(x) for x in STEPS], [eager(x) for x in STEPS])


def test_the_second_call_leaves_nothing_behind():
    def step(self, x):
        self.a, self.calls = self.a + self.norm(x.expand(2, 2) + torch.rand(2, 2)), self.calls + 1
        return self.a

    seen = []
    for run in (ts.trace, lambda model, x: model(x)):
        torch.manual_seed(0)
        run(model := Stateful(step, ["a"], a=row(), calls=0, norm=nn.BatchNorm1d(2)), row(7.0))
        seen.append((model.state_dict(), model.calls, model.a.requires_grad, torch.rand(1)))
    assert_close(*seen)


def test_a_session_repeats_an_assignment_and_says_so():
    source = MODELS["buffer"]()
    with pytest.warns(torch.jit.TracerWarning, match="each call of the trace will repeat"):
        with ts.TracingSession(source) as session:
            session.output(source(session.input(row(7.0))))
    assert [finding.file for finding in session.findings] == [__file__]
    assert_close([session.module(x) for x in STEPS], [source(x) for x in STEPS])


def forget(self, x):
    y, self.a = x + self.a, None
    return y


@pytest.mark.parametrize(
    ("step", "message"),
    [(accumulate, r"Stateful\.a, which was the same tensor as Stateful\.b"), (forget, "out of")],
)
def test_what_cannot_be_repeated_is_refused(step, message):
    with pytest.raises(ts.TraceError, match=message):
        ts.trace(Stateful(step, a=(shared := row()), b=shared), row())
    assert ts.trace(torch.neg, row(1.0))(row(2.0)).tolist() == [[-2, -2]]


class Memory(Stateful):
    def peek(self, x):
        return x + self.a


def test_the_methods_of_one_trace_share_what_they_assign():
    for order, buffers in ((["peek", "forward"], ["a"]), (["forward", "peek"], [])):
        source = Memory(accumulate, buffers, a=row())
        traced = compat.trace_module(source, dict.fromkeys(order, row(7.0)))
        assert_close(*([(each(x), each.peek(x)) for x in STEPS] for each in (traced, source)))


def store(self, x):
    self.a = x * 2
    return x + 1


@pytest.mark.parametrize(
    ("step", "first", "order"),
    [
        (accumulate, row(), ["peek", "forward"]),
        (store, None, ["forward", "peek"]),
        (lambda self, x: self.a.add_(x), row(), ["forward", "peek"]),
    ],
)
def test_methods_that_would_each_have_a_copy_of_the_state_are_refused(step, first, order):
    with pytest.raises(ts.TraceError, match=r"changes Memory\.a and another reads it"):
        compat.trace_module(Memory(step, a=first), dict.fromkeys(order, row(7.0)))
