"""The shim's functions, opened on first use, and their failures as exceptions."""

from __future__ import annotations

import collections
import functools
import os
import threading
import types
import warnings
from typing import Any, NoReturn, cast

from torchshim._common.stack_frames import user_stacklevel
from torchshim._native import _bridge, _ffi
from torchshim._native._bridge import check, take, take_typed
from torchshim._native._ffi import ffi
from torchshim.errors import BuildError, ClosedError, RaisedByScript, TorchError, TraceError

__all__ = ["check", "constants", "ffi", "handle_classes", "is_open", "lib", "take", "take_typed"]

constants = _ffi.lib
"""The header's enumerators. Reading them opens nothing."""

handle_classes: dict[str, Any] = {}
"""The wrapper class for each kind of handle that a reply may hold."""


_EXCEPTIONS: dict[int, type[Exception]] = {
    constants.TS_TORCH_ERROR: TorchError,
    constants.TS_CLOSED_ERROR: ClosedError,
    constants.TS_TRACE_ERROR: TraceError,
    constants.TS_TYPE_ERROR: TypeError,
    constants.TS_VALUE_ERROR: ValueError,
    constants.TS_INDEX_ERROR: IndexError,
    constants.TS_KEY_ERROR: KeyError,
    constants.TS_MEMORY_ERROR: MemoryError,
    constants.TS_BUFFER_ERROR: BufferError,
    constants.TS_RAISED_BY_SCRIPT: RaisedByScript,
}


def _exception(kind: int, message: str, detail: str) -> Exception:
    error = _EXCEPTIONS[kind](message)
    if isinstance(error, TorchError):
        error.backtrace = detail
    return error


def _raise_failure(kind: int, message: str, detail: Any) -> NoReturn:
    # No local may name the exception: through its traceback, that would be a cycle that keeps
    # the caller's handles alive until the next collection.
    try:
        raise detail if kind == constants.TS_HOST_ERROR else _exception(kind, message, detail)
    finally:
        del detail


def _adopt_handle(kind: str, address: int) -> object:
    return handle_classes[kind]._adopt(address)


@functools.lru_cache(maxsize=256)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _named_tuple(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> object:
    return _named_tuple_class(name, fields)(*values)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=user_stacklevel())


def ensure_built() -> str:
    """Returns the path of the shim for the installed torch, compiling it if need be."""
    from torchshim._native.shim_search import find_or_build
    from torchshim._native.torch_install import find_torch

    return str(find_or_build(find_torch()))


def _open_shim() -> None:
    from torchshim._native.shim_search import explain_load_failure, find_or_build
    from torchshim._native.torch_install import find_torch

    torch = find_torch()
    path = find_or_build(torch)
    torch.load_libraries()
    if problem := _ffi.lib.open_shim(os.fsencode(path)):
        cause = explain_load_failure(os.fsdecode(ffi.string(problem)), torch)
        raise BuildError(
            f"cannot open the shim: {cause} To compile it again, delete {path} and run "
            "`torchshim build`."
        )
    host = _bridge.configure(_raise_failure, _adopt_handle, _named_tuple)
    hook = [constants.TS_HOST_OBJECT, id(_warn), 0]
    check(_ffi.lib.ts_attach(ffi.cast("ts_host *", host), hook))


def is_open() -> bool:
    return "__getattr__" not in vars(lib)


def _open_and_look_up(name: str) -> Any:
    if not name.startswith("ts_"):
        raise AttributeError(name)
    with _opening:
        if not is_open():
            _open_shim()
            functions = [function for function in dir(_ffi.lib) if function.startswith("ts_")]
            vars(lib).update({function: getattr(_ffi.lib, function) for function in functions})
            del vars(lib)["__getattr__"]
    return getattr(lib, name)


_opening = threading.Lock()

# `lib` is a module because attribute lookup on one is fastest, once it has no __getattr__.
lib = cast("_ffi.Shim", types.ModuleType("libtorchshim"))
vars(lib)["__getattr__"] = _open_and_look_up
