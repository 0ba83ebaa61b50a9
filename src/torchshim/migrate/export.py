"""From a Module to a `torch.export` program that gives the same results."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchshim._text import one_line
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.replay import NotExportable, lines_that_fixed_a_size
from torchshim.migrate.torch_view import TorchView, view_of
from torchshim.tracing.compare import difference
from torchshim.tracing.example import Arguments
from torchshim.tracing.randomness import Replay


def _exportable(module: Module) -> TorchView:
    """A view of a copy, whose `forward` has the argument names that `dynamic_shapes` goes by."""
    view = view_of(copy.deepcopy(module), all_tensors=True)
    for buffer in view.buffers():
        buffer.requires_grad_(False)  # state that an earlier call left in its autograd graph

    def forward(self: TorchView, /, *args: Any, **kwargs: Any) -> Any:
        return TorchView.forward(self, *args, **kwargs)

    parameters = module.method("forward").python_signature(as_torch=True).parameters.values()
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = inspect.Signature([receiver, *parameters])  # type: ignore[attr-defined]
    object.__setattr__(
        view, "__class__", type(view.original_name, (TorchView,), {"forward": forward})
    )
    return view


def _capture(
    module: Module, example: Arguments, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    view = _exportable(module)
    try:
        return torch.export.export(
            view, *example.fresh(), dynamic_shapes=dynamic_shapes, strict=False
        )
    except NotExportable:
        raise
    except Exception as error:
        if place := lines_that_fixed_a_size.get(view):
            message = f"cannot export {place}: it fixes a size that was asked to be dynamic"
        else:
            message = f"torch.export refused the model: {str(error).strip()[:500]}"
        raise NotExportable(one_line(message)) from error
    finally:
        # Torch 2.9 keeps the module that it last exported, and with it a copy of the weights.
        for part in view.modules():
            part._torchshim_module.close()  # type: ignore[operator,union-attr]


def _at_other_sizes(program: torch.export.ExportedProgram, example: Arguments) -> list[Arguments]:
    """The example with its dynamic dimensions changed, by repeating or dropping slices."""
    if not program.range_constraints:
        return []
    user_inputs = set(program.graph_signature.user_inputs)
    inputs = (node.meta.get("val") for node in program.graph.nodes if node.name in user_inputs)
    shapes = [fake.shape for fake in inputs if isinstance(fake, torch.Tensor)]
    other: dict[Any, int] = {}
    for shape, array in zip(shapes, example.arrays(), strict=True):
        for size, actual in zip(shape, array.shape, strict=True):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                bounds = program.range_constraints[size.node.expr]
                fitting = (n for n in (actual + 1, actual - 1) if bounds.lower <= n <= bounds.upper)
                other.setdefault(size.node.expr, next(fitting, actual))
    remaining = iter(shapes)

    def resized(tensor: torch.Tensor) -> torch.Tensor:
        for axis, size in enumerate(next(remaining)):
            if isinstance(size, torch.SymInt) and (wanted := size.node.expr.subs(other)).is_number:
                rows = torch.arange(int(wanted), device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, rows)
        return tensor

    return [example.fresh().map_arrays(resized)]


def _outcome(function: Any, arguments: Arguments) -> Any:
    with torch.no_grad():
        return Replay(0).call(lambda: arguments.passed_to(function))


def _check(program: torch.export.ExportedProgram, calls: list[tuple[Arguments, Any]]) -> None:
    runnable = program.module()
    state = [(buffer, buffer.clone()) for buffer in runnable.buffers()]
    for arguments, expected in calls:
        try:
            problem = difference(expected, _outcome(runnable, arguments))
        except Exception as error:
            problem = f"it raises {type(error).__name__}: {str(error)[:300]}"
        if problem:
            message = f"the exported program is wrong for {arguments.describe()}: {problem}"
            raise NotExportable(one_line(message))
    for buffer, initial in state:
        buffer.detach().copy_(initial)


def export(
    module: Module,
    example_inputs: object,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    also_check: Sequence[Arguments] = (),
) -> torch.export.ExportedProgram:
    """Raises NotExportable, or the module's own error if it rejects the example."""
    example = Arguments.of(example_inputs, example_kwargs)
    if module.has_forward_hooks:
        raise NotExportable("cannot export a module whose forward hooks were compiled into it")
    original = view_of(copy.deepcopy(module))
    # The second call shows whether state is carried over as in the original.
    calls = [
        (arguments, _outcome(original, arguments)) for arguments in (example, example, *also_check)
    ]
    program = _capture(module, example, dynamic_shapes)
    for arguments in _at_other_sizes(program, example):
        with contextlib.suppress(TorchError):  # a size that the original rejects proves nothing
            calls.append((arguments, _outcome(original, arguments)))
    _check(program, calls)
    return program
