"""Recorder files, and JSON or JSON Lines dumps of the logging maps."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from torchshim.ddp.recording.record_file import AFTER_CUT, FORMAT_VERSION
from torchshim.ddp.snapshot import KEY_TYPES, Context, Snapshot, set_context

MAX_WORLD_SIZE = 2**20
_MAX_ITERATION = 2**53
TELLTALE_KEYS = KEY_TYPES.keys() - {
    "rank",
    "world_size",
    "iteration",
    "error",
    "master_addr",
    "master_port",
}


class Damage(Exception):
    """What is wrong at one line of a file."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Unrelated(Damage):
    """The file is JSON, but about something else."""


def checked_snapshot(record: dict[str, Any], line: int) -> Snapshot:
    try:
        snapshot = Snapshot(record)
    except (TypeError, OverflowError) as error:
        raise Damage(line, f"the maps hold a wrong value: {error}") from None
    rank, world_size = snapshot.rank, snapshot.world_size
    if rank is None or not 0 <= rank < (world_size or MAX_WORLD_SIZE) <= MAX_WORLD_SIZE:
        raise Damage(line, f"rank {rank} of {world_size} is not a rank of a job")
    if not 0 <= (snapshot.iteration or 0) <= _MAX_ITERATION:
        raise Damage(line, f"{snapshot.iteration} is not the number of a step")
    return snapshot


def _whole_numbers(items: Any) -> Any:
    """Undoes what other JSON writers do: floats for integers, null, and fields of their own."""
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


def _field(record: dict[str, Any], key: str, kind: type, line: int) -> Any:
    if not isinstance(record.get(key), (kind, type(None))):
        raise Damage(line, f"{key} must be a {kind.__name__}")
    return record.get(key)


class _Converter:
    def __init__(self) -> None:
        self.contexts: dict[tuple[str, str], Context] = {}
        self.found_any = False

    def context(self, record: dict[str, Any], line: int) -> Context:
        """A recorder describes its model on its first line only."""
        if (version := _field(record, "version", int, line) or 0) > FORMAT_VERSION:
            raise Damage(line, f"the format version is {version}: upgrade torchshim to read it")
        key = _field(record, "run", str, line), _field(record, "model", str, line)
        if key not in self.contexts:
            self.contexts[key] = Context(
                *key,
                _field(record, "started_ns", int, line) or 0,
                tuple(map(str, _field(record, "parameter_names", list, line) or ())),
                _field(record, "syncs_buffers", bool, line),
            )
        exception = _field(record, "exception", str, line)
        return self.contexts[key]._replace(exception=exception) if exception else self.contexts[key]

    def snapshot(self, record: dict[str, Any], line: int) -> Snapshot:
        if "ints_map" not in record:
            return checked_snapshot(_whole_numbers(record), line)
        if "version" not in record:
            return checked_snapshot(
                {key: _whole_numbers(record.get(key)) for key in ("strs_map", "ints_map")}, line
            )
        context = self.context(record, line)
        snapshot = checked_snapshot(record, line)
        set_context(snapshot, context)
        return snapshot

    def snapshots(self, value: Any, line: int, depth: int = 0) -> Iterator[Snapshot]:
        """Takes a record, or lists and dicts of them, such as one for each rank."""
        if _is_record(value):
            self.found_any = True
            yield self.snapshot(value, line)
        elif isinstance(value, (list, dict)) and value and depth < 3:
            for item in value.values() if isinstance(value, dict) else value:
                yield from self.snapshots(item, line, depth + 1)
        else:
            raise (Damage if self.found_any else Unrelated)(
                line, "this is not a DDP logging record"
            )


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Damage(first_line + error.lineno - 1, f"broken JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise Damage(
            first_line, "broken JSON: a number is too long, or nested too deeply"
        ) from None


def _line_values(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """A broken line is forgiven at the end, and where a restarted recorder says it found one."""
    cut: Damage | None = None
    for number, line in lines:
        text = line.strip().strip("\0\ufeff")
        if not text:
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
        yield number, value


def read_json(text_lines: Iterable[str], *, one_per_line: bool) -> Iterator[Snapshot]:
    lines = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(text_lines, 1))
    if (first := next(lines, None)) is None:
        return
    values: Iterable[tuple[int, Any]] = _line_values(itertools.chain([first], lines))
    opening = first[1].strip()
    if opening in ("{", "[", "[{") or not (one_per_line or opening.endswith(("}", "]"))):
        values = [(first[0], _parse(first[1] + "".join(line for _, line in lines), first[0]))]
    converter = _Converter()
    for number, value in values:
        yield from converter.snapshots(value, number)
