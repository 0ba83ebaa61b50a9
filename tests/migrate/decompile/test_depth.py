"""Code that is nested up to the stated limits is decompiled, and deeper code is refused."""

import inspect
import io
import sys

import pytest
import torch
from decompiling import assert_same_calls, decompiled

pytestmark = pytest.mark.filterwarnings("ignore")


def indented(heads, body="x = x + 1"):
    lines = [*heads, body]
    return "".join(" " * depth + f"{line}\n" for depth, line in enumerate(lines, 1)) + " return x"


def chain(text, count, separator=""):
    return separator.join(text.format(n=n) for n in range(count))


SHAPES = {
    "elif": lambda n: " if " + chain("k == {n}:\n  x = x + {n}\n", n, " elif ") + " return x",
    "return": lambda n: chain(" if k == {n}:\n  return x + {n}\n x = x + 2\n", n) + " return x",
    "and": lambda n: " return x + int(" + chain("k != {n}", n, " and ") + ")",
    "choice": lambda n: " return x + (" + chain("{n} * 2 if k == {n} else ", n) + "0)",
    "continue": lambda n: (
        " for i in range(k):\n"
        + chain("  if i == 2 * {n}:\n   continue\n  x = x + 1\n", n - 1)
        + " return x"
    ),
    "if": lambda n: indented(
        f"if k > {i} and x.sum() > 0:" if i % 2 else "if k:" for i in range(n)
    ),
    "for": lambda n: indented(f"for i{i} in range(min(k, 1)):" for i in range(n)),
}


def archive(shape, depth):
    source = f"def f(x, k: int):\n{SHAPES[shape](depth)}\n"
    return io.BytesIO(torch.jit.CompilationUnit(source).f.save_to_buffer())


@pytest.mark.parametrize("shape", SHAPES)
def test_the_deepest_code_that_is_allowed(shape):
    deepest = archive(shape, {"for": 20, "if": 95}.get(shape, 148))
    assert_same_calls(deepest, [("forward", (torch.ones(2), k)) for k in (0, 70, 147, 200)])


def test_loops_that_python_cannot_compile_are_refused_with_their_line():
    with pytest.raises(ValueError, match=r"for i20 in range.*cannot nest loops over 20 deep"):
        decompiled(archive("for", 100))


def test_indents_that_python_cannot_compile_are_refused_with_their_line():
    heads = (f"if k > {i}:\n{' ' * (i + 2)}x = x + 1" for i in range(120))
    source = f"def f(x, k: int):\n{indented(heads)}\n"
    with pytest.raises(ValueError, match=r"if k > 95.*cannot indent over 95 levels"):
        decompiled(io.BytesIO(torch.jit.CompilationUnit(source).f.save_to_buffer()))


@pytest.mark.isolated
def test_a_caller_with_little_stack_left_gets_the_model_and_keeps_its_limit():
    decompiled(archive("elif", 2))  # imports need frames too
    deep, limit = archive("elif", 148), len(inspect.stack()) + 100
    sys.setrecursionlimit(limit)
    assert decompiled(deep)(torch.zeros(1), 147) == 147
    assert sys.getrecursionlimit() == limit
