"""The copy that `script` makes of a model: its own layers and attributes, over the same tensors."""

from __future__ import annotations

import functools
import weakref
from collections import ChainMap
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from torchshim._common.argument_checks import MAX_NESTING, is_from
from torchshim.compat.archives import refuse_saving
from torchshim.compat.scripted.functions import ScriptedFunction, prepared
from torchshim.compat.scripted.user_code import is_script_class, is_user_function
from torchshim.compat.scripted.values import copied
from torchshim.compat.torch_internals import is_exported, is_ignored
from torchshim.jit.sharing import native_module

_FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_DROPPED_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_FROZEN = "_torchshim_frozen"


class ScriptedModule(torch.nn.Module):
    """The first base of each scripted layer's class. The second is the class of its source."""

    # Torch's compiler ignores the source class's overrides of these methods.
    __call__ = torch.nn.Module.__call__
    __copy__ = __deepcopy__ = None

    def __init_subclass__(cls) -> None:
        """Does nothing, so that a source class which registers subclasses never sees this one."""

    def train(self, mode: bool = True) -> Any:
        return self if _FROZEN in vars(self) else torch.nn.Module.train(self, mode)

    def __reduce_ex__(self, protocol: object) -> Any:
        return blank_layer, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


def _scripted_member(cls: type, name: str, member: Any) -> Any:
    """The scripted form of a class's member, or None if it stays plain Python."""
    if isinstance(member, property) and name not in getattr(cls, "__jit_unused_properties__", ()):
        getter, setter = (_scripted_member(cls, name, each) for each in (member.fget, member.fset))
        return getter and property(getter, setter or member.fset, member.fdel)
    if type(member) is not FunctionType or is_ignored(member):
        return None
    is_compiled = is_exported(member) or (
        name == "forward" and member is not torch.nn.Module.forward
    )
    # Torch would have compiled such a method if `forward` calls it, and otherwise have left it out.
    is_helper = (
        is_user_function(member)
        and not hasattr(member, "__wrapped__")
        and not name.startswith("__")
        and not hasattr(torch.nn.Module, name)
    )
    return ScriptedFunction(member) if is_compiled or is_helper else None


_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
"""The scripted classes, by the `id` of the source class. Each keeps that base class alive."""


def _scripted_class(cls: type) -> type:
    if issubclass(cls, ScriptedModule):
        return cls
    if (known := _classes.get(id(cls))) is not None:
        return known
    members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
    scripted = {name: _scripted_member(cls, name, member) for name, member in members.items()}
    namespace = {name: member for name, member in scripted.items() if member is not None}
    namespace |= {name: refuse_saving for name in ("save", "save_to_buffer") if name not in members}
    # `inspect` finds a class's source by these.
    namespace |= {
        name: members[name] for name in ("__module__", "__firstlineno__") if name in members
    }
    namespace["__qualname__"] = cls.__qualname__
    metaclass: Any = type(cls)
    made: type = metaclass(cls.__name__, (ScriptedModule, cls), namespace)
    _classes[id(cls)] = made
    return made


def blank_layer(cls: type) -> Any:
    """A scripted layer without any attribute yet. Stored pickles name this function."""
    return object.__new__(_scripted_class(cls))


def _is_compiled(model: Any) -> bool:
    return native_module(model) is not None


def _is_scripted(model: Any) -> bool:
    has_script_methods = is_from("torch.jit", "ScriptModule", model)
    return has_script_methods or isinstance(model, ScriptedModule) or _is_compiled(model)


def _tree(
    source: Any, pairs: list[tuple[Any, Any]], depth: int, is_shared: Callable[[Any], bool]
) -> Any:
    """Copies the layers without their attributes, and appends (source, copy) to `pairs`."""
    if source is None or is_shared(source):
        return source
    if depth > MAX_NESTING:
        raise ValueError(f"the model is nested over {MAX_NESTING} deep, or contains itself")
    if is_shared(source := prepared(source)):
        return source
    layer = blank_layer(type(source))
    pairs.append((source, layer))
    vars(layer)["_modules"] = {
        name: _tree(child, pairs, depth + 1, is_shared) for name, child in source._modules.items()
    }
    return layer


def _scripted_if_function(value: Any) -> Any:
    """Scripts a user's function now, because torch's own layers call it without the call hook."""
    if type(value) is MethodType:
        return MethodType(_scripted_if_function(value.__func__), value.__self__)
    return ScriptedFunction(value) if is_user_function(value) and not is_ignored(value) else value


def _copy_attributes(pairs: list[tuple[Any, Any]]) -> None:
    layers = {id(source): layer for source, layer in pairs}
    for source, layer in pairs:
        # A layer that is used twice has two copies. Each copy's bound methods must refer to it.
        copies = ChainMap({id(source): layer}, layers)
        own = vars(layer)
        for name, value in vars(source).items():
            if name not in ("_modules", "_compiled_call_impl"):
                own[name] = _scripted_if_function(copied(value, copies))
        for name in _DROPPED_HOOKS:
            own[name].clear()
        for name in _FORWARD_HOOKS:
            own[name].update({key: _scripted_if_function(hook) for key, hook in own[name].items()})


def scripted_copy(model: Any) -> Any:
    """A scripted copy of a model. As in torch, a layer that is already scripted is shared."""
    pairs: list[tuple[Any, Any]] = []
    result = _tree(model, pairs, 0, _is_scripted)
    _copy_attributes(pairs)
    return result


def scripted_object(value: Any) -> Any:
    """A copy of a list, a dict or an instance of a plain class. Anything else is left alone."""
    if isinstance(value, type) or not is_script_class(cls := type(value)):
        return copied(value, {}) if isinstance(value, (list, dict)) else value
    twin = copied(value, {})
    if twin is not value:
        methods = (name for name, member in vars(cls).items() if is_user_function(member))
        for name in (name for name in methods if not name.startswith("__")):
            vars(twin).setdefault(name, _scripted_if_function(getattr(twin, name)))
    return twin


def frozen_copy(model: ScriptedModule) -> Any:
    """A copy that stays in evaluation mode, whatever is called on it or on `model`."""
    pairs: list[tuple[Any, Any]] = []
    result = _tree(model, pairs, 0, _is_compiled)
    _copy_attributes(pairs)
    for _, layer in pairs:
        vars(layer)[_FROZEN] = True
    return result


def _script_layers_when_built(cls: Any) -> None:
    initialize = cls.__init__

    @functools.wraps(initialize)
    def initialize_then_script(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if type(self) is cls:
            self._modules.update({name: scripted_copy(c) for name, c in self._modules.items()})

    cls.__init__ = initialize_then_script


class LayerScripter:
    """In the body of a module's class, it makes each instance script its layers once it is built.

    Torch's `ScriptModule` does that for a class with script methods, and for its subclasses.
    """

    def __set_name__(self, owner: Any, name: str) -> None:
        def extend(cls: Any, /, **options: Any) -> None:
            super(owner, cls).__init_subclass__(**options)
            _script_layers_when_built(cls)

        if issubclass(owner, torch.nn.Module):
            _script_layers_when_built(owner)
            if "__init_subclass__" not in vars(owner):
                owner.__init_subclass__ = classmethod(extend)
