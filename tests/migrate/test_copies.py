"""Copies keep what was shared shared, and running them leaves the original alone."""

import copy

import pytest
import torch
from decompiling import imported
from support import archive_of, scripted, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim.migrate.copies import scratch_copy

pytestmark = pytest.mark.filterwarnings("ignore")


class Box:
    def __init__(self, content: torch.Tensor):
        self.content = content


class Windows(nn.Module):
    """Every kind of attribute holds a window on one storage."""

    def __init__(self):
        super().__init__()
        whole = torch.zeros(2, 4)
        self.register_buffer("whole", whole)
        self.register_buffer("head", whole[0, :2])
        self.gain = nn.Parameter(whole[0, 1:3], requires_grad=False)
        self.columns = [whole[:, 3], whole.t()[0]]
        self.box = Box(whole[1, 1:3])

    def forward(self, x):
        self.head.add_(x)
        self.columns[0].add_(self.gain)
        self.box.content.add_(self.columns[1])
        return self.whole * 1


class OwnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.zeros(4))
        self.head = self.whole[:2]

    def forward(self, x):
        self.head.add_(x)
        return self.whole * 1

    @torch.jit.export
    def __getstate__(self):
        return self.whole, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.whole, self.training = state
        self.head = self.whole[:2]


def decompiled_folder(module, folder):
    ts.decompile(module, folder, example_inputs=torch.ones(2))
    return imported(folder).load()


COPIES = {
    "module": lambda module, _: copy.deepcopy(module),
    "view": lambda module, _: copy.deepcopy(module.to_torch()),
    "to_python": lambda module, _: module.to_python(),
    "folder": decompiled_folder,
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("kind", [Windows, OwnState])
def test_a_copy_shares_storage_as_the_original_does(tmp_path, kind, way):
    eager, module, x = kind(), scripted(kind()), torch.tensor([1.0, 2.0])
    twin = COPIES[way](module, tmp_path / "out")
    for _ in range(3):
        assert_close(twin(x), eager(x))
    assert_close(module(x), kind()(x))


def test_a_view_of_a_quantized_model_is_copied():
    eager = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    assert_close(
        copy.deepcopy(scripted(eager).to_torch())(torch.ones(1, 2)), eager(torch.ones(1, 2))
    )


def test_a_constant_that_a_trace_writes_to_gets_its_values_back():
    total, x = torch.zeros(2), torch.ones(2)
    traced = stock("trace")(lambda x: total.add_(x) * 1, x, check_trace=False)
    module = ts.load(archive_of(traced))
    with scratch_copy(module) as twin:
        assert [twin(x)[0].item() for _ in range(2)] == [2, 3]
    assert module(x)[0].item() == 2 and twin.closed
