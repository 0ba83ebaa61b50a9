"""Operators in ONNX Runtime beside torch, on values that an ordinary example does not have."""

import io
from math import inf, nan

import pytest
import torch
from serving import Served
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

FLOATS = [
    "x / (x.abs() + 1e-8)",
    "(x.abs() + 1e-10).log()",
    "x // y",
    "x.clone().floor_divide_(y)",
    "x % y",
    "x % -0.3",
    "torch.remainder(54321.1, x.abs() + 0.3)",
    "torch.div(x, y, rounding_mode='trunc')",
    "torch.atan2(x, y)",
    "torch.complex(y, x).angle()",
    "x.log1p() * 1e8",
    "x.expm1() * 1e8",
    "torch.ops.aten.log_sigmoid(x)",
    "x * x.sigmoid()",
    "(x / 4).sigmoid().log()",
    "(x / 4).double().sigmoid_().log()",
    "torch.logaddexp(x, y)",
    "torch.logaddexp2(x, y)",
    "torch.binary_cross_entropy_with_logits(x, y.sigmoid(), None, y.abs(), 0)",
    "x[x > 0].mean()",
    "(x[x > 0] > 1).any()",
    "(x[x > 0] > 1).all()",
    "torch.ops.aten.scaled_dot_product_attention(g, g, g, (x > 0).view(3, 2)[:, :1])",
    "torch.ops.aten.scaled_dot_product_attention(g, g, g, (x > 0).float().log().view(3, 2)[:, :1])",
]
FLOAT_CALLS = [
    ([0.1, 0.5, 0.3, 0.2, 0.6, 0.4], [0.7, 0.2, 0.9, 0.4, 0.5, 0.6]),
    ([-7.5, 0, 0, 1, 2.5, -0.5], [2, -3, 0, 0.1, 2.5, -1]),
    ([200, -200, -30, 30, -16, 90], [200, -200, 3, -7, 1, 0.5]),
    ([1e-8, 0, 1e-9, -1e-8, 1e-4, 1e-6], [1, 1, 1e-9, 0.5, 2, 3]),
    ([-1, -1, -2, -54321.1, -1, -3], [0, 0, 1, 6.2831, 0, 0]),
]
EXTREMES = [
    "x.max()",
    "x.min()",
    "g.amax(2)",
    "g.amin([2, 3])",
    "g.max(2)[0]",
    "g.max(2)[1]",
    "g.min(3, keepdim=True)[1]",
    "x.argmax()",
    "g.argmin(2)",
    "torch.aminmax(x)[0]",
    "torch.aminmax(g, dim=3)[1]",
    "torch.max_pool2d(g, 2, 1, 1)",
    "torch.max_pool1d(g[0], 2)",
    "torch.adaptive_max_pool1d(g[0], 1)[0]",
    "torch.ops.aten.adaptive_max_pool2d(g, [3, 1])[1]",
    "torch.ops.aten.max_pool2d_with_indices(g.double(), [1, 2])[1]",
    "torch.ops.aten.linalg_vector_norm(x, float('inf'))",
    "torch.ops.aten.linalg_norm(g, float('-inf'), [2])",
    "x.sign()",
    "y.scatter_reduce(0, torch.arange(6) % 4, x, 'amax')",
    "x.scatter_reduce(0, torch.arange(6) % 4, y, 'amin', include_self=False)",
]
EXTREME_CALLS = [
    ([0.1, 0.5, 0.3, 0.2, 0.6, 0.4], [0.7, 0.2, 0.9, 0.4, 0.5, 0.6]),
    ([1, 2, nan, 5, -3, 4], [1, 2, 3, nan, 5, 0]),
    ([1, 2, 3, 0, -inf, nan], [nan, inf, 3, 4, 1, nan]),
    ([nan, 2, inf, nan, 1, 0], [1, -inf, 3, 4, nan, 0]),
    ([1, 2, 3, 4, 5, 6], [-inf, -inf, 3, 4, -inf, -inf]),
]
INTEGERS = [
    "x // y",
    "torch.div(x, y, rounding_mode='trunc')",
    "torch.div(x, 3600, rounding_mode='floor')",
    "x.clone().floor_divide_(y)",
    "x * (int(x[0]) // 3)",
    "torch.ones(4).scatter_reduce(0, x % 4, y.float(), 'mean')",
    "torch.ones(4).scatter_reduce(0, x % 4, y.float(), 'mean', include_self=False)",
    "(x + 36028797018963969).sum()",
    "(x + 36028797018963969).view(2, 1, 2).sum([0, -1], keepdim=True)",
    "x.view(2, 2).int().sum(0)",
    "x[x > 0].sum()",
]
INTEGER_CALLS = [
    ([1, 2, 3, 4], [7, 3, 2, 5]),
    ([-7, 8, -9, -4], [2, -3, -4, 2]),
    ([1699999199, 16777217, 2**40 + 1, -3000000001], [1, 1, 7, 10]),
]


def exported(folder, expressions, example, **options):
    """One model gives all the expressions, as each export takes a second."""
    lines = (
        "def f(x, y):",
        "g = y.flatten()[:6].view(1, 1, -1, 2)",
        f"return {', '.join(expressions)},",
    )
    function = torch.jit.CompilationUnit("\n  ".join(lines) + "\n").f
    ts.export(io.BytesIO(function.save_to_buffer()), folder / "m.onnx", example, **options)
    return function, Served(folder / "m.onnx")


@pytest.mark.parametrize(
    "expressions, calls, dtype",
    [
        (FLOATS, FLOAT_CALLS, torch.float32),
        (EXTREMES, EXTREME_CALLS, torch.float32),
        (INTEGERS, INTEGER_CALLS, torch.int64),
    ],
    ids=["floats", "extremes", "integers"],
)
def test_values_that_the_example_lacks(tmp_path, expressions, calls, dtype):
    calls = [tuple(torch.tensor(each, dtype=dtype) for each in call) for call in calls]
    function, served = exported(tmp_path, expressions, calls[0])
    for call in calls:
        actual, expected = (
            dict(zip(expressions, f(*call), strict=True)) for f in (served, function)
        )
        tolerance = 1e-4 * dtype.is_floating_point
        assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_sizes_that_the_example_lacks(tmp_path):
    expressions = [
        "x * ((20 - x.size(2)) // 3)",
        "x * -(-x.size(2) // 4)",
        "torch.adaptive_avg_pool1d(x, 3)",
        "torch.ops.aten.adaptive_avg_pool2d(x, [3, 4])",
        "torch.max_pool1d(x, 3, 2, 1)",
        "torch.adaptive_max_pool1d(x, 3)[0]",
        "torch.ops.aten.adaptive_max_pool2d(x, [3, 4])[1]",
        "torch.ops.aten.upsample_nearest1d(x, [24], None)",
        "torch.ops.aten.upsample_nearest1d(x, None, [1.3])",
        "torch.ops.aten._upsample_nearest_exact2d(x[None], [5, 24], None)",
        "x * torch.ceil(x.size(2) / 3)",
        "(x * 9).long().sum(2)",
    ]
    example, free = (torch.randn(1, 2, 16), torch.ones(6)), [{2: "time"}, None]
    function, served = exported(tmp_path, expressions, example, dynamic_shapes=free)
    for length in range(5, 41):
        call = torch.randn(1, 2, length), example[1]
        assert_close(served(*call), list(function(*call)))


def test_an_integer_product_that_would_be_rounded_is_an_error(tmp_path):
    ones = torch.ones(2, dtype=torch.int64)
    _, served = exported(tmp_path, ["(x * y).prod()"], (ones, ones))
    assert served(ones * (2**26 + 1), ones) == [(2**26 + 1) ** 2]
    with pytest.raises(Exception, match="inexact"):
        served(ones * (2**27 + 1), ones)


def test_a_negative_token_is_an_error_as_in_torch(tmp_path):
    table = torch.randn(6, 2)
    _, served = exported(tmp_path, ["torch.embedding(y, x)"], (torch.tensor([0, 5]), table))
    with pytest.raises(Exception, match="out of data bounds"):
        served(torch.tensor([0, -1]), table)
