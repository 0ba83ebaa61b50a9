"""Replacements for `int`, `min` and the like, which would make a symbolic number constant."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchshim._common.trees import leaves
from torchshim.migrate.decompile import syntax
from torchshim.migrate.export import tensor_list
from torchshim.migrate.export.internals import torch_symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def as_tensor(number: Any) -> torch.Tensor:
    """A tensor without dimensions that keeps all of the number's precision."""
    if isinstance(number, (bool, torch.SymBool)):
        return torch.scalar_tensor(torch.sym_ite(number, 1, 0), dtype=torch.int64).bool()
    is_float = isinstance(number, (float, torch.SymFloat))
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _number(value: Any) -> Any:
    number = value.item() if isinstance(value, torch.Tensor) else value
    return torch.sym_ite(number, 1, 0) if isinstance(number, torch.SymBool) else number


def truth(value: Any) -> Any:
    number = value.item() if isinstance(value, torch.Tensor) else value
    return number if isinstance(number, (bool, torch.SymBool)) else number != 0


def truth_unless_empty(expression: Any, shapes: Any) -> bool | None:
    """If the expression only tests for an empty tensor, its value for other tensors; else None."""
    symbols = free_unbacked_symbols(expression)
    if not symbols or any(shapes.var_to_range[each].lower != 0 for each in symbols):
        return None
    example = expression.subs(torch_symbols.example_values(shapes))
    try:
        empty, *others = (bool(example.subs(dict.fromkeys(symbols, n))) for n in (0, 1, 2, 2**20))
    except ArithmeticError:
        return None
    return None if empty in others else not empty


def _extreme(pick: Callable[[Any, Any], Any], *numbers: Any) -> Any:
    return functools.reduce(pick, numbers[0] if len(numbers) == 1 else numbers)


def _magnitude(value: Any) -> Any:
    """Torch cannot save a program that takes `abs` of a number."""
    return abs(value) if isinstance(value, torch.Tensor) else torch.sym_max(value, -value)


def _power(base: Any, exponent: Any) -> Any:
    return torch.sym_float(base) ** exponent


# By the name that the generated code calls, which may be that of a function in `support.py`.
_FORMS: dict[str, Callable[..., Any]] = {
    "bool": truth,
    "int": lambda value: torch.sym_int(_number(value)),
    "float": lambda value: torch.sym_float(_number(value)),
    "min": functools.partial(_extreme, torch.sym_min),
    "max": functools.partial(_extreme, torch.sym_max),
    "abs": _magnitude,
    "smaller": torch.sym_min,
    "larger": torch.sym_max,
    "math.sqrt": torch.sym_sqrt,
    "square_root": torch.sym_sqrt,
    "power": _power,
    "divide": lambda a, b: a / b,
    "wrap_int64": lambda number: number,
    "number_to_tensor": as_tensor,
}


def _call(name: str, plain: Callable[..., Any], *args: Any) -> Any:
    is_symbolic = any(isinstance(leaf, (*SYMBOLIC, torch.Tensor)) for _, leaf in leaves(args))
    return (_FORMS[name] if is_symbolic else plain)(*args)


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return torch.sym_max(0, -((start - stop) // step))


def _not(value: Any) -> Any:
    return (
        torch.sym_not(truth(value)) if isinstance(value, (*SYMBOLIC, torch.Tensor)) else not value
    )


GLOBALS = {
    "call_symbolic_form": _call,
    "symbolic_range_length": _range_length,
    "symbolic_not": _not,
    "call_on_list": tensor_list.call,
}
"""The globals that the code needs after `keep_symbolic` has rewritten it."""


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("len"), [ast.Call(ast.Name("range"), [_, _, _] as bounds)]):
                return syntax.call(syntax.name("symbolic_range_length"), bounds)
            case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as function, args, keywords):
                arguments = [syntax.literal(name := ast.unparse(function)), function, *args]
                if name in tensor_list.FUNCTIONS and args:
                    return ast.Call(syntax.name("call_on_list"), arguments, keywords)
                if name in _FORMS and not keywords:
                    return syntax.call(syntax.name("call_symbolic_form"), arguments)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """`self.x += y` writes in place. Torch would take its assignment for a new buffer."""
        self.generic_visit(node)
        if not isinstance(node.target, ast.Attribute):
            return node
        target, node.target = node.target, ast.Name("written_attribute")
        return [syntax.assign(node.target, target), node]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        is_not = isinstance(node.op, ast.Not)
        return syntax.call(syntax.name("symbolic_not"), [node.operand]) if is_not else node


def keep_symbolic(code: ast.Module) -> str:
    return ast.unparse(_Rewriter().visit(code))
