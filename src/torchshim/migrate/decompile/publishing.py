"""Writes a decompiled model's folder, whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch

from torchshim.jit.module import Module
from torchshim.migrate.copies import deep_copy
from torchshim.migrate.decompile.checking import check
from torchshim.migrate.decompile.formatting import formatted
from torchshim.migrate.decompile.in_memory import built
from torchshim.migrate.decompile.pipeline import translate
from torchshim.tracing.example import Arguments

_OWN_ENTRIES = ("model.py", "weights.pt", "extra")
_LONGEST_NAME = 255


def require_free(out: Path, overwrite: bool, archive: object) -> None:
    if not os.path.lexists(out):
        return
    if isinstance(archive, (str, os.PathLike)):
        source, folder = Path(archive).resolve(), out.resolve()
        if any(source.is_relative_to(folder / name) for name in _OWN_ENTRIES):
            raise ValueError(f"writing {out} would replace the archive: name another folder")
    if not out.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "it exists, and is not a folder", str(out))
    if not overwrite and any(out.iterdir()):
        advice = "it exists already: pass --force, or overwrite=True, to replace the model in it"
        raise FileExistsError(errno.EEXIST, advice, str(out))


def _is_plain_path(name: str) -> bool:
    parts = name.split("/")
    if not name.isprintable() or {".", ".."} & set(parts):
        return False
    return all(0 < len(part.encode()) <= _LONGEST_NAME for part in parts)


def _extra_files(module: Module, notes: list[str]) -> dict[str, bytes]:
    """By their paths inside `extra/`. A name that cannot be one is changed."""
    plain = set(filter(_is_plain_path, module.extra_files))
    folders = {str(parent) for name in plain for parent in PurePosixPath(name).parents}
    taken, files = plain | folders, {}
    for name, content in module.extra_files.items():
        path = name
        if name not in plain or name in folders:
            stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
            path = next(p for n in range(1, len(taken) + 2) if (p := f"{n}-{stem}") not in taken)
            taken.add(path)
            notes.append(f"the extra file {name!r} cannot have that path, and is extra/{path}")
        files[path] = content.encode() if isinstance(content, str) else content
    return files


def _exchange(out: Path, new: Path, old: Path) -> None:
    """Replaces our own entries of a folder, with `model.py` going first and coming last."""
    moves = [(out / name, old / name) for name in _OWN_ENTRIES]
    moves += [(new / name, out / name) for name in reversed(_OWN_ENTRIES)]
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            if os.path.lexists(source):
                source.rename(target)
                undo.callback(target.rename, source)
        undo.pop_all()


@contextlib.contextmanager
def _replacing_folder(out: Path) -> Iterator[Path]:
    """A new folder whose entries become those of `out` if the block ends without an exception."""
    exists = out.exists()
    # A rename cannot cross file systems, and an existing folder may be one of its own.
    scratch = (out if exists else out.parent) / f".torchshim-{os.urandom(6).hex()}.tmp"
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        if exists:
            _exchange(out, new, old)
        else:
            new.rename(out)
    except OSError as error:
        if error.errno is not None and scratch.name in str(error.filename or scratch):
            error.filename, error.filename2 = str(out), None
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Sink:
    """torch's writer ends the process if a write fails. This keeps the failure for later."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.flush = file, lambda: None
        self.failures: list[BaseException] = []

    def write(self, data: bytes) -> int:
        try:
            if not self.failures:
                self.file.write(data)
        except BaseException as error:
            self.failures.append(error)
        return len(data)


def _write(folder: Path, source: str, weights: dict[str, Any], extras: Mapping[str, bytes]) -> None:
    (folder / "model.py").write_text(source, encoding="utf-8")
    with open(folder / "weights.pt", "wb") as file:
        torch.save(weights, sink := _Sink(file))  # type: ignore[arg-type]
        if sink.failures:
            raise sink.failures.pop()
    for path, content in extras.items():
        (folder / "extra" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "extra" / path).write_bytes(content)


def publish(
    module: Module, out: Path, example: Arguments | None, imports: Sequence[str]
) -> list[str]:
    code, weights, notes = translate(module, imports)
    source = formatted(code)
    model = built(source, weights if example is None else deep_copy(weights))
    if example is not None:
        check(module, model, example)
    extras = _extra_files(module, notes)
    with _replacing_folder(out) as folder:
        _write(folder, source, weights, extras)
    return notes
