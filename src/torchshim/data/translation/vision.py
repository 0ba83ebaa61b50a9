"""PIL images, and the transforms of torchvision that the shim's image pass can stand in for.

A PIL image's batch has the axes of a tensor's: (row, channel, down, across).
"""

from __future__ import annotations

import dataclasses
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchshim._common.argument_checks import is_from
from torchshim._native.library import constants
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation import arithmetic, casts
from torchshim.data.translation.library_code import require_no_hooks, require_stock
from torchshim.data.translation.nodes import Node
from torchshim.data.translation.pictures import ACROSS, DOWN, Picture, Step, picture_of
from torchshim.data.translation.shapes import rearranged
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying, derived, dtype_of, shape_of

_CHANNELS = {"L": 1, "RGB": 3}
_PADDING = {
    "constant": constants.TS_PAD_CONSTANT,
    "edge": constants.TS_PAD_EDGE,
    "reflect": constants.TS_PAD_REFLECT,
    "symmetric": constants.TS_PAD_SYMMETRIC,
}
_METHODS = "__call__", "forward", "transform", "_transform", "make_params", "get_params"
_OTHERS = (
    "ToTensor, Normalize, RandomCrop, CenterCrop, Pad and the flips are native. Apply others to "
    "each batch in the loader's transform, or once in __init__."
)


def is_pil(value: Any) -> bool:
    return isinstance(value, Varying) and is_from("PIL.Image", "Image", value.example)


def _is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def _shape(image: Varying) -> tuple[int, ...]:
    if is_pil(image):
        return _CHANNELS[image.example.mode], image.example.height, image.example.width
    return shape_of(image.example)


def _picture(image: Varying) -> Picture:
    if isinstance(image.example, np.ndarray):
        raise NotNative("it gives an array to a transform for images", "Put ToTensor first.")
    dtype = torch.uint8 if is_pil(image) else dtype_of(image.example)
    return picture_of(image.node, _shape(image), dtype)


def _pixels(image: Varying) -> Varying:
    """A PIL image as an array with its channels first."""
    return Varying(np.zeros(_shape(image), np.uint8), image.node)


def _channels_first(array: Varying) -> Varying:
    moved: Varying = rearranged(lambda a: np.atleast_3d(a).transpose(2, 0, 1), array)
    return moved


def _as_pil(image: Any, pixels: Varying) -> Varying:
    result = Varying(image, pixels.node)
    is_plain = image.mode in _CHANNELS and dtype_of(pixels.example) == torch.uint8
    if not is_plain or _shape(result) != shape_of(pixels.example):
        raise NotNative("it makes an image that is not grey or RGB bytes", "Store uint8 pixels.")
    return result


def from_array(make: Callable[[Any], Any], array: Varying) -> Varying:
    return _as_pil(make(array.example), _channels_first(array))


def to_array(image: Varying) -> Varying:
    channels_last: Any = (
        (lambda a: a[0]) if _shape(image)[0] == 1 else lambda a: a.transpose(1, 2, 0)
    )
    return Varying(np.asarray(image.example), rearranged(channels_last, _pixels(image)).node)


def in_mode(image: Varying, mode: str) -> Varying:
    if mode not in (image.example.mode, "RGB"):
        raise NotNative(f"it converts an image to mode {mode}")
    shape = _CHANNELS[mode], *_shape(image)[1:]
    pixels = rearranged(lambda a: np.broadcast_to(a, shape), _pixels(image))
    return _as_pil(image.example.convert(mode), pixels)


def _to_pil(trace: Trace, transform: Any, image: Varying) -> Varying:
    if is_pil(image):
        return _as_pil(transform(image.example), _pixels(image))
    example, pixels = transform(image.example), image
    if torch.is_tensor(image.example):
        pixels = casts.converted(torch.Tensor.numpy, image)
        pixels = rearranged(lambda a: a[None] if a.ndim == 2 else a, pixels)
    else:
        pixels = _channels_first(image)
    if dtype_of(pixels.example).is_floating_point:
        scaled = arithmetic.binary(trace, operator.mul, pixels, 255)
        pixels = casts.converted(lambda a: a.astype(np.uint8), scaled)
    return _as_pil(example, pixels)


def _as_channels(image: Varying) -> Node:
    if isinstance(image.example, np.ndarray):
        return _channels_first(image).node
    is_flat = len(_shape(image)) == 2
    return (rearranged(operator.itemgetter(None), image) if is_flat else image).node


def _to_image(trace: Trace, transform: Any, image: Varying) -> Varying:
    example = transform(image.example)
    return image if example is image.example else derived(example, _as_channels(image), image)


def _to_tensor(trace: Trace, transform: Any, image: Varying) -> Varying:
    result = _to_image(trace, transform, image)
    if result is image or not (is_pil(image) or dtype_of(image.example) == torch.uint8):
        return result
    picture = picture_of(result.node, shape_of(result.example), torch.uint8)
    table = transform(picture.table.permute(1, 2, 0).numpy())
    return derived(result.example, picture.with_table(table, (operator.truediv, 255)))


def _to_dtype(trace: Trace, transform: Any, image: Varying) -> Varying:
    if is_pil(image) and transform(image.example) is image.example:
        return image
    example, source = transform(image.example), dtype_of(image.example)
    if source == torch.uint8 and example.dtype != source and example.ndim == 3:
        picture, is_scaled = _picture(image), getattr(transform, "scale", True)
        scaling = (operator.mul, 1 / 255) if _is_v2(transform) else (operator.truediv, 255)
        table = transform(picture.table)
        return derived(example, picture.with_table(table, *[scaling] * is_scaled))
    is_cast = source.is_floating_point and example.dtype.is_floating_point
    if not (is_cast or example.dtype == source or not getattr(transform, "scale", True)):
        raise NotNative(f"it scales {source} values to {example.dtype}", "Store uint8 pixels.")
    return casts.converted(transform, image)


def _normalize(trace: Trace, transform: Any, image: Varying) -> Varying:
    if transform.inplace:
        image.require_own()
    dtype, shape = dtype_of(image.example), shape_of(image.example)
    numbers = [torch.as_tensor(each, dtype=dtype) for each in (transform.mean, transform.std)]
    mean, deviation = (each.view(-1, 1, 1) if each.ndim == 1 else each for each in numbers)
    shifted = arithmetic.binary(trace, operator.sub, image, trace.fixed(mean.clone()))
    node = arithmetic.binary(trace, operator.truediv, shifted, trace.fixed(deviation.clone())).node
    if shape_of(example := transform(image.example)) != shape:
        raise NotNative("Normalize adds channels to an image", "Give it one mean for each.")
    if transform.inplace:
        image.overwrite(node)
    return derived(example, node, image)


def _padded(picture: Picture, sides: Any, transform: Any) -> Picture:
    """`sides` is (left, top, right, bottom)."""
    if not any(sides):
        return picture
    kind, (_, height, width) = _PADDING[transform.padding_mode], picture.shape
    is_constant = kind == constants.TS_PAD_CONSTANT
    if min(sides) < 0 or (not is_constant and max(sides) >= min(height, width)):
        raise NotNative("it pads by a negative amount, or mirrors more than the image", _OTHERS)
    if is_constant:
        if picture.is_padded:
            picture = picture_of(
                dataclasses.replace(picture, row_shape=picture.shape),
                picture.shape,
                picture.table.dtype,
            )
        fills = getattr(transform, "_fill", None) or {"others": transform.fill}
        fill = torch.tensor(fills["others"] or 0, dtype=torch.float64)
        table = picture.table.clone()
        table[:, -1, 0] = fill
        if len(fills) > 1 or not (table.is_floating_point() or (table[:, -1, 0] == fill).all()):
            raise NotNative("it pads with a value that the image cannot hold", _OTHERS)
        picture = dataclasses.replace(picture, table=table, is_padded=True)
    left, top, right, bottom = sides
    picture = picture.then(DOWN, Step(kind, height, -top), top + height + bottom)
    return picture.then(ACROSS, Step(kind, width, -left), left + width + right)


def _sides(padding: Any) -> tuple[int, ...]:
    numbers = tuple(map(operator.index, [padding] if np.ndim(padding) == 0 else padding))
    return numbers * (4 // len(numbers))


def _with_geometry(transform: Any, image: Varying, picture: Picture) -> Varying:
    with torch.random.fork_rng(devices=[], enabled=name_of(transform) == "RandomCrop"):
        result = derived(transform(image.example), picture, image)
    if _shape(result) != picture.shape:
        raise NotNative(f"{name_of(transform)} gives another size than expected", _OTHERS)
    return result


def _pad(trace: Trace, transform: Any, image: Varying) -> Varying:
    picture = _padded(_picture(image), _sides(transform.padding), transform)
    return _with_geometry(transform, image, picture)


def _random_crop(trace: Trace, transform: Any, image: Varying) -> Varying:
    sides, is_v2 = _sides(transform.padding or 0), _is_v2(transform)
    sides = operator.itemgetter(0, 2, 1, 3)(sides) if is_v2 else sides
    picture = _padded(_picture(image), sides, transform)
    spare = [have - want for have, want in zip(picture.shape[1:], transform.size, strict=True)]
    if min(spare) < 0:
        raise NotNative("RandomCrop is larger than the padded image", "Give it enough padding.")
    for axis in (DOWN, ACROSS):
        # Transforms v1 draws for both axes or neither.
        if spare[axis] or (any(spare) and not is_v2):
            size, draw = picture.shape[1 + axis], trace.draw()
            step = Step(constants.TS_RANDOM_CROP, size, spare[axis] + 1, draw)
            picture = picture.then(axis, step, size - spare[axis])
    return _with_geometry(transform, image, picture)


def _center_crop(trace: Trace, transform: Any, image: Varying) -> Varying:
    picture = _picture(image)
    for axis, length in zip((DOWN, ACROSS), transform.size, strict=True):
        if (size := picture.shape[1 + axis]) < length:
            raise NotNative("CenterCrop is larger than the image", "Pad the image first.")
        step = Step(constants.TS_PAD_EDGE, size, round((size - length) / 2))
        picture = picture.then(axis, step, length)
    return _with_geometry(transform, image, picture)


def _flip(trace: Trace, transform: Any, image: Varying) -> Varying:
    if torch.get_default_dtype() != torch.float32 or type(transform.p) not in (int, float):
        raise NotNative("a flip draws numbers other than float32", "Keep torch's default dtype.")
    picture, axis = _picture(image), ACROSS if "Horizontal" in name_of(transform) else DOWN
    threshold = math.ceil(min(max(float(np.float32(transform.p)), 0), 1) * 2**24)
    size = picture.shape[1 + axis]
    step = Step(constants.TS_RANDOM_FLIP, size, threshold, trace.draw())
    # An image that is not flipped is handed on as it is, so it may be the dataset's own.
    return Varying(image.example, picture.then(axis, step, size), image.memory)


def _resize(trace: Trace, transform: Any, image: Varying) -> Varying:
    if _shape(Varying(transform(image.example), None)) != _shape(image):
        raise NotNative("Resize changes the size of the images", _OTHERS)
    return image


_TRANSFORMS = {
    "ToTensor": _to_tensor,
    "PILToTensor": _to_image,
    "ToImage": _to_image,
    "ToPureTensor": _to_image,
    "ToPILImage": _to_pil,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
    "Pad": _pad,
    "RandomCrop": _random_crop,
    "CenterCrop": _center_crop,
    "RandomHorizontalFlip": _flip,
    "RandomVerticalFlip": _flip,
    "Resize": _resize,
}
_SETTINGS = (
    *("mean", "std", "inplace", "size", "padding", "pad_if_needed", "fill", "_fill"),
    *("padding_mode", "p", "dtype", "scale", "mode", "max_size"),
)


def is_transform_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    is_listed = getattr(module, cls.__name__, None) is cls
    return cls.__module__.startswith("torchvision.transforms.") and is_listed


def apply(trace: Trace, transform: Any, given: list[Any], call: Callable[..., Any]) -> Any:
    """`call(function, value)` translates any other callable."""
    name, guards = name_of(transform), trace.guards
    require_stock(guards, transform, "torchvision", *_METHODS)
    if isinstance(transform, torch.nn.Module):
        require_no_hooks(guards, transform)
    labels = [each.inspect() if isinstance(each, Varying) else each for each in given[1:]]
    steps = getattr(transform, "transforms", [transform])
    skips_labels = all(_is_v2(step) and name_of(step) in _TRANSFORMS for step in steps)
    if labels and _is_v2(transform) and skips_labels and {*map(type, labels)} <= {int, np.int64}:
        return trace.own((apply(trace, transform, given[:1], call), *given[1:]))
    if len(given) != 1:
        raise NotNative(f"it gives {name} several values", "Transform the image alone.")
    value = given[0]
    if name == "Compose":
        for each in trace.members(guards.attribute(transform, "transforms")):
            value = call(each, value)
        return value
    if name == "Lambda" and not _is_v2(transform):
        return call(guards.attribute(transform, "lambd"), value)
    if name not in _TRANSFORMS and name != "Lambda":
        raise NotNative(f"{name} is not one of the known transforms", _OTHERS)
    if not isinstance(value, Varying) or not (is_pil(value) or shape_of(value.example)):
        raise NotNative(f"it gives {name} something other than an image", "Give it the image.")
    if _is_v2(transform):
        tensors = sys.modules["torchvision.tv_tensors._torch_function_helpers"]
        if guards.attribute(tensors, "_TORCHFUNCTION_SUBCLASS"):
            raise NotNative("torchvision is set to return TVTensors", "Keep its default.")
    if name == "Lambda":
        is_taken = isinstance(value.inspect(), trace.constant(guards.attribute(transform, "types")))
        return call(guards.attribute(transform, "lambd"), value) if is_taken else value
    for setting in vars(transform).keys() & _SETTINGS:
        trace.constant(guards.attribute(transform, setting))
    return _TRANSFORMS[name](trace, transform, value)


def is_known(cls: type) -> bool:
    return cls.__name__ == "Compose" or cls.__name__ in _TRANSFORMS


def transform_for(trace: Trace, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
    """The transform that does what one of torchvision's functions does, or None."""
    functional = sys.modules.get("torchvision.transforms.functional")
    classes = {
        "to_tensor": "ToTensor",
        "normalize": "Normalize",
        "to_pil_image": "ToPILImage",
        "pil_to_tensor": "PILToTensor",
    }
    name = next((n for n in classes if getattr(functional, n, None) is function), None)
    if name is None:
        return None
    cls = getattr(sys.modules["torchvision.transforms"], classes[name])
    return cls(*trace.constant(trace.own(given[1:])), **trace.constant(trace.own(named)))
