"""Tries a translation on a few rows. That proves nothing, but it can show the translation wrong.

This catches a library release that behaves differently from what the translator assumes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchshim.data.indices import type_of_index, unpacked_rows, with_type
from torchshim.data.layout import Layout
from torchshim.data.layout_reader import LayoutReader
from torchshim.data.python_dataset import examples_of
from torchshim.data.refusal import Line, NotNative

_MAX_ROWS, _MAX_BYTES = 16, 256 << 10
_ROWS_COMPARED = 2
_SEED = 2  # with this seed one compared row is flipped and one is not, with or without a crop
_ALIKE = "Give all rows the same types and lengths, and keep every index inside the data."


def _are_same(ours: Any, theirs: Any) -> bool:
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        facts = [(t.dtype, t.shape, t.is_contiguous(), t.requires_grad) for t in (ours, theirs)]
        return facts[0] == facts[1] and torch.equal(
            *(t.flatten().view(torch.uint8) for t in (ours, theirs))
        )
    if isinstance(ours, Mapping):
        return list(ours) == list(theirs) and all(_are_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, (list, tuple)):
        return len(ours) == len(theirs) and all(map(_are_same, ours, theirs))
    return bool(ours == theirs)


def _blaming(function: Callable[..., Any], line: Line | None, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
        raise NotNative(
            f"for some rows, {str(error).partition(chr(10))[0]}", _ALIKE, line
        ) from None


def try_out(
    layout: Layout, lines: list[Line | None], dataset: Any, index: Any, collate_fn: Any
) -> None:
    """Raises `NotNative`. It leaves torch's generator as it was."""
    if (program := layout.program) is not None:
        steps = [
            (functools.partial(_blaming, function, line), slots)
            for (function, slots), line in zip(program.steps, lines, strict=True)
        ]
        layout = layout._replace(program=dataclasses.replace(program, steps=steps))
    reader, generator = LayoutReader(layout), torch.Generator().manual_seed(_SEED)
    count = min(max(_MAX_BYTES // max(layout.row_bytes, 1), _ROWS_COMPARED), _MAX_ROWS)
    rows = np.arange(count) * (layout.rows - 1) // (count - 1)
    compared = with_type(rows[-_ROWS_COMPARED:].tobytes(), type_of_index(index))
    ours, state = reader.batch(compared, generator, False), generator.get_state()
    if program is not None:
        reader.batch(rows.tobytes(), generator, False)
    draws = program is not None and program.draws > 0
    with torch.random.fork_rng(devices=[], enabled=draws):
        if draws:
            torch.default_generator.manual_seed(_SEED)
        theirs = collate_fn(examples_of(dataset, unpacked_rows(compared)))
        draws_alike = not draws or torch.equal(torch.get_rng_state(), state)
    if not (draws_alike and _are_same(ours, theirs)):
        cause = "the translation gives other rows than the code, as with a patched or newer library"
        raise NotNative(cause, "Store the rows in their final form, and only index them.")
