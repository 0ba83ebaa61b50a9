"""Writes a module or a decompiled folder as a TorchScript archive."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

from torchshim._common.atomic_files import Path, replacing
from torchshim._common.out_of_memory import is_out_of_memory
from torchshim._common.text import one_line
from torchshim.compat.compiler.diagnostics import CompileError, Diagnostic, diagnostic
from torchshim.compat.compiler.layers import NoCompiler, compile_model
from torchshim.deploy.archive_check import first_loss
from torchshim.deploy.folder import Folder
from torchshim.errors import TorchError
from torchshim.jit.module import Module, load
from torchshim.migrate.copies import deep_copy, scratch_copy
from torchshim.migrate.decompile.recursion import room_to_recurse
from torchshim.migrate.export.refusal import NotExportable
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison

# libtorch profiles the first call, and runs optimized code from the second or third.
_CALLS = 3


class NotScriptable(NotExportable):
    """Torch's compiler rejects the folder's code, or this torch has no compiler."""


def _not_scriptable(folder: Folder, problem: Diagnostic) -> NotScriptable:
    where, advice = problem.place or folder.path / "model.py", ""
    if not folder.is_current:
        advice = ". Or decompile the archive again, which now writes the types that this needs"
    return NotScriptable(one_line(f"cannot script {where}: {problem.reason}{advice}"))


@room_to_recurse()
def _compile(folder: Folder, method: str | None) -> tuple[Module, list[str]]:
    """Returns a module that shares the model's tensors, and notes on what was left out."""
    try:
        with folder.imports() as own_modules:
            module, left_out = compile_model(folder.model, own_modules)
    except NoCompiler:
        raise NotScriptable(
            f"torch {torch.__version__} has no TorchScript compiler, which exporting a folder "
            "needs. Export it with a torch that has one, such as 2.16"
        ) from None
    except CompileError as error:
        raise _not_scriptable(folder, error.problem) from error.__cause__
    if problem := left_out.get(f"{type(folder.model).__name__}.{method}"):
        raise _not_scriptable(folder, problem)
    module.extra_files = folder.extra_files
    notes = [
        one_line(f"{name} is not in the archive: {place}{': ' * bool(place)}{reason}")
        for name, (place, reason) in left_out.items()
    ]
    return module, notes


@contextlib.contextmanager
def _saved(module: Module, source: Module | Folder) -> Iterator[str]:
    """The path of a temporary archive."""
    with tempfile.TemporaryDirectory(prefix="torchshim-") as folder:
        try:
            module.save(path := os.path.join(folder, "model.pt"))
        except TorchError as error:
            if is_out_of_memory(error) or isinstance(source, Module):
                raise
            files = [str(file) for file in source.path.rglob("*.py")]
            raise _not_scriptable(source, diagnostic(error, files)) from error
        yield path


def _loaded(path: str) -> Module:
    try:
        return load(path)
    except TorchError as error:
        reason = str(error).replace(path, "it")
        raise NotExportable(one_line(f"the new archive does not load: {reason}")) from error


def scripted(folder: Folder, method: str | None = None) -> Module:
    """The folder's model, compiled, saved and loaded again, so that it has its own tensors.

    A method that does not compile is left out. If it is `forward`, `method` or marked as exported,
    that is an error.
    """
    module, _ = _compile(folder, method)
    with module, _saved(module, folder) as path:
        return _loaded(path)


def _call(module: Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return module.call(method, args, kwargs, hooks=True, as_torch=True)


def _run_source(source: Module | Folder, method: str, example: Arguments) -> Comparison:
    """Calls a copy, so that the source keeps its state."""
    calls = [example] * _CALLS
    if isinstance(source, Module):
        with scratch_copy(source) as twin:
            return Comparison(functools.partial(_call, twin, method), calls)
    with source.imports():
        _, model = deep_copy((list(source.model.parameters()), source.model))
        try:
            return Comparison(model if method == "forward" else getattr(model, method), calls)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise source.failure(f"the example {example.describe()} fails in", error) from error


def write_torchscript(
    source: Module | Folder, out: Path, example: Arguments | None, method: str = "forward"
) -> list[str]:
    """Writes nothing unless libtorch loads the archive as the same model. Returns notes.

    With an example, several calls of `method` in a row must also agree with the source's.
    """
    module, notes = (source, []) if isinstance(source, Module) else _compile(source, method)
    if (example is not None or method != "forward") and method not in module.methods:
        raise ValueError(f"the model has no method {method!r}, only {module.methods}")
    # A model may call autograd itself.
    with torch.enable_grad(), _saved(module, source) as path:
        comparison = None if example is None else _run_source(source, method, example)
        with _loaded(path) as loaded:
            if loss := first_loss(module, loaded):
                raise NotExportable(one_line(f"saving the archive loses or changes {loss}"))
            mismatch = comparison and comparison.mismatch(functools.partial(_call, loaded, method))
        if mismatch:
            message = f"the archive is wrong in call {mismatch.call + 1} {mismatch}"
            raise NotExportable(one_line(message)) from mismatch.error
        with open(path, "rb") as saved, replacing(out) as file:
            shutil.copyfileobj(saved, file)
    return notes
