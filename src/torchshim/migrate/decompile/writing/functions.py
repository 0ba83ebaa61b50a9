"""Writes a function or method, from its operators to its finished `def`."""

from __future__ import annotations

import ast
from typing import Any

import torch

from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.effects import shapes_change
from torchshim.migrate.decompile.ir import Class, Function, Instance, Program, leaves
from torchshim.migrate.decompile.names import Names
from torchshim.migrate.decompile.writing.calls import property_of
from torchshim.migrate.decompile.writing.declarations import declare_types, is_wide
from torchshim.migrate.decompile.writing.draft import Draft, bodies
from torchshim.migrate.decompile.writing.idioms import restore_expressions
from torchshim.migrate.decompile.writing.lowering import Lowering
from torchshim.migrate.decompile.writing.naming import name_locals
from torchshim.migrate.decompile.writing.narrowing import assert_presence
from torchshim.migrate.decompile.writing.operations import Operations
from torchshim.migrate.decompile.writing.polishing import polish
from torchshim.migrate.decompile.writing.symbols import function_definition, signature
from torchshim.migrate.decompile.writing.values import Values

# Python compiles at most 100 levels of indentation, and 20 of loops and `with`.
_DEEPEST_INDENT, _DEEPEST_LOOP = 95, 20


def _require_compilable(
    statements: list[ast.stmt], draft: Draft, indent: int = 0, loops: int = 0
) -> None:
    for statement in statements:
        inner_loops = loops + isinstance(statement, (ast.For, ast.While, ast.With))
        if (op := draft.origins.get(statement)) and inner_loops > _DEEPEST_LOOP:
            raise op.refusal(f"Python cannot nest loops over {_DEEPEST_LOOP} deep")
        if op and indent >= _DEEPEST_INDENT:
            raise op.refusal(f"Python cannot indent over {_DEEPEST_INDENT} levels")
        for position, body in enumerate(bodies(statement)):
            is_elif = position == 1 and [type(each) for each in body] == [ast.If]
            _require_compilable(body, draft, indent + (not is_elif), inner_loops)


def _entry_points(cls: Class) -> set[str]:
    """The methods of a module that torch's compiler would leave out unless they are marked."""
    called = {
        op.name
        for method in cls.methods.values()
        for op in method.body.walk()
        if op.kind == "prim::CallMethod" and op.inputs[0] is method.body.inputs[0]
    }
    unmarked = {"forward", *called, *(name for _, name in cls.hooks)}
    return cls.methods.keys() - unmarked if cls.is_module else set()


def _widen_results(program: Program) -> None:
    """Restores declared result types, such as `Tensor | None`, from the functions' calls."""
    for op in program.ops:
        if op.kind in ("prim::CallMethod", "prim::CallFunction") and len(op.outputs) == 1:
            for callee in program.callees(op):
                if is_wide(op.outputs[0].type) and not is_wide(callee.result):
                    callee.result = op.outputs[0].type


class Functions:
    def __init__(self, program: Program, values: Values) -> None:
        self._program, self.values = program, values
        self._shapes_change = shapes_change(program)
        _widen_results(program)

    def _default(self, name: str, value: Any) -> ast.expr:
        if any(isinstance(leaf, (torch.Tensor, torch.device, Instance)) for leaf in leaves(value)):
            return self.values.shared(value, f"default_{name}")
        return self.values.value(value)

    def _signature(self, function: Function, names: list[str]) -> ast.arguments:
        arguments = signature([])
        for position, (var, name) in enumerate(zip(function.body.inputs, names, strict=True)):
            is_receiver = function.owner is not None and position == 0
            argument = ast.arg(name, None if is_receiver else self.values.annotation(var.type))
            has_default = var.hint in function.defaults
            default = self._default(name, function.defaults[var.hint]) if has_default else None
            if var.hint in function.keyword_only:
                arguments.kwonlyargs.append(argument)
                arguments.kw_defaults.append(default)
            else:
                arguments.args.append(argument)
                arguments.defaults += [default] if default else []
        return arguments

    def define(self, function: Function, name: str) -> ast.FunctionDef:
        lowering = Lowering(Operations(self._program, function, self.values, self._shapes_change))
        draft, scope, names = lowering.draft, Names(), list[str]()
        for var in function.body.inputs:
            is_receiver = function.owner is not None and not names
            names.append(scope.new("self" if is_receiver else var.hint))
            draft.locals[lowering.declare(var).id].fixed = names[-1]
        body = restore_expressions(lowering.block(function.body), draft)
        result = self.values.annotation(function.result)
        definition = function_definition(name, self._signature(function, names), body, result)
        used = (node.id for node in ast.walk(definition) if isinstance(node, ast.Name))
        name_locals(definition, draft, {self.values.symbols.wanted_name(each) for each in used})
        polish(definition, draft)
        assert_presence(definition.body)
        declare_types(definition, draft, self.values.annotation)
        _require_compilable(definition.body, draft)
        return definition

    def methods(self, cls: Class, identifier: str) -> tuple[list[ast.stmt], list[ast.stmt]]:
        """The methods' definitions, and `setattr` calls for names that `def` cannot spell."""
        definitions: list[ast.stmt] = []
        afterwards = []
        names, entry_points = Names.of_members(cls), _entry_points(cls)
        order = sorted(cls.methods, key=lambda name: (name != "__init__", name.endswith("_setter")))
        for name, method in ((name, cls.methods[name]) for name in order):
            if found := property_of(name):
                definition = self.define(method, found[0])
                setter = syntax.attribute(syntax.verbatim(found[0]), "setter")
                definition.decorator_list = [
                    setter if found[1] == "setter" else syntax.name("property")
                ]
                definitions.append(definition)
                continue
            spelled = name if syntax.is_plain_name(name) else names.new(name)
            definitions.append(definition := self.define(method, spelled))
            if name in entry_points:
                definition.decorator_list = [syntax.name("exported")]
            if spelled != name:
                places = (
                    syntax.attribute(syntax.name(identifier), each) for each in (name, spelled)
                )
                afterwards.append(syntax.assign(*places))
        return definitions, afterwards
