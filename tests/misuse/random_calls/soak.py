"""Sequences of calls. A seed decides each one, whatever came before it."""

import faulthandler
import gc
import os
import random
import sys
import warnings
from unittest import mock

import numpy as np
import torch
from misuse.random_calls import (
    audits,
    ddp_logs,
    exports,
    graphs,
    handles,
    loaders,
    modules,
    scripting,
    specimens,
    tools,
    tracer,
    views,
    written_datasets,
)
from misuse.random_calls.caller import Caller
from misuse.random_calls.reach import Reach

import torchshim as ts

BURSTS = 60
HANG_SECONDS = 900  # a sequence usually takes less than one
# How often each area has a burst, and how many steps one has.
AREAS = {
    graphs: (20, 25),
    tracer: (18, 25),
    modules: (16, 25),
    views: (14, 20),
    loaders: (16, 25),
    ddp_logs: (5, 20),
    handles: (18, 12),
    scripting: (3, 12),
    written_datasets: (3, 1),
    audits: (2, 2),
    tools: (2, 1),
    exports: (3, 1),
}


def process_state():
    """What every sequence must leave as it found it."""
    return {
        "handles": ts.live_handles(),
        "trace": ts.TracingState.current(),
        "open files": len(os.listdir("/proc/self/fd")),
        "grad mode": torch.is_grad_enabled(),
        "threads of operators": torch.get_num_threads(),
        "calls of modules": vars(torch.nn.Module).get("_compiled_call_impl"),
        "warnings of tensors": torch._tensor.warnings,
    }


class Soak:
    """Writes files into the current folder."""

    def __init__(self, outcomes=()):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA never closes the files that it opens
        self.calls = self.successes = 0
        self.reach = Reach(outcomes)
        # Made now, because torch cannot compile inside the trace that a sequence may have open.
        specimens.archives()
        exports.folders()
        gc.collect()
        self.before = process_state()

    def make_calls(self, c):
        shares = [share for share, _ in AREAS.values()]
        for area in c.random.choices(list(AREAS), shares, k=BURSTS):
            # Most of the API refuses to work inside a trace.
            if area is not tracer and c.chance(0.5):
                c.close_blocks()
            for _ in range(AREAS[area][1]):
                area.step(c)

    def run(self, seed):
        for set_seed in (torch.manual_seed, np.random.seed, random.seed):
            set_seed(seed)
        c, unraisable = Caller(random.Random(seed)), []
        noting = mock.patch("sys.unraisablehook", lambda it: unraisable.append(it.exc_value))
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            with noting, self.reach.counting(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    self.make_calls(c)
                finally:
                    c.close_blocks()
                    c.pools.clear()
                gc.collect()
            if unraisable:
                raise unraisable[0]
            module = ts.trace(lambda x: x.view(x.size(0), -1) * 2, torch.ones(1, 2))
            assert module(torch.ones(3, 1)).tolist() == [[2]] * 3
            del module
            assert (after := process_state()) == self.before, (self.before, after)
        except Exception as error:
            raise AssertionError(f"the sequence with seed {seed} failed") from error
        finally:
            faulthandler.cancel_dump_traceback_later()
        self.reach.add(c.reached)
        self.calls += c.calls
        self.successes += c.successes
