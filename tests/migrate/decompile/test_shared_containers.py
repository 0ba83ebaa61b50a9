"""Attributes that were one list or dict when the archive was saved stay one."""

import enum

import pytest
import torch
from decompiling import assert_same_archive, assert_same_calls, imported, rescripted
from support import archive_of, stock
from torch import nn

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.nested = [1], [2], {"a": ([3], 4)}

    @torch.jit.export
    def join(self):
        self.second = self.first
        self.nested["a"] = (self.first, 5)

    def forward(self, n: int):
        self.first.append(n)
        return sum(self.second), sum(self.nested["a"][0])


class Kind(enum.Enum):
    ONLY = 1


class WithAnObject(Plain):
    def __init__(self):
        super().__init__()
        self.kind = Kind.ONLY


@pytest.mark.parametrize("model", [Plain, WithAnObject])
@pytest.mark.parametrize("is_joined", [True, False])
def test_a_change_shows_through_each_holder(tmp_path, model, is_joined):
    scripted = stock("script")(model())
    if is_joined:
        scripted.join()
    archive, calls = archive_of(scripted), [("forward", (10,)), ("forward", (20,))]
    ts.decompile(scripted, tmp_path / "out", example_inputs=(3,))
    assert_same_calls(archive, calls)
    assert_same_archive(archive, calls, rescripted(tmp_path / "out"))
    code = imported(tmp_path / "out")
    code.save(code.load())
    assert_same_calls(archive, calls, code.load())
