"""Encodes the tensors that are passed to the tracer."""

from __future__ import annotations

from typing import Any

from torchshim.tensor import Values


class Variables(Values):
    """Like `Values`, but refuses NumPy arrays: the tracer recognises tensors by identity."""

    __slots__ = ()

    def add_numpy(self, array: Any, depth: int) -> None:
        raise TypeError(
            "the tracer knows tensors by identity, which a NumPy array lacks: "
            "wrap it once with torchshim.Tensor or torch.from_numpy"
        )
