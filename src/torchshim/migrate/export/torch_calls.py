"""Intercepts each torch function that the model calls, also inside torch's own layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, sym_eq
from torch.overrides import TorchFunctionMode

from torchshim._common.dispatcher import dispatcher_schema
from torchshim._common.trees import leaves, map_leaves
from torchshim.migrate.export import recurrent
from torchshim.migrate.export.aliases import Aliases
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.numbers import as_tensor

_READ_NO_VALUES = {
    *("size", "dim", "numel", "stride", "is_contiguous", "untyped_storage", "is_inference"),
    *("__get__", "__len__", "__hash__", "is_floating_point", "storage_offset"),
}
_TRIANGLES = {"tril_indices": torch.tril, "triu_indices": torch.triu}
_EXTREMES = {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin"}
_GIVE_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}


def _is_transposed_at_any_length(x: torch.Tensor) -> bool:
    stride = x.stride(-1)
    return torch.SymInt in map(type, x.shape) and not (isinstance(stride, int) and stride == 1)


def _by_position(name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """All arguments by position. An integer second argument selects the packed overload."""
    packet = getattr(torch.ops.aten, name)
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    is_packed = isinstance(second, torch.Tensor) and not second.is_floating_point()
    overload = "default" if "default" in packet.overloads() else "data" if is_packed else "input"
    declared = dispatcher_schema(f"aten::{name}", overload.replace("default", "")).arguments
    return *args, *(kwargs[each.name] for each in declared[len(args) :])


def _triangle_indices(
    keep: Any, row: Any, col: Any, offset: Any = 0, *, dtype: Any = None, **options: Any
) -> torch.Tensor:
    """Torch's own operators take no symbolic sizes."""
    mask = keep(torch.ones(row, col, dtype=torch.bool, **options), offset)
    indices: torch.Tensor = mask.nonzero().t().to(dtype or torch.int64)
    return indices.clone(memory_format=torch.contiguous_format)


def _max_pool1d(
    x: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor:
    """Torch's own operator fixes the sizes. With `return_indices`, torch calls another one."""

    def pair(first: int, option: Any) -> list[int]:
        return [first, *option] if isinstance(option, (list, tuple)) else [first, option]

    window, step = pair(1, kernel_size), pair(1, stride or kernel_size)
    rows = x.unsqueeze(-2)
    pooled = torch.max_pool2d(rows, window, step, pair(0, padding), pair(1, dilation), ceil_mode)
    return pooled.squeeze(-2)


def _require_candidates(name: str, x: Any, dim: Any = None, *_: Any, **options: Any) -> None:
    """Torch raises for the extreme of an empty selection. ONNX and AOTInductor give a number."""
    if isinstance(dim, torch.Tensor) or "other" in options:  # of two tensors, element by element
        return
    for axis in [dim] if isinstance(dim, int) else dim or range(x.dim()):
        if has_free_unbacked_symbols(size := x.shape[axis]):
            torch_symbols.assert_when_run(as_tensor(size) > 0, f"{name}() of an empty selection")


def _into(function: Any, *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
    """Handles `out=` without asking whether a data-dependent size needs `out` to be resized."""
    result = function(*args, **kwargs)
    if (result.dim(), result.dtype) != (out.dim(), out.dtype):
        return function(*args, out=out, **kwargs)
    torch_symbols.expect(sym_eq(result.shape, out.shape))
    return out.copy_(result)


class TorchCalls(TorchFunctionMode):
    """Replaces calls that export gets wrong. `decide` answers data-dependent tests, if it can."""

    def __init__(
        self, aliases: Aliases, calls_autograd: bool, decide: Callable[[Any, Any], bool | None]
    ) -> None:
        super().__init__()
        self._decide = decide
        self._aliases, self.recurrent = aliases, recurrent.Recurrent(calls_autograd)
        self.replaced: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By `id`, each tensor whose `data` was set, and the tensor that now replaces it."""

    def current(self, value: Any) -> Any:
        """The value with the new data of its tensors. Its containers are new only if need be."""

        def latest(leaf: Any) -> Any:
            while id(leaf) in self.replaced:
                leaf = self.replaced[id(leaf)][1]
            return leaf

        is_old = self.replaced and any(id(leaf) in self.replaced for _, leaf in leaves(value))
        return map_leaves(latest, value) if is_old else value

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "").partition(".")[0], kwargs or {}
        is_view = name == "__get__" and getattr(function.__self__, "__name__", "") in _GIVE_VIEWS
        if name in _READ_NO_VALUES and not is_view and not self.replaced:
            return function(*args, **kwargs)
        if name not in ("untyped_storage", "is_inference"):
            args, kwargs = self.current(args), self.current(kwargs)
        if name in _READ_NO_VALUES and not is_view:
            return function(*args, **kwargs)
        if name == "conv1d" and args and _is_transposed_at_any_length(args[0]):
            # The kernel makes this copy anyway. Without it, torch asks whether the length is 1.
            args = args[0].clone(memory_format=torch.contiguous_format), *args[1:]
        if name == "max_pool1d" and args and torch.SymInt in map(type, args[0].shape):
            function = _max_pool1d
        if name in _EXTREMES and args and has_free_unbacked_symbols(args[0]):
            _require_candidates(name, *args, **kwargs)
        if name in recurrent.OPERATORS:
            args, kwargs = _by_position(name, args, kwargs), {}
            function = self.recurrent.form_of(name, args)
        if name in _TRIANGLES and torch.SymInt in map(type, (*args, *kwargs.values())):
            function = functools.partial(_triangle_indices, _TRIANGLES[name])
        if isinstance(out := kwargs.get("out"), torch.Tensor) and has_free_unbacked_symbols(out):
            function = functools.partial(_into, function)
        with self._aliases.using((args, kwargs)), torch_symbols.assuming(self._decide):
            return function(*args, **kwargs)
