"""Writes the dispatcher's operators as a person would, and any other through `torch.ops`."""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
from collections.abc import Hashable

import torch

from torchshim._common.dispatcher import dispatcher_schema, operator_packet
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import NOT_CONSTANT, TENSOR, Op, Operator, Type, Var, constant
from torchshim.migrate.decompile.operators.probe import Probe, literal_of
from torchshim.migrate.decompile.operators.tensor_calls import (
    Argument,
    arguments_of,
    arranged,
    in_full,
)
from torchshim.migrate.decompile.operators.tensor_candidates import candidates
from torchshim.migrate.decompile.operators.tensor_rules import spell_by_rule

_CONTAINERS = ("List", "Dict")
_UNCONVERTIBLE = {"Class", "Interface", "Enum", "Any", "Future", "Await", "RRef", "Function"}


@dataclasses.dataclass(frozen=True)
class _Form:
    """A cache key for operators that are spelled alike. It keeps no tensor of the archive alive."""

    key: Hashable
    op: Op = dataclasses.field(compare=False)


def _bare(type: Type) -> Type:
    return Type(type.kind, items=tuple(map(_bare, type.items)))


def _narrowest(var: Var) -> Type:
    if var.is_constant and var.type.kind == "Optional":
        return var.type.items[0]
    listed = var.made_by("prim::ListConstruct")
    holds_tensors = listed and {item.type for item in listed.inputs} == {TENSOR}
    return Type("List", items=(TENSOR,)) if holds_tensors else var.type


def _form(op: Op, operator: Operator) -> _Form:
    inputs = [Var(_bare(_narrowest(var)), constant=literal_of(var)) for var in op.inputs]
    key = op.kind, operator.schema.overload, *((v.type, repr(v.constant)) for v in inputs)
    return _Form(key, Op(op.kind, inputs, [], operator=operator))


def _packet(op: Op) -> ast.expr:
    namespace, _, name = op.kind.partition("::")
    return syntax.attribute(syntax.attribute(syntax.template("torch.ops"), namespace), name)


def _overload(op: Op, operator: Operator) -> ast.expr:
    return syntax.attribute(_packet(op), operator.schema.overload or "default")


@functools.lru_cache(maxsize=4096)
def _confirmed(form: _Form) -> tuple[ast.expr | ast.stmt, ...]:
    """The best spelling that a probe confirms and, if that is a statement, the best expression."""
    op, operator = form.op, form.op.operator
    assert operator is not None
    schema = dispatcher_schema(op.kind, operator.schema.overload)
    if schema is None or len(schema.arguments) != len(op.inputs):
        return ()
    arguments = arguments_of(op, schema)
    probe = Probe(op, in_full(_overload(op, operator), arguments))
    # Python would give such a list as a tuple.
    has_inner_list = len(schema.returns) > 1 and any("List" in r for r in operator.schema.returns)
    public = [] if has_inner_list else candidates(op, schema)
    found: list[ast.expr | ast.stmt] = []
    for spelling in itertools.chain(public, [arranged(_packet(op), arguments)]):
        if probe.confirms(spelling):
            found.append(spelling)
            if isinstance(spelling, ast.expr):
                break
    return tuple(found)


def _without_implied_layout(op: Op) -> Op:
    """Leaves out `layout=torch.strided`, unless it matters, as in `zeros_like(sparse)`."""
    found = op.arguments
    layout, pins = found.get("layout"), found.get("pin_memory")
    if layout is None or pins is None or not layout.equals(torch.strided) or "sparse" in op.kind:
        return op
    # Only a trace states all options, and then the layout is the one that the tensor had.
    if "self" in found and op.kind != "aten::to" and not pins.equals(False):
        return op
    inputs = [constant(None) if var is layout else var for var in op.inputs]
    return Op(op.kind, inputs, [], operator=op.operator, source=op.source)


def _shortest(var: Var, arg: ast.expr) -> ast.expr:
    if isinstance(var.constant, torch.device):
        return ast.Constant(str(var.constant))
    return ast.Constant(None) if var.equals(None) else arg


def _spell_publicly(op: Op, operator: Operator, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
    plain = _without_implied_layout(op)
    args = [_shortest(var, arg) for var, arg in zip(plain.inputs, args, strict=True)]
    if (ruled := spell_by_rule(plain, args)) is not None:
        return ruled
    for spelling in _confirmed(_form(plain, operator)):
        if isinstance(spelling, ast.expr) or isinstance(args[0], (ast.Name, ast.Attribute)):
            return syntax.clone(spelling, args)
    return None


def _check_conversions(op: Op, operator: Operator) -> None:
    """`torch.ops` copies containers on the way in and out, and knows only C++'s classes."""
    for var in op.inputs + op.outputs:
        for part in var.type.parts():
            is_native = part.cls is not None and part.cls.is_native
            if (part.kind in _UNCONVERTIBLE and not is_native) or part.fields:
                raise op.refusal(f"Python cannot pass its {part.name or part.kind} to libtorch")
    if dispatcher_schema(op.kind, operator.schema.overload) is not None:
        # The dispatcher's operators change the tensors in a list, never the list.
        return
    shared = op.written + [op.inputs[position] for position in operator.aliased]
    if any(part.kind in _CONTAINERS for var in shared for part in var.type.parts()):
        raise op.refusal("it changes or shares a list or dict, which Python would copy")


def _callable_overloads(op: Op) -> list[str]:
    packet = operator_packet(op.kind)
    return [] if packet is None else packet.overloads()


def _spell_through_ops(op: Op, operator: Operator, args: list[ast.expr]) -> ast.expr:
    _check_conversions(op, operator)
    overloads, declared = _callable_overloads(op), operator.schema.arguments
    if (operator.schema.overload or "default") not in overloads or len(declared) != len(args):
        raise op.refusal("Python cannot call it")
    arguments = [
        Argument(
            each.name,
            arg,
            literal_of(var),
            operator.defaults.get(each.name, NOT_CONSTANT),
            each.type,
            each.keyword_only,
        )
        for each, var, arg in zip(declared, op.inputs, args, strict=True)
    ]
    return arranged(_packet(op) if len(overloads) == 1 else _overload(op, operator), arguments)


def spell(op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt:
    """Writes an operator over the expressions for its inputs. Raises NotDecompilable."""
    if op.kind == "prim::PythonOp":
        raise op.refusal("it calls Python code that the archive does not hold")
    if op.kind == "prim::Constant":
        raise op.refusal("it holds a torch.Generator")
    # Some of the interpreter's own operators read their node, which a call from Python lacks.
    if op.operator is None or op.blocks or op.kind.startswith("prim::"):
        raise op.refusal("only TorchScript's interpreter can run it")
    spelling = _spell_publicly(op, op.operator, args) if op.kind.startswith("aten::") else None
    if spelling is None:
        return _spell_through_ops(op, op.operator, args)
    gives_list = [var.type.kind for var in op.outputs] == ["List"]
    if gives_list and isinstance(spelling, ast.expr) and not op.is_only_read:
        return syntax.template("list(_0)", spelling)
    return spelling
