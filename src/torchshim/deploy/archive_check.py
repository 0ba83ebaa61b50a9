"""Compares what a saved archive holds with the module that it was saved from."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from torchshim._common.trees import leaves
from torchshim.jit.module import Module
from torchshim.jit.objects import Object

_MANGLING = re.compile(r"___torch_mangle_\d+\.")


def _is_same_tensor(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if (expected.dtype, expected.layout) != (actual.dtype, actual.layout):
        return False
    if expected.is_nested or expected.is_meta or expected.layout != torch.strided:
        return True
    if expected.is_quantized or expected.shape != actual.shape:
        return expected.shape == actual.shape and torch.equal(expected, actual)
    # Comparing bytes makes a NaN equal to itself.
    flat = (each.detach().resolve_conj().resolve_neg().flatten() for each in (expected, actual))
    return torch.equal(*(each.contiguous().view(torch.uint8) for each in flat))


def _is_same(expected: Any, actual: Any) -> bool:
    if isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor):
        return _is_same_tensor(expected, actual)
    return repr(expected) == repr(actual)


def _contents(owner: Object, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yields each method's signature and each attribute's value, with a name for messages."""
    for name in owner.methods if isinstance(owner, Module) else ():
        yield f"the method {prefix}{name}", _MANGLING.sub("", owner.method(name).signature)
    # A class that pickles itself decides what it keeps.
    is_pickled = "__getstate__" in owner.methods
    for attribute in owner.type.attributes:
        if attribute.type == "Capsule" or (is_pickled and not attribute.is_module):
            continue
        value = owner.read(attribute.name, as_torch=True)
        for path, leaf in leaves(value, prefix + attribute.name):
            if not isinstance(leaf, Object):
                yield f"the attribute {path}", leaf
            elif leaf.address not in seen:
                yield from _contents(leaf, f"{path}.", seen | {leaf.address})


def first_loss(module: Module, loaded: Module) -> str | None:
    """Names the first method, attribute or extra file that the loaded module lacks or changes."""
    found = dict(_contents(loaded, "", set()))
    for name, expected in _contents(module, "", set()):
        if name not in found or not _is_same(expected, found[name]):
            return name
    for name, content in module.extra_files.items():
        if loaded.extra_files.get(name) != (
            content.encode() if isinstance(content, str) else content
        ):
            return f"the extra file {name!r}"
    return None
