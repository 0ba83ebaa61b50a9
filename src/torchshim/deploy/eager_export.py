"""Exports a folder's model whose Python does not compile as TorchScript."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from torchshim._common.text import one_line
from torchshim.migrate.copies import deep_copy
from torchshim.migrate.export.export import Export
from torchshim.migrate.export.refusal import NotExportable
from torchshim.migrate.export.state import Contents
from torchshim.tracing.arguments import Arguments

_NOTE = (
    "the model does not compile as TorchScript, so torch.export traced its Python, and the sizes "
    "that were not tried are as torch.export assumes them ({})"
)


def _attributes(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The plain attributes, whose changes torch.export would not record."""
    bookkeeping = vars(torch.nn.Module())
    for path, layer in model.named_modules():
        for name, value in vars(layer).items():
            if name not in bookkeeping:
                yield f"{path}.{name}".lstrip("."), value


def _changed_attribute(model: torch.nn.Module, method: str, example: Arguments) -> str | None:
    before = {name: Contents(value) for name, value in _attributes(model)}
    example.passed_to(model if method == "forward" else getattr(model, method))
    for name, value in _attributes(model):
        known = before.get(name)
        if known is None or known.was_changed_in_place() or not known.equals(value):
            return name
    return None


def _with_forward(model: torch.nn.Module, method: str) -> torch.nn.Module:
    """A copy that runs `method` when it is called."""
    twin = deep_copy(model)
    if method != "forward":
        function = getattr(twin, method)

        def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        forward.__signature__ = inspect.signature(function.__func__)  # type: ignore[attr-defined]
        twin = type(type(model).__name__, (torch.nn.Module,), {"forward": forward})()
        for group in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(twin)[group] = vars(function.__self__)[group]
    return twin


def export_eager(
    model: torch.nn.Module, method: str, example: Arguments, dynamic_shapes: Any, obstacle: str
) -> Export:
    """Traces the Python with torch.export. The caller checks the result.

    `obstacle` says why the model does not compile as TorchScript.
    """

    def refusal(reason: str) -> NotExportable:
        return NotExportable(one_line(f"{obstacle.rstrip('.')}. As plain Python, {reason}"))

    if name := _changed_attribute(deep_copy(model), method, example):
        raise refusal(f"it changes {name!r}, but a program can update only buffers")
    try:
        program = torch.export.export(
            _with_forward(model, method),
            *example.fresh(),
            dynamic_shapes=dynamic_shapes,
            strict=False,
        )
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error).strip()[:300]}"
        raise refusal(f"torch.export refuses it with {problem}") from error
    return Export(program, [_NOTE.format(obstacle)] if dynamic_shapes else [])
