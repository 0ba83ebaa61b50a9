"""Runs a function's syntax tree once, on a row number that stands for all rows.

Only the statements and expressions that have a method here are accepted.
"""

from __future__ import annotations

import ast
import builtins
import collections
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any

from torchshim.data.guards import MISSING
from torchshim.data.reachable import is_installed
from torchshim.data.refusal import Line, NotNative
from torchshim.data.translation import arithmetic, containers, dataframes, series, shapes
from torchshim.data.translation.calls import Calls, unknown_call
from torchshim.data.translation.items import joined_lists
from torchshim.data.translation.nodes import current_line
from torchshim.data.translation.source import syntax_of
from torchshim.data.translation.text_window import TextWindow
from torchshim.data.translation.trace import DICTS, Trace, is_immutable
from torchshim.data.translation.values import ARRAYS, Varying, example_of

_MAX_EXPRESSIONS = 5000
_MAX_DEPTH = 16
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}
_SIDE_EFFECT = "Keep counters and caches out of __getitem__."


class _Return(BaseException):
    """Leaves the function that is being translated, with its result."""


def _package_of(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


class Interpreter:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.calls = trace, Calls(trace, self._enter_function)
        self.budget = _MAX_EXPRESSIONS
        self.last_result: object = MISSING
        self.last_return: Line | None = None
        self._callers: list[types.FunctionType] = []

    def _may_enter(self, function: types.FunctionType, given: list[Any]) -> bool:
        """Whether to translate a function. Most library code is long and impure, and is not."""
        if not is_installed(function.__code__.co_filename) or len(self._callers) == 0:
            return True
        package, name = _package_of(function), function.__name__
        is_property = given and isinstance(getattr(type(given[0]), name, None), property)
        is_own_helper = package == _package_of(self._callers[-1]) and package != "torchvision"
        return bool(
            is_property or is_own_helper or name in ("__getitem__", "__len__", "__getattr__")
        )

    def _enter_function(
        self, function: types.FunctionType, given: list[Any], named: dict[str, Any]
    ) -> Any:
        if not self._may_enter(function, given) or len(self._callers) > _MAX_DEPTH:
            raise unknown_call(function)
        guards, before = self.trace.guards, current_line.get()
        code, tree = guards.attribute(function, "__code__"), syntax_of(function)
        bound = inspect.signature(function, follow_wrapped=False).bind(*given, **named)
        passed = len(bound.arguments)
        bound.apply_defaults()
        if len(bound.arguments) > passed:
            guards.attribute(function, "__defaults__")
            guards.items(guards.attribute(function, "__kwdefaults__"))
        arguments = inspect.getargs(code)
        for name in filter(None, (arguments.varargs, arguments.varkw)):
            self.trace.own(bound.arguments[name])
        # An explanation names the user's line, and a library's only if there is none.
        is_quiet = before and is_installed(code.co_filename) and not is_installed(before.file)
        frame = _Frame(self, function, dict(bound.arguments), bool(is_quiet))
        self._callers.append(function)
        result = frame.run(tree)
        self._callers.pop()
        if result is not self.last_result:  # otherwise it only returned its callee's result
            self.last_result, self.last_return = result, current_line.get()
        current_line.set(before)
        return result


class _Frame:
    def __init__(
        self, interpreter: Interpreter, function: Any, variables: dict[str, Any], is_quiet: bool
    ) -> None:
        self._interpreter, self._trace, self._calls = (
            interpreter,
            interpreter.trace,
            interpreter.calls,
        )
        self._function, self._code, self._is_quiet = function, function.__code__, is_quiet
        self._variables = collections.ChainMap(variables)
        self._first = next(iter(variables.values()), None)

    def run(self, tree: ast.FunctionDef | ast.Lambda) -> Any:
        self._at(tree)
        if isinstance(tree, ast.Lambda):
            return self._value(tree.body)
        try:
            self._block(tree.body)
        except _Return as returned:
            return returned.args[0]
        return None

    def _at(self, node: Any) -> None:
        if not self._is_quiet:
            number = self._code.co_firstlineno + node.lineno - 1
            current_line.set(Line(self._code.co_filename, number))

    def _value(self, node: Any) -> Any:
        self._interpreter.budget -= 1
        if self._interpreter.budget < 0:
            raise NotNative("it takes too many steps for each row", "Use array operations.")
        self._at(node)
        if (method := getattr(self, f"_{type(node).__name__}", None)) is None:
            is_statement = isinstance(node, ast.stmt)
            what = f"`{type(node).__name__.lower()}`" if is_statement else "this expression"
            place = f" in {self._function.__qualname__}" * self._is_quiet
            raise NotNative(f"{what}{place} has no translation")
        return method(node)

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._value(statement)

    # ---- Statements ----

    def _Return(self, node: ast.Return) -> None:
        result = None if node.value is None else self._value(node.value)
        self._at(node)
        raise _Return(result)

    def _Expr(self, node: ast.Expr) -> None:
        self._value(node.value)

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _If(self, node: ast.If) -> None:
        self._block(node.body if self._holds(node.test) else node.orelse)

    def _Assert(self, node: ast.Assert) -> None:
        if not self._holds(node.test):
            raise AssertionError

    def _Try(self, node: ast.Try) -> None:
        """A batch in which any row raises an error is left to torch, which runs the handlers."""
        if node.finalbody:
            raise NotNative("`finally` has no translation")
        self._block(node.body + node.orelse)

    def _For(self, node: ast.For) -> None:
        items = self._value(node.iter)
        for item in (before := self._calls.elements(items)):
            self._store(node.target, item)
            self._block(node.body)
            if self._trace.is_own(items) and len(items) != len(before):
                raise NotNative("it changes a list while it loops over it")
        self._block(node.orelse)

    def _Assign(self, node: ast.Assign) -> None:
        value = self._value(node.value)
        for target in node.targets:
            self._store(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self._store(node.target, self._value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target, apply = node.target, _OPERATORS[type(node.op)]
        if isinstance(target, ast.Subscript):
            owner, key = self._value(target.value), self._value(target.slice)
            old = self._calls.subscript(owner, key)
        elif isinstance(target, ast.Name):
            old = self._Name(target)
        else:
            raise NotNative("it changes an attribute, which is a side effect", _SIDE_EFFECT)
        other, example = self._value(node.value), example_of(old)
        if isinstance(old, Varying) and isinstance(example, ARRAYS):
            if isinstance(target, ast.Subscript) and isinstance(owner, Varying):
                new = arithmetic.binary(self._trace, apply, old, other)  # which is stored below
            else:
                new = arithmetic.in_place(self._trace, apply, old, other)
        elif is_immutable(example) or type(example) is tuple:
            new = self._binary(apply, old, other)
        elif type(old) is list and apply is operator.add:
            self._calls.simply(self._calls.attribute(old, "extend"), other)
            new = old
        else:
            raise NotNative("it writes to something that all rows share", "Write `x = x + y`.")
        if isinstance(target, ast.Subscript):
            self._store_item(owner, key, new)
        else:
            self._store(target, new)

    def _store_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, Varying) and isinstance(owner.example, ARRAYS):
            shapes.assign(self._trace, owner, key, value)
        elif type(owner) in (list, *DICTS) and self._trace.is_own(owner) and type(key) is not slice:
            owner[self._trace.constant(key)] = value
        elif self._trace.is_own(owner):
            advice = "Start from torch.zeros, np.zeros or a copy of the row."
            raise NotNative("it writes to a constant or to a slice of a list", advice)
        else:
            raise NotNative("it writes to something that outlives the row", _SIDE_EFFECT)

    def _store(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = value
        elif isinstance(target, ast.Subscript):
            self._store_item(self._value(target.value), self._value(target.slice), value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            values = self._calls.elements(value)
            for place, part in enumerate(target.elts):
                if isinstance(part, ast.Starred):
                    end = max(len(values) - len(target.elts) + place + 1, place)
                    values[place:end] = [self._trace.own(values[place:end])]
            for part, each in zip(target.elts, values, strict=True):
                self._store(part.value if isinstance(part, ast.Starred) else part, each)
        else:
            raise NotNative("it changes an attribute, which is a side effect", _SIDE_EFFECT)

    # ---- Expressions ----

    def _holds(self, test: ast.expr) -> bool:
        value = self._value(test)
        self._at(test)
        return self._calls.truth(value)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        name, code, guards = node.id, self._code, self._trace.guards
        if name in self._variables or name in (*code.co_varnames, *code.co_cellvars):
            return self._variables[name]
        if name in code.co_freevars:
            cell = self._function.__closure__[code.co_freevars.index(name)]
            return guards.attribute(cell, "cell_contents")
        found = guards.same(dict.get, self._function.__globals__, name, MISSING)
        return guards.attribute(builtins, name) if found is MISSING else found

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self._calls.attribute(self._value(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self._calls.subscript(self._value(node.value), self._value(node.slice))

    def _Slice(self, node: ast.Slice) -> slice:
        parts = node.lower, node.upper, node.step
        return slice(*(None if part is None else self._value(part) for part in parts))

    def _unpacked(self, nodes: list[ast.expr]) -> list[Any]:
        values = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self._value(node.value if isinstance(node, ast.Starred) else node)
            values += self._calls.elements(value) if is_starred else [value]
        return values

    def _Tuple(self, node: ast.Tuple) -> Any:
        return self._trace.own(tuple(self._unpacked(node.elts)))

    def _List(self, node: ast.List) -> Any:
        return self._trace.own(self._unpacked(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                result.update(self._calls.pairs(self._value(value)))
            else:
                name = self._trace.constant(self._value(key))
                result[name] = self._value(value)
        return self._trace.own(result)

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self._value, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        if node.conversion != -1 or node.format_spec is not None:
            raise NotNative("it formats text")
        return format(self._trace.constant(self._value(node.value)))

    def _loops(self, generators: list[ast.comprehension], items: Any = MISSING) -> Iterator[None]:
        if not generators:
            yield
            return
        items = self._value(generators[0].iter) if items is MISSING else items
        for item in self._calls.elements(items):
            self._variables = self._variables.new_child()
            self._store(generators[0].target, item)
            if all(map(self._holds, generators[0].ifs)):
                yield from self._loops(generators[1:])
            self._variables = self._variables.parents

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        (first, *others), element = node.generators, node.elt
        items = self._value(first.iter)
        if isinstance(items, TextWindow) and isinstance(element, ast.Subscript):
            name, table = ast.unparse(first.target), element.value
            uses_name = any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(table))
            if ast.unparse(element.slice) == name and not (others or first.ifs or uses_name):
                return items.looked_up_in(self._value(table))
        return self._trace.own([self._value(element) for _ in self._loops(node.generators, items)])

    def _DictComp(self, node: ast.DictComp) -> Any:
        constant, loops = self._trace.constant, self._loops(node.generators)
        return self._trace.own(
            {constant(self._value(node.key)): self._value(node.value) for _ in loops}
        )

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self._value(node.body if self._holds(node.test) else node.orelse)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        for each in node.values[:-1]:
            if self._calls.truth(value := self._value(each)) == isinstance(node.op, ast.Or):
                return value
        return self._value(node.values[-1])

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return not self._holds(node.operand)
        return arithmetic.unary(self._trace, _OPERATORS[type(node.op)], self._value(node.operand))

    def _binary(self, apply: Any, left: Any, right: Any) -> Any:
        if apply is operator.add and type(left) is type(right) and type(left) in (list, tuple):
            return self._trace.own(self._trace.members(left) + self._trace.members(right))
        kinds = [type(example_of(each)) for each in (left, right)]
        if apply is operator.add and kinds == [list, list]:
            return joined_lists(self._trace, (left, right))
        if any(
            isinstance(each, (dataframes.Selection, series.ComputedRow)) for each in (left, right)
        ):
            return series.binary(self._trace, apply, left, right)
        if apply is operator.or_ and type(left) is type(right) is dict:
            return self._trace.own(self._trace.members(left) | self._trace.members(right))
        return arithmetic.binary(self._trace, apply, left, right)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self._binary(_OPERATORS[type(node.op)], *map(self._value, (node.left, node.right)))

    def _compared(self, comparison: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(comparison, (ast.In, ast.NotIn)):
            return containers.contains(self._trace, right, left) == isinstance(comparison, ast.In)
        has_none = left is None or right is None
        if isinstance(comparison, (ast.Is, ast.IsNot)):
            if any(isinstance(each, (Varying, dataframes.Selection)) for each in (left, right)):
                left, right = (example_of(x) for x in (left, right))
                if not has_none:
                    raise NotNative("it branches on the row")
            return (left is right) == isinstance(comparison, ast.Is)
        other = right if left is None else left
        is_by_identity = not any("__eq__" in vars(cls) for cls in type(other).__mro__[:-1])
        if has_none and is_by_identity and not isinstance(other, Varying):
            return _OPERATORS[type(comparison)](left, right)  # as in `self.transform != None`
        return arithmetic.binary(self._trace, _OPERATORS[type(comparison)], left, right)

    def _Compare(self, node: ast.Compare) -> Any:
        left, result = self._value(node.left), True
        for comparison, other in zip(node.ops, node.comparators, strict=True):
            if not self._calls.truth(result):
                break
            result, left = self._compared(comparison, left, right := self._value(other)), right
        return result

    def _Call(self, node: ast.Call) -> Any:
        function = self._value(node.func)
        # A generator is run at once, which is right only where the callee does so too.
        is_drained = function in (tuple, list, dict) if type(function) is type else False
        if is_drained and len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp):
            given = [self._ListComp(node.args[0])]
        else:
            given = self._unpacked(node.args)
        named: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._value(keyword.value)
            named.update(self._calls.pairs(value) if keyword.arg is None else {keyword.arg: value})
        if function is super and not given:
            given = [self._Name(ast.Name("__class__")), self._first]
        self._at(node)
        return self._calls.call(function, given, named)
