"""From a Module to a `torch.export` program that gives the same results."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchshim._common.argument_checks import instance
from torchshim._common.out_of_memory import is_out_of_memory, reporting_out_of_memory
from torchshim._common.stack_frames import user_stacklevel
from torchshim.jit.module import Module
from torchshim.migrate.export import gradients
from torchshim.migrate.export.dynamic_sizes import Rejection
from torchshim.migrate.export.internals import serializer, torch_symbols
from torchshim.migrate.export.kept_state import Layouts, NeedsRoom
from torchshim.migrate.export.own_weights import keep_shared_buffers_together, pad_single_bytes
from torchshim.migrate.export.program_check import ProgramCheck
from torchshim.migrate.export.refusal import NotExportable, refusal
from torchshim.migrate.export.run import Run
from torchshim.migrate.export.text_safety import keep_text_out_of_code, require_plain_names
from torchshim.migrate.export.transcript import Point
from torchshim.migrate.export.translated_method import TranslatedMethod
from torchshim.tracing.arguments import Arguments

_SHARED_WITH_THE_MODEL = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_SATURATION = (
    ". A deep quantized model can magnify one rounding step, as it does between torch's own "
    "engines. Or the original's kernels have saturated, as they do on processors without VNNI for "
    "values beyond the calibrated range: give real inputs, as with --inputs"
)
_QUANTIZED = (
    "the program does its quantized arithmetic in floating point, which is slower, "
    "and rounds a few values in a million to the neighbouring quantized value"
)


def _exportable(
    translated: TranslatedMethod, size_conds: bool, rejections: list[Rejection]
) -> torch.nn.Module:
    """A module over the same layers, whose `forward` is the method, with its argument names."""

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        arguments = translated.signature.bind(*args, **kwargs)
        return serializer.with_savable_named_tuples(
            translated.call(arguments, size_conds, rejections)
        )

    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [receiver, *translated.signature.parameters.values()]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    model = translated.model
    front: torch.nn.Module = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
    vars(front).update({name: vars(model)[name] for name in _SHARED_WITH_THE_MODEL})
    for buffer in front.buffers():
        buffer.requires_grad_(False)  # An earlier call may have left it in an autograd graph.
    keep_shared_buffers_together(front)
    return front


def _capture(
    front: torch.nn.Module, translated: TranslatedMethod, example: Arguments, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    try:
        program = torch.export.export(
            front, *example.fresh(), dynamic_shapes=dynamic_shapes, strict=False
        )
        serializer.remove_empty_grad_blocks(program)
        serializer.make_numbers_savable(program)
        serializer.make_rounding_savable(program)
        require_plain_names(program)
        keep_text_out_of_code(program)
        return program
    except NotExportable:
        raise
    except Exception as error:
        if translated.run and (place := translated.run.fixed_by):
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


class _Attempts:
    """Repeats the export until the program is right at every size that it accepts.

    Each attempt may show that some state needs other buffers. A branch on a dynamic size is first
    tried as a cond; if that fails, all such branches take the example's side. Then each small size
    at which the program would be wrong is made to raise.

    Torch also adds guards on whether a derived size, such as the length after a convolution, is 1.
    The nearest input sizes that these guards exclude are the edges. One attempt runs without the
    guards, and its program is kept if it is right at the edges.
    """

    def __init__(
        self,
        module: Module,
        method: str,
        example: Arguments,
        dynamic_shapes: Any,
        check: ProgramCheck,
    ) -> None:
        self._module, self._method, self._check = module, method, check
        self._example, self._dynamic_shapes = example, dynamic_shapes
        self._size_conds, self._rejections = True, list[Rejection]()
        self._layouts: Layouts = {}
        self._edges: list[dict[str, int]] | None = None  # until they have been looked for

    def _resized(self, translated: TranslatedMethod, run: Run, point: Point) -> Arguments:
        args, kwargs = self._example.fresh()
        bound = translated.signature.bind(*args, **kwargs)
        resized = run.sizes.resized(bound.arguments, point)
        return Arguments(tuple(resized.values())[: len(args)], {n: resized[n] for n in kwargs})

    def _try(self, translated: TranslatedMethod) -> Export | None:
        """One attempt. Returns None if it found edges or more sizes to reject."""
        front = _exportable(translated, self._size_conds, self._rejections)
        with torch_symbols.ignoring_sizes_of_one(bool(self._edges)):
            program = _capture(front, translated, self._example, self._dynamic_shapes)
        rehearsals = translated.rehearsals()
        if self._edges is None:
            self._edges = rehearsals.edges()
            if self._edges:
                return None
        run, small = rehearsals.run, rehearsals.small_sizes(self._rejections)
        if small.rejections:
            self._rejections += small.rejections
            return None
        near = run.sizes.next_point()
        required = [*([near] if near else []), *rehearsals.require_right_at(self._edges)]
        trials = [*((None, point) for point in required), *small.trials]
        if "embedding_bag" in program.graph_module.code:  # Its kernel may crash on no offsets.
            trials = [(rule, point) for rule, point in trials if 0 not in point.values()]
        trials = [each for each in trials for _ in range(2 if self._layouts else 1)]
        resized = [(self._resized(translated, run, point), rule) for rule, point in trials]
        hint = _SATURATION if run.is_quantized else ""
        if rejection := self._check.run(program, translated.weights, resized, hint):
            self._rejections.append(rejection)
            return None
        notes = [*map(str, self._rejections), *rehearsals.notes_on_guards(), *run.notes]
        notes += [gradients.NOTE] * translated.calls_autograd
        return Export(program, notes + [_QUANTIZED] * run.is_quantized)

    def next(self) -> Export | None:
        """None if another attempt is needed."""
        translated, export = TranslatedMethod(self._module, self._method, self._layouts), None
        try:
            export = self._try(translated)
        except NeedsRoom as needs:
            self._layouts, self._rejections = needs.layouts, []
        except NotExportable as error:
            lacks_memory = error.__cause__ is not None and is_out_of_memory(error.__cause__)
            has_tried_cond = translated.run and translated.run.tried_size_cond
            if lacks_memory or not (self._edges or has_tried_cond):
                raise
            self._size_conds &= bool(self._edges)
            self._edges, self._rejections = [] if self._edges else self._edges, []
        if export is None:
            translated.weights.release()  # Torch's caches may hold on to the model.
        return export


@reporting_out_of_memory("exporting the model")
def checked_export(
    module: Module,
    method: str,
    example: Arguments,
    dynamic_shapes: Any,
    also_check: Sequence[Arguments] = (),
) -> Export:
    """Raises NotExportable, or the module's own error if it rejects the example."""
    require_method(module, method)
    check, found = ProgramCheck(module, method, example, also_check), None
    attempts = _Attempts(module, method, example, dynamic_shapes, check)
    with torch_symbols.pooling_any_size():
        while found is None:
            found = attempts.next()
    program, notes = found
    pad_single_bytes(program)
    if others := [name for name in module.methods if name != method and name[0] != "_"]:
        notes.append(
            f"the program is only {method}, and leaves out {', '.join(others)}: "
            "export each with --method or method="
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
