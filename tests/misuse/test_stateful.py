"""Hypothesis picks the sequences. `make soak` runs the same machine for far longer."""

import gc
import os
import random

import hypothesis
import pytest
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from misuse.random_calls import Caller
from support import SOAK_CALLS

import torchshim as ts

keys = st.sampled_from(["a", "b", "", "é\0"])


class Machine(stateful.RuleBasedStateMachine):
    calls = successes = 0

    def __init__(self):
        super().__init__()
        self.caller, self.data, self.expected = Caller(), ts.DDPLoggingData(), {}

    @stateful.rule(
        areas=st.lists(
            st.sampled_from(["tracer", "ir", "plans", "loaders", "lifetimes"]),
            min_size=1,
            max_size=4,
        ),
        seed=st.integers(0, 2**32),
    )
    def random_calls(self, areas, seed):
        generator = random.Random(seed)
        for area in areas:
            self.caller.burst(area, generator, 3 if area == "lifetimes" else 25)

    @stateful.rule(
        changes=st.dictionaries(keys, st.integers() | st.none(), max_size=3),
        replace=st.booleans(),
        removed=keys,
    )
    def edit_map(self, changes, replace, removed):
        is_valid = all(
            value is not None and -(2**63) <= value < 2**63 for value in changes.values()
        )
        try:
            setattr(self.data, "ints_map", changes) if replace else self.data.ints_map.update(
                changes
            )
        except (TypeError, OverflowError):
            assert not is_valid
        else:
            assert is_valid
            self.expected = changes if replace else self.expected | changes
        assert self.data.ints_map.pop(removed, None) == self.expected.pop(removed, None)
        assert list(self.data.ints_map.items()) == sorted(self.expected.items())

    @stateful.rule()
    def collect(self):
        gc.collect()

    def teardown(self):
        self.caller.finish()
        Machine.calls += self.caller.calls
        Machine.successes += self.caller.successes
        module = ts.trace(lambda x: x.view(x.size(0), -1) * 2, torch.ones(1, 2))
        assert module(torch.ones(3, 1)).tolist() == [[2]] * 3


def drive(seed, examples):
    settings = hypothesis.settings(
        max_examples=examples,
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(hypothesis.seed(seed)(Machine), settings=settings)


@pytest.mark.isolated
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences(seed):
    drive(seed, 20)
    assert 0.2 * Machine.calls < Machine.successes < 0.9 * Machine.calls


@pytest.mark.skipif(not SOAK_CALLS, reason="run by `make soak`")
def test_soak():
    seed = int(os.environ.get("TORCHSHIM_SOAK_SEED", "100"))
    while Machine.calls < SOAK_CALLS:
        drive(seed := seed + 1, 50)
        print(f"seed {seed}: {Machine.calls:,} calls so far, {Machine.successes:,} without error")
    assert Machine.successes > 0.2 * Machine.calls
