"""Writes each operator, other than control flow, as one statement."""

from __future__ import annotations

import ast

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.effects import effect_of
from torchshim.migrate.decompile.ir import Conversion, Function, Op, Program, Var
from torchshim.migrate.decompile.ir_edits import users
from torchshim.migrate.decompile.operators import plain, tensors
from torchshim.migrate.decompile.operators.python import converted
from torchshim.migrate.decompile.writing import calls
from torchshim.migrate.decompile.writing.declarations import is_wide, needs_declaration
from torchshim.migrate.decompile.writing.draft import Draft, Local
from torchshim.migrate.decompile.writing.values import Values, has_field_names

_UNPACKING = ("prim::TupleUnpack", "prim::ListUnpack", "prim::ConstantChunk")


def _fallback(op: Op | None) -> str:
    """A name from the layer, function, attribute or dimension that gives a value."""
    if op is not None and op.kind == "aten::size" and isinstance(op.inputs[-1].constant, int):
        return f"size{op.inputs[-1].constant}".replace("-1", "_last").replace("-", "_")
    if op is None or op.kind not in ("prim::CallMethod", "prim::GetAttr"):
        return ""
    return op.inputs[0].path[-1] if op.name == "forward" and op.inputs[0].path else op.name


def _may_be_parameter(var: Var) -> bool:
    if branch := (var.root or var).made_by("prim::If"):
        position = branch.outputs.index(var.root or var)
        return any(_may_be_parameter(block.outputs[position]) for block in branch.blocks)
    return var.role == "parameter"


class Operations:
    """Writes the operators of one function."""

    def __init__(self, program: Program, function: Function, values: Values, shapes_change: bool):
        self.program, self.function, self.values = program, function, values
        self.symbol, self.shapes_change = values.symbol, shapes_change
        self.readers = users(function.body)
        self.draft = Draft(is_traced=function.is_traced)
        self.expressions: dict[Var, ast.expr] = {}
        self._declared: set[str] = set()

    def declare(self, var: Var, *, is_merged: bool = False) -> ast.Name:
        # Saving gives each attribute read a variable of that name, which the author did not write.
        hint = "" if var.made_by("prim::GetAttr") else var.hint
        local = Local(var.type, hint, var.suggestion or _fallback(var.op), is_merged)
        self.expressions[var] = name = syntax.name(self.draft.new_local(local))
        return syntax.clone(name)

    def read(self, var: Var) -> ast.expr:
        if var.root is not None:
            root, kind = self.read(var.root), var.root.type.kind
            if kind == "Optional" and (var.path or var.type.kind not in (kind, "None", "Any")):
                syntax.present(root)
            return calls.member(root, var.root.type.cls, var.path)
        if isinstance(var.constant, Function):
            return self.symbol(var.constant)
        if isinstance(var.constant, torch.Tensor) and var.constant.dim():
            return self.values.shared(var.constant, "constant")
        if var.is_constant:
            return self.values.value(var.constant)
        return syntax.clone(self.expressions[var])

    def statements(self, op: Op) -> list[ast.stmt]:
        if op.kind == "prim::CreateObject" and self._initialiser(op.outputs[0]):
            return []
        if op.kind == "prim::CallMethod" and self._initialiser(op.inputs[0]) is op:
            return [self._construction(op)]
        args = [self.read(var) for var in op.inputs]
        for position, comment in op.guesses:
            syntax.guessed(args[position], comment)
            self.draft.has_guesses = True
        if (written := self._structural(op, args) or plain.spell(op, args)) is None:
            written = tensors.spell(op, args)
            self.draft.tensor_calls.add(written)
        if op.guesses and not syntax.comment_on(written):  # The spelling leaves that input out.
            syntax.guessed(written, op.guesses[0][1])
        if isinstance(written, ast.expr) and needs_declaration(op):
            self.draft.declared[written] = op.outputs[0].type
        statement = self._bound(op, written, args)
        self.draft.effects[statement] = effect_of(op, shapes_change=self.shapes_change)
        if isinstance(written, ast.Compare) and all(var.type.kind == "Int" for var in op.inputs):
            self.draft.ordered.add(written)
        return [statement]

    def _bound(self, op: Op, written: ast.expr | ast.stmt, args: list[ast.expr]) -> ast.stmt:
        """Assigns the results. A spelling that is a statement updates and gives its first input."""
        if isinstance(written, ast.stmt):
            self.expressions.update(dict.fromkeys(op.outputs, args[0]))
            return written
        if not any(self.readers[var] for var in op.outputs) and op.kind not in _UNPACKING:
            return ast.Expr(written)
        names: list[ast.expr] = [self.declare(var) for var in op.outputs]
        unpacks = len(names) != 1 or op.kind in _UNPACKING
        return syntax.assign(ast.Tuple(names, ast.Store()) if unpacks else names[0], written)

    def _structural(self, op: Op, args: list[ast.expr]) -> ast.expr | ast.stmt | None:
        """The operators that arrange values or reach into objects."""
        if isinstance(op, Conversion):
            value = converted(args[0], op.inputs[0].type, op.copied, self.values.annotation)
            if not op.is_changed:
                return value
            # An archive changes a C++ caller's own list or dict. Only a call from Python copies it.
            return syntax.template("_0 if is_compiled() else _1", args[0], value)
        match op.kind:
            case "prim::CallFunction":
                return calls.call(self.program, op, self.symbol(op.callees[0]), args)
            case "prim::CallMethod":
                return calls.implicit_call(op.name, args) or self._method_call(op, args)
            case "prim::CreateObject":
                return syntax.template("object.__new__(_0)", self._class_of(op.outputs[0]))
            case "prim::GetAttr":
                return calls.member(args[0], op.inputs[0].type.cls, (op.name,))
            case "prim::SetAttr":
                return self._store(op, *args)
            case "prim::ListConstruct":
                return ast.List(args, ast.Load())
            case "prim::TupleConstruct" if op.outputs[0].type.fields:
                return syntax.call(self.values.named_type(op.outputs[0].type), args)
            case "prim::TupleConstruct":
                return ast.Tuple(args, ast.Load())
            case "prim::DictConstruct":
                return ast.Dict([*args[::2]], args[1::2])
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return args[0]
            case "prim::TupleIndex" | "prim::ModuleContainerIndex":
                whole, index = op.inputs
                if has_field_names(whole.type) and index.is_constant:
                    return syntax.attribute(args[0], whole.type.fields[index.constant])
                return syntax.template("_0[_1]", *args)
            case "prim::TupleSlice":
                return syntax.template("_0[_1:_2]", *args)
            case "prim::EnumValue":
                return syntax.attribute(args[0], "value")
            case "prim::EnumName":
                return syntax.attribute(args[0], "name")
        if op.blocks:
            raise op.refusal("plain PyTorch has nothing like it")
        return None

    def _class_of(self, var: Var) -> ast.expr:
        assert var.type.cls is not None
        return self.values.class_name(var.type.cls)

    def _initialiser(self, var: Var) -> Op | None:
        """The call of `__init__` on an object that was just created."""
        readers = self.readers[var] if var.made_by("prim::CreateObject") else []
        methods = (op for op in readers if isinstance(op, Op) and op.kind == "prim::CallMethod")
        return next((op for op in methods if op.name == "__init__"), None)

    def _construction(self, op: Op) -> ast.stmt:
        cls = self._class_of(op.inputs[0])
        made = calls.call(self.program, op, cls, [cls, *map(self.read, op.inputs[1:])])
        self.expressions[op.outputs[0]] = ast.Constant(None)
        return syntax.assign(self.declare(op.inputs[0]), made)

    def _method_call(self, op: Op, args: list[ast.expr]) -> ast.expr:
        receiver, name = op.inputs[0], op.name
        classes = [receiver.type.cls or callee.owner for callee in self.program.callees(op)]
        is_module = all(cls and cls.is_module for cls in classes or [receiver.type.cls])
        is_layer = is_module and receiver is not self.function.body.inputs[0]
        is_called = name == ("forward" if is_layer else "__call__")
        function = args[0] if is_called else syntax.attribute(args[0], name)
        return calls.call(self.program, op, function, args)

    def _store(self, op: Op, owner: ast.expr, value: ast.expr) -> ast.stmt:
        (target, stored), name = op.inputs, op.name
        role, parts = (
            Var(stored.type, root=target, path=(name,)).role,
            (owner, syntax.literal(name), value),
        )
        # nn.Module would refuse a plain tensor as a parameter, and make one of a buffer.
        if role == "parameter" and not (stored.op and stored.op.written):
            return syntax.statement("_0._parameters[_1] = _2", *parts)
        is_in_module = target.type.cls is not None and target.type.cls.is_module
        if is_in_module and _may_be_parameter(stored):
            return syntax.statement("_0._buffers[_1] = _2", *parts)
        statement = syntax.assign(calls.member(owner, target.type.cls, (name,)), value)
        if stored.type.kind in ("Int", "Float", "String"):
            self.draft.numeric.add(statement)
        # The constructor of a script class declares its attributes.
        member = target.type.cls.members.get(name) if target.type.cls else None
        is_declared = self.function.name == "__init__" and target is self.function.body.inputs[0]
        if member and is_declared and is_wide(member.type) and name not in self._declared:
            self._declared.add(name)
            self.draft.widened[statement] = member.type
        return statement
