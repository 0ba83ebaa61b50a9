"""A list of equally shaped tensors whose length is known only when the program runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import Unsupported
from torchshim.migrate.torch_internals import version_of


def _no_form(*_: Any) -> NoReturn:
    raise Unsupported(
        "the list's length changes from call to call, and a program can only append to such a "
        "list, pop its first or last item, clear, index, slice, stack or concatenate it"
    )


class TensorList:
    """A list held as one tensor, `stacked`, which a branch handles like any other attribute.

    `seen` collects each tensor that a real list would share with the model's code, and its version.
    """

    __slots__ = ("__dict__", "seen")
    __bool__ = __len__ = __iter__ = __contains__ = __add__ = __radd__ = __iadd__ = _no_form
    __setitem__ = __delitem__ = __eq__ = _no_form

    def __init__(self, stacked: torch.Tensor, seen: list[tuple[torch.Tensor, int]]) -> None:
        self.stacked, self.seen = stacked, seen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _no_form()

    def _shared(self, item: torch.Tensor) -> torch.Tensor:
        self.seen.append((item, version_of(item)))
        return item

    def _require_items(self, count: int) -> None:
        torch_symbols.expect(self.stacked.shape[0] >= count)

    def append(self, item: torch.Tensor) -> None:
        is_alike = (item.dim() + 1, item.dtype) == (self.stacked.dim(), self.stacked.dtype)
        if not (is_alike and statically_known_true(sym_eq(item.shape, self.stacked.shape[1:]))):
            raise Unsupported("the list grows from call to call, and its tensors differ in shape")
        self.stacked = torch.cat([self.stacked, self._shared(item).unsqueeze(0)])

    def pop(self, index: int = -1) -> torch.Tensor:
        if not isinstance(index, int) or index not in (0, -1):
            _no_form()
        item: torch.Tensor = self[index]
        self.stacked = self.stacked.narrow(0, index + 1, self.stacked.shape[0] - 1)
        return item

    def clear(self) -> None:
        self.stacked = self.stacked.new_zeros(0, *self.stacked.shape[1:])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return TensorList(self.stacked[index], self.seen)
        if isinstance(index, int):
            self._require_items(index + 1 if index >= 0 else -index)
        return self._shared(self.stacked.select(0, index))

    def stack(self, dim: int = 0) -> torch.Tensor:
        self._require_items(1)
        return self.stacked.movedim(0, dim).clone(memory_format=torch.contiguous_format)

    def cat(self, dim: int = 0) -> torch.Tensor:
        dim = range(self.stacked.dim() - 1)[dim]
        return self.stack(dim).flatten(dim, dim + 1)

    def length(self) -> Any:
        return self.stacked.shape[0]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": TensorList.length,
    "torch.stack": TensorList.stack,
    "torch.cat": TensorList.cat,
}
"""Replacements for functions that take a list, by the name that the generated code calls."""


def call(name: str, plain: Callable[..., Any], items: Any, *args: Any, **kwargs: Any) -> Any:
    return (FUNCTIONS[name] if isinstance(items, TensorList) else plain)(items, *args, **kwargs)


def stacked(items: TensorList | Sequence[torch.Tensor], empty: torch.Tensor) -> torch.Tensor:
    if isinstance(items, TensorList):
        return items.stacked
    return torch.stack(list(items)) if items else empty
