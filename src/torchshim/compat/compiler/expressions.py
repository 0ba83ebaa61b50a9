"""Gives Python's meaning to expressions that TorchScript reads differently, or refuses them.

This sees a function as it was written, before `dialect` puts TorchScript's own operators in it.
"""

from __future__ import annotations

import ast
import inspect
import re
import warnings
from typing import Any

import torch

from torchshim.compat.compiler.inheritance import inherited_method
from torchshim.compat.compiler.scope import UNKNOWN, Scope, expression, refused
from torchshim.compat.torch_internals import is_unused

_COUNTS = ("len", "abs", "size", "numel", "dim")
_READERS = ("get", "keys", "values", "items", "index", "count", "copy")
_COPIERS = ("list", "tuple", "dict", "zip", "enumerate")
_SAME_TEXT = "int, bool, str, List[int]"
_ROUNDED = "TorchScript rounds a number to float32 before it formats it. Return the number instead"


def _is_bool(node: ast.expr) -> bool:
    match node:
        case ast.UnaryOp(ast.Not()) | ast.Call(ast.Name("bool" | "isinstance")):
            return True
        case ast.Call(ast.Attribute(_, "is_scripting" | "is_tracing")):
            return True
        case ast.Compare(_, signs):
            return all(isinstance(s, (ast.Is, ast.IsNot, ast.In, ast.NotIn)) for s in signs)
        case ast.BoolOp(_, values):
            return all(map(_is_bool, values))
    return False


def _is_count(node: ast.expr) -> bool:
    """Whether it is never negative."""
    match node:
        case ast.Constant() | ast.Subscript(ast.Attribute(_, "shape")):
            return True
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name in _COUNTS
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.FloorDiv(), right):
            return _is_count(left) and _is_count(right)
    return False


def power(origin: ast.AST, base: ast.expr, exponent: ast.expr, scope: Scope) -> ast.expr:
    """In Python, a power of ints is an int unless the exponent is negative."""
    match base, exponent:
        case (ast.Constant(float()), _) | (_, ast.Constant(float())):
            return expression("_0 ** _1", origin, base, exponent)
        case _, ast.UnaryOp(ast.USub(), ast.Constant()):
            return expression("_0 ** _1", origin, base, exponent)
        case ast.Constant(int(a)), ast.Constant(int(b)) if b > 63 or a**b >= 2**63:
            return expression("_0 ** _1", origin, base, exponent)
    function = "int_power" if _is_count(exponent) else "signed_power"
    are_ints = "isinstance(_0, int) and isinstance(_1, int)"
    text = f"_runtime_.{function}(_0, _1) if {are_ints} else _0 ** _1"
    return scope.with_values(text, origin, base, exponent)


def _is_float32(node: ast.expr) -> bool:
    return bool(re.search(r"(float32\)|\.float\(\))\.item\(\)$", ast.unparse(node)))


def _is_numpys(callee: Any) -> bool:
    homes = (getattr(each, "__module__", None) or "" for each in (callee, type(callee)))
    return any(home.partition(".")[0] == "numpy" for home in homes)


def _changeable(value: Any) -> int:
    """The number of lists and dicts that it is or holds."""
    if type(value) not in (tuple, list, dict):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return (type(value) is not tuple) + sum(map(_changeable, items))


def _only_read(node: ast.AST, scope: Scope) -> list[ast.expr]:
    """The child expressions that the node only reads, without changing or passing them on."""
    match node:
        case ast.Subscript(part, _, ast.Load()) | ast.Starred(part):
            return [part]
        case ast.For(_, part) | ast.comprehension(_, part):
            return [part]
        case ast.Attribute(part, name) if name in _READERS:
            return [part]
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.Compare(left, _, others):
            return [left, *others]
        case ast.Call(function, values, keywords):
            callee, name = scope.meaning(function), getattr(function, "attr", "")
            is_method = callee is UNKNOWN and hasattr(torch.Tensor, name)
            is_own = ast.unparse(function).startswith("self.")
            is_builtin = inspect.isbuiltin(callee) and callee is not setattr
            if is_builtin or (is_method and not is_own) or getattr(function, "id", "") in _COPIERS:
                return [*values, *(each.value for each in keywords)]
    return []


class Expressions(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._conditions: set[ast.AST] = set()
        self._messages: set[ast.AST] = set()
        self._read: set[ast.AST] = set()
        self._not_reached: set[ast.AST] = set()

    def _flag(self, test: ast.expr) -> bool | None:
        """The value that a condition has with the layer's flags as they are, if those settle it."""
        match test:
            case ast.Attribute(ast.Name("self"), name):
                value = getattr(self._scope.layer, name, None)
                return value if isinstance(value, bool) else None
            case ast.UnaryOp(ast.Not(), operand):
                return None if (value := self._flag(operand)) is None else not value
            case ast.BoolOp(sign, values):
                deciding = isinstance(sign, ast.Or)
                return deciding if deciding in map(self._flag, values) else None
        return None

    def visit(self, node: ast.AST) -> Any:
        """Records the role of each child, such as a condition or a message, then visits them."""
        self._read.update(_only_read(node, self._scope))
        match node:
            case ast.If(test, body, other) | ast.IfExp(test, body, other):
                self._conditions.add(test)
                if (is_taken := self._flag(test)) is not None:
                    skipped = other if is_taken else body
                    for part in skipped if isinstance(skipped, list) else [skipped]:
                        self._not_reached.update(ast.walk(part))
            case ast.While(test) | ast.Assert(test) | ast.UnaryOp(ast.Not(), test):
                self._conditions.add(test)
            case ast.Call(ast.Name("bool"), tests) | ast.comprehension(_, _, tests):
                self._conditions.update(tests)
            case ast.BoolOp(_, tests) if node in self._conditions:
                self._conditions.update(tests)
        # Only people read these messages, so TorchScript may format their values in its own way.
        match node:
            case ast.Raise(ast.expr() as message) | ast.Assert(_, ast.expr() as message):
                self._messages.update(ast.walk(message))
            case ast.Call(callee) if any(
                self._scope.meaning(callee) is each for each in (print, warnings.warn)
            ):
                self._messages.update(ast.walk(node))
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        """A global becomes a new copy at each use, so `graph_checks` must find no write to it.

        The list around it keeps the compiler from dropping such a write as dead code.
        """
        value = self._scope.meaning(node)
        if _changeable(value) <= (node in self._read and not isinstance(value, tuple)):
            return node
        self._scope.mark("global", node)
        return expression("[_0].pop()", node, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Python gives one of the operands, and TorchScript a bool."""
        if _is_bool(node):
            self._conditions.update(node.values)
        self.generic_visit(node)
        if node in self._conditions or _is_bool(node):
            return node
        is_or, result = isinstance(node.op, ast.Or), node.values[-1]
        for first in reversed(node.values[:-1]):
            if _is_bool(first):
                text = "True if _0 else _1" if is_or else "_1 if _0 else False"
                result = expression(text, node, first, result)
                continue
            text = "_0 if _0 else _1" if is_or else "_1 if _0 else _0"
            if may_be_none := is_or and result is node.values[-1]:
                text = f"_1 if _0 is None else ({text})"
            # The compiler learns that a value is not None only for a variable.
            needs_name = may_be_none and not isinstance(first, (ast.Name, ast.Compare))
            if self._scope.is_pure(first) and not needs_name:
                result = expression(text, node, first, result)
            else:
                name = expression(self._scope.new_local("value"), node)
                body = expression(text, node, name, result)
                result = expression("[_0 for _1, in [(_2,)]][0]", node, body, name, first)
        return result

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.BinOp(base, ast.Pow(), exponent):
                return power(node, base, exponent, self._scope)
            case ast.BinOp(ast.Constant(str(text)), ast.Mod(), given) if node not in self._messages:
                keys = [key for key in re.findall("%(.)", text) if key != "%"]
                if not isinstance(given, ast.Tuple) and len(keys) != 1:
                    return refused(node, "write the values after % as a tuple in parentheses")
                values = given.elts if isinstance(given, ast.Tuple) else [given]
                for index, (key, value) in enumerate(zip(keys, values, strict=False)):
                    if key in "eEfF" and not _is_float32(value):
                        return refused(node, _ROUNDED)
                    values[index] = self._text(value, node) if key == "s" else value
                node.right = given if isinstance(given, ast.Tuple) else values[0]
        return node

    def _text(self, value: ast.expr, origin: ast.AST, takes_tensor: bool = False) -> ast.expr:
        """The type is not known yet, so `graph_checks` looks at what this `format` is given."""
        self._scope.mark("text", origin)
        same = _SAME_TEXT + ", Tensor" * takes_tensor
        text = (
            f"_torch_.ops.aten.str(_0) if isinstance(_0, ({same})) else ['{{}}'].pop().format(_0)"
        )
        return self._scope.with_values(text, origin, value)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        node.value = self.visit(node.value)
        if node in self._messages:
            return node
        if node.format_spec is None:
            node.value = self._text(node.value, node, node.conversion == ord("s"))
        elif not _is_float32(node.value):
            node.value = refused(node, _ROUNDED)
        return node

    def _callee(self, node: ast.expr) -> Any:
        if (
            isinstance(node, ast.Attribute)
            and (layer := self._scope.layer_at(node.value)) is not None
        ):
            source = getattr(getattr(layer, "_concrete_type", None), "py_class", type(layer))
            return getattr(source, node.attr, None)
        return self._scope.meaning(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        callee = self._callee(node.func)
        if callable(callee) and is_unused(callee) and node not in self._not_reached:
            reason = (
                f"{ast.unparse(node.func)} is marked @torch.jit.unused, so the archive would raise "
                "an error here. Remove the mark, or call it under `if not torch.jit.is_scripting()`"
            )
            return refused(node, reason)
        if _is_numpys(callee):
            return refused(node, "an archive cannot call NumPy. Use torch or math")
        if base_method := inherited_method(node.func, self._scope):
            node.func = base_method
        match node:
            case ast.Call(_, [base, exponent], []) if callee is pow:
                return power(node, base, exponent, self._scope)
            case _ if node in self._messages:
                pass
            case ast.Call(_, [value], []) if callee is str:
                return self._text(value, node, takes_tensor=True)
            case ast.Call(ast.Attribute(owner, "format"), values):
                text = getattr(owner, "value", None) if isinstance(owner, ast.Constant) else None
                text = self._scope.meaning(owner) if text is None else text
                if isinstance(text, str) and re.search("[{}]", text.replace("{}", "")):
                    return refused(node, "TorchScript's `format` fills only a plain {}")
                node.args = [self._text(each, node) for each in values]
        return node
