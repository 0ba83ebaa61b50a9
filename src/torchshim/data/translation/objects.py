"""Attributes of the objects that are the same for all rows, found as Python finds them."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torchshim.data.guards import MISSING
from torchshim.data.refusal import NotNative, line_of, name_of
from torchshim.data.translation.trace import Trace

_USUAL_LOOKUPS: set[object] = {
    cls.__getattribute__ for cls in (object, types.SimpleNamespace, dict, list, tuple)
}
_FIELDS = types.MemberDescriptorType, type(collections.namedtuple("Pair", "a b").a)  # type: ignore[attr-defined]


class Super(NamedTuple):
    cls: type
    owner: Any


def is_named_tuple(cls: type) -> bool:
    """Whether the class is a named tuple whose constructor runs no code of the user's."""
    is_generated = getattr(cls.__new__, "__module__", "") == f"namedtuple_{cls.__name__}"
    return issubclass(cls, tuple) and is_generated and cls.__init__ is object.__init__


def _in_classes(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), MISSING)


def _of_class(trace: Trace, cls: type, name: str) -> Any:
    found = _in_classes(cls.__mro__, name)
    if isinstance(found, classmethod):  # which is bound anew each time
        trace.guards.equal(getattr, cls, name)
    elif isinstance(found, (staticmethod, property, types.FunctionType)):
        trace.guards.attribute(cls, name)
    return found


def _bound(found: Any, owner: Any, call: Callable[..., Any]) -> Any:
    if type(found) is property:
        return call(found.fget, owner)
    if type(found) in (types.FunctionType, staticmethod, classmethod):
        return found.__get__(owner, type(owner))
    raise NotNative(f"it reads an attribute through a {name_of(found)}", "Set it in __init__.")


def is_plain_field(cls: type, name: str) -> bool:
    """Whether reading it from any object of that class runs no code."""
    found = _in_classes(cls.__mro__, name)
    is_usual = cls.__getattribute__ in _USUAL_LOOKUPS and not hasattr(cls, "__getattr__")
    return is_usual and (isinstance(found, _FIELDS) or not hasattr(type(found), "__get__"))


def special_method(trace: Trace, owner: Any, name: str) -> Any:
    """The class's special method bound to `owner`, or None if the class has none."""
    cls = trace.guards.attribute(owner, "__class__")
    if cls is not type(owner):
        raise NotNative(f"it uses a {name_of(owner)}, which stands in for another object")
    found = _of_class(trace, cls, name)
    if found is MISSING:
        return None
    if type(found) is not types.FunctionType:
        raise NotNative(f"it uses a {name_of(owner)}, whose {name} is not written in Python")
    return types.MethodType(found, owner)


def attribute(trace: Trace, owner: Any, name: str, call: Callable[..., Any]) -> Any:
    """Reads an attribute, or gives MISSING. `call(function, *arguments)` translates a property."""
    guards = trace.guards
    if isinstance(owner, Super):
        order = type(owner.owner).__mro__
        later = order[order.index(owner.cls) + 1 :]
        base = next(cls for cls in later if name in vars(cls))
        for skipped in later[: later.index(base)]:
            guards.equal(getattr, skipped, name, MISSING)
        return _bound(_of_class(trace, base, name), owner.owner, call)
    if isinstance(owner, types.ModuleType):
        return guards.attribute(owner, name) if hasattr(owner, name) else MISSING
    if isinstance(owner, type):
        found = _of_class(trace, owner, name)
        if isinstance(found, classmethod):
            return getattr(owner, name)
        return guards.same(getattr, owner, name, MISSING)
    cls = type(owner)
    if cls.__getattribute__ not in _USUAL_LOOKUPS:
        cause = f"{cls.__name__} has a __getattribute__ of its own"
        raise NotNative(cause, "Use plain attributes.", line_of(cls.__getattribute__))
    found, own = (
        _of_class(trace, cls, name),
        getattr(owner, "__dict__", {}) if cls.__dictoffset__ else {},
    )
    if name in ("__dict__", "__class__") or isinstance(found, _FIELDS):
        return guards.attribute(owner, name)
    if name in own and not hasattr(type(found), "__set__"):
        return guards.attribute(owner, name)
    if found is not MISSING and not hasattr(type(found), "__get__"):
        return guards.attribute(owner, name)
    if cls.__dictoffset__:
        guards.same(dict.get, guards.attribute(owner, "__dict__"), name, MISSING)
    if found is not MISSING:
        return _bound(found, owner, call)
    guards.same(getattr, cls, name, MISSING)
    fallback = _of_class(trace, cls, "__getattr__")
    if fallback in (dict.get, dict.__getitem__):
        return guards.same(fallback, owner, name)
    return MISSING if fallback is MISSING else call(_bound(fallback, owner, call), name)
