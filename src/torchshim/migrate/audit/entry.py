"""`torchshim.audit`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from torchshim._checks import wrong_type
from torchshim._files import Path
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.advice import advice_for
from torchshim.migrate.audit.contents import Contents
from torchshim.migrate.audit.examining import examine
from torchshim.migrate.audit.limits import Budget
from torchshim.migrate.audit.walking import File, Skipped, unreadable, walk

_MODEL_SUFFIXES = (".bin", ".ckpt", ".jit", ".onnx", ".pt", ".pt2", ".pth", ".ptl", ".safetensors")
"""They never decide the format, only whether a file that is no model is worth a look."""

_FORMATS = {
    Kind.TORCHSCRIPT: "torchscript",
    Kind.OLD_TORCHSCRIPT: "torchscript",
    Kind.FLATBUFFER: "flatbuffer",
    Kind.CHECKPOINT: "checkpoint",
    Kind.PACKAGE: "package",
    Kind.PT2: "pt2",
    Kind.ONNX: "onnx",
    Kind.SAFETENSORS: "safetensors",
    Kind.LFS_POINTER: "lfs_pointer",
}
# An empty file has no content to go by, and these are no failed downloads.
_EMPTY_ON_PURPOSE = re.compile(
    r"\.(pyi?|lock|log|md|rst|txt|keep|gitkeep|gitignore)$|(^|/)(py\.typed$|_SUCCESS$|REQUESTED$|\.no_exist/)"
)


@dataclass(frozen=True)
class AuditEntry:
    """What one file is and needs. `fails_check` is what `torchshim audit --check` goes by."""

    path: str
    format: str
    methods: list[str] = field(default_factory=list)
    training: bool | None = None
    custom_operators: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    quantized: bool = False
    advice: str = ""
    fails_check: bool = False


def _skipped_entry(skipped: Skipped) -> AuditEntry:
    path, advice, fails = skipped
    return AuditEntry(path, "damaged" if fails else "other", advice=advice, fails_check=fails)


def _entry(path: str, contents: Contents) -> AuditEntry:
    if contents.kind is Kind.EMPTY and _EMPTY_ON_PURPOSE.search(path):
        return AuditEntry(path, "other")
    if contents.kind is Kind.WEB_PAGE and is_named_like_a_model(path):
        return AuditEntry(path, "other", advice=f"It {Kind.WEB_PAGE.value}: download the raw file.")
    is_refused = contents.limit and (contents.is_torchscript or contents.kind is Kind.UNKNOWN)
    if contents.damage or is_refused:
        return AuditEntry(path, "damaged", advice=advice_for(contents), fails_check=True)
    inside = any(member.is_torchscript or member.damage for _, member in contents.members)
    return AuditEntry(
        path,
        _FORMATS.get(contents.kind, "other"),
        list(contents.methods),
        contents.training,
        sorted(contents.custom_operators),
        sorted(contents.devices),
        contents.quantized,
        advice_for(contents),
        fails_check=contents.is_torchscript or inside or bool(contents.limit),
    )


def is_named_like_a_model(path: str) -> bool:
    return path.lower().endswith(_MODEL_SUFFIXES)


def _contents(file: File) -> Contents:
    # Opening must not block, even if a pipe has just taken the file's place.
    with open(file.path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as stream:
        return examine(stream, Budget())


def audit(*paths: Path) -> list[AuditEntry]:
    """An entry for each file at or below the paths. It runs none of their code.

    Whatever cannot be read gets an entry too, a path that does not exist included.
    """
    for path in paths:
        if not isinstance(path, (str, os.PathLike)):
            raise wrong_type("each path", "a str or a path", path)
    entries = []
    examined: dict[tuple[int, int], Contents] = {}
    for found in walk(map(os.fsdecode, paths)):
        if isinstance(found, Skipped):
            entries.append(_skipped_entry(found))
            continue
        try:
            if found.identity not in examined:
                examined[found.identity] = _contents(found)
            entries.append(_entry(found.path, examined[found.identity]))
        except OSError as error:
            entries.append(_skipped_entry(unreadable(found.path, error)))
    return entries
