"""Keeps the module paths of earlier releases importable, because stored pickles name them."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

# The old module, the one that now holds its classes and functions, and their names.
_MOVES = [
    ("jit.findings", "tracing.trace_finding", ["TraceFinding"]),
    ("jit.plan", "jit.execution_plan", ["Code", "ExecutionPlan", "Instruction"]),
    ("jit.replay", "migrate.export.refusal", ["NotExportable"]),
    ("jit.session", "tracing.session", ["TracingSession"]),
    ("jit.torch_view", "migrate.torch_view", ["TorchView", "view_of"]),
    ("jit.tracer", "jit.tracing_state", ["TracingState"]),
    ("jit.tracing", "tracing.trace", ["trace"]),
    ("jit.verify", "tracing.verify", ["verify"]),
    ("migrate.replay", "migrate.export.refusal", ["NotExportable"]),
    ("ddp.diagnosis", "ddp.diagnosing.diagnosis", ["diagnose"]),
    ("ddp.findings", "ddp.diagnosing.findings", ["Finding"]),
    ("ddp.recorder", "ddp.recording.recorder", ["Recorder"]),
]


def _stand_in(old: str, new: str, names: list[str]) -> types.ModuleType:
    """A module that imports `new` only when one of `names` is read, since that may import torch."""

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return getattr(importlib.import_module(new), name)

    module = types.ModuleType(old)
    vars(module)["__getattr__"] = look_up
    return module


def register_old_modules() -> None:
    for old, new, names in _MOVES:
        sys.modules[f"torchshim.{old}"] = _stand_in(f"torchshim.{old}", f"torchshim.{new}", names)
