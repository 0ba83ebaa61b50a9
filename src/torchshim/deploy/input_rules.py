"""What an exported program requires of its inputs' shapes.

Torch checks these rules in Python, outside the graph. An ONNX model or a compiled package needs
them built in, or it would give a wrong result for sizes that the program rejects.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from torchshim.deploy import torch_internals
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import refusal

Shapes = list[list[int]]


class Condition(NamedTuple):
    """A sympy expression over the symbols in `InputRules.axes`, and what to say if it is false."""

    expression: Any
    message: str


def _user_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    nodes = (node for node in program.graph.nodes if node.op == "placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind.name == "USER_INPUT"]


def _holds(expression: Any, sizes: dict[Any, int]) -> bool:
    for alternative in sympy.Or.make_args(expression):
        # Torch's remainder asserts that its operands are not negative.
        with contextlib.suppress(ArithmeticError, AssertionError):
            if alternative.subs(sizes):
                return True
    return False


class InputRules:
    """The dtypes, shapes and size conditions of a program's inputs.

    `names` has a name for each input tensor. The object keeps no reference to the weights.
    """

    def __init__(self, program: torch.export.ExportedProgram, names: Sequence[str]) -> None:
        values = _user_inputs(program)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self.names, self.dtypes = list(names), [tensor.dtype for tensor in tensors]
        self.device_types = [tensor.device.type for tensor in tensors]
        self.shapes = [list(map(torch_internals.expression_of, x.shape)) for x in tensors]
        """Each size as a sympy expression, which is a number if the axis is fixed."""
        self.axes = {
            sympy.Symbol(f"size_{index}_{axis}", integer=True, nonnegative=True): (index, axis)
            for index, shape in enumerate(self.shapes)
            for axis, size in enumerate(shape)
            if size.free_symbols
        }
        """Maps a symbol for each free axis to (index of the tensor, axis)."""
        self._has_free_numbers = any(isinstance(value, torch.SymInt) for value in values)
        sizes = [size for tensor in tensors for size in tensor.shape]
        self._example, guards = torch_internals.example_and_guards(sizes)
        self._roots = self._solved_roots()
        self.conditions = list(dict.fromkeys(self._conditions(program, guards)))

    def require_only_free_axes(self, runtime: str) -> None:
        if self._has_free_numbers:
            raise refusal(f"{runtime} takes only tensors, so an int argument cannot be dynamic")

    def _label(self, symbol: Any) -> str:
        index, axis = self.axes[symbol]
        return f"{self.names[index]}.size({axis})"

    def distinct_axes(self) -> dict[str, tuple[int, int]]:
        """The first of each set of equal free axes, by a name such as `x.size(0)`."""
        firsts: dict[Any, Any] = {}
        for symbol in self.axes:
            firsts.setdefault(self._size(symbol), symbol)
        return {self._label(symbol): self.axes[symbol] for symbol in firsts.values()}

    def _size(self, symbol: Any) -> Any:
        index, axis = self.axes[symbol]
        return self.shapes[index][axis]

    def _solved_roots(self) -> dict[Any, Any]:
        """Solves for each of torch's size symbols (roots), from the first axis linear in it."""
        roots: dict[Any, Any] = {}
        for symbol in sorted(self.axes, key=lambda each: not self._size(each).is_Symbol):
            offset, term = self._size(symbol).as_coeff_Add()
            factor, root = term.as_coeff_Mul()
            if root.is_Symbol:
                roots.setdefault(root, torch_internals.floor_divided(symbol - offset, factor))
        return roots

    def _condition(self, expression: Any, unless: Sequence[Any] = ()) -> Condition:
        text = torch_symbols.as_python(expression, {each: self._label(each) for each in self.axes})
        return Condition(sympy.Or(expression, *unless), f"the model takes only inputs where {text}")

    def _conditions(
        self, program: torch.export.ExportedProgram, guards: Sequence[Any]
    ) -> Iterator[Condition]:
        stated = [sympy.Eq(each, self._size(each).xreplace(self._roots)) for each in self.axes]
        for size, bounds in program.range_constraints.items():
            if size.free_symbols and size.free_symbols <= self._roots.keys():
                # Torch enforces no lower bound under 3, and export has rehearsed sizes below 2.
                stated += [size.xreplace(self._roots) >= bounds.lower] * bool(bounds.lower > 2)
                stated += [size.xreplace(self._roots) <= bounds.upper] * bounds.upper.is_Integer
        yield from (self._condition(each) for each in stated if each != sympy.true)
        for guard in guards:
            if guard.free_symbols <= self._roots.keys() and torch_internals.can_fail(guard):
                small = [self._roots[root] < 2 for root in sorted(guard.free_symbols, key=str)]
                yield self._condition(guard.xreplace(self._roots), small)

    def _shapes_at(self, changes: dict[Any, int]) -> Shapes | None:
        """The example's shapes with other values for some roots; None if a rule forbids them."""
        point = self._example | changes
        shapes = [[int(size.subs(point)) for size in shape] for shape in self.shapes]
        sizes = {symbol: shapes[index][axis] for symbol, (index, axis) in self.axes.items()}
        allowed = all(_holds(each.expression, sizes) for each in self.conditions)
        return shapes if allowed and all(size > 0 for size in sizes.values()) else None

    def probes(self) -> Iterator[list[Shapes]]:
        """Yields lists of candidate shapes. From each, the caller tests the first that works.

        Each free axis gets the size 1 and another size, and then all get the size 1 together.
        """
        for root in self._roots:
            size = self._example[root]
            others = [size + 3, size + 1, 2 * size, *(size + 2**power for power in range(1, 10))]
            for values in ([1], [*others, *range(size - 1, max(1, size - 3), -1)]):
                found = (self._shapes_at({root: value}) for value in values)
                yield list(itertools.islice(filter(None, found), 4))
        if len(self._roots) > 1 and (ones := self._shapes_at(dict.fromkeys(self._roots, 1))):
            yield [ones]
