"""A loader's samplers, which wrap one another."""

from __future__ import annotations

from typing import Any

_INNER_SAMPLERS = "sampler", "_sampler", "batch_sampler", "_batch_sampler"


def attributes_of(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def samplers_in(outermost: object) -> list[Any]:
    found = [outermost]
    for sampler in found:
        attributes = attributes_of(sampler)
        inner = [attributes.get(name) for name in _INNER_SAMPLERS]
        inner.append(attributes_of(attributes.get("dataset")).get("_sampler"))  # as Lightning wraps
        for other in inner:
            if other is not None and all(other is not known for known in found):
                found.append(other)
    return found
