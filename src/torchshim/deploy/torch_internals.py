"""The private parts of torch that writing ONNX models and compiled packages relies on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.reference import TensorReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from torchshim.migrate.export.internals import torch_symbols
from torchshim.tracing.arguments import Arguments

TENSOR_ASSERTIONS = (torch.ops.aten._assert_async.msg, torch.ops.aten._assert_async.default)
NUMBER_ASSERTION = torch.ops.aten._assert_scalar.default
ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


def expression_of(size: int | torch.SymInt) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def example_and_guards(sizes: Sequence[Any]) -> tuple[dict[Any, int], list[Any]]:
    """The example's value of each symbol behind these sizes, and all that torch assumed of them."""
    shapes = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if shapes is None:
        return {}, []
    return torch_symbols.example_values(shapes), [
        shapes.replace(guard.expr) for guard in shapes.guards
    ]


def floor_divided(dividend: Any, divisor: Any) -> Any:
    return FloorDiv(dividend, divisor)


def can_fail(guard: Any) -> bool:
    """Whether the guard may be false when all of its symbols are at least 2."""
    ranges = dict.fromkeys(guard.free_symbols, ValueRanges(2, int_oo))
    return bool(bound_sympy(guard, ranges).lower != sympy.true)


class _TensorArithmetic(TensorReferenceAnalysis):
    """Torch's table lacks the operators whose results differ from C's for negative numbers."""

    mod = python_mod = staticmethod(torch.remainder)  # type: ignore[assignment]

    @staticmethod
    def int_truediv(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a.double() / b.double()

    @staticmethod
    def sym_sum(terms: Sequence[torch.Tensor]) -> torch.Tensor:
        return functools.reduce(torch.add, terms)


def computed(expression: Any, sizes: Mapping[Any, torch.Tensor]) -> torch.Tensor:
    """A sympy expression, worked out with tensor operators."""
    result: torch.Tensor = sympy_interp(_TensorArithmetic, dict(sizes), expression)
    return result


def as_cpp(expression: Any) -> str:
    from torch.utils._sympy.printers import CppPrinter

    return str(CppPrinter().doprint(expression))


def named_arguments(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each argument of a call by its name in the operator's schema, defaults included."""
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def out_of_place(operator: Any) -> Any:
    """`div.Tensor` for `div_.Tensor`, and None for an operator that is not in place."""
    name = getattr(operator, "__name__", "")
    if name == "floor_divide_.Tensor":  # Its two variants name this overload differently.
        return torch.ops.aten.floor_divide.default
    packet, mark, overload = name.partition("_.")
    return getattr(getattr(torch.ops.aten, packet, None), overload, None) if mark else None


def may_write_arguments(operator: Any) -> bool:
    """Whether the operator may write to an argument, or returns a view of one.

    The schemas of batch norm and instance norm omit that they update their running statistics.
    """
    schema = getattr(operator, "_schema", None)
    if schema is None or "batch_norm" in schema.name or "instance_norm" in schema.name:
        return True
    return any(argument.alias_info for argument in schema.arguments)


def unflattened(program: torch.export.ExportedProgram, outputs: Sequence[Any]) -> Any:
    """The program's result, from the flat list that its graph gives."""
    return program.call_spec.out_spec.unflatten(outputs)


@contextlib.contextmanager
def checking_inputs_with(source: Callable[[], str]) -> Iterator[None]:
    """Makes a package that is compiled in the block run `check_inputs` from this C++ source.

    AOTInductor's own checks run only under an environment variable, reject the size 1, and miss
    most rules. The patch affects the whole process until the block ends.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    generate_torchs: Any = CppWrapperCpu.generate_input_output_runtime_checks

    def generate(wrapper: Any) -> None:
        generate_torchs(wrapper)
        splice = getattr(wrapper.prefix, "splice_aot", wrapper.prefix.splice)
        splice(f"{source()}\n#define __check_inputs_outputs(in, out) check_inputs(in)\n")

    with patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", generate):
        yield


def _gru_of_any_length() -> contextlib.AbstractContextManager[None]:
    """Torch's usual form of a GRU fixes the number of steps. Torch 2.9 has no other."""
    try:
        from torch.export._patches import register_gru_while_loop_decomposition
    except ImportError:
        return contextlib.nullcontext()
    return register_gru_while_loop_decomposition()


def compile_package(
    module: torch.fx.GraphModule,
    example: Arguments,
    path: str,
    metadata: dict[str, str],
    has_free_axes: bool,
    has_state: bool,
) -> None:
    """Does what `aoti_compile_and_package` does, but for a module and an example of our choice."""
    from torch._inductor import aot_compile
    from torch._inductor.package.package import package_aoti

    settings = {
        "aot_inductor.package": True,
        "aot_inductor.metadata": metadata,
        "fallback_random": True,  # or it would draw other numbers than the original does
    }
    if has_state and torch.__version__ < "2.13":
        # Torch 2.9 would compile a small buffer's first values in, and lose its updates.
        settings["always_keep_tensor_constants"] = True
    with _gru_of_any_length() if has_free_axes else contextlib.nullcontext():
        files: Any = aot_compile(module, *example, options=settings)
    package_aoti(path, files)


def load_package(path: str) -> Any:
    from torch._inductor import aoti_load_package

    return aoti_load_package(path)
