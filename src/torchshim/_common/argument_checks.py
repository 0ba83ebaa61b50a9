"""Checks on scalar arguments, made before they reach C."""

from __future__ import annotations

import numbers
import operator
import sys
from typing import Any, TypeVar

T = TypeVar("T")

INT64_MAX = 2**63 - 1
MAX_NESTING = 200


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def instance(name: str, value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise wrong_type(name, f"a {expected.__name__}", value)
    return value


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, "an integer", value)
    return operator.index(value)


def require_real(name: str, value: object, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, expected, value)


def integer(
    name: str, value: Any, low: int = 0, high: int = INT64_MAX, error: type[Exception] = ValueError
) -> int:
    number = whole_number(name, value)
    if number < low:
        raise error(f"{name} must be at least {low:,}, not {number:,}")
    if number > high:
        raise error(f"{name} must be at most {high:,}, not {number:,}")
    return number


def sequence_index(value: Any, length: int, items: str) -> int:
    """An index that may count from the end."""
    index = whole_number("the index", value)
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for {length} {items}")
    return index


def is_from(module: str, class_name: str, value: object) -> bool:
    """Whether `value` is a `<module>.<class_name>`. Never imports the module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def overrides(value: object, base: type, *names: str) -> bool:
    return any(getattr(type(value), name, None) is not getattr(base, name, None) for name in names)


def flag(name: str, value: Any) -> bool:
    """Accepts only True, False, 1 and 0, because a string such as "false" would count as true."""
    if (isinstance(value, int) or is_from("numpy", "bool_", value)) and value in (0, 1):
        return bool(value)
    raise wrong_type(name, "a bool", value)


def utf8(name: str, value: object) -> tuple[bytes, int]:
    """A string as the pointer and length that the shim takes."""
    data = instance(name, value, str).encode("utf-8", "surrogateescape")
    return data, len(data)
