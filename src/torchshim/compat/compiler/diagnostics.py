"""Condenses an error from torch's compiler into one line."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Collection
from typing import Any, NamedTuple

_PLACE = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LONGEST_REASON = 300
REFUSAL = "refused: "
"""The prefix of the undefined variable that `scope.refused` inserts. The rest is the reason."""
_ADVICE = {
    r"Inferred '\w+' to be of type 'Tensor'|Tensor \(inferred\)": (
        "A parameter without a type annotation is taken for a tensor"
    ),
    r"can't take variable number": "That holds for each function that compiled code calls",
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
}


class Diagnostic(NamedTuple):
    """`place` is "file:line", or empty if the error names no line of the user's."""

    place: str
    reason: str


class CompileError(Exception):
    def __init__(self, problem: Diagnostic) -> None:
        super().__init__(problem.reason)
        self.problem = problem


def place_of(function: Any) -> str:
    """The "file:line" of a function, or "" if it has no Python code."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def places_in(text: str) -> list[str]:
    return [f"{file}:{line}" for file, line in _PLACE.findall(text)]


def _reason(text: str) -> str:
    """The cause in an error's text. If a call fits no overload, one objection stands for all."""
    head = _PLACE.split(text)[0].split(REFUSAL)[-1]
    if operators := re.findall(r"^\s*(\w+::\w+)[\w.]*\(.*:\n\s*(.*)", head, re.MULTILINE):
        objections = [objection for _, objection in operators]
        usual = max(objections, key=lambda each: ("found type" in each, objections.count(each)))
        head = f"the arguments fit no form of {operators[0][0]}. {usual}"
    return " ".join(head.split()).rstrip(":. ")[:_LONGEST_REASON]


def _call_sites(error: Exception) -> list[str]:
    """The calls of the functions that were being compiled, which some messages leave out."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    sites = (f.f_locals.get("loc") for f in frames if f.f_code.co_name == "try_compile_fn")
    return [place for site in sites if site for place in places_in(site.highlight())]


def diagnostic(error: Exception, own_files: Collection[str]) -> Diagnostic:
    if isinstance(error, CompileError):
        return error.problem
    text = str(error)
    found = [*places_in(text), *reversed(_call_sites(error))]
    places = [each for each in found if each.rpartition(":")[0] in own_files]
    reason = _reason(text) or type(error).__name__
    advice = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, reason)]
    return Diagnostic(places[0] if places else "", ". ".join([reason, *advice[:1]]))
