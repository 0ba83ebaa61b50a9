"""Loads an archive, after rewriting what only an older torch runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import IO, NamedTuple

from torchshim._common.atomic_files import Path
from torchshim._common.text import one_line
from torchshim._formats.zips import read_record, records_of, zip_of
from torchshim.jit.archive import OpenArchive, archive_in_memory, open_archive
from torchshim.jit.bad_archives import BadArchive, reporting_damage
from torchshim.jit.module import Module
from torchshim.jit.old_archives import REMOVED_OPERATORS
from torchshim.migrate.revival.archive_code import Records, is_code, text_of, without_strings
from torchshim.migrate.revival.old_arguments import STRICTER_OPERATORS, old_arguments
from torchshim.migrate.revival.old_calls import calls_of, replace_old_calls
from torchshim.migrate.revival.packed_layers import (
    CONTEXTS_RECORD,
    PACKED,
    Unreadable,
    unpack_layers,
)
from torchshim.migrate.revival.quantized_layers import DECLARATION, retype_packed_weights


class Revival(NamedTuple):
    """A module that this torch can run. `replaced` names what was rewritten, and may be empty.

    `original` is the unchanged archive, if this torch can load that.
    """

    module: Module
    original: Module | None
    replaced: list[str]
    notes: list[str]


def _read(archive: OpenArchive, *, only_code: bool = False) -> Records:
    entries = records_of(archive.zip)
    names = filter(is_code, entries) if only_code else entries
    with reporting_damage(archive.name):
        return {name: read_record(archive.zip, entries[name]) for name in names}


@contextlib.contextmanager
def _refusing(archive: OpenArchive) -> Iterator[None]:
    try:
        yield
    except BadArchive:
        raise
    except (ValueError, RecursionError) as error:
        cause = "uses a packed weight in an unknown way, at " * isinstance(error, Unreadable)
        problem = one_line(f"needs an older torch, and cannot be brought back: {cause}{error}")
        raise BadArchive(archive.name, problem) from None


def member_note(archive: OpenArchive) -> str:
    return (
        f"this is only the TorchScript module {archive.member} of a torch.package file, "
        "without any Python code that the package puts around it"
    )


def _try_loading(archive: OpenArchive, device: object) -> Module | None:
    with contextlib.suppress(BadArchive):
        module: Module = archive.load(device)
        return module
    return None


class _Rewriter:
    """Reads the tensors of an archive only once there is something to rewrite."""

    def __init__(self, archive: OpenArchive) -> None:
        self.archive = archive
        self.replaced: list[str] = []
        self.notes = [member_note(archive)] if archive.member else []

    @functools.cached_property
    def records(self) -> Records:
        return _read(self.archive)

    def unpack_layers(self) -> None:
        self.replaced.append("XNNPACK's packed layers")
        with _refusing(self.archive):
            if layers := unpack_layers(self.records):
                self.notes.append(
                    f"{layers} of XNNPACK's packed layers became ordinary ones with new names; "
                    "optimize_for_mobile had folded any batch norm into them"
                )

    def retype_quantized_layers(self) -> None:
        self.replaced.append("quantized layers from before torch 1.6")
        with _refusing(self.archive):
            retype_packed_weights(self.records)
        self.notes.append("its quantized layers predate torch 1.6, and may round differently")

    def replace_calls(self, operators: list[str]) -> None:
        calls = [STRICTER_OPERATORS.get(name, name) for name in operators]
        self.replaced += calls
        with _refusing(self.archive):
            replace_old_calls(self.records, operators)
        self.notes.append(f"rewritten to mean what it did in an older torch: {', '.join(calls)}")
        if {"eig", "symeig"} & set(operators):
            self.notes.append("an eigenvector may have the other sign than it had in that torch")

    def load(self, device: object) -> Module:
        archive = self.archive
        if self.replaced:
            archive = archive_in_memory(archive.name, zip_of(self.records))
        module: Module = archive.load(device)
        return module


def revive(archive: OpenArchive, device: object = None) -> Revival:
    """Raises BadArchive if the archive does not load even after rewriting."""
    code = without_strings(text_of(_read(archive, only_code=True)))
    rewriter, original = _Rewriter(archive), _try_loading(archive, device)
    # A module of a package also has the constants of those that were saved before it.
    if PACKED.search(code) or CONTEXTS_RECORD in records_of(archive.zip):
        rewriter.unpack_layers()
    if original is None and DECLARATION in code:
        rewriter.retype_quantized_layers()
    if removed := set(calls_of(REMOVED_OPERATORS).findall(code)):
        rewriter.replace_calls(sorted(removed))
    module = rewriter.load(device) if rewriter.replaced or original is None else original
    # Whether these calls are old depends on their arguments, which only the loaded graphs show.
    if calls_of(STRICTER_OPERATORS).search(code) and (stricter := old_arguments(module)):
        rewriter.replace_calls(sorted(stricter))
        module = rewriter.load(device)
    return Revival(module, original, rewriter.replaced, rewriter.notes)


def revive_file(path: Path | IO[bytes], device: object = None) -> Revival:
    with open_archive(path) as archive:
        return revive(archive, device)


def revive_module(module: Module) -> Revival:
    """Like `revive`, for a loaded module, which is not changed. A rewrite copies its tensors."""
    operators = {f"aten::{name}" for name in REMOVED_OPERATORS}
    graphs = (module.method(name).inlined_graph for name in module.methods)
    kinds = {node.kind for graph in graphs for node in graph.all_nodes}
    is_old = kinds & operators or any(kind.startswith("prepacked::") for kind in kinds)
    may_be_old = any(f"aten::{name}" in kinds for name in STRICTER_OPERATORS)
    if not is_old and not (may_be_old and old_arguments(module)):
        return Revival(module, module, [], [])
    return revive(archive_in_memory("the module", module.save_to_buffer()))
