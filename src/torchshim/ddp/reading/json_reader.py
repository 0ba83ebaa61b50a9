"""Recorder files, and JSON or JSON Lines dumps of the logging maps."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torchshim.ddp.reading.checks import (
    TELLTALE_KEYS,
    Damage,
    Unrelated,
    checked_context,
    checked_field,
    checked_snapshot,
)
from torchshim.ddp.reading.recordings import Recording
from torchshim.ddp.reading.rows import Rows
from torchshim.ddp.recording.record_format import AFTER_CUT, FORMAT_VERSION
from torchshim.ddp.snapshot import KEY_TYPES, Context, Snapshot, set_context

_QUOTED_CHARACTERS = 20


def _whole_numbers(items: Any) -> Any:
    """Undoes changes by other JSON writers: floats for integers, nulls and extra fields."""
    if not isinstance(items, dict):
        return items
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in items.items()
        if isinstance(value, (str, int)) or (key in KEY_TYPES and value is not None)
    }


def _is_record(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "ints_map" in value or ("rank" in value and not TELLTALE_KEYS.isdisjoint(value))


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + _QUOTED_CHARACTERS].partition("\n")[0]
        where = ascii(found) if found else "the end of the line"
        problem = f"broken JSON: {error.msg.removesuffix(' at')} at {where}"
        raise Damage(
            first_line + error.lineno - 1, f"{problem}; it must be plain JSON in UTF-8"
        ) from None
    except (ValueError, RecursionError):
        raise Damage(
            first_line, "broken JSON: a number is too long, or nested too deeply"
        ) from None


class JsonReader:
    """If `thinned`, it leaves out the samples of a recording that say nothing new."""

    def __init__(self, path: Path, thinned: bool) -> None:
        self.unrecorded: list[str] = []  # why a recorder of format 2 skipped a model
        self._path, self._thinned = path, thinned
        self._found_any = False
        self._contexts: dict[tuple[str, str], Context] = {}
        self._recordings: list[Recording] = []
        self._by_id: dict[int, Recording] = {}
        self._rows: dict[str, Rows] = {}  # by the text before a row's bracket

    def _format_1(self, record: dict[str, Any], line: int) -> Snapshot:
        """A recorder describes its model on its first line only."""
        key = checked_field(record, "run", str, line), checked_field(record, "model", str, line)
        if key not in self._contexts:
            self._contexts[key] = checked_context(record, line)
        context, exception = self._contexts[key], checked_field(record, "exception", str, line)
        snapshot = checked_snapshot(record, line)
        set_context(snapshot, context._replace(exception=exception) if exception else context)
        return snapshot

    def _recorders_line(self, record: dict[str, Any], line: int) -> None:
        number = checked_field(record, "id", int, line)
        if "unrecorded" in record:
            self.unrecorded.append(str(record["unrecorded"]))
        elif "version" in record:
            owner = self._by_id.get(checked_field(record, "of", int, line))
            if owner is None and "of" in record:
                raise Damage(line, "the first line of this process, which describes it, is missing")
            recording = self._by_id[number] = Recording(record, line, self._path, owner)
            self._recordings.append(recording)
            for kind, rows in recording.rows.items():
                self._rows[f'{{"id":{number},"{kind}":'] = rows
        elif number in self._by_id:
            self._by_id[number].add(record, line)
        else:
            raise Damage(line, "the first line of this recording, which describes it, is missing")

    def _is_recorders_line(self, value: Any, line: int) -> bool:
        """Whether a recorder of format 2 or later wrote the line."""
        if not isinstance(value, dict) or ("rank" in value and "ints_map" not in value):
            return False
        if "version" not in value:
            is_row = isinstance(
                value.get("step") or value.get("sample") or value.get("lines"), list
            )
            is_definition = ("site" in value and "where" in value) or "joined" in value
            return "id" in value and (bool(self._by_id) or is_row or is_definition)
        if "ints_map" not in value and "unrecorded" not in value:
            return False
        if (version := checked_field(value, "version", int, line) or 0) > FORMAT_VERSION:
            raise Damage(line, f"the format version is {version}: upgrade torchshim to read it")
        return bool(version >= 2)

    def _snapshots(self, value: Any, line: int, depth: int = 0) -> Iterator[Snapshot]:
        """Takes a record, or lists and dicts of them, such as one for each rank."""
        if self._is_recorders_line(value, line):
            self._found_any = True
            self._recorders_line(value, line)
        elif _is_record(value):
            self._found_any = True
            if "ints_map" not in value:
                yield checked_snapshot(_whole_numbers(value), line)
            elif "version" in value:
                yield self._format_1(value, line)
            else:
                maps = {key: _whole_numbers(value.get(key)) for key in ("strs_map", "ints_map")}
                yield checked_snapshot(maps, line)
        elif isinstance(value, (list, dict)) and value and depth < 3:
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._snapshots(item, line, depth + 1)
        else:
            raise (Damage if self._found_any else Unrelated)(
                line, "this is not a DDP logging record"
            )

    def _unusual_lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, bool]]:
        """Stores the numeric rows. Yields each other line, and whether rows came just before it."""
        after_rows = False
        for number, line in lines:
            if self._rows:
                head, _, numbers = line.partition("[")
                if (rows := self._rows.get(head)) is not None and numbers[-3:] == "]}\n":
                    rows.texts.append(numbers[:-3])
                    rows.lines.append(number)
                    after_rows = True
                    continue
            yield number, line, after_rows
            after_rows = False
        yield 0, "", after_rows

    def _read_lines(self, lines: Iterable[tuple[int, str]]) -> Iterator[Snapshot]:
        """A cut-off line is allowed at the end of the file, or where a later recorder marked it."""
        cut: Damage | None = None
        for number, line, after_rows in self._unusual_lines(lines):
            if after_rows and cut is not None:
                raise cut
            if not (text := line.strip().strip("\0\ufeff")):
                continue
            try:
                value = _parse(text, number)
            except Damage as damage:
                is_closed = text.endswith("}") and text.count("{") <= text.count("}")
                if not text.startswith("{") or (is_closed and line.endswith("\n")):
                    raise cut or damage from None
                cut = cut or damage
                continue
            if cut is not None and not (isinstance(value, dict) and value.get(AFTER_CUT)):
                raise cut
            cut = None
            yield from self._snapshots(value, number)

    def read(self, text: Iterable[str], *, one_per_line: bool) -> Iterator[Snapshot]:
        lines = enumerate(text, 1)
        if (first := next((entry for entry in lines if entry[1].strip()), None)) is None:
            return
        opening = first[1].strip()
        if opening in ("{", "[", "[{") or not (one_per_line or opening.endswith(("}", "]"))):
            whole = first[1] + "".join(line for _, line in lines)
            yield from self._snapshots(_parse(whole, first[0]), first[0])
        else:
            yield from self._read_lines(itertools.chain([first], lines))
        for recording in self._recordings:
            yield from recording.snapshots(self._thinned)
