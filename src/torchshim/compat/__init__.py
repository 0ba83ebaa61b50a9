"""The twelve functions that torch 2.16 removed from `torch.jit`, with torch's signatures.

They work on the `nn.Module`s that `Module.to_torch` gives. Code that torch would compile runs as
Python, but behaves as compiled code would.
"""

from __future__ import annotations

import importlib
from typing import Any, Literal

from torchshim.compat.archives import load, save
from torchshim.compat.eager import fork, interface, script, script_method, wait
from torchshim.compat.optimizing import freeze, optimize_for_inference, set_fusion_strategy
from torchshim.compat.tracing import trace, trace_module

__all__ = [
    "fork",
    "freeze",
    "install",
    "interface",
    "load",
    "optimize_for_inference",
    "save",
    "script",
    "script_method",
    "set_fusion_strategy",
    "trace",
    "trace_module",
    "wait",
]

# Each of our functions, and the private module of `torch.jit` that still has torch's in 2.16.
_REPLACEMENTS = [
    (load, "_serialization"),
    (save, "_serialization"),
    (trace, "_trace"),
    (trace_module, "_trace"),
    (script, "_script"),
    (script_method, "_script"),
    (interface, "_script"),
    (freeze, "_freeze"),
    (optimize_for_inference, "_freeze"),
    (fork, "_async"),
    (wait, "_async"),
    (set_fusion_strategy, "_fuser"),
]


_installed: dict[str, Any] = {}


def _private_copy(home: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"torch.jit.{home}"), name, None)
    except ImportError:
        return None


def _node_attribute(node: Any, name: str) -> Any:
    return getattr(node, node.kindOf(name))(name)


def install(prefer: Literal["torch", "torchshim"] = "torch") -> list[str]:
    """Adds to `torch.jit` whichever of the twelve it lacks, and returns the names that it set.

    Each is torch's own private copy if this torch still has one, and otherwise ours. With
    `prefer="torchshim"` all are ours. A later call replaces what an earlier one added.
    """
    if prefer not in ("torchshim", "torch"):
        raise ValueError(f"prefer is 'torch' or 'torchshim', not {prefer!r}")
    import torch.jit

    changed = []
    for ours, home in _REPLACEMENTS:
        name = ours.__name__
        chosen = (_private_copy(home, name) if prefer == "torch" else None) or ours
        present = getattr(torch.jit, name, None)
        if present in (None, _installed.get(name)) and present is not chosen:
            setattr(torch.jit, name, chosen)
            _installed[name] = chosen
            changed.append(name)
    # CLIP's loader reads `node["value"]`, which works on a view's nodes but no longer on torch's.
    if "load" in changed and torch.jit.load is not load and "__getitem__" not in vars(torch.Node):
        torch.Node.__getitem__ = _node_attribute  # type: ignore[method-assign]
    return changed
