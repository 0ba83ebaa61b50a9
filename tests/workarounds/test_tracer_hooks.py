import warnings

import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated


def strict_trace_by_torch():
    """What a caller and the traced code see when torch's tracer may not warn."""
    events = []

    def branch(x):
        try:
            return x * 2 if x.sum() > 0 else x
        finally:
            events.append("finally")

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Converting a tensor")
        try:
            torch._C._create_function_from_trace(
                "branch", branch, (torch.ones(2),), lambda tensor: "", True, False, []
            )
        except Exception as error:
            events += [type(error), type(error.__cause__)]
    return events


def test_torchs_own_tracer_fails_as_it_did_before_our_first_trace():
    before = strict_trace_by_torch()
    ts.trace(torch.neg, torch.ones(2))
    assert len(before) == 3 and strict_trace_by_torch() == before
