"""Writes that a side of a cond makes in place, to tensors from outside it.

A cond may not change its operands. So the side writes to a copy and gives that as a result, which
is then copied back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torchshim.migrate.export.internals import torch_graphs, torch_symbols
from torchshim.migrate.export.refusal import BRANCH, Unsupported
from torchshim.migrate.torch_internals import is_view, memory_of, version_of


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return *tensor.shape, *(tensor.stride() if tensor.layout == torch.strided else ())


class Watch:
    """Detects a side's writes. Create it before recording, with all that the side can reach.

    With `keeps_histories`, autograd forgets the side's writes, as they are not in the outer graph.
    """

    def __init__(self, values: Iterable[Any], keeps_histories: bool) -> None:
        tensors = (each for each in values if isinstance(each, torch.Tensor))
        self._before = [(x, version_of(x), _geometry(x)) for x in tensors]
        self._keeps_histories = keeps_histories
        with torch_graphs.not_recording():
            followed = (x for x, _, _ in self._before if keeps_histories and not x.is_leaf)
            self._histories = {id(x): x.clone() for x in followed}

    def _restore_history(self, tensor: torch.Tensor) -> None:
        if tensor.is_leaf or not self._keeps_histories:
            return
        if is_view(tensor):
            raise Unsupported(f"{BRANCH} changes a view in place that autograd follows")
        with torch_graphs.not_recording():
            tensor.detach_()
            if id(tensor) in self._histories:
                tensor.copy_(self._histories[id(tensor)])

    def written(self, reads: Sequence[Any], updated: Sequence[Any]) -> list[torch.Tensor]:
        """The `reads` that the side changed. `updated` lists writes that advance no version."""
        changed = [x for x in updated if isinstance(x, torch.Tensor)]
        for tensor, version, geometry in self._before:
            if version_of(tensor) != version:
                if not statically_known_true(sym_eq(_geometry(tensor), geometry)):
                    raise Unsupported(f"{BRANCH} changes a tensor's shape in place")
                torch_symbols.forget_values(tensor)
                self._restore_history(tensor)
                changed.append(tensor)
        memories = set(map(memory_of, changed))
        tensors = {id(x): x for x in reads if isinstance(x, torch.Tensor)}.values()
        return [x for x in tensors if memory_of(x) in memories]


def require_apart(written: Sequence[torch.Tensor], reads: Sequence[Any]) -> None:
    """Refuses a side that writes to a tensor and reads another view, which would miss the write."""
    tensors = [x for x in reads if isinstance(x, torch.Tensor)]
    for target in written:
        memory = memory_of(target)
        if any(x is not target and memory_of(x) == memory for x in tensors):
            raise Unsupported(
                f"{BRANCH} changes a tensor in place, and also uses another view of it "
                "that was made before the branch"
            )


def copy_back(
    flag: torch.Tensor, targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor], then: Any
) -> None:
    """Copies the cond's `values` into `targets`. `then` lists those that the first side wrote."""
    memories = list(map(memory_of, targets))
    for target, value, memory in zip(targets, values, memories, strict=True):
        if memories.count(memory) > 1:
            # Each side writes to its own view, and the idle side's value would undo the other's.
            sides = (value, target) if any(target is x for x in then) else (target, value)
            value = torch.where(flag.reshape(()), *sides)
        if target.is_leaf and target.requires_grad:
            target, value = target.detach(), value.detach()
        target.copy_(value)
