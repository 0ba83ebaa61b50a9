"""The user's function of a whole batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim._checks import wrong_type

Transform = Callable[[Any], Any]


def checked_transform(transform: Transform | None) -> Transform | None:
    if transform is not None and not callable(transform):
        raise wrong_type("transform", "callable", transform)
    return transform


def transformed(batch: Any, transform: Transform) -> Any:
    try:
        return transform(batch)
    except StopIteration as error:
        # As itself, it would end the user's loop in silence.
        raise RuntimeError("the transform raised StopIteration") from error
