"""The translator's entry point: turns a dataset that has code of its own into a `Layout`."""

from __future__ import annotations

import contextvars
import math
from typing import Any

import numpy as np
import torch
from torch.utils import data

from torchshim._common.argument_checks import is_from
from torchshim.data.guards import Guards
from torchshim.data.layout import Layout, kind_of
from torchshim.data.refusal import Line, NotNative, line_of, name_of
from torchshim.data.torch_internals import mode_counters
from torchshim.data.translation import casts, collators
from torchshim.data.translation.compiler import compile_fields, compile_proof
from torchshim.data.translation.interpreter import Interpreter
from torchshim.data.translation.nodes import ROWS, current_line, fallible
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.trial import try_out
from torchshim.data.translation.values import Affine, Varying, dtype_of, shape_of


def _require_plain_reading(dataset: Any, guards: Guards) -> None:
    cls = name_of(dataset)
    if isinstance(dataset, data.IterableDataset):
        advice = "If its rows fit in memory or in a memmap, give it __getitem__ and __len__."
        raise NotNative(f"{cls} is an IterableDataset", advice, line_of(type(dataset).__iter__))
    if type(dataset) in (list, tuple, range, dict):
        advice = "Stack each field into one array, and give the loader a TensorDataset of those."
        raise NotNative(f"the dataset is a {cls} of separate rows", advice)
    if is_from("datasets", "Dataset", dataset) and type(dataset).__module__.startswith("datasets."):
        return
    if reads_many := guards.same(getattr, dataset, "__getitems__", None):
        cause = f"{cls} reads its own batches, in __getitems__"
        raise NotNative(cause, "Define only __getitem__.", line_of(reads_many))


def _row_number(trace: Trace, index: Any) -> Varying:
    row = Varying(index, casts.cast(ROWS, torch.int64, dtype_of(index), True))
    row.affine, row.bounds = Affine(1, 0), (0, trace.rows - 1)
    if trace.rows - 1 > torch.iinfo(dtype_of(index)).max:
        raise NotNative(f"its indices are {dtype_of(index)} values", "Use int64 indices.")
    return row


def _bytes_of(example: Any) -> int:
    return math.prod(shape_of(example)) * int(getattr(example, "itemsize", 8))


def _translate(dataset: Any, guards: Guards, index: Any, collate_fn: Any, is_tried: bool) -> Layout:
    _require_plain_reading(dataset, guards)
    guards.same(torch.get_default_dtype)
    if any([guards.same(count) for count in mode_counters()]):  # noqa: C419
        cause = "a mode, such as a default device, takes over torch's calls"
        raise NotNative(cause, "Leave the mode before you load data.")
    fallible.set([])
    interpreter = Interpreter(trace := Trace(guards))
    try:
        layout, lines = _layout_of(dataset, interpreter, index, collate_fn)
    finally:
        # These refer to each other, and would keep the dataset's memory until a full collection.
        for each in (interpreter.calls, interpreter, trace):
            vars(each).clear()
    if is_tried:
        try_out(layout, lines, dataset, index, collate_fn)
    return layout


def _layout_of(
    dataset: Any, interpreter: Interpreter, index: Any, collate_fn: Any
) -> tuple[Layout, list[Line | None]]:
    trace = interpreter.trace
    trace.rows = interpreter.calls.length(dataset)
    if trace.rows < 1:
        raise NotNative(f"{name_of(dataset)} has no rows", "Leave it out.")
    row = interpreter.calls.subscript(dataset, _row_number(trace, index))
    current_line.set(interpreter.last_return)
    structure, fields = collators.collate(trace, collate_fn, row)
    for finish in trace.before_compiling:
        finish()
    columns, program, lines = compile_fields(trace, fields.nodes)
    kinds, row_bytes = tuple(map(kind_of, fields.examples)), sum(map(_bytes_of, fields.examples))
    layout = Layout(structure, columns, trace.rows, (), (), program, kinds, (), row_bytes)
    if (proof := compile_proof()).program is not None:
        proved = layout._replace(structure=[], columns=proof.columns, program=proof.program)
        layout = layout._replace(proofs=(proved,))
    return layout, lines


def _explaining(*arguments: Any) -> Layout:
    try:
        with np.errstate(all="ignore"):
            return _translate(*arguments)
    except NotNative as refusal:
        refusal.line = refusal.line or current_line.get()
        raise
    except Exception as error:  # if the dataset is at fault, reading it in Python raises this again
        cause = f"trying a row gave {name_of(error)}: {str(error).partition(chr(10))[0][:100]}"
        raise NotNative(cause, "Write that line in a plainer way.", current_line.get()) from None


def translate(dataset: Any, guards: Guards, index: Any, collate_fn: Any, is_tried: bool) -> Layout:
    """`index` is a zero of the type that the indices have. Raises `NotNative`."""
    handling = np.geterr()
    guards.at_each_pass.append(lambda: np.geterr() == handling)
    if not {"ignore", "warn"}.issuperset(handling.values()):
        raise NotNative("NumPy is set to act on floating-point errors", "Reset np.seterr.")
    return contextvars.copy_context().run(_explaining, dataset, guards, index, collate_fn, is_tried)
