"""`torchshim.audit`."""

from __future__ import annotations

import os

from torchshim._common.argument_checks import wrong_type
from torchshim._common.atomic_files import Path
from torchshim._common.text import printable
from torchshim._formats.kinds import Kind
from torchshim.migrate.audit.advice import advice_for, advice_for_source
from torchshim.migrate.audit.audit_entry import AuditEntry
from torchshim.migrate.audit.contents import Contents
from torchshim.migrate.audit.examine import examine
from torchshim.migrate.audit.file_walk import File, Skipped, open_file, unreadable, walk
from torchshim.migrate.audit.limits import Budget
from torchshim.migrate.audit.names import (
    is_named_like_a_model,
    is_named_like_another_format,
    is_often_empty,
)
from torchshim.migrate.audit.shards import Shards, is_shard, is_shard_metadata
from torchshim.migrate.audit.source.files import (
    Source,
    is_notebook,
    is_python_file,
    largest_to_parse,
    read_source,
)
from torchshim.migrate.audit.source.workers import read_in_parallel

_FORMATS = {
    Kind.TORCHSCRIPT: "torchscript",
    Kind.OLD_TORCHSCRIPT: "torchscript",
    Kind.FLATBUFFER: "flatbuffer",
    Kind.CHECKPOINT: "checkpoint",
    Kind.PACKAGE: "package",
    Kind.PT2: "pt2",
    Kind.ONNX: "onnx",
    Kind.SAFETENSORS: "safetensors",
}
# The audit does not read the dtypes or operators in these, so it cannot rule out quantization.
_WEIGHTS_NOT_EXAMINED = (Kind.PACKAGE, Kind.PT2, Kind.ONNX, Kind.SAFETENSORS)


def _skipped_entry(skipped: Skipped) -> AuditEntry:
    path, advice, fails = skipped
    return AuditEntry(path, "damaged" if fails else "other", advice=advice, fails_check=fails)


def _entry(path: str, contents: Contents) -> AuditEntry:
    if contents.kind is Kind.EMPTY and is_often_empty(path):
        return AuditEntry(path, "other")
    if contents.kind is Kind.WEB_PAGE and is_named_like_a_model(path):
        return AuditEntry(path, "other", advice=f"It {Kind.WEB_PAGE.value}: download the raw file.")
    if contents.kind is Kind.LFS_POINTER:
        fails = not is_named_like_another_format(path)
        return AuditEntry(path, "lfs_pointer", advice=advice_for(contents), fails_check=fails)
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
        contents.quantized or (None if contents.kind in _WEIGHTS_NOT_EXAMINED else False),
        advice_for(contents),
        fails_check=contents.is_torchscript or inside or bool(contents.limit),
    )


def _source_entry(path: str, source: Source) -> AuditEntry:
    return AuditEntry(
        path,
        "source" if source.uses or source.problem else "other",
        advice=advice_for_source(source),
        fails_check=bool(source.uses) or source.may_hide_uses,
        uses=[dict(use) for use in source.uses],
        only_searched=source.only_searched,
    )


_Key = tuple[tuple[int, int], str]


def _key(file: File) -> _Key:
    """Links to one file are read once, unless their names call for different readers."""
    depends_on_folder = is_shard(file.path) or is_shard_metadata(file.path)
    return file.identity, file.path if depends_on_folder else os.path.splitext(file.path)[1]


class _Auditor:
    def __init__(self, files: list[File]) -> None:
        self._largest_parsed = largest_to_parse(f.size for f in files if is_python_file(f.path))
        code = {_key(f): f for f in files if is_python_file(f.path) or is_notebook(f.path)}
        sources = read_in_parallel(list(code.values()), self._largest_parsed)
        self._examined: dict[_Key, Contents | Source] = {
            key: sources[file.path] for key, file in code.items() if file.path in sources
        }
        self._shards = Shards()

    def _read(self, path: str) -> Contents | Source:
        if is_shard_metadata(path) and (missing := self._shards.missing(path)):
            more = f", as are {len(missing) - 1:,} more" if missing[1:] else ""
            return Contents(damage=f"its shard {printable(missing[0])} is missing{more}")
        with open_file(path) as stream:
            if is_shard(path):
                # There may be more items than one file's limits allow for.
                return self._shards.examine(stream, path, lambda item: examine(item, Budget()))
            source = read_source(stream, path, self._largest_parsed)
            return source or examine(stream, Budget(), name=path)

    def entry(self, file: File) -> AuditEntry:
        if (key := _key(file)) not in self._examined:
            try:
                self._examined[key] = self._read(file.path)
            except OSError as error:
                return _skipped_entry(unreadable(file.path, error))
        read = self._examined[key]
        return (
            _source_entry(file.path, read) if isinstance(read, Source) else _entry(file.path, read)
        )


def audit(*paths: Path) -> list[AuditEntry]:
    """An entry for each file at or below the paths. It runs none of their code.

    Whatever cannot be read gets an entry too, a path that does not exist included.
    """
    for path in paths:
        if not isinstance(path, (str, os.PathLike)):
            raise wrong_type("each path", "a str or a path", path)
    found = list(walk(map(os.fsdecode, paths)))
    auditor = _Auditor([one for one in found if isinstance(one, File)])
    return [auditor.entry(one) if isinstance(one, File) else _skipped_entry(one) for one in found]
