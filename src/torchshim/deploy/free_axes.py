"""Which axes of an example's tensors may vary, from `dynamic_shapes` in any of torch's forms."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from torchshim._common.trees import leaves, map_leaves
from torchshim.migrate.export.resized import resized
from torchshim.tracing.arguments import Arguments


def with_shapes(example: Arguments, shapes: Sequence[Sequence[int]]) -> Arguments:
    remaining = iter(shapes)
    return example.map_arrays(lambda tensor: resized(tensor, next(remaining)))


def _per_leaf(path: str, value: Any, spec: Any) -> Iterator[Any]:
    """The part of `spec` for each leaf of `value`. For a tensor, that is a dict by axis."""
    if isinstance(value, torch.Tensor):
        axes = dict(enumerate(spec)) if isinstance(spec, (list, tuple)) else spec or {}
        known = range(-value.dim(), value.dim())
        if not isinstance(axes, Mapping) or any(axis not in known for axis in axes):
            raise ValueError(f"dynamic_shapes has {spec!r} for {path}, of {value.dim()} axes")
        yield {axis % value.dim(): dim for axis, dim in axes.items() if dim is not None}
    elif isinstance(value, (Mapping, list, tuple)):
        items = value if isinstance(value, Mapping) else dict(enumerate(value))
        if isinstance(spec, (list, tuple)) and len(spec) == len(items):
            spec = dict(zip(items, spec, strict=True))
        if not isinstance(spec, (Mapping, type(None))) or (spec or {}).keys() - items.keys():
            raise ValueError(f"dynamic_shapes has {spec!r} for {path}, of the parts {list(items)}")
        for key, item in items.items():
            yield from _per_leaf(f"{path}[{key!r}]", item, (spec or {}).get(key))
    else:
        yield spec


def _name_of(dim: Any) -> str | None:
    return dim if isinstance(dim, str) else getattr(dim, "__name__", None)


def _must_vary(dim: Any) -> bool:
    return dim is not None and not isinstance(dim, int) and dim not in (Dim.AUTO, Dim.STATIC)


class FreeAxes:
    """An example and its free (dynamic) axes.

    A string may replace a `Dim`, for an axis of any size that the model allows.
    """

    def __init__(self, signature: inspect.Signature, stated: Arguments, dynamic_shapes: Any):
        self.arguments = dict(signature.bind(*stated.args, **stated.kwargs).arguments)
        """The example's arguments by name, in the order of the signature."""
        self._specs = list(_per_leaf("the arguments", self.arguments, dynamic_shapes))
        pairs = zip(leaves(self.arguments), self._specs, strict=True)
        tensors = [(leaf, axes) for (_, leaf), axes in pairs if isinstance(leaf, torch.Tensor)]
        self.names = [
            {axis: name for axis, dim in axes.items() if (name := _name_of(dim))}
            for _, axes in tensors
        ]
        """For each tensor, the names that its axes were given."""
        kwargs = {name: value for name, value in self.arguments.items() if name in stated.kwargs}
        self.stated = Arguments(stated.args, kwargs)
        shapes = [
            [2 if n == 1 and _must_vary(axes.get(axis)) else n for axis, n in enumerate(x.shape)]
            for x, axes in tensors
        ]
        self.example = with_shapes(self.stated, shapes)
        """The example with free axes of size 1 grown to 2, since torch.export would fix them."""
        self.has_grown = shapes != [list(x.shape) for x, _ in tensors]
        sizes: dict[str, list[int]] = {}
        for shape, names in zip(shapes, self.names, strict=True):
            for axis, name in names.items():
                sizes.setdefault(name, []).append(shape[axis])
                if shape[axis] != sizes[name][0]:
                    raise ValueError(f"the axes named {name} differ in {stated.describe()}")
        self.shared_names = [name for name, each in sizes.items() if len(each) > 1]

    def for_torch(self, *, joined: bool = False) -> Any:
        """`dynamic_shapes` for `torch.export`. With `joined`, axes of one name share a `Dim`."""
        dims = {name: Dim(f"d{i}") for i, name in enumerate(self.shared_names) if joined}

        def as_dim(dim: Any) -> Any:
            return dims.get(dim, Dim.DYNAMIC) if isinstance(dim, str) else dim

        specs = iter(map_leaves(as_dim, self._specs))
        return map_leaves(lambda _: next(specs), self.arguments) if any(self._specs) else None
