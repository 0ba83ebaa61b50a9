"""Models, archives and comparisons that the GPU tests share."""

import copy
import io

import pytest
import torch
import zoo
from support import stock
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

# Torch runs quantized layers on the CPU only, and the others make CPU tensors in their code.
CPU_ONLY = {
    "quantized_dynamic",
    "quantized_static",
    "greedy_decoder",
    "string_ops",
    "traced_device_dtype",
    "hf_bert_traced",
}
PORTABLE = [name for name in zoo.ZOO if name not in CPU_ONLY]


def to_gpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cuda", copy=True), tree)


def to_cpu(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), tree)


def first_call(name):
    """The method and its arguments. Torch wants a packed sequence's lengths on the CPU."""
    method, args = zoo.calls(name)[0]
    return method, (to_gpu(args[0]), args[1]) if name == "lstm_packed" else to_gpu(tuple(args))


def stock_results(name, calls=3):
    """What torch's own interpreter gives on the CPU, call after call."""
    method, args = zoo.calls(name)[0]
    original = getattr(stock("load")(zoo.archive(name)), method)
    return [to_cpu(original(*copy.deepcopy(args))) for _ in range(calls)]


def assert_near(actual, expected, tolerance=3e-3):
    """By default cuDNN computes in TF32, which has about three decimal digits."""
    assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def saved(module):
    module.save(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def convnet():
    """Wide enough for cuDNN to use its TF32 kernels."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(64, 4, 3)).eval()


def images(**options):
    return torch.randn(2, 3, 32, 32, **options)


def vision(name):
    return pytest.importorskip("torchvision").models.get_model(name), torch.randn(2, 3, 64, 64)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4)

    def forward(self, x):
        return x + self.table(torch.arange(x.size(1), device=x.device))
