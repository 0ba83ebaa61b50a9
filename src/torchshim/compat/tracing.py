"""`torch.jit.trace` and `trace_module`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torchshim._common.argument_checks import instance, wrong_type
from torchshim._common.torch_internals import is_nn_module
from torchshim.jit.module import Module
from torchshim.jit.sharing import native_module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.traced_call import model_of


class _Job(NamedTuple):
    """One method to trace, and the inputs to check it on."""

    name: str
    function: Callable[..., Any]
    example: Arguments
    checks: list[Arguments]


def _arguments(inputs: Any, by_keyword: bool) -> Arguments:
    return Arguments.of(None, inputs) if by_keyword else Arguments.of(inputs, None)


def _traced(original: Any, jobs: list[_Job], tolerance: float, strict: bool, outplace: bool) -> Any:
    from torchshim.compat.exported import traced_model, view_with_exported_methods
    from torchshim.compat.trace_check import check_trace

    def trace_again(job: _Job, arguments: Arguments) -> Module:
        return traced_model(original, strict, outplace).trace(job.name, job.function, arguments)

    model = traced_model(original, strict, outplace)
    *_, module = [model.trace(job.name, job.function, job.example) for job in jobs]
    view = view_with_exported_methods(model, module)
    for job in jobs:
        for arguments in job.checks:
            retrace = functools.partial(trace_again, job)
            check_trace(view, job.name, job.function, arguments, tolerance, retrace)
    return view


def _as_it_is(compiled: Any) -> Any:
    return compiled.to_torch() if isinstance(compiled, Module) else compiled


def trace(
    func: Callable[..., Any],
    example_inputs: object = None,
    optimize: object = None,
    check_trace: bool = True,
    check_inputs: Sequence[Any] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    _force_outplace: bool = False,
    _module_class: object = None,
    _compilation_unit: object = None,
    example_kwarg_inputs: dict[str, Any] | None = None,
    _store_inputs: bool = True,
) -> Any:
    """Traces a function or `nn.Module`. What is TorchScript already is returned as it is.

    With `check_trace` it runs the trace and the original on `check_inputs`, or on the example.
    It raises TraceError if that shows the trace to be wrong.
    """
    if native_module(func) is not None:
        return _as_it_is(func)
    example = Arguments.of(example_inputs, example_kwarg_inputs)
    checks = [_arguments(inputs, example_inputs is None) for inputs in check_inputs or ()]
    job = _Job("forward", func, example, (checks or [example.fresh()]) if check_trace else [])
    return _traced(model_of(func), [job], check_tolerance, strict, _force_outplace)


def trace_module(
    mod: Any,
    inputs: Mapping[str, Any],
    optimize: object = None,
    check_trace: bool = True,
    check_inputs: Sequence[Mapping[str, Any]] | None = None,
    check_tolerance: float = 1e-5,
    strict: bool = True,
    _force_outplace: bool = False,
    _module_class: object = None,
    _compilation_unit: object = None,
    example_inputs_is_kwarg: bool = False,
    _store_inputs: bool = True,
) -> Any:
    """Traces several methods of an `nn.Module`. `inputs` has an example for each, by its name."""
    if not isinstance(inputs, Mapping):
        raise wrong_type("inputs", "a dict of each method's example", inputs)
    if (compiled := native_module(mod)) is not None:
        if missing := [name for name in inputs if name not in compiled.methods]:
            raise ValueError(f"cannot add {missing[0]!r} to a module that is TorchScript already")
        return _as_it_is(mod)
    if not is_nn_module(mod):
        raise wrong_type("mod", "an nn.Module", mod)
    if not inputs:
        raise ValueError("inputs is empty: give an example for at least one method")
    jobs = []
    for name, given in inputs.items():
        function = (
            mod if instance("a method's name", name, str) == "forward" else getattr(mod, name)
        )
        example, *checks = (
            _arguments(each, example_inputs_is_kwarg and isinstance(each, Mapping))
            for each in [given, *(check[name] for check in check_inputs or () if name in check)]
        )
        checks = (checks or [example.fresh()]) if check_trace else []
        jobs.append(_Job(name, function, example, checks))
    return _traced(mod, jobs, check_tolerance, strict, _force_outplace)
