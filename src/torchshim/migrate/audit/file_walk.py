"""Finding the files below some paths, and saying what could not be looked at."""

from __future__ import annotations

import collections
import errno
import os
import pathlib
import stat
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from torchshim._common.text import printable

_ENVIRONMENT_MARKERS = "pyvenv.cfg", "conda-meta"
_TOOLS_FOLDERS = {".git": "Git's own folder", ".ipynb_checkpoints": "Jupyter's folder of backups"}


class File(NamedTuple):
    path: str
    identity: tuple[int, int]
    size: int


class Skipped(NamedTuple):
    path: str
    advice: str
    may_hide_models: bool


def open_file(path: str) -> IO[bytes]:
    """Opens a file without blocking, even if a pipe has just taken its place."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def unreadable(path: str, error: OSError) -> Skipped:
    if error.errno == errno.ELOOP:
        advice = "It is a link that leads round in a loop: point it at a file, or remove it."
    elif error.errno == errno.ENOENT and os.path.islink(path):
        advice = "It is a link to nothing: restore the file that it points to, or remove it."
    elif error.errno in (errno.ENOENT, errno.ENOTDIR):
        advice = "It does not exist: check the path."
    else:
        advice = f"It cannot be read ({error.strerror}): make it readable, and audit it again."
    return Skipped(path, advice, may_hide_models=True)


def _not_the_users_own(folder: str) -> str:
    """A description of the folder if it is one that is skipped unless named, or else ""."""
    if any(os.path.exists(os.path.join(folder, marker)) for marker in _ENVIRONMENT_MARKERS):
        return "a virtual environment"
    return _TOOLS_FOLDERS.get(os.path.basename(folder), "")


class _Walk:
    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._named = set(map(os.path.realpath, paths))
        self._folder_names: dict[tuple[int, int], str] = {}
        self._linked_folders: collections.deque[str] = collections.deque()

    def _visit(self, path: str, is_start: bool, pending: list[str]) -> File | Skipped | None:
        status = os.stat(path)
        identity = status.st_dev, status.st_ino
        if stat.S_ISREG(status.st_mode):
            return File(path, identity, status.st_size)
        if not stat.S_ISDIR(status.st_mode):
            advice = "It is a pipe, socket or device, and was not read: save its data to a file."
            return Skipped(path, advice, may_hide_models=is_start)
        if (first_name := self._folder_names.get(identity)) is not None:
            if pathlib.Path(first_name).absolute() == pathlib.Path(path).absolute():
                return None
            advice = f"It leads to the folder {printable(first_name)}: see the entries there."
            return Skipped(path, advice, may_hide_models=False)
        if not is_start and (what := _not_the_users_own(path)):
            if os.path.realpath(path) in self._named:
                return None
            advice = f"It is {what}, and was skipped: name it as a path to audit it."
            return Skipped(path, advice, may_hide_models=False)
        if not is_start and os.path.islink(path):
            if pathlib.Path(path).parent.resolve().is_relative_to(os.path.realpath(path)):
                advice = "It links to a folder above it, in a loop: name that folder to audit it."
                return Skipped(path, advice, may_hide_models=False)
            self._linked_folders.append(path)  # so that a folder is listed under its real name
            return None
        self._folder_names[identity] = path
        pending += (os.path.join(path, name) for name in sorted(os.listdir(path), reverse=True))
        return None

    def _below(self, start: str) -> Iterator[File | Skipped]:
        pending = [start]
        while pending:
            path = pending.pop()
            try:
                found = self._visit(path, path == start, pending)
            except OSError as error:
                found = unreadable(path, error)
            if found:
                yield found

    def run(self) -> Iterator[File | Skipped]:
        for path in self._paths:
            yield from self._below(path)
        while self._linked_folders:
            yield from self._below(self._linked_folders.popleft())


def walk(paths: Iterable[str]) -> Iterator[File | Skipped]:
    """Follows links, and enters each folder once. Paths that overlap give no file twice."""
    seen = set()
    for found in _Walk(list(paths)).run():
        if (absolute := pathlib.Path(found.path).absolute()) not in seen:
            seen.add(absolute)
            yield found
