"""Keeps a buffer shared between a model and its trace when either is moved or cast.

`nn.Module.to` and its relatives convert a parameter in place, but replace a buffer. The other
holder would be left with converted parameters beside old buffers. Torch has no hook for this, so
`nn.Module._apply` is wrapped, and converts the buffers that a trace holds in place as well.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

_shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_shared(buffer: Any) -> bool:
    """Whether a live trace holds the buffer. Without one, only Python holds a reference."""
    return id(buffer) in _shared and buffer._use_count() > 1


@functools.cache
def _wrap_apply(torch: Any) -> None:
    original = torch.nn.Module._apply

    @functools.wraps(original)
    def apply(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        shared = [(name, each) for name, each in module._buffers.items() if _is_shared(each)]
        result = original(module, *args, **kwargs)
        # If torch is set to replace parameters too, the other holder keeps its old parameters, so
        # it must keep its old buffers as well.
        if shared and not torch.__future__.get_overwrite_module_params_on_conversion():
            for name, buffer in shared:
                converted = module._buffers[name]
                if converted is not buffer and torch._has_compatible_shallow_copy_type(
                    buffer, converted
                ):
                    buffer.data = converted
                    module._buffers[name] = buffer
        return result

    torch.nn.Module._apply = apply


def keep_shared(layers: Iterable[Any]) -> None:
    for buffer in (each for layer in layers for each in layer._buffers.values()):
        if buffer is not None:
            _wrap_apply(sys.modules["torch"])
            _shared[id(buffer)] = buffer
