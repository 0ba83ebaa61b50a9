"""Runs a decompiled model beside its original."""

from __future__ import annotations

import copy
from typing import Any

import torch

from torchshim._text import one_line
from torchshim.jit.module import Module
from torchshim.migrate.decompile.ir import NotDecompilable
from torchshim.tracing.comparison import Comparison
from torchshim.tracing.example import Arguments


def check(module: Module, model: torch.nn.Module, example: Arguments) -> None:
    """Raises NotDecompilable, or the module's own error if it rejects the example."""
    if "forward" not in module.methods:
        raise ValueError(f"an example needs a forward method, and there are only {module.methods}")
    twin = copy.deepcopy(module)

    def original(*args: Any, **kwargs: Any) -> Any:
        return twin.call("forward", args, kwargs, hooks=True, as_torch=True)

    with torch.enable_grad():  # a model may call autograd itself
        # The second call shows whether state is carried over alike.
        mismatch = Comparison(original, [example] * 2).mismatch(model)
    if mismatch:
        raise NotDecompilable(
            one_line(f"the decompiled model is wrong {mismatch}")
        ) from mismatch.error
