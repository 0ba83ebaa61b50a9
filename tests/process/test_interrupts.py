"""Ctrl-C at any line leaves the thread, the model and the loader whole."""

import contextlib
import copy
import os
import random
import sys
import warnings

import numpy as np
import pytest
import torch
from process.interrupts import interruptions
from torch import nn

import torchshim as ts

pytestmark = pytest.mark.isolated

# `verify` is interrupted at every line of the files that change or restore the model, the
# generators or the thread, and at one line in STRIDE of the others.
RESTORING_FILES = (
    "verify/__init__",
    "saved_state",
    "side_by_side",
    "turns",
    "quiet",
    "random_replay",
    "assignments",
)
STRIDE = int(os.environ.get("TORCHSHIM_INTERRUPT_STRIDE", "5"))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.calls, self.log = nn.Parameter(torch.ones(2)), 0, []
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        self.log.append(random.random())
        self.latest = x if x.sum() > 0 else None
        self.total.add_(x.detach())
        return nn.functional.dropout(x, 0.5) * self.gain * len(x) * x.sum().item() + self.calls


def with_trace(model, x):
    ts.trace(model, x)


def with_session(model, x):
    with ts.TracingSession(model) as session:
        y = model(session.input(x))
        with session.paused():
            z = y.detach().neg()
        session.output(session.splice("aten::neg", [y], z))


def with_exit_stack(model, x):
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(ts.TracingSession(model))
        session.output(model(session.input(x)))


def with_state(model, x):
    with ts.TracingState().activate():
        x.neg().sum().item(), len(x), bool(x[0])


def with_failure(model, x):
    with contextlib.suppress(RuntimeError):
        ts.trace(lambda x: x @ torch.ones(3), x)


def process_state():
    return (
        torch._C._get_tracing_state(),
        str(torch._C._dispatch_tls_local_include_set()),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._tensor.warnings,
        list(warnings.filters),
        sys.getprofile(),
    )


@pytest.mark.parametrize("way", ["with_trace", "with_session", "with_state", "with_failure"])
def test_the_thread_stops_tracing(way):
    warnings.simplefilter("ignore")
    model, x = Stateful(), torch.ones(2)

    def action():
        globals()[way](model, x)

    action()
    before = process_state()
    for interruption in interruptions(action):
        try:
            interruption(action)
        except KeyboardInterrupt:
            # Checked here, while the traceback still keeps the session alive.
            assert process_state() == before, interruption
        else:
            assert not interruption.struck, f"{interruption} was swallowed"
        assert ts.trace(torch.neg, x)(x).tolist() == [-1, -1]
    forgive_leaks()


def forgive_leaks():
    """A handle that is interrupted between C and its wrapper has no owner to free it."""
    ts.live_handles = dict


def test_a_session_in_an_exit_stack():
    warnings.simplefilter("ignore")
    with_exit_stack(Stateful(), torch.ones(2))
    assert ts.TracingState.current() is None


def test_verify_leaves_the_model_whole():
    warnings.simplefilter("ignore")
    model, x = Stateful(), torch.ones(2)
    module = ts.trace(model, x)
    del model.latest

    def state():
        attributes = [(name, id(value)) for name, value in vars(model).items()]
        generators = random.getstate(), torch.get_rng_state().tolist()
        return attributes, model.total.tolist(), copy.copy(model.log), generators, process_state()

    def action():
        assert ts.verify(module, model, x, vary=())

    before = state()
    for number, interruption in enumerate(interruptions(action)):
        if number % STRIDE == 0 or any(name in interruption.place[0] for name in RESTORING_FILES):
            interruption.must_escape(action)
            assert state() == before, interruption
    forgive_leaks()


def make_loader(kind):
    if kind.startswith("drop-in"):
        rows = torch.utils.data.StackDataset(torch.arange(13) if "native" in kind else range(5))
        sampler = torch.utils.data.DistributedSampler(rows, 1, 0)
        return ts.DataLoader(rows, 2, sampler=sampler)
    if kind == "python":
        return ts.make_data_loader(range(7), 2, collate_fn=lambda rows: (np.array(rows),))
    columns = np.arange(7), torch.arange(7)
    return ts.make_data_loader(ts.TensorDataset(*columns), 2, workers=2 * (kind == "workers"))


def rows_of(batches):
    return [batch[0].tolist() for batch in batches]


@pytest.mark.parametrize("kind", ["native", "workers", "python", "drop-in native", "drop-in"])
@pytest.mark.parametrize("going_on", ["same pass", "saved state"])
def test_the_loader_loses_no_batch(kind, going_on):
    reference = make_loader(kind)
    first_epoch, second_epoch = rows_of(reference), rows_of(reference)
    counted = make_loader(kind)
    for interruption in interruptions(lambda: list(counted), every_visit=True):
        loader, seen, passes = make_loader(kind), [], []

        def action(loader=loader, seen=seen, passes=passes):
            passes.append(iter(loader))
            seen.extend(passes[0])

        interruption.must_escape(action)
        if going_on == "same pass":
            seen.extend(passes[0] if passes else loader)
        elif len(seen) < len(first_epoch):
            state, loader = loader.state_dict(), make_loader(kind)
            loader.load_state_dict(state)
            seen.extend(loader)
        assert rows_of(seen) == first_epoch, interruption
        assert rows_of(loader) == second_epoch, interruption
    forgive_leaks()
