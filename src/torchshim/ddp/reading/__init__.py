"""Finding and reading DDP records: `read`."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torchshim._text import printable
from torchshim.ddp.reading.json_reader import Damage, Unrelated, read_json
from torchshim.ddp.reading.log_reader import read_log
from torchshim.ddp.snapshot import Snapshot

PathLike = str | os.PathLike[str]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LOG_SUFFIXES = (".log", ".txt", ".out", ".err")
_PROGRESS_STEP = 1 << 20


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _files_in(folder: Path) -> list[Path]:
    """A recorder's files alone if there are any, since logs beside them tell of the same job."""
    found = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in _JSON_SUFFIXES + _LOG_SUFFIXES
        and path.is_file()
        and path.name[0] != "."
    ]
    recorded = [path for path in found if path.suffix == ".jsonl" and _is_from_recorder(path)]
    # A rank that was killed at once leaves a file with the recorder's name, but no whole line.
    named_so = [path for path in found if re.fullmatch(r"rank\d+\.jsonl", path.name)]
    return _in_natural_order({*recorded, *named_so} if recorded else found)


def _is_from_recorder(path: Path) -> bool:
    with path.open("rb") as file:
        return re.search(rb'\{"version": ?\d+, ?"run"', file.read(64)) is not None


def _lines(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    # A log may hold any program's bytes, which are no reason to refuse it.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while lines := file.readlines(_PROGRESS_STEP):
            yield from lines
            advance(sum(map(len, lines)))


def _read_file(path: Path, advance: Callable[[int], None], *, named: bool) -> list[Snapshot]:
    suffix = path.suffix.lower()
    try:
        if suffix in _JSON_SUFFIXES:
            return list(read_json(_lines(path, advance), one_per_line=suffix != ".json"))
        return list(read_log(_lines(path, advance)))
    except Damage as damage:
        if isinstance(damage, Unrelated) and not named:
            return []
        raise ValueError(printable(f"{path}:{damage.line}: {damage}")) from None


def read_with_progress(
    paths: Iterable[PathLike], progress: Callable[[int, int], None]
) -> list[Snapshot]:
    """Calls `progress` with the bytes read so far and in all."""
    paths = list(paths)
    if not paths or "" in paths:
        raise ValueError("name at least one file or folder to read; an empty name is neither")
    given = [Path(path) for path in paths]
    files: dict[Path, Path] = {}
    for path in given:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        for file in _files_in(path) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), file)
    done, total = 0, sum(file.stat().st_size for file in files.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    named = set(given)
    snapshots = [
        s for file in files.values() for s in _read_file(file, advance, named=file in named)
    ]
    if not snapshots:
        raise ValueError(
            printable(
                f"{', '.join(map(str, given))}: no DDP records found. Expected recorder files, "
            )
            + "UTF-8 .json or .jsonl dumps of the logging maps, or the output of a job run with "
            "TORCH_DISTRIBUTED_DEBUG=INFO and TORCH_CPP_LOG_LEVEL=INFO"
        )
    return snapshots


def read(*paths: PathLike | Iterable[PathLike]) -> list[Snapshot]:
    """Reads folders, recorder files, JSON or JSON Lines dumps of the maps, and debug logs.

    A cut-off last line is ignored. Other damage raises ValueError with the file and line.
    """
    flat = (
        path
        for item in paths
        for path in ([item] if isinstance(item, (str, os.PathLike)) else item)
    )
    return read_with_progress(flat, lambda done, total: None)
