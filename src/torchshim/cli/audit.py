"""`torchshim audit`."""

from __future__ import annotations

import argparse
import collections
import contextlib
import json
import os
from typing import Any

from torchshim._common.text import printable
from torchshim.migrate.audit.audit import audit
from torchshim.migrate.audit.audit_entry import AuditEntry
from torchshim.migrate.audit.names import is_named_like_a_model

_MOST_OTHERS = 20
_TRAINING = {True: "True", False: "False", None: "unknown"}


def _as_json(entry: AuditEntry) -> dict[str, Any]:
    left_out = {"fails_check"} if entry.only_searched else {"fails_check", "only_searched"}
    return {key: value for key, value in vars(entry).items() if key not in left_out}


def _use_line(path: str, use: dict[str, int | str]) -> str:
    """Uses the form `path:line`, which editors and terminals turn into a link."""
    cell = f":cell {use['cell']}" if "cell" in use else ""
    return f"  {path}{cell}:{use['line']}: {use['name']}"


def _lines(entry: AuditEntry) -> list[str]:
    facts = {
        "methods": ", ".join(entry.methods),
        "training": _TRAINING[entry.training] if entry.format == "torchscript" else "",
        "custom operators": ", ".join(entry.custom_operators),
        "devices": ", ".join(entry.devices),
        "advice": entry.advice,
    }
    heading = f"{entry.path}: {entry.format}{', quantized' if entry.quantized else ''}"
    uses = [_use_line(entry.path, use) for use in entry.uses]
    return [heading, *uses, *(f"  {name}: {value}" for name, value in facts.items() if value)]


def _summary(entries: list[AuditEntry]) -> str:
    total = f"{len(entries):,} {'file' if len(entries) == 1 else 'files'}"
    counts = collections.Counter(entry.format for entry in entries).most_common()
    formats = ", ".join(f"{count:,} {name}" for name, count in counts)
    advised = sum(bool(entry.advice) for entry in entries)
    failing = sum(entry.fails_check for entry in entries)
    if not entries:
        return total
    return f"{total}: {formats}; {advised:,} with advice, {failing:,} failing --check"


def _as_text(entries: list[AuditEntry]) -> str:
    lines, rest = [], []
    for entry in entries:
        if entry.format != "other" or entry.advice:
            lines += _lines(entry)
        else:
            rest.append(entry.path)
    rest.sort(key=lambda path: not is_named_like_a_model(path))
    lines += [f"{path}: other" for path in rest[:_MOST_OTHERS]]
    if len(rest) > _MOST_OTHERS:
        lines.append(f"and {len(rest) - _MOST_OTHERS:,} more that are no models; --json lists them")
    if searched := sum(entry.only_searched for entry in entries):
        lines.append(
            f"Of the Python files, the {searched:,} largest in which a search found no removed "
            "function were not checked for syntax errors; --json marks them as only_searched"
        )
    return "\n".join(map(printable, [*lines, *([""] if lines else []), _summary(entries)]))


def _audit(options: argparse.Namespace) -> int:
    entries = audit(*options.paths)
    if options.json:
        print(json.dumps({"files": list(map(_as_json, entries))}, indent=2))
    else:
        print(_as_text(entries))
    for path in options.paths:
        with contextlib.suppress(PermissionError):
            os.lstat(path)  # a mistyped path is bad input, though the others were audited
    return int(options.check and any(entry.fails_check for entry in entries))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("audit", help="say which models and source files need what")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a file, or a folder to walk")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--check",
        action="store_true",
        help="exit with status 1 if a file is TorchScript, uses a removed function, is damaged "
        "or could not be checked",
    )
    parser.set_defaults(run=_audit)
