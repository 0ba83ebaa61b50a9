"""Translates `default_collate` and two Hugging Face collators."""

from __future__ import annotations

import collections
import dataclasses
import sys
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from torchshim._common.numpy_arrays import Array
from torchshim.data.layout import Record, Structure
from torchshim.data.refusal import NotNative, line_of, name_of
from torchshim.data.torch_internals import collate_functions
from torchshim.data.translation import casts
from torchshim.data.translation.items import MAX_UNROLLED, Item, part_of_numbers
from torchshim.data.translation.library_code import require_stock
from torchshim.data.translation.nodes import ROWS, Node, as_tensor, by_numpy, repeated
from torchshim.data.translation.objects import is_named_tuple
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying, dtype_of, shape_of


def _of_transformers(name: str) -> Any:
    return getattr(sys.modules.get("transformers.data.data_collator"), name, None)


def _pads(collate_fn: Any) -> bool:
    return type(collate_fn) is _of_transformers("DataCollatorWithPadding")


def _stacks(collate_fn: Any) -> bool:
    is_function = collate_fn is _of_transformers("default_data_collator")
    return is_function or type(collate_fn) is _of_transformers("DefaultDataCollator")


def require_known(collate_fn: Any) -> None:
    if not (collate_fn is default_collate or _pads(collate_fn) or _stacks(collate_fn)):
        raise NotNative(
            f"its collate_fn, {name_of(collate_fn)}, works on a list of rows",
            "Drop it, and do its work on the stacked batch in the loader's transform.",
            line_of(collate_fn),
        )


@dataclasses.dataclass
class Fields:
    """The values of a batch, in the order in which its structure numbers them."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    examples: list[Any] = dataclasses.field(default_factory=list)

    def add(self, node: Node, example: Any) -> int:
        self.nodes.append(node)
        self.examples.append(example)
        return len(self.nodes) - 1


@dataclasses.dataclass(frozen=True)
class _Unpacking:
    cls: type

    def __call__(self, fields: list[Any]) -> Any:
        return self.cls(*fields)


def _collated(objects: list[Any], container: type) -> Any:
    return default_collate(container(objects))


def _same_text(text: Any, container: type, rows: Array) -> Any:
    return container([text] * len(rows))


def _unpacked(trace: Trace, value: Varying) -> Any:
    """Splits a row's short list, tuple or dict into its items, which C code can read."""
    example = value.example
    if type(example) not in (list, tuple, dict) or not 0 < len(example) <= MAX_UNROLLED:
        return value
    if not isinstance(value, Item):
        return trace.own([part_of_numbers(value, i) for i in range(len(example))])
    if type(example) is dict:
        return trace.own({key: value.child(key) for key in value.inspect()})
    return trace.own([value.child(i) for i in range(len(example))])


def _by_default(trace: Trace, value: Any, fields: Fields, container: type = list) -> Structure:
    """Translates `default_collate`. It returns this depth's strings in a `container`."""
    value = _unpacked(trace, value) if isinstance(value, Varying) else value
    if isinstance(value, Varying):
        example = value.example
        is_numbers = isinstance(example, (int, float, np.ndarray, np.number, np.bool_))
        if isinstance(value, Item) and not is_numbers:
            if not (
                torch.is_tensor(example)
                or type(example) in (str, np.str_, bytes, list, tuple, dict)
            ):
                raise NotNative(f"it returns a {name_of(example)}", "Return tensors or numbers.")
            return fields.add(by_numpy(_collated, value.objects(), container), example)
        if not (is_numbers or torch.is_tensor(example)):
            raise NotNative(f"it returns a {name_of(example)}", "Make a tensor of it.")
        return fields.add(as_tensor(value.node), example)
    if type(value) in (dict, collections.OrderedDict):
        items = trace.members(value).items()
        structure: Structure = {key: _by_default(trace, each, fields) for key, each in items}
        return structure if type(value) is dict else Record(collections.OrderedDict, structure)
    if type(value) in (list, tuple) or is_named_tuple(type(value)):
        structure = [_by_default(trace, each, fields, tuple) for each in trace.members(value)]
        return (
            structure
            if type(value) in (list, tuple)
            else Record(_Unpacking(type(value)), structure)
        )
    if type(value) in (str, bytes):
        return fields.add(by_numpy(_same_text, value, container, ROWS), value)
    constant = trace.constant(value)
    return fields.add(repeated(default_collate([constant])[0]), constant)


def _as_listed(value: Varying) -> Node:
    """Converts to the dtype that `torch.tensor` gives for Python numbers."""
    dtype = dtype_of(value.example)
    wanted = torch.get_default_dtype() if dtype.is_floating_point else torch.int64
    return as_tensor(casts.cast(value.node, dtype, dtype if dtype == torch.bool else wanted))


def _zeros_like(example: Any) -> torch.Tensor:
    return torch.zeros(shape_of(example), dtype=dtype_of(example))


def _stacked(row: dict[Any, Any], fields: Fields) -> Structure:
    """As `default_data_collator`, which leaves text out and renames the labels."""
    if "label_ids" in row:
        raise NotNative("the rows have `label_ids`", "Name the column `labels`.")
    structure: dict[Any, Structure] = {}
    for key in sorted(row, key=lambda key: key != "label"):
        example = (value := row[key]).inspect() if isinstance(row[key], Varying) else None
        if type(example) is str:
            continue
        if example is None or isinstance(example, np.generic):
            raise NotNative(f"the field {key!r} is a constant or NumPy's", "Make a tensor of it.")
        if key == "label":
            if shape_of(example):
                raise NotNative("`label` has several numbers", "Name the column `labels`.")
            dtype = dtype_of(example)
            wanted = torch.float32 if dtype.is_floating_point else torch.int64
            node = as_tensor(casts.cast(value.node, dtype, wanted))
        else:
            is_array = isinstance(example, (torch.Tensor, np.ndarray))
            node = as_tensor(value.node) if is_array else _as_listed(value)
        structure["labels" if key == "label" else key] = fields.add(node, _zeros_like(example))
    return structure


@dataclasses.dataclass(frozen=True)
class _Padding:
    """Pads fields that are lists of arrays, as `DataCollatorWithPadding` does."""

    cls: type
    fills: tuple[tuple[str, int], ...]  # the tokens' field comes first
    is_left: bool
    length: int | None
    multiple: int
    adds_mask: bool

    def __call__(self, fields: dict[str, Any]) -> Any:
        lengths = list(map(len, fields[self.fills[0][0]]))
        width = -(-(self.length or max(lengths)) // self.multiple) * self.multiple
        if not 0 < min(lengths) <= max(lengths) <= width:
            raise ValueError("a row is empty or too long")
        places = np.arange(width, dtype=np.int32)[:: -1 if self.is_left else 1]
        is_real = places < np.array(lengths, np.int32)[:, None]
        for name, fill in self.fills:
            if list(map(len, fields[name])) != lengths:
                raise ValueError(f"{name} is not as long as the tokens")
            padded = np.full(is_real.shape, fill, np.int64)
            padded[is_real] = np.concatenate(fields[name], dtype=np.int64)
            fields[name] = torch.from_numpy(padded)
        if self.adds_mask:
            fields["attention_mask"] = torch.from_numpy(is_real.astype(np.int64))
        for name in ("label", "label_ids"):
            if name in fields:
                fields["labels"] = fields.pop(name)
        return self.cls(fields)


def _padded(trace: Trace, collator: Any, row: dict[Any, Any], fields: Fields) -> Structure:
    guards = trace.guards
    tokenizer = guards.attribute(collator, "tokenizer")
    require_stock(guards, tokenizer, "transformers", "pad", "_pad")
    base = sys.modules["transformers.tokenization_utils_base"]
    if any(
        getattr(type(tokenizer), n) is not getattr(base.PreTrainedTokenizerBase, n)
        for n in ("pad", "_pad")
    ):
        raise NotNative(f"{name_of(tokenizer)} pads in its own way", "Pad the rows with `map`.")
    padding, length = (
        guards.attribute(collator, "padding"),
        guards.attribute(collator, "max_length"),
    )
    if not (padding is True or padding == "longest" or (padding == "max_length" and length)):
        raise NotNative("the collator has no length to pad to", "Give it `padding=True`.")
    names = trace.constant(guards.attribute(tokenizer, "model_input_names"))
    fills = {
        names[0]: guards.equal(getattr, tokenizer, "pad_token_id"),
        "token_type_ids": guards.equal(getattr, tokenizer, "pad_token_type_id"),
        "special_tokens_mask": 1,
    } | ({"attention_mask": 0} if "attention_mask" in names else {})
    structure: dict[Any, Structure] = {}
    for key, value in row.items():
        if not isinstance(value, Varying) or isinstance(value.example, (str, np.generic)):
            raise NotNative(f"the field {key!r} is a constant, text or NumPy's", "Leave it out.")
        if key not in fills:
            structure[key] = fields.add(_as_listed(value), _zeros_like(value.example))
        elif (lists := value.lists()) is not None:
            structure[key] = fields.add(lists, None)
        else:
            raise NotNative(
                f"the field {key!r} is computed, and only a stored list of integers can be padded",
                "Compute it for all rows in __init__, or with `map`.",
            )
    make = _Padding(
        base.BatchEncoding,
        tuple((key, fill) for key, fill in fills.items() if key in row or key == names[0]),
        guards.equal(getattr, tokenizer, "padding_side") == "left",
        length if padding == "max_length" else None,
        guards.attribute(collator, "pad_to_multiple_of") or 1,
        "attention_mask" in names and "attention_mask" not in row,
    )
    return Record(make, structure)


def collate(trace: Trace, collate_fn: Any, row: Any) -> tuple[Structure, Fields]:
    fields = Fields()
    if collate_fn is default_collate:
        functions, known = collate_functions(), collate_functions().copy()
        trace.guards.at_each_pass.append(lambda: functions == known)
        if any(each.__module__ != default_collate.__module__ for each in functions.values()):
            raise NotNative("default_collate_fn_map has been changed", "Use a transform.")
        return _by_default(trace, row, fields), fields
    if not isinstance(collate_fn, type(collate)):
        require_stock(trace.guards, collate_fn, "transformers", "__call__")
        if trace.guards.equal(getattr, collate_fn, "return_tensors") != "pt":
            raise NotNative("the collator does not make tensors", "Give it `return_tensors='pt'`.")
    row = _unpacked(trace, row) if isinstance(row, Varying) else row
    if type(row) is not dict:
        raise NotNative(f"{name_of(collate_fn)} gets rows that are not dicts", "Return a dict.")
    if _pads(collate_fn):
        return _padded(trace, collate_fn, trace.members(row), fields), fields
    return _stacked(trace.members(row), fields), fields
