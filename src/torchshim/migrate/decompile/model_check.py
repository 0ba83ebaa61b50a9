"""Compares a decompiled model with its original on an example."""

from __future__ import annotations

from typing import Any

import torch

from torchshim._common.text import one_line
from torchshim.jit.module import Module
from torchshim.migrate.decompile.ir import NotDecompilable
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison


def require_forward(module: Module) -> None:
    if "forward" not in module.methods:
        raise ValueError(f"an example needs a forward method, and there are only {module.methods}")


def run_original(module: Module, example: Arguments) -> Comparison:
    """Changes the module's state, and raises the module's own error if it rejects the example."""

    def original(*args: Any, **kwargs: Any) -> Any:
        return module.call("forward", args, kwargs, hooks=True, as_torch=True)

    with torch.enable_grad():  # a model may call autograd itself
        # The second call shows whether both models carry the same state between calls.
        return Comparison(original, [example] * 2)


def require_match(comparison: Comparison, model: torch.nn.Module) -> None:
    with torch.enable_grad():
        mismatch = comparison.mismatch(model)
    if mismatch:
        message = one_line(f"the decompiled model is wrong {mismatch}")
        raise NotDecompilable(message) from mismatch.error
