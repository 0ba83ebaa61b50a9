"""Makes the top module convert and copy its arguments and results, as TorchScript does."""

from __future__ import annotations

from torchshim.migrate.decompile.analyses.aliases import takes_tuple
from torchshim.migrate.decompile.analyses.call_graph import executed
from torchshim.migrate.decompile.ir import Conversion, Function, Op, Program, Type, Var, pure_call
from torchshim.migrate.decompile.ir_edits import substitute, users
from torchshim.migrate.decompile.operators.python import is_converted

_CONTAINERS = ("List", "Dict")


def _changed_types(program: Program, method: Function) -> set[Type]:
    """The types of the containers that a call may change or keep, apart from its own new ones."""
    found: list[Var] = []
    for op in executed(program, method.body):
        found += [var for var in op.written if not var.path]
        if op.kind == "prim::SetAttr" or any(var.path for var in op.written):
            found.append(op.inputs[-1])
    made_here = ("prim::ListConstruct", "prim::DictConstruct")
    return {
        var.type for var in found if var.type.kind in _CONTAINERS and not var.made_by(*made_here)
    }


def _convert_arguments(method: Function, changed: set[Type], is_called: bool) -> None:
    body, conversions, replacements = method.body, list[Op](), {}
    readers = users(body)
    for var in body.inputs[1:]:
        present = var.type.items[0] if var.type.kind == "Optional" else var.type
        lists = {present} if present.kind == "List" else set()
        copied = set() if all(takes_tuple(user, var) for user in readers[var]) else lists
        # Between methods, a container that may change is shared and not copied.
        copied = copied - changed if is_called else copied | changed
        if is_converted(var.type, copied):
            result = replacements[var] = Var(var.type, var.hint)
            conversion = Conversion("py::convert", [var], [result], copied=frozenset(copied))
            conversion.is_changed = not changed.isdisjoint(var.type.parts())
            conversions.append(conversion)
    substitute(body, replacements)
    body.ops[:0] = conversions


def _copy_returned_state(method: Function) -> None:
    """A caller that keeps a returned attribute must not see later calls change it."""
    body = method.body
    packing = body.outputs[0].made_by("prim::TupleConstruct")
    results = packing.inputs if packing and packing in body.ops else body.outputs
    position = body.ops.index(packing) if packing and packing in body.ops else len(body.ops)
    for index, var in enumerate(results):
        if var.type.kind in _CONTAINERS and (var.path or var.made_by("prim::GetAttr")):
            results[index] = Var(var.type)
            body.ops.insert(position, pure_call(var.type.kind.lower(), [var], results[index]))


def convert_at_the_boundary(program: Program) -> None:
    called = {callee for op in program.ops for callee in program.callees(op)}
    hooks = {name for _, name in program.root.cls.hooks}
    for name, method in program.root.cls.methods.items():
        if name in hooks:
            continue
        _convert_arguments(method, _changed_types(program, method), method in called)
        if method not in called:
            _copy_returned_state(method)
