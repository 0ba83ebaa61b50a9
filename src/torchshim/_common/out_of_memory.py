"""Recognises out-of-memory errors, whichever library reports them."""

from __future__ import annotations

import contextlib
import errno
import re
import sys
from collections.abc import Iterator

from torchshim.errors import RaisedByScript, TorchError

# The TorchScript interpreter, oneDNN and ONNX Runtime keep only the text of an allocator's error.
_ALLOCATOR_MESSAGE = re.compile(
    r"DefaultCPUAllocator: [^\n.]*|std::bad_alloc|Failed to allocate memory[^\n.]*"
    r"|(CUDA|HIP|XPU|MPS backend)( error:)? out of memory[^\n]*|Cannot allocate memory"
    r"|failed to map segment from shared object"
)


class OutOfMemory(MemoryError, TorchError):
    """This class is private: users catch it as MemoryError or as TorchError."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if isinstance(error, RaisedByScript):
        return False
    return isinstance(error, MemoryError) or bool(_ALLOCATOR_MESSAGE.search(str(error)))


def _chain(error: BaseException | None, until: BaseException | None) -> list[BaseException]:
    """An error and those that led to it, even through `raise ... from None`."""
    errors: list[BaseException] = []
    while error is not None and error is not until and error not in errors:
        errors.append(error)
        error = error.__cause__ or error.__context__
    return errors


@contextlib.contextmanager
def reporting_out_of_memory(task: str) -> Iterator[None]:
    """Raises OutOfMemory in place of any error that a lack of memory led to.

    So code inside the block may report any error that it catches as a fault of the model. It must
    raise in the `except` block, or `from` the error, so that the original stays in the chain.
    """
    earlier = sys.exc_info()[1]
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        cause = next(filter(is_out_of_memory, _chain(error, earlier)), None)
        if cause is None:
            raise
        if isinstance(cause, OutOfMemory):
            raise OutOfMemory(*cause.args) from error
        detail = _ALLOCATOR_MESSAGE.search(str(cause))
        message = f"ran out of memory while {task}" + (f" ({detail[0]})" if detail else "")
        raise OutOfMemory(message) from error
