"""Runs the generated code without writing it anywhere."""

from __future__ import annotations

import contextlib
import hashlib
import linecache
import sys
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from torchshim._common.out_of_memory import reporting_out_of_memory
from torchshim._common.text import one_line
from torchshim.jit.module import Module
from torchshim.migrate.copies import deep_copy
from torchshim.migrate.decompile.ir import NotDecompilable
from torchshim.migrate.decompile.pipeline import translate
from torchshim.migrate.decompile.recursion import room_to_recurse
from torchshim.migrate.decompile.source_text import formatted
from torchshim.migrate.revival.loader import revive_module


@room_to_recurse()
def executed(source: str) -> types.ModuleType:
    """Runs the source as a module that tracebacks, `inspect`, pickle and Dynamo can all find."""
    name = f"torchshim_model_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module, file = types.ModuleType(name), f"<{name}>.py"
        module.__file__ = file
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


@contextlib.contextmanager
def _refusing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"the decompiled model cannot be built: {type(error).__name__}: {error}"
        raise NotDecompilable(one_line(message)) from error


@_refusing_errors()
def built(source: str, weights: dict[str, Any]) -> torch.nn.Module:
    """Builds the model. Raises NotDecompilable if the weights do not fit its constructors."""
    model: torch.nn.Module = executed(source).build(weights)
    return model


@_refusing_errors()
def with_record(source: str, weights: dict[str, Any]) -> dict[str, Any]:
    """The weights with a record of the constructors' tensors, from which `load` detects edits."""
    code, recorded = executed(source), OrderedDict(weights)
    vars(recorded)["record"] = {"declared": code.declared_in(code.slots_of(code.skeleton()))}
    return recorded


@reporting_out_of_memory("decompiling the model")
def to_python(module: Module) -> torch.nn.Module:
    translation = translate(revive_module(module).module)
    return built(formatted(translation.code), deep_copy(translation.weights))
