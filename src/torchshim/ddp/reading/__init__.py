"""Finding and reading DDP records: `read`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torchshim._common.text import printable
from torchshim.ddp.reading.checks import Damage, Unrelated
from torchshim.ddp.reading.copies import Copies
from torchshim.ddp.reading.files import JSON_SUFFIXES, files_to_read
from torchshim.ddp.reading.log_reader import read_log
from torchshim.ddp.snapshot import Snapshot

PathLike = str | os.PathLike[str]

_PROGRESS_STEP = 1 << 20


def _lines(path: Path, advance: Callable[[int], None]) -> Iterator[str]:
    # A log may hold any program's bytes, which are no reason to refuse it.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while lines := file.readlines(_PROGRESS_STEP):
            advance(sum(map(len, lines)))
            yield from lines


class NoRecords(ValueError):
    """The paths hold nothing to diagnose, or not yet."""


def records_in(
    paths: Iterable[PathLike], progress: Callable[[int, int], None], *, thinned: bool
) -> Iterator[Snapshot]:
    """Calls `progress` with the bytes read so far and in all.

    If `thinned`, it gives only as many snapshots as a diagnosis needs.
    """
    # It needs NumPy, which `import torchshim` should not wait for.
    from torchshim.ddp.reading.json_reader import JsonReader

    paths = list(paths)
    if not paths or "" in paths:
        raise ValueError("name at least one file or folder to read; an empty name is neither")
    given = [Path(path) for path in paths]
    files = files_to_read(given)
    done, total = 0, sum(file.stat().st_size for file in files)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    found_any, unrecorded, copies = False, [], Copies()
    for file in files:
        suffix, lines = file.suffix.lower(), _lines(file, advance)
        reader = JsonReader(file, thinned)
        is_json = suffix in JSON_SUFFIXES
        records = reader.read(lines, one_per_line=suffix != ".json") if is_json else read_log(lines)
        try:
            for record in copies.left_out_of(records):
                found_any = True
                yield record
        except Damage as damage:
            if file in given or not isinstance(damage, Unrelated):
                raise ValueError(printable(f"{file}:{damage.line}: {damage}")) from None
        unrecorded += reader.unrecorded
    if not found_any:
        missing = f"{', '.join(map(str, given))}: no DDP records found"
        if unrecorded:
            raise ValueError(printable(f"{missing}, because {unrecorded[-1]}"))
        raise NoRecords(
            f"{printable(missing)}. Expected recorder files, UTF-8 .json or .jsonl dumps of the "
            "logging maps, or the output of a job run with TORCH_DISTRIBUTED_DEBUG=INFO and "
            "TORCH_CPP_LOG_LEVEL=INFO, none of them compressed"
        )


def read(*paths: PathLike | Iterable[PathLike]) -> list[Snapshot]:
    """Reads folders, recorder files, JSON or JSON Lines dumps of the maps, and debug logs.

    A cut-off last line is ignored. Other damage raises ValueError with the file and line.
    """
    flat = (
        path
        for item in paths
        for path in ([item] if isinstance(item, (str, os.PathLike)) else item)
    )
    return list(records_in(flat, lambda done, total: None, thinned=False))
