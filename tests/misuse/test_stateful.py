"""Seeded sequences of random calls. `make soak` runs far more of them."""

import gc
import itertools
import os
import random

import pytest
from misuse.random_calls.caller import Caller
from misuse.random_calls.reach import DECLARED, OUT_OF_REACH, OUTCOMES, PUBLIC, RARE_OUTCOMES, Reach
from misuse.random_calls.soak import Soak
from support import SOAK_CALLS

import torchshim as ts


def soak_until(calls, first_seed, outcomes):
    """Goes on for a while if something has not been reached, as that may be bad luck."""
    soak = Soak(outcomes)
    for seed in itertools.count(first_seed):
        if seed % 50 == 0:
            print(f"seed {seed}: {soak.calls:,} calls so far, {soak.successes:,} without error")
        soak.run(seed)
        gc.freeze()  # or what torch imports on demand would make every collection slow
        has_all = soak.reach.missed() <= OUT_OF_REACH
        if soak.calls >= (calls if has_all else max(calls, 300_000)):
            break
    missed = sorted(soak.reach.missed() ^ OUT_OF_REACH)
    assert not missed, f"no random call succeeds in {missed}, or one does and it is OUT_OF_REACH"
    assert 0.4 * soak.calls < soak.successes < 0.9 * soak.calls
    return soak


@pytest.mark.isolated
def test_random_sequences_reach_every_c_function_and_public_name(tmp_path):
    os.chdir(tmp_path)
    soak_until(15_000, 0, OUTCOMES)


def test_only_a_call_that_succeeds_reaches_its_function():
    reach, graph = Reach(), ts.Graph()
    with reach.counting():
        graph.copy()
        graph.close()
        with pytest.raises(ts.ClosedError):
            graph.lint()
    assert len(DECLARED) > 100 and set(DECLARED) - reach.missed() == {"ts_graph_copy", "ts_release"}


def test_only_a_result_or_an_error_reaches_a_public_name():
    reach, c = Reach(), Caller(random.Random(0))
    c.call(ts.audit, None)
    c.call(ts.live_handles)
    c.call(ts.Graph).close()
    c.use("Graph", "lint")
    reach.add(c.reached)
    names = "live_handles", "Graph", "ClosedError", "TorchShimError"
    assert set(PUBLIC) - reach.missed() == {f"torchshim.{name}" for name in names}


@pytest.mark.skipif(not SOAK_CALLS, reason="run by `make soak`")
def test_soak(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seed = int(os.environ.get("TORCHSHIM_SOAK_SEED", "100"))
    soak = soak_until(SOAK_CALLS, seed, OUTCOMES | RARE_OUTCOMES)
    fewest = min((count, name) for name, count in soak.reach.successes.items() if count)
    print(f"{soak.calls:,} calls, {soak.successes:,} without error. Fewest successes: {fewest}")
