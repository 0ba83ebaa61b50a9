"""Whole archives as saved programs, beside torch's own interpreter."""

import copy
import io

import pytest
import torch
import zoo
from support import stock
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

REFUSED = {
    "greedy_decoder": r"while len\(tokens\)",
    "string_ops": "depends on a tensor's values",
}


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in REFUSED])
def test_the_saved_program_matches_call_after_call(name):
    method, args = zoo.calls(name)[0]
    module, original = ts.load(zoo.archive(name)), stock("load")(zoo.archive(name))
    saved = io.BytesIO()
    torch.export.save(module.export(tuple(args), method=method), saved)
    program = torch.export.load(io.BytesIO(saved.getvalue())).module()
    for _ in range(3):
        expected = getattr(original, method)(*copy.deepcopy(args))
        assert_close(program(*copy.deepcopy(args)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause_and_points_to_decompile(name):
    with pytest.raises(ts.TorchError, match=f"{REFUSED[name]}.*torchshim decompile"):
        ts.load(zoo.archive(name)).export(tuple(zoo.calls(name)[0][1]))
