"""Patches torch's compiler to pass the functions of given modules through `dialect.rewrite`."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from torchshim.compat.compiler.dialect import rewrite
from torchshim.compat.compiler.overrides import inline_decorators
from torchshim.compat.compiler.scope import ADDED_GLOBALS, Marks
from torchshim.compat.torch_internals import is_ignored

_lock = threading.RLock()


class _Positions:
    """Torch's source context, which gives an empty range to each node from `scope.put_at`.

    The compiler looks a type up by the text in its range, and only then by its syntax.
    """

    def __init__(self, context: Any) -> None:
        self._context, self._end = context, len(context.source.rstrip().encode())
        self._empty: set[int] = set()
        # padding, since torch searches this text for an attribute's name
        self.source = context.source + "#" * 4096

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def make_raw_range(self, start: int, end: int) -> Any:
        if start - 1 in self._empty:
            start = end = start - 1
        return self._context.make_raw_range(min(start, self._end - 1), min(end, self._end))

    def make_range(self, line: int, start: int, end: int) -> Any:
        if start >= 0:
            wanted = self._context.make_range(line, start, end)
            return self._context.make_raw_range(wanted.start, min(wanted.end, self._end))
        wanted = self._context.make_range(line, ~start, ~start)
        self._empty.add(wanted.start)
        return wanted


def _evaluate_field_types(module: ModuleType) -> None:
    """Evaluates the string annotations of named tuples, which the compiler cannot read."""
    for cls in list(vars(module).values()):
        is_named_tuple = isinstance(cls, type) and hasattr(cls, "_field_defaults")
        if is_named_tuple and cls.__module__ == module.__name__:
            with contextlib.suppress(NameError):
                cls.__annotations__ = typing.get_type_hints(cls)


@contextlib.contextmanager
def rewriting(
    modules: Sequence[ModuleType], current_layer: Callable[[], Any], marks: Marks
) -> Iterator[None]:
    """While active, the compiler rewrites the functions of `modules`, on any thread."""
    frontend: Any = importlib.import_module("torch.jit.frontend")
    internal: Any = importlib.import_module("torch._jit_internal")

    def parse_def(function: Any) -> Any:
        parsed = original(function)
        home = getattr(inspect.unwrap(function), "__globals__", None)
        is_changed = not is_ignored(function) and inline_decorators(function, parsed.ast.body[0])
        if is_own := any(home is vars(module) for module in modules):
            rewrite(function, parsed.ast.body[0], current_layer(), marks)
        return parsed._replace(ctx=_Positions(parsed.ctx)) if is_own or is_changed else parsed

    def get_closure(function: Any) -> Any:
        """Torch would look the names of a decorated function up in the decorator's module."""
        plain = inspect.unwrap(function)
        if plain is function or not inspect.isfunction(plain):
            return closure(function)
        return closure(function) | closure(plain) | ADDED_GLOBALS

    with _lock:
        original, frontend.parse_def = frontend.parse_def, parse_def
        closure, internal.get_closure = internal.get_closure, get_closure
        for module in modules:
            _evaluate_field_types(module)
            vars(module).update(ADDED_GLOBALS)
        try:
            yield
        finally:
            frontend.parse_def, internal.get_closure = original, closure
            for module in modules:
                for name in ADDED_GLOBALS:
                    delattr(module, name)
