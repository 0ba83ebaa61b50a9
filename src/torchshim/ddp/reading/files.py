"""Which files to read, given the user's files and folders."""

from __future__ import annotations

import collections
import errno
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LOG_SUFFIXES = (".log", ".txt", ".out", ".err")
_HEAD_BYTES = 1 << 20  # a recorder's first line names every parameter


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _is_json_file(path: Path) -> bool:
    """False for a pipe, which can be read only once and so must not be peeked at."""
    return path.suffix.lower() in JSON_SUFFIXES and path.is_file()


def _is_from_recorder(path: Path) -> bool:
    """Goes by the keys, whose order and spacing another JSON writer may have changed."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    has_content = b'"ints_map"' in head or b'"unrecorded"' in head
    return has_content and b'"version"' in head and b'"run"' in head


def _files_in(folder: Path) -> list[Path]:
    """Only a recorder's files if there are any, since logs beside them describe the same job."""
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in JSON_SUFFIXES + _LOG_SUFFIXES
        and path.is_file()
        # Editors keep their settings, and old copies of files, in hidden folders.
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    recorded = [path for path in found if _is_json_file(path) and _is_from_recorder(path)]
    # A rank that was killed at once leaves a file with the recorder's name, but no whole line.
    named_so = [path for path in found if re.fullmatch(r"rank\d+\.jsonl", path.name.lower())]
    return _in_natural_order({*recorded, *named_so} if recorded else found)


def _starts_with(path: Path, other: Path) -> bool:
    with path.open("rb") as whole, other.open("rb") as start:
        return all(whole.read(len(line)) == line for line in start)


def _copies(files: Iterable[Path]) -> Iterator[Path]:
    """Recorder files that are a prefix of another. A mid-run copy would look like a dead rank."""
    by_first_line = collections.defaultdict(list)
    for path in filter(_is_json_file, files):
        with path.open("rb") as file:
            by_first_line[hash(file.readline(_HEAD_BYTES))].append(path)
    for alike in by_first_line.values():
        longest = max(alike, key=lambda path: path.stat().st_size)
        for path in alike:
            if path != longest and _is_from_recorder(path) and _starts_with(longest, path):
                yield path


def files_to_read(given: Iterable[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in given:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        for file in _files_in(path) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    copies = set(_copies(files.values()))
    return [file for file in files.values() if file not in copies]
