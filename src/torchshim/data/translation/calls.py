"""Dispatches attribute reads and calls to their translators, and translates Python's builtins."""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchshim._common.argument_checks import is_from
from torchshim.data.guards import MISSING
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation import (
    arithmetic,
    array_calls,
    containers,
    dataframes,
    objects,
    reductions,
    series,
    vision,
)
from torchshim.data.translation.items import Item
from torchshim.data.translation.library_code import require_no_hooks, require_stock
from torchshim.data.translation.trace import DICTS, Trace, is_immutable
from torchshim.data.translation.values import ARRAYS, Varying, example_of

Run = Callable[[types.FunctionType, list[Any], dict[str, Any]], Any]

_FIRST_ARGUMENTS = "data", "input", "object", "a", "tensors", "arrays", "size", "shape"
_OF_TEXT = {"lower", "upper", "startswith", "endswith", "strip"}


class _Method(NamedTuple):
    owner: Any
    name: str


class Calls:
    """`run` translates a function that is written in Python."""

    def __init__(self, trace: Trace, run: Run) -> None:
        self._trace, self._enter_function = trace, run
        self._builtins: dict[Any, Callable[..., Any]] = {
            len: self.length,
            isinstance: lambda value, classes: isinstance(
                self._shown(value), trace.constant(classes)
            ),
            torch.is_tensor: lambda value: isinstance(self._shown(value), torch.Tensor),
            type: lambda value: type(self._shown(value)),
            callable: lambda value: callable(self._shown(value)),
            hasattr: lambda owner, name: self._optional(owner, name) is not MISSING,
            getattr: self._getattr,
            super: objects.Super,
            slice: slice,
            divmod: lambda a, b: trace.own(
                tuple(arithmetic.binary(trace, f, a, b) for f in (operator.floordiv, operator.mod))
            ),
            list: lambda items=(): trace.own(self.elements(items)),
            tuple: lambda items=(): trace.own(tuple(self.elements(items))),
            reversed: lambda items: trace.own(self.elements(items)[::-1]),
            enumerate: lambda items, start=0: self._own(enumerate(self.elements(items), start)),
            zip: lambda *all, strict=False: self._own(zip(*map(self.elements, all), strict=strict)),
            map: lambda f, items: trace.own([self.simply(f, x) for x in self.elements(items)]),
            **{cls: functools.partial(self._dict, cls) for cls in (dict, collections.OrderedDict)},
            **{choose: functools.partial(self._extreme, choose) for choose in (min, max)},
        }

    def simply(self, function: Any, *given: Any) -> Any:
        return self.call(function, list(given), {})

    def length(self, value: Any) -> int:
        return containers.length(self._trace, value, self.simply)

    def elements(self, value: Any) -> list[Any]:
        return containers.elements(self._trace, value, self.simply)

    def subscript(self, owner: Any, key: Any) -> Any:
        return containers.subscript(self._trace, owner, key, self.simply)

    def truth(self, value: Any) -> bool:
        return containers.truth(self._trace, value, self.simply)

    def pairs(self, mapping: Any) -> list[tuple[Any, Any]]:
        mapping = containers.unwrapped(self._trace, mapping)
        if type(example_of(mapping)) not in DICTS:
            raise NotNative(f"it unpacks a {name_of(mapping)}", "Use a dict.")
        return self._own((key, self.subscript(mapping, key)) for key in self.elements(mapping))

    def _own(self, tuples: Any) -> list[Any]:
        return self._trace.own(list(map(self._trace.own, tuples)))

    def _shown(self, value: Any) -> Any:
        """The example that the user's code would see in place of one of the translator's values."""
        if isinstance(value, Varying):
            return value.inspect()
        return value.example if isinstance(value, dataframes.Selection) else value

    def _dict(self, cls: type, source: Any = (), /, **named: Any) -> Any:
        is_listed = type(source) in (list, tuple)
        pairs = map(self.elements, self.elements(source)) if is_listed else self.pairs(source)
        return self._trace.own(cls(((self._trace.constant(k), v) for k, v in pairs), **named))

    def _extreme(self, choose: Any, *given: Any) -> Any:
        if any(isinstance(each, Varying) for each in given) and len(given) == 2:
            given = tuple(x if isinstance(x, Varying) else self._trace.constant(x) for x in given)
            return arithmetic.extreme(self._trace, choose, *given)
        if len(given) == 1 and isinstance(given[0], Varying):
            return reductions.reduced(choose.__name__, choose, given[0])
        return choose(*map(self._trace.constant, given))

    def _getattr(self, owner: Any, name: str, default: Any = MISSING) -> Any:
        if default is MISSING:
            return self.attribute(owner, self._trace.constant(name))
        return default if (found := self._optional(owner, name)) is MISSING else found

    def _optional(self, owner: Any, name: str) -> Any:
        shown, name = self._shown(owner), self._trace.constant(name)
        if shown is not owner or isinstance(shown, ARRAYS) or dataframes.is_pandas(shown):
            if (
                isinstance(owner, Item)
                and hasattr(shown, "__dict__")
                and not torch.is_tensor(shown)
            ):
                raise NotNative("it asks which attributes a row has")
            return self.attribute(owner, name) if hasattr(shown, name) else MISSING
        return objects.attribute(self._trace, owner, name, self.simply)

    def attribute(self, owner: Any, name: str) -> Any:
        trace = self._trace
        wrapper, owner = owner, containers.unwrapped(trace, owner)
        if name == "data" and owner is not wrapper and not dataframes.is_pandas(wrapper):
            return owner
        example = example_of(owner)
        if isinstance(owner, series.ComputedRow):
            found = owner.values if name == "values" else None
        elif isinstance(owner, _Method):
            raise NotNative(f"it uses `{owner.name}`, which has no translation")
        elif is_from("pandas", "Index", owner) and name == "get_loc":
            found = None
        elif isinstance(owner, dataframes.Selection):
            found = dataframes.attribute(owner, name)
        elif isinstance(example, (*ARRAYS, np.generic)) or vision.is_pil(owner):
            found = array_calls.attribute(trace, owner, name)
        elif type(example) in (list, tuple, str, *DICTS):
            found = None
        elif isinstance(owner, Item) and objects.is_plain_field(type(example), name):
            return owner.through(operator.attrgetter(name))
        elif isinstance(owner, Varying):
            raise NotNative(f"it uses `{name}` of a {name_of(example)} of the row")
        elif is_immutable(owner) and not isinstance(owner, type):
            return trace.constant(getattr(owner, name))
        elif (found := objects.attribute(trace, owner, name, self.simply)) is MISSING:
            raise AttributeError(f"{name_of(owner)} has no {name}")
        else:
            return found
        return _Method(owner, name) if found is None else found

    def _call_container(self, owner: Any, name: str, given: list[Any]) -> Any:
        trace = self._trace
        if type(example_of(owner)) in DICTS:
            if name in ("items", "keys", "values"):
                pairs = self.pairs(owner)
                return pairs if name == "items" else trace.own([p[name == "values"] for p in pairs])
            if name == "copy":
                return self._dict(dict if isinstance(owner, Varying) else type(owner), owner)
            if name == "get":
                has_it = containers.contains(trace, owner, given[0])
                return self.subscript(owner, given[0]) if has_it else [*given, None][1]
        if name not in ("append", "extend", "update", "pop", "insert", "copy"):
            raise NotNative(f"it calls `{name}`, which has no translation")
        if name == "copy":
            return trace.own(self.elements(owner))
        if not trace.is_own(owner):
            raise NotNative(f"`{name}` changes something that outlives the row", "Do without it.")
        if name in ("extend", "update"):
            given = [self.elements(*given) if name == "extend" else self._dict(dict, *given)]
        elif name != "append":
            given = [*map(trace.constant, given[:1]), *given[1:]]
        return getattr(owner, name)(*given)

    def _call_method(self, owner: Any, name: str, given: list[Any], named: dict[str, Any]) -> Any:
        trace, example = self._trace, example_of(owner)
        if isinstance(owner, series.ComputedRow):
            if name != "to_numpy":
                raise NotNative(f"it calls pandas' {name}", "Take `.values` first.")
            return self.call(np.asarray, [owner.values, *given], named)
        if is_from("pandas", "Index", owner):
            return trace.fixed(owner.get_loc(*map(trace.constant, given)))
        if isinstance(owner, dataframes.Selection) and name in ("tolist", "to_list"):
            return series.as_list(trace, owner)
        if isinstance(owner, dataframes.Selection):
            return dataframes.call_method(owner, name, given, named)
        if type(owner) is str and name in _OF_TEXT:
            return array_calls.of_constants(trace, getattr(str, name), [owner, *given], named)
        is_list_of_row = isinstance(owner, Varying) and type(example) is list and name == "copy"
        if type(example) in (list, tuple, *DICTS) and not (named or is_list_of_row):
            return self._call_container(owner, name, given)
        return array_calls.call_method(trace, owner, name, given, named)

    def _make(self, cls: type, given: list[Any], named: dict[str, Any]) -> Any:
        trace = self._trace
        if objects.is_named_tuple(cls):
            return trace.own(cls(*given, **named))
        if not (vision.is_transform_class(cls) and vision.is_known(cls)):
            raise NotNative(f"it makes a {cls.__name__}", "Return tuples or dicts of tensors.")
        if cls.__name__ == "Compose":
            return cls(trace.own(self.elements(*given, *named.values())))
        return cls(*trace.constant(trace.own(given)), **trace.constant(trace.own(named)))

    def _call_module(self, module: Any, given: list[Any], named: dict[str, Any]) -> Any:
        require_no_hooks(self._trace.guards, module)
        cls = type(module)
        if not cls.__module__.startswith("torch."):
            return self.call(self.attribute(module, "forward"), given, named)
        require_stock(self._trace.guards, module, "torch", "forward")
        if cls is torch.nn.Flatten:
            axes = (self.attribute(module, name) for name in ("start_dim", "end_dim"))
            return self.simply(torch.flatten, *given, *axes)
        if cls is torch.nn.Identity:
            return given[0]
        if cls is not torch.nn.Sequential:
            raise unknown_call(cls)
        return functools.reduce(lambda x, each: self.simply(each, x), self.elements(module), *given)

    def call(self, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
        trace, cls = self._trace, type(function)
        if cls is _Method:
            return self._call_method(function.owner, function.name, given, named)
        if cls is types.MethodType:
            return self.call(function.__func__, [function.__self__, *given], named)
        if cls is functools.partial:
            named = trace.members(function.keywords) | named
            return self.call(function.func, [*function.args, *given], named)
        if (
            cls in (type, types.BuiltinFunctionType, types.FunctionType)
            and function in self._builtins
        ):
            return self._builtins[function](*given, **named)
        if (handler := array_calls.handler_of(function)) is not None:
            if not given and (first := next((k for k in _FIRST_ARGUMENTS if k in named), None)):
                given = [named.pop(first)]
            given = [
                dataframes.selection_of(trace, x) if dataframes.is_pandas(x) else x for x in given
            ]
            return handler(trace, function, given, named)
        if (stand_in := vision.transform_for(trace, function, given, named)) is not None:
            return vision.apply(trace, stand_in, given[:1], self.simply)
        if cls is types.FunctionType:
            return self._enter_function(function, given, named)
        if isinstance(function, type):
            return self._make(function, given, named)
        if vision.is_transform_class(cls) and not named:
            return vision.apply(trace, function, given, self.simply)
        if isinstance(function, torch.nn.Module) and cls.__call__ is torch.nn.Module.__call__:
            return self._call_module(function, given, named)
        if isinstance(cls.__call__, types.FunctionType) and not isinstance(function, Varying):
            return self.call(objects.special_method(trace, function, "__call__"), given, named)
        raise unknown_call(function)


def unknown_call(function: Any) -> NotNative:
    name, owner = name_of(function), getattr(function, "__self__", None)
    if (
        "rand" in name
        or "random" in type(owner).__module__
        or owner is vars(sys.modules["random"])["_inst"]
    ):
        advice = "Draw for a whole batch at once, in the loader's transform."
        return NotNative(f"`{name}` draws random numbers for each row", advice)
    if name in ("open", "load", "imread", "read_image", "loadtxt", "read_csv"):
        advice = (
            "If the data fit in memory or in one memmap, read them in __init__. Else use workers."
        )
        return NotNative(f"`{name}` reads a file for each row", advice)
    if name in ("print", "debug", "info", "warning", "sleep", "write"):
        return NotNative(f"`{name}` has a side effect", "Move it to the training loop.")
    return NotNative(f"it calls `{name}`, which is not known to give the same for a whole batch")
