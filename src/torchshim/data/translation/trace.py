"""What the translation of one dataset has found so far."""

from __future__ import annotations

import collections
import enum
import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from torchshim._common.argument_checks import is_from
from torchshim._common.numpy_arrays import array_at, torch_dtype_name
from torchshim.data.guards import Guards
from torchshim.data.refusal import NotNative, name_of
from torchshim.data.translation.values import ARRAYS, Varying
from torchshim.data.views import GEOMETRY, span_of

T = TypeVar("T")

DICTS = dict, collections.OrderedDict, collections.defaultdict
# These are compared with a copy at every batch.
_MAX_CONSTANT_BYTES = 1 << 20
_MAX_CONSTANT_ITEMS = 4096
_IMMUTABLE = {
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    torch.Size,
    types.UnionType,
}
_IMMUTABLE_KINDS = type, np.dtype, np.number, np.bool_, np.str_, torch.dtype, torch.device
_TENSOR_FACTS = operator.attrgetter("shape", "dtype", "requires_grad")


def is_immutable(value: object) -> bool:
    is_usual_enum = isinstance(value, enum.Enum) and not inspect.isfunction(type(value).__eq__)
    if is_usual_enum or is_from("pandas", "Index", value):
        return True
    return type(value) in _IMMUTABLE or isinstance(value, (*_IMMUTABLE_KINDS, torch.memory_format))


def require_plain(array: Any) -> None:
    if isinstance(array, np.ndarray):
        if type(array) not in (np.ndarray, np.memmap):
            raise NotNative(f"it reads a {name_of(array)}", "Store np.asarray of it.")
    elif not array.is_cpu:
        raise NotNative(f"it uses a tensor on {array.device}", "Move each batch there instead.")
    elif array.requires_grad or array.layout != torch.strided or array.is_nested:
        raise NotNative("it uses a tensor that needs gradients or is sparse", "Use a plain one.")
    elif array.is_quantized or array.is_conj() or array.is_neg():
        raise NotNative("it uses a quantized or lazily negated tensor", "Use a plain one.")


class Trace:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.rows = 0  # the translation holds for indices in range(rows)
        self.draws = 0  # 32-bit random words that each row has drawn so far
        self.before_compiling: list[Callable[[], object]] = []
        self.tensors: dict[int, torch.Tensor] = {}  # the dataset's, which need guards
        self._own: dict[int, Any] = {}
        self._fixed: set[int] = set()

    def own(self, value: T) -> T:
        """Marks a container or a view that the translated code has made, and no one else has."""
        self._own[id(value)] = value
        return value

    def fixed(self, value: T) -> T:
        """Marks a value that was computed from copies, and so needs no guards of its own."""
        self._fixed.add(id(value))
        return self.own(value)

    def is_own(self, value: object) -> bool:
        return id(value) in self._own

    def draw(self) -> int:
        self.draws += 1
        return self.draws - 1

    def watch(self, array: T) -> T:
        """Guards where an array lies and what shape it has, but not its values."""
        require_plain(array)
        if self.is_own(array):
            return array
        if not isinstance(array, torch.Tensor):
            self.guards.equal(GEOMETRY, array)
        elif type(array) is torch.Tensor:
            self.tensors[id(array)] = array
        else:
            raise NotNative(f"it reads a {name_of(array)}", "Store a plain tensor.")
        return array

    def guard_tensor(self, tensor: torch.Tensor) -> None:
        for facts in (_TENSOR_FACTS, torch.Tensor.data_ptr, torch.Tensor.stride):
            self.guards.equal(facts, tensor)

    def members(self, container: Any) -> Any:
        """Guards all items of a list, tuple or dict that the code goes through, and returns it."""
        if self.is_own(container):
            return container
        if len(container) > _MAX_CONSTANT_ITEMS:
            raise NotNative(f"it goes through a whole {name_of(container)} for each row")
        return self.guards.items(container)

    def _values_of(self, array: Any) -> Any:
        low, high = span_of(self.watch(array))
        if max(high - low, array.nbytes) > _MAX_CONSTANT_BYTES:
            raise NotNative("it computes with the whole of a large array for each row")
        self.guards.constants.append(array)
        if isinstance(array, np.ndarray):
            torch_dtype_name(array)  # the bytes of objects would not show a change
            self.guards.equal(np.ndarray.tobytes, array)
            return self.fixed(np.array(array))
        # Guard the tensor first: its memory is safe to read only while the tensor still owns it.
        for tensor in self.tensors.values():
            if tensor.untyped_storage().data_ptr() == array.untyped_storage().data_ptr():
                self.guard_tensor(tensor)
        self.guards.equal(np.ndarray.tobytes, array_at(low, "|u1", [high - low], [1], array))
        return self.fixed(array.clone())

    def constant(self, value: Any) -> Any:
        """A private copy to pass to a real function, with guards on all that was copied."""
        if is_immutable(value):
            return value
        if isinstance(value, ARRAYS):
            return value if id(value) in self._fixed else self._values_of(value)
        if type(value) in (list, tuple):
            return self.own(type(value)(map(self.constant, self.members(value))))
        if type(value) is dict:
            return self.own({key: self.constant(v) for key, v in self.members(value).items()})
        if type(value) in (set, frozenset):
            return frozenset(map(self.constant, self.guards.equal(frozenset, value)))
        if type(value) is slice:
            return slice(*map(self.constant, (value.start, value.stop, value.step)))
        if isinstance(value, Varying):
            raise NotNative("it passes a value of the row where only a constant can be translated")
        raise NotNative(f"it computes with a {name_of(value)}")
