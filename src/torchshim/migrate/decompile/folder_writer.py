"""Writes the files of a decompiled model, and checks them before they take their place."""

from __future__ import annotations

import contextlib
import gc
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.migrate.copies import return_freed_memory, scratch_copy
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.folder_swap import replacing_model
from torchshim.migrate.decompile.in_memory import built, with_record
from torchshim.migrate.decompile.model_check import require_forward, require_match, run_original
from torchshim.migrate.decompile.pipeline import translate
from torchshim.migrate.decompile.source_text import formatted
from torchshim.migrate.revival.loader import Revival
from torchshim.migrate.sink import Sink
from torchshim.tracing.arguments import Arguments
from torchshim.tracing.comparison import Comparison

_LONGEST_NAME = 255
_NOT_COMPARED = (
    "this torch cannot run the original, so model.py was compared only with the rewritten "
    "archive: to check the rewriting too, compare it with results from an older torch"
)


def _is_plain_path(name: str) -> bool:
    parts = name.split("/")
    if not name.isprintable() or {".", ".."} & set(parts):
        return False
    return all(0 < len(part.encode()) <= _LONGEST_NAME for part in parts)


def _extra_files(module: Module, notes: list[str], renamed: dict[str, str]) -> dict[str, bytes]:
    """The extra files, by path inside `extra/`. Adds each changed name to `renamed`."""
    plain = set(filter(_is_plain_path, module.extra_files))
    folders = {str(parent) for name in plain for parent in PurePosixPath(name).parents}
    taken, files = plain | folders, {}
    for name, content in module.extra_files.items():
        path = name
        if name not in plain or name in folders:
            stem = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
            path = next(p for n in range(1, len(taken) + 2) if (p := f"{n}-{stem}") not in taken)
            taken.add(path)
            renamed[path] = name
            notes.append(f"the extra file {name!r} cannot have that path, and is extra/{path}")
        files[path] = content.encode() if isinstance(content, str) else content
    return files


def _write(folder: Path, source: str, weights: dict[str, Any], extras: Mapping[str, bytes]) -> None:
    (folder / "model.py").write_text(source, encoding="utf-8")
    with open(folder / "weights.pt", "wb") as file:
        torch.save(weights, sink := Sink(file))  # type: ignore[arg-type]
        sink.raise_failure()
    for path, content in extras.items():
        (folder / "extra" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "extra" / path).write_bytes(content)


def _write_translation(
    module: Module, folder: Path, imports: Sequence[str], try_building: bool
) -> tuple[str, list[str]]:
    """Returns the source and the notes, and keeps no reference to the module's tensors."""
    code, weights, notes = translate(module, imports)
    extras = _extra_files(module, notes, renamed := dict[str, str]())
    if renamed:  # an export restores the original names from this table
        code.body.append(syntax.statement("EXTRA_FILE_NAMES = _0", syntax.literal(renamed)))
    source = formatted(code)
    if try_building:
        built(source, weights)
    _write(folder, source, with_record(source, weights), extras)
    return source, notes


class Published(NamedTuple):
    notes: list[str]
    matches_original: bool


def _run_unrevived(revival: Revival, example: Arguments) -> Comparison | None:
    """Runs the archive as it was before rewriting, if this example avoids its outdated calls."""
    if revival.replaced and revival.original is not None:
        with revival.original as original, contextlib.suppress(TorchError):
            return run_original(original, example)
    return None


def publish(
    revival: Revival,
    out: Path,
    example: Arguments | None,
    imports: Sequence[str],
    *,
    overwrite: bool,
    is_disposable: bool,
) -> Published:
    """Decompiles into `out`, and checks the result against the example if there is one.

    A disposable module is closed after its run, so that only one set of weights is in memory.
    """
    module = revival.module
    if example is not None:
        require_forward(module)
    with replacing_model(out, overwrite) as folder:
        # Building repacks quantized weights. With an example, it waits until the module is closed.
        source, notes = _write_translation(module, folder, imports, try_building=example is None)
        notes[:0] = revival.notes
        if example is None:
            return Published(notes, matches_original=False)
        gc.collect()  # the translation's objects refer to each other, and to the tensors
        comparison = _run_unrevived(revival, example)
        is_original = comparison is not None or not revival.replaced
        if is_disposable:
            comparison = comparison or run_original(module, example)
            module.close()
        else:
            with scratch_copy(module) as twin:
                comparison = run_original(twin, example)
        return_freed_memory()
        weights = torch.load(folder / "weights.pt", weights_only=True)
        require_match(comparison, built(source, weights))
    return Published(notes if is_original else [*notes, _NOT_COMPARED], is_original)
