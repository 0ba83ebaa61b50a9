"""Helpers that reproduce TorchScript's behaviour where Python's differs.

Each function that a generated file uses is copied into it, so these use nothing but each other,
builtins, `math` and `torch`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

Number = int | float | complex


def is_compiled() -> bool:
    """False here, and True once `torchshim export` has compiled this file to TorchScript."""
    return False


def wrap_int64(number: int) -> int:
    """Overflows as a 64-bit integer does."""
    return (number + 2**63) % 2**64 - 2**63


def divide(a: Number, b: Number) -> float:
    """`a / b`, but dividing by zero gives an infinity or NaN."""
    return a / b if b != 0 else a * math.copysign(math.inf, b)  # type: ignore


def floor_divide(a: float, b: float) -> float:
    """`a // b`, but for floats it is `floor(a / b)`, as in TorchScript."""
    if not isinstance(a, float) and not isinstance(b, float):
        return a // b
    quotient = divide(a, b)
    return quotient // 1 if abs(quotient) < math.inf else quotient


def modulo(a: float, b: float) -> float:
    """`a % b`, but floats round as in TorchScript, and `a % 0.0` is NaN."""
    if not isinstance(a, float) and not isinstance(b, float):
        return a % b
    if b == 0:
        return math.nan
    rest = abs(a) % abs(b)
    return (b + rest if a >= 0 else b - rest) % b


def power(base: float, exponent: float) -> float:
    """`base ** exponent` as a float: NaN if it is complex, infinite on overflow."""
    if base == 0 and exponent < 0:
        raise ZeroDivisionError("0.0 cannot be raised to a negative power")
    try:
        return math.pow(base, exponent)
    except ValueError:
        return math.nan
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 == 1 else math.inf


def square_root(number: Number) -> float:
    """`math.sqrt`, but a negative number gives NaN."""
    return math.sqrt(number) if number >= 0 else math.nan  # type: ignore


def logarithm(number: float, log: Any = math.log) -> float:
    """`math.log`, but zero gives minus infinity and a negative number NaN."""
    if number > 0:
        return float(log(number))
    return -math.inf if number == 0 else math.nan


def or_infinite(function: Any, number: float) -> float:
    """Calls a function of `math`, and gives an infinity where it overflows."""
    try:
        return float(function(number))
    except OverflowError:
        return math.copysign(math.inf, function(math.copysign(1, number)))


def or_nan(function: Any, *numbers: float) -> float:
    """Calls a function of `math`, and gives NaN outside its domain."""
    try:
        return float(function(*numbers))
    except ValueError:
        return math.nan


def smaller(a: float, b: float) -> float:
    """`min`, but it is a float if either number is."""
    return min(b, a) * 1.0 if isinstance(a + b, float) else min(a, b)


def larger(a: float, b: float) -> float:
    """`max`, but it is a float if either number is."""
    return max(b, a) * 1.0 if isinstance(a + b, float) else max(a, b)


def sum_in_order(numbers: list[float]) -> float:
    """`sum`, without the correction of rounding errors that newer Pythons make."""
    total = 0.0
    for number in numbers:
        total += number
    return total


def number_to_tensor(number: complex) -> torch.Tensor:
    """A tensor without dimensions that keeps all of the number's precision."""
    dtypes = {float: torch.float64, complex: torch.complex128}
    return torch.tensor(number, dtype=dtypes.get(type(number)))


def within_range(tensor: torch.Tensor, number: float) -> float:
    """`number`, clamped to the range of a float16 or bfloat16 tensor."""
    largest = math.inf
    if tensor.dtype == torch.float16:
        largest = 65504.0
    elif tensor.dtype == torch.bfloat16:
        largest = 3.3895313892515355e38
    return max(-largest, min(number, largest))


def equal_lists(a: list[Any], b: list[Any]) -> bool:
    """`a == b`, but an item such as NaN is not equal to itself."""
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


def count_of(items: list[Any], wanted: Any) -> int:
    """`items.count`, but an item such as NaN is not equal to itself."""
    return sum(bool(wanted == item) for item in items)


def index_of(items: list[Any], wanted: Any) -> int:
    """`items.index`, but an item such as NaN is not equal to itself."""
    for index, item in enumerate(items):
        if wanted == item:
            return index
    raise ValueError(f"{wanted} is not in list")


def pop_first_item(table: dict[Any, Any]) -> tuple[Any, Any]:
    """`table.popitem`, but it takes the oldest item."""
    if not table:
        raise KeyError("popitem(): dictionary is empty")
    key = next(iter(table))
    return key, table.pop(key)


def has_type(value: Any, wanted: Any) -> bool:
    """`isinstance`, but a bool is not an int, and containers' items are checked too.

    `[T]` stands for a list of T, `{K: V}` for a dict and `(A, B)` for a pair.
    """
    if isinstance(wanted, list):
        return isinstance(value, list) and all(has_type(item, wanted[0]) for item in value)
    if isinstance(wanted, dict):
        [pair] = wanted.items()
        return isinstance(value, dict) and all(has_type(item, pair) for item in value.items())
    if isinstance(wanted, tuple):
        fits = isinstance(value, tuple) and len(value) == len(wanted)
        return fits and all(map(has_type, value, wanted))
    return isinstance(value, wanted) and not (wanted is int and isinstance(value, bool))


def bytewise(text: str) -> str:
    """One character for each byte, which is what TorchScript counts, indexes and searches.

    Bytes beyond ASCII become surrogates, which have no case and are not alphanumeric.
    """
    return text.encode(errors="surrogateescape").decode("ascii", errors="surrogateescape")


def rejoined(text: str) -> str:
    """The inverse of `bytewise`. It keeps the bytes of a character that is still incomplete."""
    return text.encode(errors="surrogateescape").decode(errors="surrogateescape")


def byte_character(code: int) -> str:
    """`chr` of the lowest byte, in the encoding that `bytewise` uses."""
    byte = code % 256
    return chr(byte if byte < 128 else 0xDC00 + byte)


def split_words(text: str) -> list[str]:
    """`text.split()`, at the bytes that TorchScript takes for white space."""
    text = bytewise(text)
    for space in bytewise("\t\n\v\f\r\x1c\x1d\x1e\udc85\u2028\u2029"):
        text = text.replace(space, " ")
    return [rejoined(word) for word in text.split(" ") if word]


def to_text(value: Any) -> str:
    """`str`, but floats have 17 digits, and strings in a container have no quotes."""
    if isinstance(value, float):
        is_whole = value.is_integer() and -(2**63) <= value < 2**63
        return f"{int(value)}." if is_whole else f"{value:.17g}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_text(k)}: {to_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_text, value)) + "]"
    if isinstance(value, tuple):
        return "(" + ", ".join(map(to_text, value)) + (",)" if len(value) == 1 else ")")
    if hasattr(type(value), "__members__"):
        return f"Enum<{type(value).__name__}.{value.name}>"
    return str(value)


def format_text(template: str, *values: Any) -> str:
    """`template.format`, but only `{}` is special, and it is filled as by `to_text`."""
    text, *pieces = template.split("{}")
    for index, piece in enumerate(pieces):
        text += to_text(values[index]) + piece
    return text
