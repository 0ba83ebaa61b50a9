"""Copies of modules and weights that can be run without changing the originals.

Each takes as much memory as its original. A check stays within twice the model's size if it
drops one copy before it makes the next.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from torchshim._common.trees import leaves
from torchshim.jit.module import Module
from torchshim.jit.objects import Object

_Tree = TypeVar("_Tree")


def _is_plain(value: object) -> bool:
    """Whether it is an ordinary dense tensor or parameter: no subclass, not sparse or nested."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_nested


def deep_copy(tree: _Tree, memo: dict[int, Any] | None = None) -> _Tree:
    """Like `copy.deepcopy`, but a parameter too keeps sharing its storage with other tensors."""
    memo = {} if memo is None else memo
    for _, leaf in leaves(tree):
        if isinstance(leaf, torch.nn.Parameter) and _is_plain(leaf) and id(leaf) not in memo:
            memo[id(leaf)] = torch.nn.Parameter(copy.deepcopy(leaf.data, memo), leaf.requires_grad)
    return copy.deepcopy(tree, memo)


def tensor_attributes(module: Module) -> dict[str, torch.Tensor]:
    """Each attribute of it or of a submodule that is a plain tensor, by its dotted name."""
    values = {
        f"{path}.{attribute.name}".lstrip("."): layer.read(attribute.name, as_torch=True)
        for path, layer in module.named_modules()
        for attribute in layer.type.attributes
        if attribute.type == "Tensor"
    }
    return {name: value for name, value in values.items() if _is_plain(value)}


def held_tensors(module: Module) -> dict[str, torch.Tensor]:
    """The plain tensors in its attributes at any depth, by a path such as `rnn.weights[0]`."""
    found: dict[str, torch.Tensor] = {}
    seen, pending = {module.address}, [("", Object.cast(module))]
    while pending:
        prefix, owner = pending.pop()
        for attribute in owner.type.attributes:
            if attribute.type == "Capsule":
                continue
            value = owner.read(attribute.name, as_torch=True)
            for path, leaf in leaves(value, prefix + attribute.name):
                if _is_plain(leaf):
                    found[path] = leaf
                elif isinstance(leaf, Object) and leaf.address not in seen:
                    seen.add(leaf.address)
                    pending.append((f"{path}.", leaf))
    return found


def constant_tensors(module: Module) -> list[torch.Tensor]:
    """The plain tensors that are constants in its code, such as a frozen model's weights."""
    tensors = [
        node.outputs[0].constant.torch()
        for name in module.methods
        for node in module.method(name).inlined_graph.all_nodes
        if node.kind == "prim::Constant" and node.outputs[0].type_info.kind == "Tensor"
    ]
    return list(filter(_is_plain, tensors))


def _constant_bytes(module: Module) -> list[torch.Tensor]:
    held = (tensor.untyped_storage() for tensor in constant_tensors(module) if not tensor.is_meta)
    storages = {(storage.device, storage.data_ptr()): storage for storage in held}
    return [
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for storage in storages.values()
    ]


@contextlib.contextmanager
def scratch_copy(module: Module) -> Iterator[Module]:
    """A copy to call inside the block. Its memory is freed when the block ends.

    The copy shares the module's code, and a trace may write to a tensor that is a constant in that
    code. Such tensors are restored when the block ends.
    """
    constants = [(memory, memory.clone()) for memory in _constant_bytes(module)]
    try:
        with module.copy() as twin:
            yield twin
    finally:
        for memory, before in constants:
            if not torch.equal(memory, before):
                memory.copy_(before)
        constants.clear()


def return_freed_memory() -> None:
    """Returns free memory to the OS. glibc keeps freed tensors of a few MB, often unusably."""
    ctypes.CDLL(None).malloc_trim(0)
