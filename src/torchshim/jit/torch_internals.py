"""The private parts of torch that lead from its Python JIT's objects to libtorch's."""

from __future__ import annotations

import sys
from typing import Any


def script_object_of(script_module: Any) -> Any:
    """The `torch.ScriptObject` in a `ScriptModule`, or None if that runs as Python."""
    return getattr(script_module, "_c", None)


def script_object_address(script_object: Any) -> int:
    """The address of its `c10::ivalue::Object`, which torch uses as its hash."""
    address: int = sys.modules["torch._C"].ScriptObject.__hash__(script_object)
    return address
