"""Restores the sharing of a list, dict or object that several attributes hold.

Compiling a module copies such a value once for each place that holds it.
"""

from __future__ import annotations

import enum
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class _Place(NamedTuple):
    """Where a value is held. `text` is the TorchScript expression that reads it.

    For an item of a tuple, `whole` is the place of that tuple.
    """

    text: str
    whole: _Place | None = None
    position: int = 0
    length: int = 0

    @property
    def value(self) -> str:
        return f"torch._unwrap_optional({self.text})"

    def assignment(self, value: str) -> str:
        if self.whole is None:
            return f"{self.text} = {value}"
        items = [f"{self.whole.value}[{index}]" for index in range(self.length)]
        items[self.position] = value
        return self.whole.assignment(f"({', '.join(items)},)")


def _is_object(value: object) -> bool:
    is_special = isinstance(value, (torch.Tensor, torch.nn.Module, enum.Enum)) or callable(value)
    return hasattr(value, "__dict__") and not is_special


def _assignments(value: Any, place: _Place, first: dict[int, _Place]) -> Iterator[str]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            inner = _Place(f"{place.value}[{index}]", place, index, len(value))
            yield from _assignments(item, inner, first)
    elif isinstance(value, (list, dict)) or _is_object(value):
        if (known := first.setdefault(id(value), place)) is not place:
            yield place.assignment(known.value)
        elif isinstance(value, (list, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _assignments(item, _Place(f"{place.value}[{key!r}]"), first)
        else:
            for name, item in vars(value).items():
                yield from _assignments(item, _Place(f"{place.value}.{name}"), first)


def restore_aliases(model: torch.nn.Module, compiled: Any) -> None:
    """Runs a generated script, since only TorchScript can store one container in two places."""
    lines, first = list[str](), dict[int, _Place]()
    twins = dict(compiled.named_modules())
    for path, layer in model.named_modules():
        # Torch's own layers never change their lists, and a constant is not an attribute.
        if path in twins and not type(layer).__module__.startswith("torch."):
            owner = "self.model"
            for step in filter(None, path.split(".")):
                owner = f"getattr({owner}, {step!r})"
            for name in sorted(twins[path]._concrete_type.get_attributes().keys() & vars(layer)):
                lines += _assignments(vars(layer)[name], _Place(f"{owner}.{name}"), first)
    if lines:
        holder = type("Holder", (torch.nn.Module,), {})()
        holder.model = compiled
        script = importlib.import_module("torch.jit._script").script(holder)
        text = "def join(self):\n" + "".join(f"    {line}\n" for line in lines)
        script._c._define(script._concrete_type, text, {"torch": torch.ops.aten}.get)
        script.join()
