"""Writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from typing import BinaryIO

Path = str | os.PathLike[str]


def _require_writable(path: Path) -> None:
    """Rejects a read-only file, even for root. A rename over it would ignore its permissions."""
    if not os.access(path, os.W_OK, effective_ids=True) or not os.stat(path).st_mode & 0o222:
        raise PermissionError(errno.EACCES, "the file is read-only", os.fspath(path))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only if the block ends without an exception."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:  # a pipe or device must not be replaced
            yield stream
        return
    if os.path.exists(path):
        _require_writable(path)
    target = os.path.realpath(path)
    scratch = os.path.join(os.path.dirname(target), f".torchshim-{os.urandom(6).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            if os.path.exists(target):
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, target)
    except OSError as error:
        if error.errno is not None and error.filename in (scratch, None):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(scratch)
