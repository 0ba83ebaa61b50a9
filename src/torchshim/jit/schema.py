"""`c10::FunctionSchema`, as plain values."""

from __future__ import annotations

from typing import NamedTuple


class SchemaArgument(NamedTuple):
    """One argument of an operator. `is_written` says that the operator changes it in place."""

    name: str
    type: str
    keyword_only: bool
    is_written: bool


class Schema(NamedTuple):
    """The overload of an operator that a node's inputs select. `returns` holds types."""

    name: str
    overload: str
    arguments: tuple[SchemaArgument, ...]
    returns: tuple[str, ...]
