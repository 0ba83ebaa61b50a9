"""Rewrites a Python function into the subset of Python that torch's compiler reads.

Each rewrite keeps the meaning that the code has in Python, and the position of each node, so that
an error names the user's own line.
"""

from __future__ import annotations

import ast
import itertools
import re
from typing import Any

import torch

from torchshim.compat.compiler.annotations import annotation
from torchshim.compat.compiler.calls import rewritten_call
from torchshim.compat.compiler.expressions import Expressions, power
from torchshim.compat.compiler.interfaces import has_interface, with_interface
from torchshim.compat.compiler.layer_loops import unrolled_list, unrolled_loop
from torchshim.compat.compiler.scope import (
    Marks,
    Scope,
    expression,
    placed,
    put_at,
    refused,
    statement,
)
from torchshim.compat.compiler.support_calls import as_operator
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.writing.draft import bodies
from torchshim.migrate.decompile.writing.polishing import SIZE_CALLS

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LIMITS = {"max": "{}[0]", "min": "-{}[0]", "eps": "{}[1]", "tiny": "{}[2]"}
# TorchScript lacks some of these updates, copies a tensor for others, and takes `%=` for `fmod`.
_UPDATES: dict[type[ast.operator], tuple[str, str]] = {
    ast.FloorDiv: ("//", "floor_divide"),
    ast.Mod: ("%", "remainder"),
    ast.Pow: ("**", "pow"),
    ast.BitAnd: ("&", "bitwise_and"),
    ast.BitOr: ("|", "bitwise_or"),
    ast.BitXor: ("^", "bitwise_xor"),
}
# With a number on the left of these, TorchScript would turn a tensor on the right into a number.
_NUMBER_FIRST = (ast.FloorDiv, ast.BitAnd, ast.BitOr, ast.BitXor)


class _Dialect(ast.NodeTransformer):
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._picked_layers: set[str] = set()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        for parameter in (*node.args.args, *node.args.kwonlyargs):
            if parameter.annotation:
                parameter.annotation = annotation(parameter.annotation, self._scope)
        node.returns = node.returns and annotation(node.returns, self._scope)
        block = ast.Module(node.body, [])
        self.generic_visit(block)
        node.body = block.body
        return node

    def visit_For(self, node: ast.For) -> Any:
        if (statements := unrolled_loop(node, self._scope)) is None:
            return self.generic_visit(node)
        self.generic_visit(block := ast.Module(statements, []))
        return block.body

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        return self.generic_visit(unrolled_list(node, self._scope) or node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.annotation = annotation(node.annotation, self._scope)
        node.value = node.value and self.visit(node.value)
        match node.annotation, node.value:
            case ast.Name("int" | "float"), ast.Call(ast.Attribute(_, "item")) as item:
                node.value = expression("_0(_1)", node, node.annotation, item)
        takes_none = re.match(r"Optional|Union|Any$|None$", ast.unparse(node.annotation))
        if isinstance(node.value, ast.Constant) and node.value.value is None and not takes_none:
            # The decompiler writes this on a path where the variable is never read. The list
            # hides the constant, since libtorch cannot load a `None` that has another type.
            hidden = "_torch_.jit.annotate(List[Optional[_0]], [None]).pop()"
            text = f"_torch_.ops.prim.unchecked_unwrap_optional({hidden})"
            node.value = expression(text, node, node.annotation)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        match node.targets, node.value:
            case [
                ast.Subscript(
                    ast.Attribute(owner, "_parameters" | "_buffers"), ast.Constant(str(name))
                )
            ], _:
                node.targets = [placed(ast.Attribute(owner, name, ast.Store()), node)]
            case [ast.Name(name)], value if has_interface(value):
                self._picked_layers.add(name)
            case [ast.Subscript(items, ast.Slice(None, None, None))], ast.BinOp(
                same, ast.Mult(), count
            ) if ast.unparse(items) == ast.unparse(same):
                text = "if isinstance(_0, list): _0 *= _1\nelse: _0[:] = _0 * _1"
                return statement(text, node, items, count)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if type(node.op) not in _UPDATES or not self._scope.is_pure(node.target):
            return node
        sign, method = _UPDATES[type(node.op)]
        # A subscript may give a copy, which must be stored again.
        in_place = f"_0 = _0.{method}_(_1)"
        text = f"if isinstance(_0, Tensor): {in_place}\nelse: _0 = _2"
        result = expression(f"_0 {sign} _1", node, node.target, node.value)
        if isinstance(node.op, ast.Pow):
            result = power(node, node.target, node.value, self._scope)
        return statement(text, node, node.target, node.value, result)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        self.generic_visit(node)
        match node.value:
            case ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), value]):
                target = placed(ast.Attribute(owner, name, ast.Store()), node)
                return statement("_0 = _1", node, target, value)
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        """The compiler keeps the class of an exception only if that is called."""
        self.generic_visit(node)
        if node.exc and isinstance(self._scope.meaning(node.exc), type):
            node.exc = expression("_0()", node, node.exc)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        """The compiler reads no global variable, so a constant is written out."""
        if isinstance(value := self._scope.meaning(node), torch.Tensor):
            reason = f"{node.id} is a global tensor, which an archive cannot hold. Make it a buffer"
            return refused(node, reason)
        if not _is_plain(value):
            return node
        written = syntax.literal(value)
        for each in ast.walk(written):
            put_at(each, node)
            if isinstance(each, ast.Name) and each.id in ("math", "torch"):
                each.id = "_torch_"  # torch has `inf` and `nan` too
        return written

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        match node.value:
            case ast.Call(function, [dtype]) if self._scope.meaning(function) is torch.finfo:
                if node.attr in _LIMITS:
                    return expression(_LIMITS[node.attr].format("_runtime_.finfo(_0)"), node, dtype)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        if isinstance(node.slice, ast.Constant) and node.slice.value is Ellipsis:
            return expression("_torch_.ops.aten.alias(_0)", node, node.value)
        return with_interface(node, self._scope)

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        """Writes lone bytes from `support.bytewise` as `chr` calls. No literal can hold them."""
        pieces = re.split("([\udc80-\udcff])", node.value) if isinstance(node.value, str) else []
        if len(pieces) < 2:
            return node
        texts = (
            f"chr({ord(each) % 256})" if i % 2 else repr(each) for i, each in enumerate(pieces)
        )
        return expression(" + ".join(texts), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        takes_sizes = getattr(node.func, "attr", "") in SIZE_CALLS
        if takes_sizes and any(isinstance(each, ast.Starred) for each in node.args):
            node.args = [placed(ast.List(node.args, ast.Load()), node)]
        if self._scope.meaning(node.func) is isinstance:  # its second argument is a type
            node.args[:1] = map(self.visit, node.args[:1])
        else:
            self.generic_visit(node)
        if has_interface(node.func) or getattr(node.func, "id", "") in self._picked_layers:
            node.func = expression("_0.forward", node, node.func)
        return as_operator(node, self._scope) or rewritten_call(node, self._scope)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """A shape is a list in TorchScript, so `()` in a comparison becomes an empty list."""
        self.generic_visit(node)

        def as_list(side: ast.expr) -> ast.expr:
            match side:
                case ast.Tuple([]):
                    return expression("_torch_.jit.annotate(List[int], [])", side)
            return side

        node.left, node.comparators = as_list(node.left), list(map(as_list, node.comparators))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod):  # the compiler evaluates the left side twice
            return self._scope.remainder(node, node.left, node.right)
        if isinstance(node.op, ast.Sub) and isinstance(getattr(node.left, "value", None), float):
            # The compiler would negate a tensor of bytes before it makes floats of them.
            return expression("_0 + _1 * -1.0", node, node.left, node.right)
        if not isinstance(node.op, _NUMBER_FIRST) or isinstance(node.right, ast.Constant):
            return node
        sign, _ = _UPDATES[type(node.op)]
        as_tensor = "_torch_.full([], _0, dtype=_torch_.result_type(_1, _0), device=_1.device)"
        is_mixed = "isinstance(_1, Tensor) and not isinstance(_0, Tensor)"
        text = f"{as_tensor} {sign} _1 if {is_mixed} else _0 {sign} _1"
        return self._scope.with_values(text, node, node.left, node.right)

    def visit_List(self, node: ast.List) -> ast.expr:
        """The compiler spreads only tuples, so `[*sizes, 1]` becomes a sum of lists."""
        self.generic_visit(node)
        if not any(isinstance(each, ast.Starred) for each in node.elts):
            return node
        parts: list[ast.expr] = []
        for is_spread, run in itertools.groupby(node.elts, lambda e: isinstance(e, ast.Starred)):
            items = list(run)
            if is_spread:
                parts += [expression("list(_0)", node, each.value) for each in items]  # type: ignore[attr-defined]
            else:
                parts.append(placed(ast.List(items, ast.Load()), node))
        return expression(" + ".join(f"_{i}" for i in range(len(parts))), node, *parts)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        """The compiler has no conversions or formats, and would take a literal `{}` for a field."""
        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = ast.unparse(part.format_spec)[2:-1] if part.format_spec else ""
                if spec not in ("", "e", "E", "f") or part.conversion not in (-1, ord("s")):
                    return node
                text = f"'%{spec}' % _0" if spec else "_torch_.ops.aten.str(_0)"
                part = expression(text, node, self.visit(part.value))
            parts.append(part)
        # Before Python 3.12, the parts of an f-string have no positions of their own.
        for each in (each for part in parts for each in ast.walk(part)):
            put_at(each, node)
        return expression(" + ".join(f"_{i}" for i in range(len(parts))) or "''", node, *parts)


def _name_discarded_values(definition: ast.FunctionDef, scope: Scope) -> None:
    """To the compiler, `_` is a variable like any other, and may have only one type."""
    names = [node for node in ast.walk(definition) if getattr(node, "id", "") == "_"]
    if all(isinstance(getattr(node, "ctx", None), ast.Store) for node in names):
        for node in names:
            vars(node)["id"] = scope.new_local("unused")


def _exits(statements: list[ast.stmt]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return _exits(last.body) and _exits(last.orelse)
    return isinstance(last, (ast.Return, ast.Break, ast.Continue, ast.Raise))


def _nest_after_exits(statements: list[ast.stmt]) -> None:
    """The compiler fails an assertion of its own on a `with` that follows an early exit."""
    for index, each in enumerate(statements):
        if isinstance(each, ast.If) and _exits(each.body) != _exits(each.orelse):
            rest = statements[index + 1 :]
            if any(isinstance(node, ast.With) for later in rest for node in ast.walk(later)):
                (each.orelse if _exits(each.body) else each.body).extend(rest)
                del statements[index + 1 :]
        for body in bodies(each):
            _nest_after_exits(body)


def _is_plain(value: Any) -> bool:
    """Whether it is a literal, or a tuple, list or dict of them, without subclasses."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in _LITERALS


def rewrite(function: Any, definition: ast.FunctionDef, layer: Any, marks: Marks) -> None:
    scope = Scope(function, definition, layer, marks)
    _name_discarded_values(definition, scope)
    _nest_after_exits(definition.body)
    definition.body = list(map(Expressions(scope).visit, definition.body))
    _Dialect(scope).visit(definition)
