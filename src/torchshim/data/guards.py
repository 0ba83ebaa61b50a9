"""Records everything that a plan has read from a dataset, so that a change can be noticed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim._native import _bridge

MISSING = object()


class Guards:
    """Each method reads a value and records it. `bridge/guards.c` rechecks all at each batch."""

    def __init__(self) -> None:
        self.lists: tuple[list[Any], ...] = [], [], [], []
        self.at_each_pass: list[Callable[[], bool]] = []
        self.constants: list[Any] = []  # the arrays whose values a plan has copied
        self._noted: set[tuple[Any, ...]] = set()

    def _note(self, kind: int, key: tuple[Any, ...], guard: tuple[Any, Any, Any]) -> None:
        if (kind, *key) not in self._noted:  # the guard keeps its objects alive, so ids are stable
            self._noted.add((kind, *key))
            self.lists[kind].append(guard)

    def attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name)
        self._note(0, (id(owner), name), (owner, name, value))
        return value

    def items(self, container: Any) -> Any:
        """Guards the items of a short list or dict, and their order. Returns the container."""
        if isinstance(container, list):
            self._note(1, (id(container),), (container, tuple(container), None))
        elif isinstance(container, dict):
            for key in self.equal(tuple, container):
                self.same(dict.get, container, key, MISSING)
        return container

    def same(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function, and guards that it keeps returning the same object."""
        value = function(*arguments)
        self._note(2, (function, *map(id, arguments)), (function, arguments, value))
        return value

    def equal(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the function, and guards that it keeps returning an equal value."""
        value = function(*arguments)
        self._note(3, (function, *map(id, arguments)), (function, arguments, value))
        return value

    def hold(self) -> bool:
        return _bridge.guards_hold(self.lists)

    def hold_for_a_new_pass(self) -> bool:
        return self.hold() and all(check() for check in self.at_each_pass)
