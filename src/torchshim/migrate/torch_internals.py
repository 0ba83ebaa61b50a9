"""The private parts of torch that the view, the decompiler and export use."""

from __future__ import annotations

from typing import Any


class _ClassTypeName(str):
    def kind(self) -> str:
        return "ClassType"


def script_type(text: str) -> Any:
    """Torch's object for a type as graphs print it, or the text itself if it names a class."""
    import torch

    try:
        return torch._C.parse_schema(f"f({text} x) -> ()").arguments[0].type
    except RuntimeError:
        return _ClassTypeName(text)


def buffers_of(module: Any) -> dict[str, Any]:
    buffers: dict[str, Any] = module._buffers
    return buffers


def version_of(tensor: Any) -> int:
    """A number that grows whenever the tensor, or a view of it, is changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def memory_of(tensor: Any) -> int:
    """A number that a tensor has in common with its views only, for as long as it lives."""
    import torch

    return int((tensor.untyped_storage() if tensor.layout == torch.strided else tensor)._cdata)


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())
