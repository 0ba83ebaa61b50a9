"""Tensors on their way to the tracer."""

from __future__ import annotations

from typing import Any

from torchshim.tensor import Values


class Variables(Values):
    """A request of tensors that the tracer will know again by their identity."""

    __slots__ = ()

    def add_numpy(self, array: Any, depth: int) -> None:
        raise TypeError(
            "the tracer knows tensors by identity, which a NumPy array lacks: "
            "wrap it once with torchshim.Tensor or torch.from_numpy"
        )
