"""Keeps worker threads from moving each other's position in a file that a dataset holds open."""

from __future__ import annotations

import contextlib
import io
import itertools
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim.data.reachable import reachable

_MAX_ITEMS = 4096  # searched in each list or dict


class _ProcessLock:
    """A forked child gets a new lock, since the thread that held the parent's is gone there."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def get(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())


# One lock for all loaders, since a training and a validation split may share a file.
_file_lock = _ProcessLock()


def _has_position(value: Any) -> bool:
    if issubclass(type(value), io.IOBase):
        with contextlib.suppress(ValueError):  # it is closed or detached
            return bool(value.readable())
    return issubclass(type(value), mmap.mmap)


def _holds_open_file(dataset: Any) -> bool:
    values = list(reachable({"dataset": dataset}).values())
    # A memmap never uses its file's position, and a ZipFile has a lock of its own.
    safe = {id(each._mmap) for each in values if is_from("numpy", "memmap", each)}
    safe |= {id(each.fp) for each in values if is_from("zipfile", "ZipFile", each)}
    for container in [each for each in values if issubclass(type(each), (list, tuple, dict))]:
        items = container.values() if isinstance(container, dict) else container
        values += itertools.islice(items, _MAX_ITEMS)  # `reachable` skips long containers
    return any(_has_position(each) for each in values if id(each) not in safe)


class FileGuard:
    """Lets one thread at a time read a dataset, if that holds an open file.

    Many datasets open their file on the first read, so other threads wait for the first batch,
    unless the loader is unordered and so promises that a slow batch holds up no other.
    """

    def __init__(self, dataset: Any, is_ordered: bool) -> None:
        self._dataset, self._is_ordered = dataset, is_ordered
        self._first_batch_lock = _ProcessLock()
        self._has_file = self._has_read = False

    def read(self, read: Callable[[], Any]) -> Any:
        if not self._has_read:
            with self._first_batch_lock.get() if self._is_ordered else contextlib.nullcontext():
                if not self._has_read:
                    self._look_for_files()
                    examples = self._guarded(read)
                    self._look_for_files()
                    self._has_read = True
                    return examples
        return self._guarded(read)

    def _look_for_files(self) -> None:
        if _holds_open_file(self._dataset):
            self._has_file = True

    def _guarded(self, read: Callable[[], Any]) -> Any:
        if not self._has_file:
            return read()
        with _file_lock.get():
            return read()
