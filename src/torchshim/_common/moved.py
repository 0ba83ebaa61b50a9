"""Keeps old module paths importable, because stored pickles refer to them."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

# For each old module: the one name that pickles take from it, and the module that holds it now.
MOVES = {
    "data.passes": ("LoaderTimeout", "data.loader"),
    "ddp.findings": ("Finding", "ddp.diagnosing.findings"),
    "jit.findings": ("TraceFinding", "tracing.trace_finding"),
    "jit.plan": ("Instruction", "jit.execution_plan"),
    "jit.replay": ("NotExportable", "migrate.export.refusal"),
    "jit.torch_view": ("view_of", "migrate.view.torch_view"),
    "migrate.audit.entry": ("AuditEntry", "migrate.audit.audit_entry"),
    "migrate.torch_view": ("view_over", "migrate.view.torch_view"),
}


def _stand_in(old: str, moved_name: str, new: str) -> types.ModuleType:
    """A module that imports `new` only when the name is read, since that may import torch."""

    def look_up(name: str) -> Any:
        if name != moved_name:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return getattr(importlib.import_module(new), name)

    module = types.ModuleType(old)
    vars(module)["__getattr__"] = look_up
    return module


def register_old_modules() -> None:
    for old, (name, new) in MOVES.items():
        sys.modules[f"torchshim.{old}"] = _stand_in(f"torchshim.{old}", name, f"torchshim.{new}")
