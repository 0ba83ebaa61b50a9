"""Instances of TorchScript classes, their types and their methods."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

from torchshim._common.argument_checks import instance, integer, utf8, wrong_type
from torchshim._common.torch_internals import torch_wrapper
from torchshim._native import _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import check, lib, take, take_typed
from torchshim.errors import RaisedByScript, TorchError
from torchshim.jit.declarations import Function, TypeInfo, function_from, type_from
from torchshim.jit.fixed_devices import is_about_devices, name_the_fixed_device
from torchshim.jit.ir import Graph
from torchshim.jit.old_archives import point_to_decompile
from torchshim.tensor import Tensor, Values, Wrapper, as_tensor

_NO_KEYWORDS = list(Values({}))


class Attribute(NamedTuple):
    """What a class declares about one attribute of its instances."""

    name: str
    type: str
    is_parameter: bool
    is_buffer: bool
    is_module: bool


def _wrapper(as_torch: bool) -> Wrapper:
    return torch_wrapper() if as_torch else as_tensor


class _TypeName(str):
    def __repr__(self) -> str:
        return str(self)


class ClassType(Handle, struct="ts_class"):
    """The type of a module or object. Its length is the number of attribute slots."""

    _ptr: _ffi.ts_class

    @property
    def name(self) -> str:
        """The qualified name, such as "__torch__.torch.nn.modules.linear.Linear"."""
        return take_typed(lib.ts_class_name(self._ptr))

    @property
    def attributes(self) -> list[Attribute]:
        """In the order of their slots."""
        return [Attribute(*fields) for fields in take(lib.ts_class_attributes(self._ptr))]

    @property
    def attribute_types(self) -> list[TypeInfo]:
        """The declared type of each attribute, as a `TypeInfo`."""
        return list(map(type_from, take(lib.ts_class_attribute_types(self._ptr))))

    @property
    def constants(self) -> dict[str, Any]:
        """The `Final` attributes, whose values were compiled into the code."""
        return take_typed(lib.ts_class_constants(self._ptr), as_tensor)

    def _functions(self, group: int) -> list[Function]:
        return list(map(function_from, take(lib.ts_class_functions(self._ptr), as_tensor)[group]))

    @property
    def functions(self) -> list[Function]:
        """Its methods, whose first parameter is `self`."""
        return self._functions(0)

    @property
    def forward_pre_hooks(self) -> list[Function]:
        """The compiled hooks that run before a module's `forward`, in order."""
        return self._functions(1)

    @property
    def forward_hooks(self) -> list[Function]:
        """The compiled hooks that run after a module's `forward`, in order."""
        return self._functions(2)

    def _attribute(self, i: int) -> Attribute:
        attributes = self.attributes
        return attributes[integer("the slot", i, 0, len(attributes) - 1, IndexError)]

    def __len__(self) -> int:
        return len(self.attributes)

    def attribute_name(self, i: int) -> str:
        return self._attribute(i).name

    def attribute_type(self, i: int) -> str:
        """The declared type, such as "Tensor" or "Optional[int]"."""
        return self._attribute(i).type

    def _summary(self) -> str:
        return self.name


class Method(Handle, struct="ts_method"):
    """A method bound to its module or object, which it keeps alive."""

    _ptr: _ffi.ts_method
    name: str

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Raises TypeError for arguments that do not fit, and TorchError if the code fails."""
        return self._call(args, kwargs, None)

    def _call(
        self, args: tuple[object, ...], kwargs: dict[str, object] | None, wrap: Wrapper | None
    ) -> Any:
        positional = Values(args)
        keywords = _NO_KEYWORDS
        if kwargs:
            keywords = Values(kwargs, positional.wrap)
            wrap = wrap or keywords.wrap
        try:
            reply = lib.ts_method_call(self._ptr, positional, keywords)
            return take(reply, wrap or positional.wrap)
        except TorchError as error:
            point_to_decompile(error)
            if not isinstance(error, RaisedByScript) and is_about_devices(error):
                name_the_fixed_device(error, self.inlined_graph, (args, kwargs))
            raise

    @property
    def graph(self) -> Graph:
        """A copy of its graph, whose first input is `self`."""
        return take_typed(lib.ts_method_graph(self._ptr, False))

    @property
    def inlined_graph(self) -> Graph:
        """As `graph`, with the bodies of the methods and functions that it calls."""
        return take_typed(lib.ts_method_graph(self._ptr, True))

    @property
    def source(self) -> str:
        """Its TorchScript text, as an archive stores it. Raises TorchError if it calls Python."""
        return take_typed(lib.ts_method_source(self._ptr))

    @property
    def schema(self) -> str:
        """Its signature as libtorch prints it, with `self`."""
        return take_typed(lib.ts_method_schema(self._ptr))

    def set_constant(self, position: int, constant: object) -> None:
        """Edits the method's own code, as setting `Value.constant` edits a copy of it.

        `position` is the node's index in `graph.all_nodes`. Copies of the module share the code.
        """
        index = integer("position", position, 0)
        check(lib.ts_method_set_constant(self._ptr, index, Values(constant)))

    def python_signature(self, *, as_torch: bool = False) -> inspect.Signature:
        """Its parameters without `self`. With `as_torch`, a default tensor is a `torch.Tensor`."""
        parameters, result = take(lib.ts_method_signature(self._ptr))
        defaults = take(lib.ts_method_defaults(self._ptr), _wrapper(as_torch))
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(
                    name,
                    kinds[keyword_only],
                    default=defaults.get(name, inspect.Parameter.empty),
                    annotation=_TypeName(declared),
                )
                for name, declared, keyword_only in parameters
            ],
            return_annotation=_TypeName(result),
        )

    @property
    def signature(self) -> str:
        """Such as "forward(x: Tensor, scale: float = 1.0) -> Tensor"."""
        return f"{self.name}{self.python_signature()}"

    def _summary(self) -> str:
        return self.signature


class Object(Handle, struct="ts_object"):
    """An instance of a TorchScript class. `obj["name"]` reads and sets its fields."""

    _ptr: _ffi.ts_object
    __iter__ = None

    @property
    def type(self) -> ClassType:
        return take_typed(lib.ts_object_type(self._ptr))

    @property
    def methods(self) -> list[str]:
        """The names of its methods."""
        return take_typed(lib.ts_class_methods(self.type._ptr))

    def method(self, name: str) -> Method:
        """Raises KeyError if there is no such method."""
        self._require_open()
        return Method.cast(self._method(instance("name", name, str)))

    def call(
        self,
        name: str,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        *,
        hooks: bool = False,
        as_torch: bool = False,
    ) -> Any:
        """Runs a method. With `as_torch`, it gives torch tensors whatever the arguments are.

        With `hooks`, "forward" also runs the hooks that were compiled into the module.
        """
        if not isinstance(args, tuple):
            raise wrong_type("args", "a tuple", args)
        for keyword in () if kwargs is None else instance("kwargs", kwargs, dict):
            instance("each key of kwargs", keyword, str)
        method = self._method(name, bool(hooks) and name == "forward")
        return method._call(args, kwargs, torch_wrapper() if as_torch else None)

    @functools.cached_property
    def _known_methods(self) -> dict[tuple[str, bool], Method]:
        return {}

    def _method(self, name: str, with_hooks: bool = False) -> Method:
        method = self._known_methods.get((name, with_hooks))
        if method is None:
            if name not in self.methods:
                raise KeyError(f"{self.type.name} has no method {name!r}, only {self.methods}")
            method = Method._adopt(lib.ts_method_find(self._ptr, *utf8("name", name), with_hooks))
            method.name = name
            self._known_methods[name, with_hooks] = method
        return method

    def close(self) -> None:
        super().close()
        self.__dict__.pop("_known_methods", None)

    def _owner_of(self, path: str) -> tuple[Object, str]:
        *parents, name = instance("the name", path, str).split(".")
        if parents and any(each.name == path for each in self.type.attributes):
            return self, path  # Torch's mobile optimiser puts dots in the names that it makes up.
        owner = self
        for parent in parents:
            owner = owner._get(parent, as_tensor)
            if not isinstance(owner, Object):
                raise KeyError(path)
        return owner, name

    def _get(self, name: str, wrap: Wrapper) -> Any:
        return take(lib.ts_object_get(self._ptr, *utf8("name", name)), wrap)

    def read(self, path: str, *, as_torch: bool = False) -> Any:
        """A field by its dotted name. Lists and dicts are copies. Raises KeyError.

        With `as_torch`, its tensors are torch's instead of `Tensor`s.
        """
        try:
            owner, name = self._owner_of(path)
            return owner._get(name, _wrapper(as_torch))
        except KeyError:
            raise KeyError(path) from None

    def container_addresses(self, name: str) -> list[int]:
        """The address of each list and dict in a field, outer ones first, to detect sharing."""
        return take_typed(lib.ts_object_containers(self._ptr, *utf8("name", name)))

    def __getitem__(self, path: str) -> Any:
        return self.read(path)

    def __setitem__(self, path: str, value: object) -> None:
        """Raises KeyError for a new name, and TypeError for a value of another type."""
        try:
            owner, name = self._owner_of(path)
            check(lib.ts_object_set(owner._ptr, *utf8("name", name), Values(value)))
        except KeyError:
            raise KeyError(path) from None

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except KeyError:
            return False
        return True

    def copy(self, replace: Iterable[tuple[object, object]] = ()) -> Any:
        """A deep copy. For each (old, new) in `replace`, it holds the tensor `new` for `old`.

        Tensors that share storage do so in the copy too. An object with its own `__getstate__` is
        copied through that method, which ignores `replace`.
        """
        tensors = [Tensor(tensor) for old, new in replace for tensor in (old, new)]
        return take(lib.ts_object_deepcopy(self._ptr, Values(tensors)))

    def shallow_copy(self) -> Any:
        """A new object whose attributes refer to the same tensors and submodules."""
        return take(lib.ts_object_shallow_copy(self._ptr))

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return self.copy()

    def _summary(self) -> str:
        return self.type.name
