"""Runs an exported method as Python, on a scripted copy that shares its state with the trace."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchshim._common.torch_internals import is_script_object
from torchshim.jit.sharing import native_module


def _shared_attributes(view: Any, scripted: Any, owner: Any) -> Iterator[tuple[Any, Any, str]]:
    """The trace's layer, the copy's dict and the name, for each attribute that both have."""
    for path, layer in scripted.named_modules():
        if native_module(layer) is not None:
            continue
        traced = view.get_submodule(path)
        module: Any = native_module(traced)
        for holder in (layer._parameters, layer._buffers, vars(layer)):
            for name, value in holder.items():
                # As in torch, the layers that the method calls stay in the mode of their trace.
                if name == "training" and layer is not owner:
                    continue
                if name in module and not is_script_object(value):
                    yield traced, holder, name


def call_sharing_state(
    view: Any, scripted: Any, path: str, method: str, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls a method of the scripted copy, and syncs attributes with the trace around the call.

    Stored pickles name this function.
    """
    owner = scripted.get_submodule(path)
    shared = [
        (traced, holder, name, getattr(traced, name))
        for traced, holder, name in _shared_attributes(view, scripted, owner)
    ]
    for _, holder, name, value in shared:
        holder[name] = value
    try:
        return getattr(owner, method)(*args, **kwargs)
    finally:
        for traced, holder, name, value in shared:
            # The trace gave a copy of each list and dict, which the method may have changed.
            if holder[name] is not value or isinstance(value, (list, dict, tuple)):
                setattr(traced, name, holder[name])
