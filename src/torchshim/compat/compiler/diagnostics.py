"""Makes one line of an error of torch's compiler."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

_PLACE = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LONGEST_REASON = 300
_ADVICE = {
    r"Empty lists default|List type annotation|previously matched|type hint for|: Type variable": (
        "Declare the type of the list or dict, as in `items: list[int] = []`"
    ),
    r"Wrong type for attribute assignment|failed to convert Python type": (
        "Declare the attribute's type in the body of its class, as in `last: Tensor | None`"
    ),
    r"previously had type": (
        "Use another name, or declare the first assignment's type, as in `best: int | None = None`"
    ),
    r"found type 'Optional|'Optional\[.*' object has no": (
        "Put the value into a local variable, and `assert` that this `is not None`"
    ),
    r"Inferred '\w+' to be of type 'Tensor'|Tensor \(inferred\)": (
        "A parameter without a type annotation is taken for a tensor"
    ),
}


class Diagnostic(NamedTuple):
    """`place` is "file:line", or empty if the error names no line of the user's."""

    place: str
    reason: str


def _reason(text: str) -> str:
    """Where a call fits no overload, the error lists each with its objection."""
    head = _PLACE.split(text)[0]
    if operators := re.findall(r"^\s*(\w+::\w+)[\w.]*\(.*:\n\s*(.*)", head, re.MULTILINE):
        objections = [objection for _, objection in operators]
        usual = max(objections, key=lambda each: ("found type" in each, objections.count(each)))
        head = f"the arguments fit no form of {operators[0][0]}. {usual}"
    return " ".join(head.split()).rstrip(":. ")[:_LONGEST_REASON]


def diagnostic(error: Exception, own_files: Collection[str]) -> Diagnostic:
    text = str(error)
    places = [f"{file}:{line}" for file, line in _PLACE.findall(text) if file in own_files]
    reason = _reason(text) or type(error).__name__
    advice = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)]
    return Diagnostic(places[0] if places else "", ". ".join([reason, *advice[:1]]))
