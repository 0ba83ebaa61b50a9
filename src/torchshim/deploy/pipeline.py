"""Takes a source through the writer of one format, and puts the checked files in their place."""

from __future__ import annotations

import contextlib
import logging
import pathlib
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from torchshim._common.atomic_files import replacing
from torchshim.deploy import compiled_pt2, plain_pt2
from torchshim.deploy.formats import Format
from torchshim.deploy.free_axes import FreeAxes
from torchshim.deploy.job import Job
from torchshim.deploy.sources import Source
from torchshim.deploy.torchscript import write_torchscript
from torchshim.migrate.export.internals.torch_symbols import pooling_any_size
from torchshim.tracing.arguments import Arguments


class Written(NamedTuple):
    """`example` is None if nothing was called. `matched` and `usage` are those of the `Job`."""

    files: list[pathlib.Path]
    example: Arguments | None
    matched: dict[str, list[int]]
    notes: list[str]
    usage: list[str]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Torch's exporters log and warn about much that is no fault, and about errors they raise."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _write(job: Job, kind: Format) -> None:
    with pooling_any_size():
        if kind is Format.ONNX:
            from torchshim.deploy import onnx_model

            onnx_model.write(job)
        else:
            (compiled_pt2 if kind is Format.COMPILED else plain_pt2).write(job)


def _publish(job: Job) -> list[pathlib.Path]:
    """No file takes its place until all are written."""
    others = sorted(set(job.path.parent.iterdir()) - {job.path})
    places = {job.path: job.destination} | {x: job.destination.parent / x.name for x in others}
    with contextlib.ExitStack() as stack:
        for path, place in places.items():
            with open(path, "rb") as file:
                shutil.copyfileobj(file, written := stack.enter_context(replacing(place)))
            written.flush()
    return list(places.values())


def write_checked(
    source: Source,
    out: pathlib.Path,
    kind: Format,
    example: Arguments | None,
    method: str,
    dynamic_shapes: Any,
    report: Callable[[str], None] = lambda stage: None,
) -> Written:
    notes = list(source.notes)
    if source.model.training:
        notes.append(
            "the model is in training mode, and so is the file; --eval or eval() changes that"
        )
    if kind is Format.TORCHSCRIPT:
        notes += write_torchscript(source.opened, out, example, method)
        return Written([out], example, {}, notes, [])

    stated = (example or Arguments((), {})).fresh()
    if kind is Format.COMPILED:
        stated = stated.map_arrays(torch.Tensor.contiguous)
    axes = FreeAxes(source.signature(method), stated, dynamic_shapes)
    with tempfile.TemporaryDirectory(prefix="torchshim-") as scratch:
        path = pathlib.Path(scratch, out.stem + out.suffix.lower())
        _write(job := Job(source, method, axes, path, out, report), kind)
        files = _publish(job)
    for axis, sizes in job.matched.items():
        if len(sizes) == 1:
            notes.append(f"{axis} is free, but no size other than {sizes[0]} could be checked")
    return Written(files, stated, job.matched, notes + job.notes, job.usage)
