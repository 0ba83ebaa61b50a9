"""Runs a decompiled model beside its original."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable
from typing import Any

import torch

from torchshim._text import one_line
from torchshim._trees import map_leaves
from torchshim.jit.module import Module
from torchshim.jit.objects import Object
from torchshim.migrate.decompile.ir import NotDecompilable
from torchshim.tracing.compare import difference
from torchshim.tracing.example import Arguments
from torchshim.tracing.randomness import Replay


def _comparable(leaf: Any) -> Any:
    """Enums, devices and script objects, in one form for both models."""
    if isinstance(leaf, enum.Enum):
        return leaf.value
    if isinstance(leaf, torch.device):
        return str(leaf)
    if isinstance(leaf, Object):
        fields = {each.name: leaf.read(each.name, as_torch=True) for each in leaf.type.attributes}
        return map_leaves(_comparable, fields)
    is_object = hasattr(leaf, "__dict__") and not isinstance(leaf, torch.Tensor)
    return map_leaves(_comparable, vars(leaf)) if is_object else leaf


def _outcome(function: Callable[..., Any], example: Arguments) -> tuple[Any, Any]:
    """The result, and the arguments as the call leaves them."""
    args, kwargs = fresh = example.fresh()
    with torch.enable_grad():  # a model may call autograd itself
        result = Replay(0).call(lambda: function(*args, **kwargs))
    return map_leaves(_comparable, result), fresh.arrays()


def _problem(
    original: Callable[..., Any], model: torch.nn.Module, example: Arguments
) -> str | None:
    expected, expected_arguments = _outcome(original, example)
    try:
        actual, arguments = _outcome(model, example)
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error)[:300]}"
    if difference(expected_arguments, arguments):
        return "it changes its arguments differently"
    return difference(expected, actual)


def check(module: Module, model: torch.nn.Module, example: Arguments) -> None:
    """Raises NotDecompilable, or the module's own error if it rejects the example."""
    if "forward" not in module.methods:
        raise ValueError(f"an example needs a forward method, and there are only {module.methods}")
    twin = copy.deepcopy(module)

    def original(*args: Any, **kwargs: Any) -> Any:
        return twin.call("forward", args, kwargs, hooks=True, as_torch=True)

    # The second call shows whether state is carried over alike.
    if problem := _problem(original, model, example) or _problem(original, model, example):
        message = f"the decompiled model is wrong for {example.describe()}: {problem}"
        raise NotDecompilable(one_line(message))
