"""`torch.jit.load` and `save`."""

from __future__ import annotations

from typing import IO, Any, NoReturn

from torchshim._common.atomic_files import Path
from torchshim.jit.module import load as load_module
from torchshim.jit.sharing import NATIVE_MODULE, compiled_module


def refuse_saving(model: object, /, *args: object, **kwargs: object) -> NoReturn:
    name = getattr(model, "__qualname__", type(model).__name__)
    raise TypeError(
        f"cannot save {name} as TorchScript: it is plain Python that runs eagerly, and torchshim's "
        "script() compiles nothing. Save torchshim.compat.trace(model, example) instead, or use "
        "torch.export, or call torchshim.compat.install(prefer='torch') first to get torch's "
        "own compiler"
    )


def load(
    f: Path | IO[bytes],
    map_location: object = None,
    _extra_files: dict[str, Any] | None = None,
    _restore_shapes: bool = False,
) -> Any:
    """Loads an archive. Each name in `_extra_files` gets that file's bytes, or b"" if absent."""
    module = load_module(f, map_location)
    if _extra_files:
        _extra_files.update({name: module.extra_files.get(name, b"") for name in _extra_files})
    return module.to_torch()


def save(m: Any, f: Path | IO[bytes], _extra_files: dict[str, Any] | None = None) -> None:
    """Saves what `load` or `trace` returned, a `Module`, or a module that torch compiled.

    Raises TypeError for what only ran eagerly, such as the result of `script`.
    """
    if NATIVE_MODULE in getattr(m, "__dict__", {}):
        m.save(f, _extra_files)
    elif (module := compiled_module(m)) is None:
        refuse_saving(m)
    else:
        module.save(f, extra_files=_extra_files)
