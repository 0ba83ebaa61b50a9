"""One method of a Module as plain PyTorch that `torch.export` can follow."""

from __future__ import annotations

import enum
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchshim._common.stack_frames import user_stacklevel
from torchshim._common.trees import leaves, map_leaves
from torchshim.jit.module import Module
from torchshim.migrate.decompile.ir import Instance, NotDecompilable
from torchshim.migrate.decompile.ir_reader import read_program
from torchshim.migrate.decompile.pipeline import PASSES, run_passes
from torchshim.migrate.decompile.recursion import room_to_recurse
from torchshim.migrate.decompile.stock.layers import recognise_layers
from torchshim.migrate.decompile.writing.model_file import write_model
from torchshim.migrate.export import (
    gradients,
    instrumentation,
    numbers,
    quantized,
    recurrent,
    state,
)
from torchshim.migrate.export.dynamic_sizes import Rejection
from torchshim.migrate.export.kept_state import KeptState, Layouts
from torchshim.migrate.export.own_weights import OwnWeights
from torchshim.migrate.export.refusal import Unsupported, refusal
from torchshim.migrate.export.rehearsals import Rehearsals
from torchshim.migrate.export.run import Run


def _share_tensors(model: torch.nn.Module, module: Instance) -> None:
    """Gives `model` the view's own tensors, not copies, because export tracks those."""
    for name, value in module.fields.items():
        holder, role = state.holder_of(model, name), module.cls.members[name].role
        found = [leaf for _, leaf in leaves(value)]
        if role == "module":
            _share_tensors(holder[name], value)
        elif found and all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in found):
            if role == "attribute" and name not in module.handle.non_persistent_buffers:
                del holder[name]  # It is no buffer of the view, so no program can update it.
                holder = vars(model)
            holder[name] = value


def _replace_native_objects(model: torch.nn.Module) -> None:
    """Replaces objects of C++ classes, on which `torch.export` fails even if they are unused."""

    def replacement(leaf: Any) -> Any:
        return quantized.unpacked(leaf) if isinstance(leaf, torch.ScriptObject) else leaf

    for slot in state.slots_below(model):
        if any(isinstance(leaf, torch.ScriptObject) for leaf in slot.before.leaves.values()):
            slot.set(map_leaves(replacement, slot.value))


class TranslatedMethod:
    """One method as Python. `model` holds copies of the tensors, and buffers for `layouts`.

    `layouts` is None for a view inside another model. Then `model` holds the tensors themselves.
    """

    def __init__(self, module: Module, method: str, layouts: Layouts | None) -> None:
        for_view = layouts is None
        self.signature = module.method(method).python_signature(as_torch=True)
        self.calls_autograd = gradients.calls_autograd(module, method)
        try:
            with room_to_recurse():
                program = read_program(module)
                program.exported_method = method
                # Recognising layers reads tensors' values, which a view's tensors lack by now.
                skipped = recognise_layers if for_view else None
                run_passes(program, [p for p in PASSES if p.in_export and p.run is not skipped])
                self._places = instrumentation.report_to_run(program)
                code, weights = write_model(program, ())
                source = compile(numbers.keep_symbolic(code), "<exported model>", "exec")
        except NotDecompilable as error:
            raise refusal(str(error)) from error
        self._scope: dict[str, Any] = {"__name__": state.GENERATED, **numbers.GLOBALS}
        exec(source, self._scope)
        self.weights = OwnWeights({} if for_view else weights)
        self.model: torch.nn.Module = self._scope["build"](
            weights if for_view else dict(self.weights.values)
        )
        self.run: Run | None = None
        """The latest call."""
        if for_view:
            _share_tensors(self.model, program.root)
        _replace_native_objects(self.model)
        recurrent.accept_packed_sequences(
            self.model, lambda: self._scope[instrumentation.RUN].calls.recurrent
        )
        try:
            self._kept = None if layouts is None else KeptState(self.model, layouts, self._scope)
        except Unsupported as error:
            raise refusal(str(error)) from None
        if layouts:
            self.weights.adopt_buffers(self.model)
        runs_hooks = method == "forward" and program.root.cls.hooks
        self._method = self.model if runs_hooks else getattr(self.model, method)

    def _call(self, run: Run) -> Any:
        self._scope[instrumentation.RUN] = run
        return run.call(self.model, self._method, self._kept)

    def call(
        self,
        arguments: inspect.BoundArguments,
        size_conds: bool = False,
        rejections: Sequence[Rejection] = (),
    ) -> Any:
        """The checks for `rejections` come first, so that a rejected call changes no state."""
        arguments.apply_defaults()
        self.run = Run(
            self._places, arguments, size_conds=size_conds, calls_autograd=self.calls_autograd
        )
        for rejection in rejections:
            self.run.sizes.reject(rejection)
        result = self._call(self.run)
        return map_leaves(lambda leaf: leaf.value if isinstance(leaf, enum.Enum) else leaf, result)

    def rehearsals(self) -> Rehearsals:
        """The rehearsals for the latest call."""

        def start(arguments: dict[str, Any]) -> Run:
            bound = inspect.BoundArguments(self.signature, OrderedDict(arguments))
            return Run(self._places, bound, is_rehearsal=True, calls_autograd=self.calls_autograd)

        assert self.run is not None
        return Rehearsals(self.model, self.run, start, self._call)


def call_while_exporting(
    module: Module, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Runs a method of a view inside a model that is being exported."""
    # The export records only what this thread does, and must not record the translation.
    with ThreadPoolExecutor(1) as aside:
        translated = aside.submit(TranslatedMethod, module, method, None).result()
        result = translated.call(translated.signature.bind(*args, **kwargs))
        rehearsals = translated.rehearsals()
        rejections = aside.submit(rehearsals.small_sizes).result().rejections
    for rejection in rejections:
        rehearsals.run.sizes.reject(rejection)
        warnings.warn(str(rejection), stacklevel=user_stacklevel())
    return result
