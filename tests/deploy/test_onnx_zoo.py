"""Whole archives in ONNX Runtime, beside torch's own interpreter."""

import copy

import pytest
import zoo
from serving import Served, tensors_of
from support import stock
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

NO_PROGRAM = {"greedy_decoder", "string_ops"}


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in NO_PROGRAM])
def test_the_onnx_model_matches_call_after_call(name, tmp_path):
    method, args = zoo.calls(name)[0]
    ts.export(zoo.archive(name), tmp_path / "m.onnx", tuple(args), method=method)
    served, original = Served(tmp_path / "m.onnx"), stock("load")(zoo.archive(name))
    for _ in range(100 if served.state else 1):
        expected = getattr(original, method)(*copy.deepcopy(args))
        assert_close(served(*args), tensors_of(expected), rtol=1e-3, atol=1e-4)
