"""From a Module to a `torch.export` program that gives the same results."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchshim import _torch
from torchshim._checks import instance
from torchshim._frames import user_stacklevel
from torchshim.jit.module import Module
from torchshim.migrate.export.checking import Check
from torchshim.migrate.export.refusal import NotExportable, refusal
from torchshim.migrate.export.state import restored_afterwards, slots_below
from torchshim.migrate.export.translating import Translated
from torchshim.tracing.example import Arguments

_SHARED_WITH_THE_MODEL = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_SATURATION = (
    ". The original's quantized kernels may have saturated, as they do on processors without VNNI "
    "for values beyond the calibrated range: give real inputs, as with --inputs"
)


def _exportable(translated: Translated) -> torch.nn.Module:
    """A module over the same layers, whose `forward` is the method, with its argument names."""

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _torch.with_savable_named_tuples(translated(*args, **kwargs))

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *translated.signature.parameters.values()]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    model = translated.model
    front: torch.nn.Module = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    vars(front).update({name: vars(model)[name] for name in _SHARED_WITH_THE_MODEL})
    for buffer in front.buffers():
        buffer.requires_grad_(False)  # state that an earlier call left in its autograd graph
    return front


def _capture(
    translated: Translated, example: Arguments, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    front = _exportable(translated)
    # A tensor in a list or object stays real, so a change to it is made as well as recorded.
    held = {id(x): x for slot in slots_below(translated.model) for x in slot.before.leaves.values()}
    faked = map(id, [*front.parameters(), *front.buffers()])
    try:
        with restored_afterwards(held[key] for key in held.keys() - faked):
            program = torch.export.export(
                front, *example.fresh(), dynamic_shapes=dynamic_shapes, strict=False
            )
        _torch.remove_empty_grad_blocks(program)
        return program
    except NotExportable:
        raise
    except Exception as error:
        if place := translated.run.fixed_by:
            raise refusal("it fixes a size that was asked to be dynamic", place) from error
        raise refusal(
            f"torch.export refused it with {type(error).__name__}: {str(error).strip()[:500]}"
        ) from error


def require_method(module: Module, method: str) -> None:
    if instance("method", method, str) not in module.methods:
        names = ", ".join(module.methods) or "none"
        raise refusal(f"it has no method {method!r}; choose one of its methods: {names}")


class Export(NamedTuple):
    """A program, and what it leaves out or does otherwise."""

    program: torch.export.ExportedProgram
    notes: list[str]


def checked_export(
    module: Module,
    method: str,
    example: Arguments,
    dynamic_shapes: Any,
    also_check: Sequence[Arguments] = (),
) -> Export:
    """Raises NotExportable, or the module's own error if it rejects the example."""
    require_method(module, method)
    check, translated = Check(module, method, example, also_check), Translated(module, method)
    program, notes = _capture(translated, example, dynamic_shapes), []
    check.require_match(program, _SATURATION if translated.run.is_quantized else "")
    if others := [name for name in module.methods if name != method and name[0] != "_"]:
        notes.append(
            f"the program is only {method}, and leaves out {', '.join(others)}: "
            "export each with --method or method="
        )
    if translated.run.is_quantized:
        notes.append(
            "the program does its quantized arithmetic in floating point, which is slower, "
            "and rounds a few values in a million to the next step"
        )
    return Export(program, notes)


def export(
    module: Module,
    example_inputs: object,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    method: str,
) -> torch.export.ExportedProgram:
    """As `checked_export`, with its notes as warnings."""
    example = Arguments.of(example_inputs, example_kwargs)
    program, notes = checked_export(module, method, example, dynamic_shapes)
    if module.extra_files:
        notes.append(
            f"a program holds no extra files ({', '.join(module.extra_files)}): "
            "give them to torch.export.save, as `torchshim export` does"
        )
    for note in notes:
        warnings.warn(note, stacklevel=user_stacklevel())
    return program
