"""The text that TORCH_DISTRIBUTED_DEBUG=INFO or DETAIL prints.

A message is a header that names the rank, and lines that do not. Where a launcher has mixed the
ranks' lines, its prefix tells them apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torchshim.ddp.reading.checks import TELLTALE_KEYS, Damage, checked_snapshot
from torchshim.ddp.snapshot import KEY_TYPES, Context, Snapshot, set_context

_AVERAGES = {
    "Avg forward compute time": "avg_forward_compute_time",
    "Avg backward compute time": "avg_backward_compute_time",
    "Avg backward comm. time": "avg_backward_comm_time",
    "Avg backward comm/comp overlap time": "avg_backward_compute_comm_overlap_time",
}
_LAST_SETTING = "torch_distributed_debug"

_HEADER = re.compile(
    r"\[Rank (\d{1,9})(?:\]: DDP Initialized with:| / (\d{1,9})\] \[before iteration (\d{1,18})\] "
    r"Training (.*?) unused_parameter_size=(\d{1,18}))"
)
_UNUSED = re.compile(r"\[Rank (\d{1,9})\] Parameter: (\S+) did not get gradient")
_REBUILT = re.compile(r"\[rank(\d{1,9})\]:.*\] (\d{1,9}) buckets rebuilt")
_AVERAGE = re.compile(f"({'|'.join(map(re.escape, _AVERAGES))}): *(.*?)$")
_SETTING = re.compile(rf"\b({'|'.join(KEY_TYPES)}|nccl_\w+):(?: (.*?))?$")
_OTHER_SETTING = re.compile(r"\b([a-z]\w*):(?: (\S*))?$")
_LOG_STAMP = re.compile(r"(?:\[rank\d+\]:)?\[?I\d{4} ")
_NOT_THE_STREAM = re.compile(r"(?:[\d/-]{8,10}[T ])?\d\d?:\d\d:\d\d[.,]?\d*|\s")
# Without its line break a line may be cut off, unless it reads as the end of a message.
_LAST_LINE = re.compile(rf"(?:overlap time: *\d+|{_LAST_SETTING}: (?:OFF|INFO|DETAIL))$")
_TERMINAL_CODE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


@dataclass
class _Message:
    line: int
    stream: str
    values: dict[str, Any]
    missing: set[str] = field(default_factory=set)
    is_settings: bool = False
    unused_name: str | None = None


def _stream_of(prefix: str) -> str:
    return _NOT_THE_STREAM.sub("", prefix)


def _value(key: str, text: str, line: int) -> str | int:
    is_number = re.fullmatch(r"-?\d{1,18}", text) is not None
    expected = KEY_TYPES.get(key, int if is_number and not key.startswith("nccl_") else str)
    if expected is int and not is_number:
        raise Damage(line, f"{key} must be a whole number, not {text!r}")
    return int(text) if expected is int else text


class _Parser:
    def __init__(self) -> None:
        self.messages: list[_Message] = []
        self.unfinished: list[_Message] = []

    def start(self, header: re.Match[str], text: str, line: int) -> None:
        stamp = _LOG_STAMP.search(text, 0, header.start())
        message = _Message(line, _stream_of(text[: (stamp or header).start()]), {})
        if header[2] is None:
            message.is_settings, message.missing = True, {_LAST_SETTING}
            message.values["rank"] = int(header[1])
        else:
            message.missing = set(_AVERAGES.values())
            keys = ("rank", "world_size", "iteration", "unused_parameter_size")
            message.values = dict(zip(keys, map(int, header.group(1, 2, 3, 5)), strict=True))
            message.values["module_name"] = header[4]
        for earlier in self.unfinished:
            if earlier.values["rank"] == message.values["rank"]:
                raise Damage(
                    earlier.line, f"this message lacks its line for {min(earlier.missing)}"
                )
        self.messages.append(message)
        self.unfinished.append(message)

    def carry_on(self, text: str, line: int) -> None:
        average = _AVERAGE.search(text)
        if (found := average or _SETTING.search(text) or _OTHER_SETTING.search(text)) is None:
            return
        key, stream = _AVERAGES.get(found[1], found[1]), _stream_of(text[: found.start()])
        waiting = [
            m for m in self.unfinished if m.is_settings == (not average) and key not in m.values
        ]
        # Keys that only DDP uses count under any prefix, but any program may print `rank: 0`.
        is_ddps = average or (key in TELLTALE_KEYS and len(waiting) == 1)
        own = [
            m
            for m in waiting
            if m.stream == stream or stream.endswith(f"[rank{m.values['rank']}]:")
        ]
        message = next(iter(own or (waiting if is_ddps else [])), None)
        if message is not None and key != "error":
            message.values[key] = _value(key, found[2] or "", line)
            message.missing.discard(key)
            if not message.missing:
                self.unfinished.remove(message)

    def feed(self, raw: str, line: int) -> None:
        text = _TERMINAL_CODE.sub("", raw).rstrip()
        if "[Rank " in text and (header := _HEADER.search(text)):
            self.start(header, text, line)
        elif "[Rank " in text and (unused := _UNUSED.search(text)):
            self.messages.append(
                _Message(line, "", {"rank": int(unused[1])}, unused_name=unused[2])
            )
        elif "buckets rebuilt" in text and (rebuilt := _REBUILT.search(text)):
            self.messages.append(
                _Message(
                    line, "", {"rank": int(rebuilt[1]), "num_buckets_reduced": int(rebuilt[2])}
                )
            )
        elif self.unfinished and (raw.endswith("\n") or _LAST_LINE.search(text)):
            self.carry_on(text, line)


def read_log(lines: Iterable[str]) -> Iterator[Snapshot]:
    parser = _Parser()
    for number, line in enumerate(lines, 1):
        parser.feed(line, number)
    # By rank and module, and under None for the rank's latest module.
    known: dict[tuple[int, str | None], dict[str, Any]] = {}
    for message in parser.messages:
        if message.missing and not (message.is_settings and "module_name" in message.values):
            continue
        rank, module = message.values["rank"], message.values.get("module_name")
        values = {
            **({} if message.is_settings else known.get((rank, module), {})),
            **message.values,
        }
        known[rank, None] = known[rank, values.get("module_name")] = values
        snapshot = checked_snapshot(values, message.line)
        if message.unused_name:
            set_context(snapshot, Context(unused_names=(message.unused_name,)))
        yield snapshot
