"""A program is right at every size that it accepts, and says which it rejects."""

import io
import warnings

import pytest
import torch
from support import scripted
from torch import nn
from torch.testing import assert_close

import torchshim as ts

DYNAMIC = torch.export.Dim.DYNAMIC
SIZES = (0, 1, 2, 3, 4, 8, 9, 12)


def compiled(body):
    """Torch's function of `x`, in which `n` is `x.size(0)`, and the same as our module."""
    lines = ["def f(x):", "n = x.size(0)", *body.split("\n")]
    function = torch.jit.CompilationUnit("\n  ".join(lines) + "\n").f
    return function, ts.load(io.BytesIO(function.save_to_buffer()))


def with_notes(export):
    """The program that it gives, saved and loaded, and its notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.export.save(export(), saved := io.BytesIO())
    saved.seek(0)
    notes = [str(each.message) for each in caught if "the program" in str(each.message)]
    return torch.export.load(saved).module(), " ".join(notes)


def rejected(program, original, shapes):
    """The shapes that only the program rejects. It must be right at the rest, for either sign."""
    found = set()
    for shape in shapes:
        values = torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)
        for x in (values, -values):
            try:
                expected = original(x.clone())
            except (RuntimeError, torch.jit.Error):
                with pytest.raises((AssertionError, IndexError, RuntimeError)):
                    program(x)
                continue
            try:
                result = program(x)
            except (AssertionError, RuntimeError):
                found.add(shape)
            else:
                assert_close(result, expected)
    return found


def rejected_batches(program, original):
    return {n for n, _ in rejected(program, original, [(n, 3) for n in SIZES])}


@pytest.mark.parametrize(
    "body",
    [
        "if n > 1:\n  x = x - x.mean(0)\nreturn x",
        "if n > 1:\n  x.mul_(2)\nreturn x",
        "return x * 2 if n == 1 else x + 1",
        "return x * 2 if n > 8 or n % 2 == 1 else x + 1",
        "return x / max(n - 1, 1) + abs(n - 3)",
        "return x.sum(1, keepdim=True).squeeze() + 1",
        "if x.sum() < 0:\n  if x.numel() < 6:\n    x = x + 1\nreturn x",
        "return x if x.sum() > 0 else torch.cat([x, x])",
    ],
)
def test_it_is_right_at_every_size(body):
    original, module = compiled(body)
    example = torch.ones(4, 3)
    program, notes = with_notes(lambda: module.export(example, dynamic_shapes=[{0: DYNAMIC}]))
    assert rejected_batches(program, original) <= ({0} if "is 0" in notes else set())


@pytest.mark.parametrize(
    "body, sizes, note",
    [
        ("if n > 1:\n  x = x.sum(0)\nreturn x", {0, 1}, r"x.size(0) is 1, because of <string>:3"),
        ("return x + 1 if n > 0 else x.sum()", {0}, "x.size(0) is 0"),
        ("return x[:, 0] if n > 8 else x", {9, 12}, "unless x.size(0) <= 8"),
        ("return x + x.squeeze().dim()", {1}, "is 1"),
        ("return x + x[:2].size(0)", {0, 1}, "is 1"),
        ("for _ in range(min(n, 2)):\n  x = x + 1\nreturn x", {0, 1}, "is 1"),
        # No call that export makes takes this side.
        ("if x.sum() < 0:\n  x = x + x.squeeze(0).size(0)\nreturn x", {1}, "is 1"),
        (
            "k = 2 if x.sum() > 0 else 3\nif x.sum() < 0:\n  k = x[:2].size(0)\nreturn x + k",
            {0, 1},
            "is 1",
        ),
        ("assert n > 1\nreturn x + 1", set(), "is 1"),
    ],
)
def test_it_rejects_a_size_at_which_it_would_be_wrong(body, sizes, note):
    original, module = compiled(body)
    example = torch.ones(4, 3)
    program, notes = with_notes(lambda: module.export(example, dynamic_shapes=[{0: DYNAMIC}]))
    assert rejected_batches(program, original) == sizes and note in notes


def test_two_axes_are_rejected_only_together():
    original, module = compiled("if x.numel() == 1:\n  x = x.sum()\nreturn x")
    shapes = [{0: DYNAMIC, 1: DYNAMIC}]
    program, notes = with_notes(lambda: module.export(torch.ones(4, 3), dynamic_shapes=shapes))
    assert rejected(program, original, [(1, 1), (1, 2), (5, 1), (2, 2)]) == {(1, 1)}
    assert "x.size(0) is 1 and x.size(1) is 1" in notes


def test_a_derived_size_is_checked_where_its_root_is_one():
    original, module = compiled("if n > 2:\n  x = x.sum()\nreturn x")
    shapes = [{0: 2 * torch.export.Dim("half", max=9)}]
    program, notes = with_notes(lambda: module.export(torch.ones(6, 3), dynamic_shapes=shapes))
    assert rejected(program, original, [(2, 3), (4, 3), (8, 3)]) == {(2, 3)} and "if n > 2" in notes


def test_a_squeezed_size_that_values_decide_is_checked():
    original, module = compiled("return x + (x > 0).nonzero().squeeze(1).squeeze().dim()")
    program, notes = with_notes(lambda: module.export(torch.ones(3)))
    assert_close(program(x := torch.tensor([1.0, 1, 0])), original(x))
    with pytest.raises(RuntimeError, match="squeezed size"):
        program(torch.tensor([1.0, 0, 0]))
    assert "squeezed size" in notes


class Sum(nn.Module):
    def forward(self, x, y):
        return x + y


def test_a_note_says_that_it_does_not_broadcast():
    module, example = scripted(Sum()), (torch.ones(4), torch.ones(4))
    program, notes = with_notes(lambda: module.export(example, dynamic_shapes=[{0: DYNAMIC}] * 2))
    assert "unless x.size(0) == y.size(0)" in notes
    with pytest.raises(AssertionError, match="Guard failed"):
        program(torch.ones(4), torch.ones(1))


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        if x.size(0) > 1:
            x = x.mean(0)
        return x + self.calls


def test_a_rejected_call_changes_no_state():
    module, x = scripted(Centres()), torch.ones(4, 3)
    program, _ = with_notes(lambda: module.export(x, dynamic_shapes=[{0: DYNAMIC}]))
    with pytest.raises(RuntimeError, match=r"x.size\(0\) is 1"):
        program(x[:1])
    assert_close(program(x.clone()), Centres()(x))


def test_a_view_in_another_model_rejects_such_a_size_too():
    original, module = compiled("return x - x.mean(0) if n > 1 else x")
    outer, example = nn.Sequential(module.to_torch()), (torch.ones(4, 3),)
    program, notes = with_notes(
        lambda: torch.export.export(outer, example, dynamic_shapes=[{0: DYNAMIC}])
    )
    assert rejected_batches(program, original) == {0, 1} and "is 1" in notes


@pytest.mark.parametrize("factor", [1, 2])
def test_a_derived_size_is_rehearsed_at_1(factor):
    function, module = compiled("return x * x.squeeze().dim()")
    free = [{0: factor * torch.export.Dim("n") + 1}]
    program, notes = with_notes(lambda: module.export(torch.ones(5, 3), dynamic_shapes=free))
    assert rejected(program, function, [(1, 3), (3, 3), (7, 3)]) == {(1, 3)}
    assert "x.size(0) is 1" in notes


def test_a_size_that_is_rounded_can_be_saved():
    function, module = compiled("return x * torch.ceil(n / 4) + torch.floor((5 - n) / 2.5)")
    program, _ = with_notes(lambda: module.export(torch.ones(6, 3), dynamic_shapes=[{0: DYNAMIC}]))
    assert rejected_batches(program, function) == set()


@pytest.mark.isolated
def test_offsets_stay_valid_at_other_sizes():
    bags, words = nn.EmbeddingBag(10, 2, mode="max"), torch.arange(8)
    free = [{0: DYNAMIC}, {0: DYNAMIC}]
    program = scripted(bags).export((words[:5], torch.tensor([0, 2, 3])), dynamic_shapes=free)
    assert_close(program.module()(words, words[::2]), bags(words, words[::2]))
