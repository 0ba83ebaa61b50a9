"""The models that can be exported: a TorchScript module, and a decompiled folder."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any

import torch

from torchshim._common.argument_checks import instance
from torchshim._common.out_of_memory import is_out_of_memory
from torchshim.deploy.eager_export import export_eager
from torchshim.deploy.folder import Folder, open_folder
from torchshim.deploy.torchscript import NotScriptable, scripted
from torchshim.jit.module import Module
from torchshim.jit.sharing import compiled_module
from torchshim.migrate.copies import deep_copy, return_freed_memory, scratch_copy
from torchshim.migrate.export.export import Export, checked_export
from torchshim.migrate.export.refusal import NotExportable, refusal
from torchshim.migrate.revival.loader import Revival, revive_file, revive_module
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Model


def _require_method(method: str, methods: list[str]) -> None:
    if instance("method", method, str) not in methods:
        names = ", ".join(methods) or "none"
        raise refusal(f"it has no method {method!r}; choose one of its methods: {names}")


class ModuleSource:
    """A TorchScript module. `name` tells messages whether it is the original or was rewritten."""

    def __init__(self, revival: Revival) -> None:
        self.opened = self.model = revival.module
        self.notes, self.extra_files = revival.notes, revival.module.extra_files
        self.name = "the rewritten archive" if revival.replaced else "the original"

    def signature(self, method: str) -> inspect.Signature:
        _require_method(method, list(self.model.methods))
        return self.model.method(method).python_signature(as_torch=True)

    def _bound(self, module: Module, method: str) -> Model:
        return lambda *args, **kwargs: module.call(
            method, args, kwargs or None, hooks=True, as_torch=True
        )

    def bound(self, method: str) -> Model:
        """The method itself, whose calls change the source's state."""
        return self._bound(self.model, method)

    @contextlib.contextmanager
    def copy_of(self, method: str) -> Iterator[Model]:
        with scratch_copy(self.model) as twin:
            yield self._bound(twin, method)
        return_freed_memory()

    def export(self, method: str, example: Arguments, dynamic_shapes: Any) -> Export:
        return checked_export(self.model, method, example, dynamic_shapes)


class FolderSource:
    """The folder's own Python is the original, which the result must match."""

    name = "the folder's model"

    def __init__(self, folder: Folder) -> None:
        self.opened, self.model = folder, folder.model
        self.notes, self.extra_files = list[str](), folder.extra_files

    def signature(self, method: str) -> inspect.Signature:
        _require_method(method, self.opened.methods)
        return inspect.signature(getattr(self.model, method))

    def _call(self, model: torch.nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self.opened.imports():
                return (model if method == "forward" else getattr(model, method))(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            failure = self.opened.failure("the model rejects these inputs in", error)
            raise RejectedInputs(*failure.args) from error

    def bound(self, method: str) -> Model:
        return functools.partial(self._call, self.model, method)

    @contextlib.contextmanager
    def copy_of(self, method: str) -> Iterator[Model]:
        yield functools.partial(self._call, deep_copy(self.model), method)

    def export(self, method: str, example: Arguments, dynamic_shapes: Any) -> Export:
        """Goes through TorchScript if the code compiles, as only that keeps branches and state."""
        with self.copy_of(method) as model:
            example.passed_to(model)
        try:
            module = scripted(self.opened, method)
        except NotScriptable as obstacle:
            with self.opened.imports():
                return export_eager(self.model, method, example, dynamic_shapes, str(obstacle))
        return checked_export(module, method, example, dynamic_shapes)


class RejectedInputs(NotExportable):
    """A folder's model raised an error."""


Source = ModuleSource | FolderSource


def open_source(source: Any, device: str | None = None) -> Source:
    if (module := compiled_module(source)) is not None:
        return ModuleSource(revive_module(module))
    if isinstance(source, torch.nn.Module):
        raise TypeError(
            "the source is plain PyTorch: if it is from a decompiled folder, store it there with "
            "the folder's save(model), and export the folder; otherwise trace it first"
        )
    if isinstance(source, (str, os.PathLike)) and os.path.isdir(source):
        return FolderSource(open_folder(source, device))
    return ModuleSource(revive_file(source, device))
