"""Our `script`, beside torch's compiler."""

import copy
import functools
import io
import pickle
import threading
from typing import Optional

import pytest
import torch
import torch.nn.functional as F
from support import on_thread, stock
from torch import nn
from torch.jit import is_scripting
from torch.testing import assert_close

import torchshim as ts
from torchshim import compat

X = torch.ones(2)


def marked(x):
    return x + 1 if torch.jit.is_scripting() else x - 1


def by_name(x):
    return x + 1 if is_scripting() else x - 1


def by_private_name(x):
    return x + 1 if torch._jit_internal.is_scripting() else x - 1


def in_callee(x):
    return torch.stack([marked(x) * float(i) for i in range(3)])


@torch.jit.ignore
def ignored(x):
    return marked(x)


def through_ignored(x):
    return ignored(x) * 10 + marked(x)


@torch.jit.unused
def unused(x):
    return x * 100


def around_unused(x):
    return marked(x) if torch.jit.is_scripting() else unused(x)


def doubling(function):
    return functools.wraps(function)(lambda x: function(x) * 2)


@doubling
def decorated(x):
    return x + 5


def calls_decorated(x):
    return decorated(x)


class Shift:
    def __init__(self, x):
        self.amount = marked(x)

    def apply(self, x):
        return marked(x) + self.amount

    @staticmethod
    def static(x):
        return marked(x)


def with_class(x):
    return Shift(x).apply(x) + Shift.static(x)


@torch.jit._overload
def overloaded(x: int) -> int: ...


@torch.jit._overload
def overloaded(x: torch.Tensor) -> torch.Tensor: ...  # noqa: F811


def overloaded(x):  # noqa: F811
    return x + 1 if isinstance(x, int) else marked(x)


def with_overloads(x):
    return overloaded(x) * overloaded(2)


def forking(x):
    return torch.jit._wait(torch.jit._fork(marked, x))


def with_default_float(x, scale: float = 2):
    return x.long() * scale


def comparing_shape(x):
    return [x.shape == [2], x.size() != [2], x.shape == x.shape]


def giving_shape(x):
    return x.shape


@pytest.mark.parametrize(
    "function",
    [
        *(marked, by_name, by_private_name, in_callee, through_ignored, around_unused, decorated),
        *(calls_decorated, with_class, with_overloads, forking, with_default_float, giving_shape),
        comparing_shape,
    ],
)
def test_a_function_means_what_it_does_when_compiled(function):
    eager, ours, theirs = function(X), compat.script(function)(X), stock("script")(function)(X)
    assert_close(ours, theirs)
    assert type(ours) is type(theirs) and repr(eager) != repr(theirs)
    assert_close(function(X), eager)


def test_an_unused_function_raises():
    def function(x):
        return unused(x)

    for script in (compat.script, stock("script")):
        with pytest.raises(torch.jit.Error, match="ignored"):
            script(function)(X)


def test_arguments_are_copied_and_converted():
    def function(x, sizes: list[int], scale: Optional[float]):  # noqa: UP045
        sizes.append(3)
        return sizes, x.long() * (1.0 if scale is None else scale)

    given = [1]
    for sizes in (given, (1,), X.shape):
        ours, theirs = (s(function)(X, sizes, 2) for s in (compat.script, stock("script")))
        assert_close(ours, theirs)
    assert given == [1]


def test_only_the_scripted_code_is_scripting():
    entered, leave = threading.Event(), threading.Event()

    @compat.script
    def waiting(x):
        entered.set()
        leave.wait(60)
        return marked(x)

    thread = threading.Thread(target=waiting, args=(X,))
    thread.start()
    assert entered.wait(60)
    meanwhile = marked(X)
    leave.set()
    thread.join()
    assert meanwhile.tolist() == [0, 0] and on_thread(lambda: waiting(X)).tolist() == [2, 2]


def test_code_whose_calls_cannot_be_followed_runs_or_raises():
    class Measured:
        def __init__(self, x):
            self.x = x

        @property
        def value(self):
            return marked(self.x)

    scope = {"marked": marked}
    exec("def plain(x): return x * 2\ndef indirect(x): return marked(x)", scope)
    assert compat.script(scope["plain"])(X).tolist() == [2, 2]
    with pytest.raises(ts.TorchShimError, match="indirect, which has no source.*is_scripting"):
        compat.script(scope["indirect"])(X)
    with pytest.raises(ts.TorchShimError, match="Measured.value"):
        compat.script(lambda x: Measured(x).value)(X)


class Leaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, torch.jit.Attribute([], list[int])

    def forward(self, x):
        self.calls += 1
        self.seen.append(self.calls)
        return marked(x) * self.calls


class Unprepared(nn.Module):
    def __prepare_scriptable__(self):
        return nn.Tanh()


def add_mark(module, inputs: tuple[torch.Tensor], output):
    return marked(output)


class Tree(nn.Module):
    def __init__(self):
        super().__init__()
        shared, self.gain, self.shift = Leaf(), 2.0, Shift(X)
        self.layers = nn.Sequential(shared, nn.Linear(2, 2), Unprepared(), shared, nn.Dropout())
        self.layers[1].register_forward_hook(add_mark)
        self.encoder = nn.TransformerEncoderLayer(2, 1, 2, activation=by_name)

    def __call__(self, x):
        raise AssertionError("only Python calls this")

    @property
    def offset(self):
        return 1.0 if is_scripting() else -1.0

    def helper(self, x):
        return marked(x) * self.gain + self.offset

    @torch.no_grad()
    def forward(self, x):
        x = self.helper(self.layers(x)) + self.in_python(x)
        return self.shift.apply(x) + self.encoder(x[None])[0]

    @torch.jit.export
    def exported(self, x):
        return F.dropout(marked(x), 0.5, self.training)

    @torch.jit.ignore
    def in_python(self, x):
        return marked(x) * self.gain


def test_a_module_means_what_it_does_when_compiled():
    source = Tree().eval()
    ours, theirs = compat.script(source), stock("script")(copy.deepcopy(source))
    source.train().gain, source.shift.amount = 7.0, X * 9
    for name in ("__call__", "forward", "helper", "exported", "in_python"):
        actual, expected = getattr(ours, name)(X), getattr(theirs, name)(X)
        assert_close(actual, expected)
        assert actual.requires_grad == expected.requires_grad
    assert ours.layers[0].seen == list(getattr(theirs.layers, "0").seen) == [1, 2]
    assert ours.offset == 1 and source.layers[0].calls == 0 and source.training
    assert isinstance(source.layers[2], Unprepared) and isinstance(ours, Tree)
    assert ours.layers[1].weight is source.layers[1].weight and compat.script(ours) is ours
    source.eval()
    assert ours.train().layers[4].training and not source.layers[4].training


class Marked(nn.Linear):
    def forward(self, x):
        return marked(super().forward(x))


@pytest.mark.parametrize("way", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_still_scripted(way):
    source = nn.Sequential(Marked(2, 2), nn.LSTM(2, 2))
    expected = source[1](source[0](X[None]) + 2)
    assert_close(way(compat.script(source))(X[None]), expected)
    assert way(compat.script(marked))(X).tolist() == [2, 2]


def test_a_frozen_copy_stays_in_evaluation_mode():
    scripted = compat.script(nn.Sequential(nn.Dropout(1.0)).eval())
    for frozen in (compat.freeze(scripted), compat.optimize_for_inference(scripted)):
        assert not scripted.train()(X).any() and frozen.train()(X).all()


def test_the_source_and_its_class_are_left_alone():
    subclasses = []

    class Registering(nn.ReLU):
        def __init_subclass__(cls):
            subclasses.append(cls)

    class Saving(Registering):
        def save(self):
            return "its own"

    assert hasattr(compat.script(source := Registering()), "save") and not hasattr(source, "save")
    assert compat.script(Saving()).save() == "its own" and subclasses == [Saving]


def test_a_scripted_object_is_a_copy():
    source = Shift(X)
    ours, theirs = compat.script(source), stock("script")(source)
    source.amount = X * 9
    assert_close(ours.apply(X), theirs.apply(X))


def test_script_methods():
    class Old(torch.jit.ScriptModule):
        @compat.script_method
        def forward(self, x):
            return self.layers(marked(x))

    class Derived(Old):
        def __init__(self, layers):
            super().__init__()
            self.layers = layers

    layers = nn.Sequential(Leaf(), nn.Dropout(1.0)).eval()
    old = Derived(layers)
    layers.train()
    assert old(X).tolist() == [3, 3] and compat.script(old) is old


@pytest.mark.isolated
def test_torch_compile_keeps_the_meaning():
    def straight(x):
        return x.sin()

    scripted, function = compat.script(nn.Sequential(Marked(2, 2))), compat.script(straight)
    for model in (scripted, scripted[0], nn.Sequential(scripted), lambda x: scripted(x * 1)):
        assert_close(torch.compile(model, backend="eager")(X), scripted(X))
    assert_close(torch.compile(lambda x: function(x), backend="eager", fullgraph=True)(X), X.sin())


class ByName(nn.Module):
    def forward(self, x):
        return by_name(x)


def test_torchs_compiler_takes_what_we_scripted():
    function = compat.script(in_callee)

    def caller(x):
        return function(x)

    assert_close(stock("script")(caller)(X), function(X))
    assert_close(stock("script")(function)(X), function(X))
    ours = compat.script(nn.Sequential(nn.Linear(2, 2), ByName()).eval())
    assert_close(stock("script")(nn.Sequential(ours))(X[None]), ours(X[None]))


def on_value(x):
    return x if bool(x.sum() > 0) else -x


def on_size(x):
    return x if x.size(0) > 1 else -x


def on_rank(x):
    return x if x.dim() == 1 else -x


def on_length_of_shape(x):
    return x if len(x.shape) == 1 else -x


def on_dtype(x):
    return x if x.dtype == torch.float32 else -x


def over_range(x):
    for row in range(x.size(0)):
        x = x + x[row]
    return x


def over_rows(x):
    return torch.stack([row * 2 for row in x])


def counting_pieces(x):
    return x * len(x.unbind(0))


def over_pieces(x):
    for _ in x.split(1):
        x = x * 2
    return x


def with_number(x):
    return x / float(x.size(0))


def with_assert(x):
    assert x.min() > 0
    return x * 2


def in_a_callee(x):
    return on_size(x) + 1


def by_rank(x, rank: int):
    return x if rank == 1 else -x


def by_argument(x):
    return by_rank(x, x.ndim)


@torch.jit.ignore
def in_python(x):
    return on_rank(x)


def through_python(x):
    return in_python(x)


class ByMode(nn.Module):
    def forward(self, x):
        return x if self.training else -x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [compat.trace, ts.trace, stock("trace")])
@pytest.mark.parametrize(
    "source",
    [
        *(on_value, on_size, on_rank, on_length_of_shape, on_dtype, over_range, over_rows),
        *(with_number, with_assert, in_a_callee, by_argument, through_python),
        *(counting_pieces, over_pieces),
        *(nn.Sequential(ByMode()), nn.Sequential(Leaf())),
    ],
)
def test_a_trace_that_would_keep_one_path_raises(source, trace):
    scripted = compat.script(source)
    with pytest.raises(ts.TraceError, match="only what the example did"):
        trace(lambda x: scripted(x) + 1, X)
    assert_close(trace(lambda x: on_rank(x) + 1, X)(X), X + 1)


class Settled(nn.Module):
    """Its branches and loops depend on its settings alone."""

    def __init__(self):
        super().__init__()
        self.layers, self.twice = nn.ModuleList([nn.Linear(2, 4), nn.BatchNorm1d(4)]), True

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        rows, _ = x.size()
        with torch.no_grad():
            ones = torch.ones(x.shape[0], 1)
        if self.twice and not torch.jit.is_tracing():
            x = x.view(rows, 2, -1)[:rows].reshape([x.size(0), -1]) * 2
        return marked(x) + ones


def typed(x):
    return x + torch.arange(x.size(x.dim() - 1), dtype=x.dtype, device=x.device)


@pytest.mark.parametrize("trace", [compat.trace, stock("trace")])
def test_a_trace_of_settled_code_is_right(trace):
    source, x, other = Settled().eval(), torch.randn(3, 2), torch.randn(5, 2)
    traced = trace(nn.Sequential(compat.script(source)), x)
    assert_close(traced(other), stock("script")(source)(other))
    assert_close(trace(compat.script(typed), x)(other.T), typed(other.T))


class Exporting(nn.Linear):
    @torch.jit.export
    def compiled(self, x):
        return x + 1 if torch.jit.is_scripting() else x - 1

    @torch.jit.export
    def uncompiled(self, x):
        return F.dropout(marked(x), 1.0, self.training)


def test_the_exported_methods_of_a_trace_are_scripted():
    source = Exporting(2, 2).eval()
    with pytest.warns(UserWarning, match="uncompiled cannot be compiled") as caught:
        traced = compat.trace(source, X)
    source.train()
    assert traced.compiled(X).tolist() == traced.uncompiled(X).tolist() == [2, 2]
    assert len(caught) == 1


def test_the_error_of_scripted_code_names_its_line():
    with pytest.raises(TypeError) as failure:
        compat.script(in_callee)(io.BytesIO())
    assert "x + 1 if torch.jit.is_scripting()" in str(failure.traceback[-1].statement)
