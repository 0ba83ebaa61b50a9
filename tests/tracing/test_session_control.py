"""Pausing, splicing and calling compiled code in a session, and recovering from failures."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import Branching, Versatile
from support import archive_of, kinds, line_of, on_thread, reloaded, scripted, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.isolated


def assert_thread_traces():
    assert ts.TracingState.current() is None
    module = ts.trace(lambda x: x.view(x.size(0), -1)[:, : x.size(1)] * 2, torch.ones(2, 3, 2))
    assert_close(module(torch.ones(5, 4, 2)), torch.full((5, 4), 2.0))


def test_pause_and_splice():
    with ts.TracingSession() as session:
        x = session.input(torch.tensor([[-1.0, 2.0]]))
        with session.paused(), session.paused():
            assert ts.TracingState.current() is None
            y = torch.from_numpy(np.maximum(x.numpy(), 0))
            largest = y.max(1)
        y = session.splice("aten::relu", [x], y)
        values, indices = session.splice("aten::max", [y, 1], tuple(largest))
        same = session.splice("aten::abs", [y], y)
        session.output(
            (
                session.splice("aten::cat", [[y, x]], torch.tensor([[0.0, 2], [-1, 2]])),
                values,
                indices,
                same,
            )
        )
    x = torch.tensor([[3.0, -4.0, 1.0]])
    assert_close(
        reloaded(session.module)(x), (torch.cat([x.relu(), x]), *x.relu().max(1), x.relu())
    )


def test_a_splice_that_disagrees_raises_and_records_nothing():
    x, y = torch.tensor([-1.0, 2.0]), torch.tensor([0.0, 2.0])
    wrong = [
        ("aten::nope", [x], y, "no operator"),
        ("aten::relu", [x, x, x], y, "do not fit"),
        ("aten::relu", [x], (y, y), "part"),
        ("aten::neg", [x], y, "differs"),
        ("aten::relu_", [x], y.double(), "float64"),
        ("aten::mm", [x, x], y, "fails"),
        ("aten::rand_like", [x], y, "random"),
    ]
    with ts.TracingSession() as session:
        session.input(x)
        for *arguments, message in wrong:
            with pytest.raises(ts.TraceError, match=message):
                session.splice(*arguments)
        assert session.graph.nodes == []
        session.output(session.splice("aten::relu", [x], y))
    assert x.tolist() == [-1, 2] and session.module(-x).tolist() == [1, 0]


def test_loaded_modules_and_plans_keep_their_control_flow():
    first, second, eager = scripted(Branching()), scripted(Branching()), Branching()
    plan = scripted(Branching()).plan()
    module = ts.trace(lambda x: first(x) + second(-x) * plan(first(x)), torch.ones(2))
    assert "prim::If" in kinds(module.method("forward").graph)
    for x in (torch.ones(3), -torch.ones(3)):
        for run in (module, reloaded(module), stock("load")(archive_of(module))):
            assert_close(run(x), eager(x) + eager(-x) * eager(eager(x)))
    module(torch.ones(1)).backward()
    assert first["gain"].torch().grad == 1 - 2 * 2


def test_a_loaded_module_inside_the_model_keeps_its_names_and_takes_traced_sizes():
    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x):
            return self.inner(x, scale=x.size(0), shift=x) + self.inner.linear.bias

    inner = Versatile().eval()
    model = Outer(scripted(inner).to_torch())
    module = reloaded(ts.trace(model, torch.ones(2, 3)))
    assert module.to_torch().state_dict().keys() == model.state_dict().keys()
    x = torch.randn(5, 3)
    assert_close(module(x), Outer(inner)(x))


def test_numbers_keep_their_meaning_in_an_archive():
    def function(x, n):
        return x.sum() * 0.5, n * 2.5, n // 2, 1 - n / 3, (n + 1).half() + 0.25

    inputs = torch.ones(2), torch.arange(4)
    assert_close(reloaded(ts.trace(function, inputs))(*inputs), function(*inputs))


def test_a_literal_that_is_updated_in_place_starts_afresh():
    def total(x):
        result = torch.tensor(1.0)
        result += x.sum()
        return result

    with pytest.warns(torch.jit.TracerWarning, match="torch.tensor"):
        module = ts.trace(total, torch.ones(2))
    for run in (module, reloaded(module)):
        assert [run(torch.ones(3)).item() for _ in range(4)] == [4] * 4


def test_names_that_mean_something_in_an_archives_code():
    class Named(nn.Module):
        def __init__(self, *names):
            super().__init__()
            self.layers = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})

        def forward(self, torch):
            return sum(layer(torch).view(torch.size(0)) for layer in self.layers.values())

    model, x = Named("torch", "int", "a-b", "input"), torch.ones(2)
    assert_close(reloaded(ts.trace(model, x))(x), model(x))
    for name in ("in", "größe"):
        with pytest.raises(ValueError, match=f"cannot hold 'layers.{name}'"):
            reloaded(ts.trace(Named(name), x))


def failing_operator(session, x):
    with contextlib.suppress(RuntimeError):
        x.mm(x[:1])
    return x + 1


def failing_module(session, x):
    with session.paused():
        module = scripted(Versatile())
    with contextlib.suppress(ts.TorchError):
        module(x[:, :1])
    return x + 1


def caught_argument_error(session, x):
    with contextlib.suppress(TypeError):
        x.view(x.size(0), 1.5)
    return x.view(x.size(0), -1)


def on_another_thread(session, x):
    return on_thread(lambda: x + 1)


def leaving_inference_mode(session, x):
    session.open_mode = torch.inference_mode()
    session.open_mode.__enter__()
    return x


UNKNOWN, SCRIPTED = nn.Linear(3, 3), stock("script")(nn.ReLU())
FAILURES = {
    "failing operator": (
        failing_operator,
        ts.TraceError,
        r"aten::mm at .*test_session_control.py:\d+ raised",
    ),
    "failing module": (failing_module, ts.TraceError, "a module or plan raised"),
    "uncaught operator": (lambda s, x: x.mm(x[:1]), RuntimeError, "cannot be multiplied"),
    "own exception": (lambda s, x: {}["own"], KeyError, "own"),
    "unknown parameter": (lambda s, x: UNKNOWN(x), ts.TraceError, "pass its model"),
    "nested session": (lambda s, x: ts.trace(torch.relu, x), ts.TraceError, "nested"),
    "nested stock trace": (
        lambda s, x: stock("trace")(lambda y: y + 1, x),
        ts.TraceError,
        "nested",
    ),
    "torch's own module": (
        lambda s, x: SCRIPTED(x),
        ts.TraceError,
        "torchshim.load instead",
    ),
    "unseen output": (on_another_thread, ts.TraceError, "never saw"),
    "number output": (lambda s, x: (x, 1), ts.TraceError, "not int"),
    "argument error": (lambda s, x: x.view(x.size(0), 1.5), TypeError, "view"),
    "caught argument error": (caught_argument_error, ts.TraceError, "traced size failed"),
    "inference mode": (leaving_inference_mode, ts.TraceError, "inference_mode"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_after_a_failure_the_thread_traces_again(name):
    body, error, message = FAILURES[name]
    with pytest.raises(error, match=message), ts.TracingSession() as session:
        session.output(body(session, session.input(torch.ones(2, 3))))
    if name == "inference mode":
        session.open_mode.__exit__(None, None, None)
    with pytest.raises(ts.TraceError):
        _ = session.module
    del session
    assert_thread_traces()
    assert stock("trace")(lambda x: x.view(x.size(0), -1), torch.ones(2, 3))(
        torch.ones(4, 1)
    ).shape == (4, 1)


@pytest.mark.parametrize("edit", ["use", "destroy", "destroy while paused", "retype"])
def test_editing_what_a_failed_call_left_behind(edit):
    with ts.TracingSession() as session:
        x = session.input(torch.ones(2, 3))
        with pytest.raises(TypeError):
            x.view(x.size(0), 1.5)
        (left,) = (node for node in session.graph.nodes if node.kind == "aten::Int")
        if edit == "use":
            session.graph.register_output(left.outputs[0])
        elif edit == "retype":
            left.outputs[0].type = "str"
            session.output(x.view(-1))
        else:
            with session.paused() if "paused" in edit else contextlib.nullcontext():
                left.destroy()
            session.output(x.view(-1))
    assert_close(session.module(torch.ones(4, 3)), 4 if edit == "use" else torch.ones(12))
    del session, left
    assert_thread_traces()


def test_a_trace_begun_inside_inference_mode_must_end_there():
    with torch.inference_mode():
        assert_thread_traces()
        session = ts.TracingSession().__enter__()
    with pytest.raises(ts.TraceError, match="inference_mode"):
        session.__exit__(None, None, None)
    assert_thread_traces()


def test_a_caught_nesting_error_leaves_the_outer_trace_whole():
    with ts.TracingSession() as session:
        x = session.input(torch.ones(1))
        with pytest.raises(ts.TraceError, match="nested"):
            ts.trace(torch.relu, x)
        session.output(x * 3)
    assert session.module(torch.tensor(2.0)) == 6


def test_finishing_on_another_thread_or_not_at_all():
    session = ts.TracingSession().__enter__()
    x = session.input(torch.ones(1))
    for use in (lambda: session.output(x), lambda: session.__exit__(None, None, None)):
        assert "thread that started it" in str(on_thread(use))
    ts.trace(torch.relu, x)
    assert_thread_traces()
    ts.TracingSession().__enter__()
    ts.trace(torch.relu, x)
    assert isinstance(on_thread(ts.TracingSession().__enter__), ts.TracingSession)
    threading.Event().wait(0.2)
    assert_thread_traces()


def test_sessions_on_separate_threads():
    barrier = threading.Barrier(3)
    warnings.simplefilter("ignore")

    def record(factor):
        with ts.TracingSession() as session:
            x = session.input(torch.ones(factor))
            barrier.wait()
            session.output(x * (len(x) if factor > 1 else factor))
            barrier.wait()
        return session.module(torch.tensor(1.0)).item(), len(session.findings)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(record, [1, 2, 3])) == [(1, 0), (2, 1), (3, 1)]


@pytest.mark.parametrize("action", ["ignore", "error", "default"])
def test_findings_whatever_the_filters(action):
    def leaky(x):
        scale = x.sum().item()
        with warnings.catch_warnings():
            warnings.simplefilter(action)
            rows = len(x)
        return nn.functional.instance_norm(x) * scale * rows * float(np.asarray(x).sum())

    plain_warn = warnings.warn
    warnings.simplefilter(action)
    for _ in range(2):
        with ts.TracingSession() as session:
            x = session.input(torch.ones(1, 2, 3))
            session.output(leaky(x))
            repr(x), repr(ts.Tensor(x))
        places = [(finding.kind, finding.file, finding.line) for finding in session.findings]
        lines = [line_of(leaky, text) for text in (".item()", "len(x)", "np.asarray")]
        assert places == [("tracer_warning", __file__, line) for line in lines]
        assert "aten::masked_select" not in kinds(session.graph)
    assert warnings.warn is plain_warn


@pytest.mark.parametrize("consumer", [torch.from_dlpack, np.from_dlpack])
def test_a_tensor_that_leaves_through_dlpack_is_a_finding_unless_paused(consumer):
    def shared(x):
        return consumer(x)

    with pytest.warns(torch.jit.TracerWarning, match="DLPack"), ts.TracingSession() as session:
        x = session.input(torch.ones(2))
        with session.paused():
            consumer(x)
        shared(x)
    assert [finding.line for finding in session.findings] == [line_of(shared, "consumer(x)")]
