"""The private parts of torch that reason about symbolic sizes and tensors without values."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch


def has_known_values(tensor: Any) -> bool:
    """Whether `torch.export` knows the tensor's values, because it is a constant."""
    return getattr(tensor, "constant", None) is not None


def forget_values(tensor: Any) -> None:
    """Makes `torch.export` treat a constant tensor, and each view of it, as unknown."""
    if has_known_values(tensor):
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def assert_when_run(flag: Any, message: str) -> None:
    """Puts a check into an exported program. On a GPU, a failed one would end the CUDA context."""
    torch._assert_async(flag if flag.is_cpu else flag.cpu(), message)


def expect(condition: Any) -> None:
    """Lets torch reason from a condition on sizes, which the program checks when it runs."""
    torch._check(condition)


def example_and_bound(size: Any) -> tuple[int, int | None]:
    """A size's value in the example (0 if it is data-dependent), and its upper bound if any."""
    shapes, expression = size.node.shape_env, size.node.expr
    example, upper = expression.subs(example_values(shapes)), shapes.bound_sympy(expression).upper
    return int(example) if example.is_Integer else 0, int(upper) if upper < 2**31 else None


def example_values(shape_env: Any) -> dict[Any, int]:
    """The example's value of each symbol that stands for a dynamic size."""
    values = getattr(shape_env, "backed_var_to_val", None)  # `var_to_val` in older versions
    values = shape_env.var_to_val if values is None else values
    return {symbol: int(value) for symbol, value in values.items() if value.is_Integer}


def as_python(expression: Any, names: dict[Any, str]) -> str:
    """A sympy expression over sizes as text, with names in the place of some of its parts."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    named = {part: sympy.Symbol(name, integer=True) for part, name in names.items()}
    return str(PythonPrinter().doprint(expression.xreplace(named)))


def as_function(expression: Any, symbols: list[Any]) -> Callable[..., Any]:
    """An expression over these symbols as a function, which is far faster than sympy."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    names = {symbol: f"size{number}" for number, symbol in enumerate(symbols)}
    text = f"lambda {', '.join(names.values())}: {as_python(expression, names)}"
    function: Callable[..., Any] = eval(text, dict(SYMPY_INTERP))
    return function


def knowing_small_constants() -> Any:
    """A context in which export knows the values of a tensor such as `torch.tensor(x.shape)`.

    By default torch does so only for one element. The patch affects the whole process.
    """
    from unittest.mock import patch

    from torch._subclasses import fake_tensor

    return patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", 8)


def pooling_any_size() -> Any:
    """A context in which a pool's output size is computed without a guard on the input size.

    Torch 2.9 tests the remainder by the stride, and so would reject, say, all odd lengths. Later
    versions use `//` themselves. The patch affects the whole process.
    """
    from unittest.mock import patch

    from torch import _meta_registrations

    return patch.object(_meta_registrations, "div_rtn", operator.floordiv)


def ignoring_sizes_of_one(ignores: bool) -> Any:
    """A context in which export, if `ignores`, assumes without a guard that no size is 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=ignores)  # type: ignore[attr-defined]


@contextlib.contextmanager
def new_fake_mode() -> Iterator[None]:
    """A context in which tensors have shapes but no values, and take no memory."""
    from unittest.mock import patch

    from torch._subclasses.fake_tensor import FakeTensorMode, log
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv()
    # Without a graph, nothing claims the symbols that stand for a tensor's values.
    with (
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes),
        shapes.ignore_fresh_unbacked_symbols(),
        patch.object(log, "disabled", True),  # It would print each error that it raises.
    ):
        yield


def symbols_so_far() -> dict[Any, Any]:
    """A live dict whose keys are the symbols of the current export, in order of creation."""
    mode: Any = torch._guards.detect_fake_mode()
    return mode.shape_env.var_to_range if mode and mode.shape_env else {}


@contextlib.contextmanager
def assuming(decide: Callable[[Any, Any], bool | None]) -> Iterator[None]:
    """Asks `decide(expression, shape_env)` where torch would fail on a data-dependent condition.

    The program checks each answer when it runs. If the answer is None, torch fails as usual.
    """
    import sympy
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes: Any = getattr(torch._guards.detect_fake_mode(), "shape_env", None)
    evaluate = type(shapes).evaluate_expr

    def evaluated(expression: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(shapes, expression, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not expression.is_Relational or (truth := decide(expression, shapes)) is None:
                raise
        shapes.guard_or_defer_runtime_assert(expression if truth else ~expression, "not empty")
        return sympy.true if truth else sympy.false

    shapes.evaluate_expr = evaluated
    try:
        yield
    finally:
        vars(shapes).pop("evaluate_expr", None)


def has_guards_on_sizes(program: Any) -> bool:
    """Whether it requires more of its inputs' sizes than ranges, and that some are equal."""
    from torch.export.exported_program import _get_shape_env

    shapes = _get_shape_env(program.graph_module)
    guards = shapes.guards if program._guards_code else []
    return any(shapes.replace(guard.expr).free_symbols for guard in guards)
