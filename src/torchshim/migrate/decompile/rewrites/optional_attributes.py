"""Reads an optional attribute into a variable wherever the code checks it and then uses it.

Torch's compiler narrows the type of a variable after `is not None`, but never of an attribute.
"""

from __future__ import annotations

from torchshim.migrate.decompile.ir import Block, Op, Program, Type, Var
from torchshim.migrate.decompile.ir_edits import reached, substitute

_Attribute = tuple[Var, tuple[str, ...]]


def _declared_types(var: Var) -> list[Type]:
    """The type of each attribute on its path, as far as the classes are known."""
    found: list[Type] = []
    for cls, name in var.owners():
        if cls is None or name not in cls.members:
            break
        found.append(cls.members[name].type)
    return found


def _narrowed(var: Var) -> _Attribute | None:
    """The attribute on its path that is used with a narrower type than it declares."""
    for length, type in enumerate(_declared_types(var), 1):
        is_narrower = length < len(var.path) or var.type.kind != type.kind
        if var.root and type.kind in ("Optional", "Union", "Any") and is_narrower:
            return var.root, var.path[:length]
    return None


def _reads(block: Block) -> list[Var]:
    outputs = [var for inner in block.nested() for var in inner.outputs]
    return [*(var for op in block.walk() for var in op.inputs), *outputs]


def _hold(block: Block, root: Var, path: tuple[str, ...]) -> None:
    """Reads it in the innermost block that has all of its uses, before the first of them."""

    def is_use(var: Var) -> bool:
        return var.root is root and var.path[: len(path)] == path

    def uses_in(inner: Block) -> list[Var]:
        return list(filter(is_use, _reads(inner)))

    uses = uses_in(block)
    block = next(inner for inner in block.nested() if len(uses_in(inner)) == len(uses))
    first = next((i for i, op in enumerate(block.ops) if uses_in(Block([], [op], []))), None)
    *types, type = _declared_types(Var(root.type, root=root, path=path))
    owner, held = reached(root, path[:-1], types[-1]) if types else root, Var(type)
    substitute(block, {var: reached(held, var.path[len(path) :], var.type) for var in uses})
    read = Op("prim::GetAttr", [owner], [held], name=path[-1])
    block.ops.insert(len(block.ops) if first is None else first, read)


def hold_optional_attributes(program: Program) -> None:
    for function in program.functions:
        for attribute in dict.fromkeys(filter(None, map(_narrowed, _reads(function.body)))):
            _hold(function.body, *attribute)
