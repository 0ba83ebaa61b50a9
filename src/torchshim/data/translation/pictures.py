"""Collects image transforms into the single C++ pass of `csrc/data/images.cpp`."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim._common.torch_internals import torch_wrapper
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import ffi, lib, take
from torchshim.data.dataset_snapshot import DatasetSnapshot
from torchshim.data.program import Source
from torchshim.data.refusal import NotNative
from torchshim.data.translation.nodes import DRAWS, Node, Take, as_tensor
from torchshim.data.translation.values import Varying, dtype_of, shape_of
from torchshim.data.views import address_of, strides_of, view_of
from torchshim.tensor import Values

DOWN, ACROSS = 0, 1
_MIN_PIXELS = 256  # per row, from which a lookup table is faster than arithmetic


class Step(NamedTuple):
    """As in images.cpp."""

    kind: int
    size: int
    amount: int
    draw: int = -1


class Formula(NamedTuple):
    """A guessed formula for a channel's lookup table. C++ uses it only if all 256 values agree."""

    scale: float = 1.0
    mean: float = 0.0
    deviation: float = 1.0

    def after(self, apply: object, number: float) -> Formula | None:
        if apply in (operator.sub, operator.add):
            return self._replace(mean=number if apply is operator.sub else -number)
        if apply is operator.mul:
            return self._replace(scale=float(np.float32(number)))
        if apply is not operator.truediv or not number:
            return None
        return Formula(1 / number) if self == Formula() else self._replace(deviation=number)


@dataclasses.dataclass(eq=False)
class Picture(Node):
    source: Node  # whose rows have the axes (channel, down, across)
    source_shape: tuple[int, ...]
    shape: tuple[int, ...]
    # A lookup table for each channel: the result for each of the 256 bytes, then the padding value.
    # It is shaped as a one-column image, so that real transforms can be applied to it. If the
    # source is not uint8, it has only the padding value.
    table: torch.Tensor
    formulas: tuple[Formula | None, ...]
    steps: tuple[tuple[Step, ...], tuple[Step, ...]] = (), ()
    is_padded: bool = False
    row_shape: tuple[int, ...] | None = None  # if it is not `shape`

    @property
    def has_table(self) -> bool:
        return self.table.shape[1] > 1

    def then(self, axis: int, step: Step, length: int) -> Picture:
        steps, shape = list(self.steps), list(self.shape)
        steps[axis], shape[1 + axis] = (*steps[axis], step), length
        return dataclasses.replace(self, steps=(steps[0], steps[1]), shape=tuple(shape))

    def with_table(self, table: torch.Tensor, *steps: tuple[object, Any]) -> Picture:
        """Replaces the table. `steps` are the (operator, constant) pairs that made the new one."""
        formulas = list(self.formulas)
        for apply, numbers in steps:
            numbers = np.broadcast_to(np.ravel(np.asarray(numbers, float)), len(formulas)).tolist()
            formulas = [f and f.after(apply, n) for f, n in zip(formulas, numbers, strict=True)]
        return dataclasses.replace(self, table=table, formulas=tuple(formulas))

    def step(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        source, is_random = self.source, any(s.draw >= 0 for axis in self.steps for s in axis)
        draws = DRAWS if is_random else None
        if isinstance(source, Take) and source.dtype is None:
            return _PictureSource(self, source.column), (source.index, draws)
        return _PictureSource(self, None), (as_tensor(source), draws)


def new_picture(source: Node, shape: tuple[int, ...], dtype: torch.dtype) -> Picture:
    if len(shape) != 3 or not math.prod(shape) or dtype.itemsize > 8:
        raise NotNative("it transforms something other than one image", "Give it three axes.")
    entries = torch.arange(257 if dtype == torch.uint8 else 1).to(dtype)
    table = entries.view(1, -1, 1).repeat(shape[0], 1, 1)
    return Picture(source, shape, shape, table, (Formula(),) * shape[0])


def picture_of(node: Node, shape: tuple[int, ...], dtype: torch.dtype) -> Picture:
    """The node itself if it is a `Picture` that can take more steps, or else a new one over it."""
    if isinstance(node, Picture) and node.row_shape is None:
        return node
    if isinstance(node, Take) and node.dtype and dtype_of(node.column) == torch.uint8:
        picture = new_picture(dataclasses.replace(node, dtype=None), shape, torch.uint8)
        return picture.with_table(picture.table.to(node.dtype))
    return new_picture(node, shape, dtype)


def _of_bytes(value: Varying) -> Picture | None:
    node, shape, dtype = value.node, shape_of(value.example), dtype_of(value.example)
    if isinstance(node, Picture):
        return node if node.has_table else None
    size = math.prod(shape)
    if not (
        isinstance(node, Take) and dtype_of(node.column) == torch.uint8 and size >= _MIN_PIXELS
    ):
        return None
    if len(shape) == 3 and shape[0] <= 4:
        return picture_of(node, shape, dtype)
    strides = strides_of(node.column)
    if any(strides[1 + i] != math.prod(shape[i + 1 :]) for i, n in enumerate(shape) if n > 1):
        return None
    flat = view_of(node.column, (len(node.column), 1, 1, size), (strides[0], size, size, 1))
    picture = picture_of(dataclasses.replace(node, column=flat), (1, 1, size), dtype)
    return dataclasses.replace(picture, row_shape=shape)


def in_table(apply: Callable[[Any, Any], Any], left: Any, right: Any, result: Any) -> Node | None:
    """Applies arithmetic with per-channel constants to a uint8 image's lookup table, or None."""
    value, constant = (left, right) if isinstance(left, Varying) else (right, left)
    if isinstance(constant, Varying) or shape_of(result) != shape_of(value.example):
        return None
    if not dtype_of(result).is_floating_point or (picture := _of_bytes(value)) is None:
        return None
    sizes = shape_of(constant)
    is_for_channels = sizes == (picture.shape[0], 1, 1) and picture.row_shape is None
    if len(sizes) > 3 or (math.prod(sizes) > 1 and not is_for_channels):
        return None
    table = picture.table if isinstance(result, torch.Tensor) else picture.table.numpy()
    table = torch.as_tensor(apply(table, constant) if value is left else apply(constant, table))
    numbers = constant.tolist() if isinstance(constant, torch.Tensor) else constant
    return picture.with_table(table, (apply, numbers))


class ImagePass(Handle, struct="ts_images"):
    """The C++ image pass, for batches of up to `capacity` rows with the strides of `images`."""

    _ptr: _ffi.ts_images

    def __init__(self, picture: Picture, images: Any, capacity: int) -> None:
        table, strides = picture.table.contiguous(), strides_of(images)
        formulas = picture.formulas if table.dtype == torch.float32 else [None] * len(table)
        channels = [
            (
                number * strides[1],
                address_of(entries[-1]),
                address_of(entries) if picture.has_table else None,
                formula if picture.has_table else None,
            )
            for number, (entries, formula) in enumerate(zip(table, formulas, strict=True))
        ]
        axes = zip(picture.shape[1:], strides[2:], picture.steps, strict=True)
        self._own(lib.ts_images_new(Values((table.dtype, *axes, channels, capacity))))
        self.capacity = capacity


class _PictureSource(Source):
    """Runs the image pass on indices into `column`, or on a batch of images if that is None."""

    def __init__(self, picture: Picture, column: Any) -> None:
        self._picture, self._column = picture, column
        self._place = None if column is None else (address_of(column), strides_of(column)[0])
        self._pass: ImagePass | None = None

    def __call__(self, *arguments: Any) -> Any:
        (given, draws), images, place = arguments, self._column, self._place
        if place is None:
            images, given = given.contiguous(), np.arange(len(given))
            place = address_of(images), math.prod(images.shape[1:]) * images.itemsize
        if (native := self._pass) is None or not native.capacity // 4 < len(
            given
        ) <= native.capacity:
            capacity = 1 << (len(given) - 1).bit_length()
            native = self._pass = ImagePass(self._picture, images, capacity)
        words = (ffi.NULL, 0) if draws is None else (ffi.from_buffer(draws), draws.shape[1])
        reply = lib.ts_images_read(
            native._ptr, *place, images.shape[0], given.tobytes(), len(given), *words
        )
        batch, shape = take(reply, torch_wrapper()), self._picture.row_shape
        return batch if shape is None else batch.resize_(len(given), *shape)

    def copied(self, snapshot: DatasetSnapshot) -> _PictureSource:
        column = self._column
        return _PictureSource(self._picture, None if column is None else snapshot.array(column))
