"""The dynamic sizes of a call's arguments, and the points at which a program needs a closer look.

`torch.export` reasons as if no dynamic size were below 2, and yet its programs accept such sizes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torchshim._common.trees import leaves, map_leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import numbers
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import named
from torchshim.migrate.export.resized import resized
from torchshim.migrate.export.transcript import Point

# A dynamic int argument, or the n of a size n + 1, can be negative.
_SMALL = (1, 0, -1)
_MOST_COMBINED = 4
_FARTHEST = 4096
_PROBED = sorted({*range(1, 18), *(2**power + step for power in range(5, 17) for step in (0, 1))})


class Rejection(NamedTuple):
    """A combination of sizes that the program must reject, and the line that is the cause."""

    sizes: tuple[tuple[str, int], ...]  # by names such as `x.size(0)`
    place: SourceLocation | None

    def __str__(self) -> str:
        stated = " and ".join(f"{name} is {n if n >= 0 else 'negative'}" for name, n in self.sizes)
        return f"the program rejects inputs where {stated}, because of {named(self.place)}"


def _is_dynamic(size: Any) -> bool:
    if not isinstance(size, torch.SymInt):
        return False
    symbols = size.node.expr.free_symbols
    return bool(symbols) and symbols <= torch_symbols.example_values(size.node.shape_env).keys()


class _Spec:
    """A tensor argument as it was before the call."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = tuple(tensor.shape), tensor.dtype, tensor.device
        self.requires_grad = tensor.requires_grad


class DynamicSizes:
    """The dynamic sizes of one call. Torch adds guards on them for as long as the call runs."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = map_leaves(
            lambda leaf: _Spec(leaf) if isinstance(leaf, torch.Tensor) else leaf, dict(arguments)
        )
        found: dict[str, Any] = {}
        for name, argument in self._arguments.items():
            for path, leaf in leaves(argument, name):
                if isinstance(leaf, _Spec):
                    found |= {f"{path}.size({axis})": n for axis, n in enumerate(leaf.shape)}
                found[path] = leaf
        self.named = {name: n for name, n in found.items() if type(n) in (int, torch.SymInt)}
        """Each size and int among the arguments."""
        self.sizes = {name: n for name, n in found.items() if _is_dynamic(n)}
        """Each size that is dynamic, by a name such as `x.size(0)`."""
        environments = (size.node.shape_env for size in self.sizes.values())
        self._shapes: Any = next(environments, None) or ShapeEnv()
        self._expressions = {name: size.node.expr for name, size in self.sizes.items()}
        self._asked = {
            name: self._shapes.bound_sympy(each) for name, each in self._expressions.items()
        }
        self._first_guard = self.guard_count()

    def _example(self) -> dict[Any, int]:
        return torch_symbols.example_values(self._shapes)

    def _free_symbols(self) -> list[Any]:
        found = (sorted(size.node.expr.free_symbols, key=str) for size in self.sizes.values())
        return list(dict.fromkeys(itertools.chain(*found)))

    def _moved(self, changes: Point) -> Point:
        """The example with other values for free symbols, and for those that follow from them."""
        base = self._example() | dict(changes)
        return {symbol: int(self._shapes.replace(symbol).subs(base)) for symbol in base}

    def _values(self, point: Point) -> dict[str, int]:
        return {name: int(each.subs(point)) for name, each in self._expressions.items()}

    def _was_asked_for(self, point: Point) -> bool:
        """Whether the point is within the user's ranges. Torch enforces no lower bound under 3."""
        for name, value in self._values(point).items():
            bounds = self._asked[name]
            if value > bounds.upper or (value < 0 and name.endswith(")")):
                return False
            if value < bounds.lower and bounds.lower > 2:
                return False
        return True

    def is_accepted(self, point: Point) -> bool:
        """Whether the program may accept the point.

        Guards on a size below 2 are ignored here, because torch drops many of them.
        """
        if not self._was_asked_for(point):
            return False
        # The bound of a size such as n + 1 would follow from the assumption that n is at least 2.
        for symbol in self._free_symbols():
            least = self._shapes.var_to_range[symbol].lower
            if least > 2 and point[symbol] < least:
                return False
        small = {symbol for symbol, value in point.items() if value < 2}
        guards = (guard.expr for guard in self._shapes.guards)
        return all(_holds(guard, point) for guard in guards if small.isdisjoint(guard.free_symbols))

    def small_points(self) -> Iterator[tuple[Rejection, Point]]:
        """Accepted points with sizes below 2, fewest first, and what would rule out each."""
        symbols = self._free_symbols()
        counts = range(2, len(symbols) + 1) if len(symbols) <= _MOST_COMBINED else [len(symbols)]
        groups = (group for n in counts for group in itertools.combinations(symbols, n))
        alone = [{symbol: value} for value in _SMALL for symbol in symbols]
        for small in [*alone, *(dict.fromkeys(group, 1) for group in groups)]:
            # A product of sizes is smallest when the others are small too.
            lowest = {each: int(self._shapes.var_to_range[each].lower) for each in symbols}
            others = [{}, {each: max(least, 2) for each, least in lowest.items()}]
            points = [self._moved(each | small) for each in others]
            for point in points[: 1 if points[0] == points[1] else 2]:
                if self.is_accepted(point):
                    yield self._rejection(small, point), point

    def _rejection(self, small: Point, point: Point) -> Rejection:
        values = self._values(point)

        def simplest(symbol: Any) -> str:
            holders = {name: size.node.expr.free_symbols for name, size in self.sizes.items()}
            return min((n for n in holders if symbol in holders[n]), key=lambda n: len(holders[n]))

        return Rejection(tuple((name, values[name]) for name in map(simplest, small)), None)

    def next_point(self) -> Point | None:
        """An accepted point near the example, with as many other sizes as possible."""
        example, changes = self._example(), dict[Any, int]()
        for symbol in self._free_symbols():
            near = (example[symbol] + step for step in (1, -1, 2, -2, example[symbol]))
            options = (changes | {symbol: n} for n in near if n >= 2)
            changes = next((o for o in options if self.is_accepted(self._moved(o))), changes)
        return self._moved(changes) if changes else None

    def guard_count(self) -> int:
        return len(self._shapes.guards)

    def _equal_to(self, symbol: Any) -> list[Any]:
        common = self._shapes.replace(symbol)
        return [each for each in self._example() if self._shapes.replace(each) == common]

    def excluded_points(self, explained: list[Point]) -> Iterator[tuple[int, str, Point]]:
        """For each guard that rules out sizes that were asked for: its number, text and a point.

        It skips those that rule out a point in `explained`, which the caller may extend meanwhile.
        """
        example, names = self._example(), dict[Any, str]()
        for name, expression in self._expressions.items():
            names.setdefault(expression, name)
        for number in range(self._first_guard, self.guard_count()):
            guard = self._shapes.guards[number].expr
            symbols = sorted(guard.free_symbols & example.keys(), key=str)
            # Sizes that must be equal change together, unless this guard is what makes them so.
            groups = [*map(self._equal_to, symbols), *([symbol] for symbol in symbols)]
            points = (example | dict.fromkeys(group, n) for group in groups for n in _PROBED)
            failing = (p for p in points if not _holds(guard, p) and self._was_asked_for(p))
            # The model itself may reject the smallest such size.
            for found in (failing, self._nearest_excluded(guard)):
                if all(_holds(guard, p) for p in explained) and (point := next(found, None)):
                    yield number, torch_symbols.as_python(guard, names), point

    def _nearest_excluded(self, guard: Any) -> Iterator[Point]:
        """For each of the guard's sizes, the closest on either side that it rules out."""
        example = self._example()
        symbols = sorted(guard.free_symbols, key=str)
        if not set(symbols) <= example.keys():
            return
        holds = torch_symbols.as_function(guard, symbols)
        for symbol in symbols:
            group, size = self._equal_to(symbol), example[symbol]
            for sizes in (range(size + 1, 2 * size + _FARTHEST), range(size - 1, 1, -1)):
                with contextlib.suppress(ArithmeticError):
                    for n in sizes:
                        if not holds(*(n if each in group else example[each] for each in symbols)):
                            point = example | dict.fromkeys(group, n)
                            yield from [point] if self._was_asked_for(point) else ()
                            break

    def edges(self) -> list[dict[str, int]]:
        """The nearest input sizes that torch excludes by a guard on whether a derived size is 1."""
        guards = (guard.expr for guard in self._shapes.guards[self._first_guard :])
        points = (p for each in guards if _is_about_one(each) for p in self._nearest_excluded(each))
        return list({str(values): values for values in map(self._values, points)}.values())

    def point_of(self, values: Mapping[str, int]) -> Point:
        """The point for sizes given by name, as an earlier attempt returned them from `edges`."""
        symbols = ((size.node.expr, values[name]) for name, size in self.sizes.items())
        return self._moved({symbol: value for symbol, value in symbols if symbol.is_Symbol})

    def arguments_at(self, point: Point) -> dict[str, Any]:
        """Empty tensors in the place of the arguments. A fake mode should be on."""
        values = self._values(point)
        known = {id(size): values[name] for name, size in self.sizes.items()}

        def resized(leaf: Any) -> Any:
            if isinstance(leaf, _Spec):
                shape = [known.get(id(size), size) for size in leaf.shape]
                empty = torch.empty(shape, dtype=leaf.dtype, device=leaf.device)
                return empty.requires_grad_(leaf.requires_grad)
            return known.get(id(leaf), leaf)

        arguments: dict[str, Any] = map_leaves(resized, self._arguments)
        return arguments

    def resized(self, arguments: Mapping[str, Any], point: Point) -> dict[str, Any]:
        """Real arguments at other sizes, made by repeating or dropping slices."""
        values = self._values(point)

        def changed(path: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                sizes = enumerate(leaf.shape)
                return resized(leaf, [values.get(f"{path}.size({axis})", n) for axis, n in sizes])
            return values.get(path, leaf)

        parts = (changed(*each) for name, x in arguments.items() for each in leaves(x, name))
        result: dict[str, Any] = map_leaves(lambda _: next(parts), dict(arguments))
        return result

    def reject(self, rejection: Rejection) -> None:
        """Adds a check to the program. It compares tensors, as torch would drop `size != 0`."""
        flag = None
        for name, value in rejection.sizes:
            size = numbers.as_tensor(self.sizes[name])
            differs = size != value if value >= 0 else size >= 0
            flag = differs if flag is None else flag | differs
        torch_symbols.assert_when_run(flag, str(rejection))


def _is_about_one(guard: Any) -> bool:
    parts = [guard, *guard.args]
    return any(getattr(each, "rel_op", "") in ("==", "!=") and each.rhs == 1 for each in parts)


def _holds(guard: Any, point: Point) -> bool:
    try:
        return bool(guard.xreplace({s: point[s] for s in guard.free_symbols}))
    except (ArithmeticError, AssertionError):  # Torch asserts that a remainder has no sign.
        return False
    except KeyError:  # It is about the sizes of something else.
        return True
