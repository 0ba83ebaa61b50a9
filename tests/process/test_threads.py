"""What one thread does with torchshim does not show in another."""

import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import line_of, on_thread
from torch import nn

import torchshim as ts

pytestmark = pytest.mark.isolated


def test_warnings_warn_is_never_replaced():
    plain, calls = warnings.warn, []

    def patched(*args, **kwargs):
        calls.append(args[0])

    warnings.simplefilter("ignore")
    with ts.TracingSession() as session:
        assert warnings.warn is plain
        warnings.warn = patched  # a patch that outlasts the trace
        len(session.input(torch.ones(2)))
        on_thread(lambda: torch.ones(4).resize(2, 2))
    assert warnings.warn is patched and torch._tensor.warnings is warnings
    assert len(session.findings) == 1 and calls == ["non-inplace resize is deprecated"]


def noisy(x):
    return x + torch.randn_like(x) + torch.randperm(3)[0] + torch.rand(1)


def test_overlapping_verifies_agree_and_leave_no_filter():
    x = torch.ones(2)
    module, barrier = ts.trace(noisy, x), threading.Barrier(2, timeout=60)

    def check(_):
        traced = ts.trace(noisy, x)
        # Each call of the original waits for one on the other thread.
        return ts.verify(traced, lambda x: (barrier.wait(), noisy(x))[1], torch.ones(2))

    assert ts.verify(module, noisy, x) == []
    filters = list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(check, range(2))) == [[], []]
    assert warnings.filters == filters and not barrier.broken


def test_verifies_of_one_stateful_model_take_turns():
    model, x = nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Dropout()), torch.randn(3, 4)
    warnings.simplefilter("ignore")
    module = ts.trace(model, x)
    alone, mean = ts.verify(module, model, x), model[0].running_mean.clone()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: ts.verify(module, model, x), range(6))) == [alone] * 6
    assert torch.equal(model[0].running_mean, mean) and model[0].num_batches_tracked == 1


def draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


def seed_all():
    torch.manual_seed(5), np.random.seed(5), random.seed(5)


@pytest.mark.parametrize("thread", ["lasting", "passing"])
def test_another_threads_random_numbers_are_undisturbed(thread):
    x, drawn = torch.ones(2), []
    module = ts.trace(noisy, x)
    with ThreadPoolExecutor(1) as pool:

        def original(x):
            drawn.append(pool.submit(draw).result() if thread == "lasting" else on_thread(draw))
            return noisy(x)

        seed_all()
        assert ts.verify(module, original, x) == []
    drawn.append(draw())
    seed_all()
    assert len(drawn) > 10 and drawn == [draw() for _ in drawn]


def test_only_verifys_own_warnings_are_hidden():
    def original(x):
        warnings.warn("ours", stacklevel=1)
        on_thread(lambda: warnings.warn("theirs", stacklevel=1))
        return x.neg()

    x = torch.ones(2)
    module = ts.trace(torch.neg, x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ts.verify(module, original, x) == []
    assert {str(warning.message) for warning in caught} == {"theirs"}


def test_a_model_that_seeds_itself_is_found():
    def seeding(x):
        torch.manual_seed(3)
        return noisy(x)

    x = torch.ones(2)
    (finding,) = ts.verify(ts.trace(seeding, x), seeding, x)
    assert (finding.kind, finding.line) == ("output_differs", line_of(seeding, "manual_seed"))
    with pytest.raises(ts.TraceError, match="seeds torch's generator"):
        ts.compat.trace(seeding, x)
