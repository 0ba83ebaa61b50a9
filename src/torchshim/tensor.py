"""`Tensor`, and `Values`, which encodes arrays and other TorchScript values for the shim."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torchshim._common.argument_checks import is_from, wrong_type
from torchshim._common.torch_internals import is_torch, tensor_impl, torch_wrapper
from torchshim._native import _bridge, _ffi
from torchshim._native.handle import Handle
from torchshim._native.library import constants, lib, take, take_typed
from torchshim._native.request import Opaque, Request

if TYPE_CHECKING:
    import torch

    from torchshim._common.numpy_arrays import Array

__all__ = ["Tensor"]

Wrapper = int | Callable[[int], object]
"""How `take` turns the tensors of a reply into Python objects."""

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_CUDA_MANAGED = 1, 2, 10, 13
_LEGACY_DEFAULT_STREAM = 1
_TENSOR, _TUPLE = constants.TS_TENSOR, constants.TS_TUPLE
_COPYING = {True: constants.TS_COPY_ALWAYS, False: constants.TS_COPY_NEVER}


def is_numpy(value: object, class_name: str = "ndarray") -> bool:
    """Whether `value` is a `numpy.<class_name>`. Never imports NumPy."""
    return is_from("numpy", class_name, value)


def _consumer_stream(producer: Any) -> int | None:
    """The stream on which torch will use the producer's memory, as DLPack names it."""
    kind, index = getattr(producer, "__dlpack_device__", lambda: (_DLPACK_CPU, 0))()
    if kind not in (_DLPACK_CUDA, _DLPACK_ROCM, _DLPACK_CUDA_MANAGED):
        return None
    import torch

    stream: int = torch.cuda.current_stream(index).cuda_stream
    # Torch numbers CUDA's default stream 0, but DLPack forbids 0 as ambiguous.
    return stream if stream or kind == _DLPACK_ROCM else _LEGACY_DEFAULT_STREAM


def _newest_capsule(producer: Any) -> object:
    """Asks for a versioned capsule first, because only that can mark its memory as read-only."""
    # The producer makes our stream wait until its own pending writes to the memory are done.
    stream = _consumer_stream(producer)
    request = {} if stream is None else {"stream": stream}
    try:
        return producer.__dlpack__(**request, max_version=(1, 0))
    except TypeError:  # a producer that predates versioned DLPack rejects `max_version`
        return producer.__dlpack__(**request)


class _Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool
    nbytes: int
    data_address: int


class Tensor(Handle, struct="ts_tensor"):
    """A native tensor, which needs no `import torch`.

    It wraps a torch tensor (the same native tensor), a NumPy array (the same memory, unless that
    is read-only or laid out as torch cannot read it) or any DLPack producer.
    """

    _ptr: _ffi.ts_tensor

    def __init__(self, array: object) -> None:
        if isinstance(array, Tensor):
            self._own(lib.ts_tensor_from_impl(array.address))
        elif is_torch(array):
            self._own(lib.ts_tensor_from_impl(tensor_impl(array)))
        elif is_numpy(array):
            from torchshim._common.numpy_arrays import shareable

            self._consume(shareable(array).__dlpack__())  # type: ignore[arg-type]
        elif hasattr(array, "__dlpack__"):
            self._consume(_newest_capsule(array))
        else:
            raise wrong_type("the array", "a torch tensor, NumPy array or DLPack producer", array)

    def _consume(self, capsule: object) -> None:
        self._own(_bridge.consume_capsule(capsule, lib.ts_tensor_from_dlpack))

    def _describe(self) -> _Description:
        return _Description(*take(lib.ts_tensor_describe(self._ptr)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._describe().shape

    @property
    def dtype(self) -> str:
        """Torch's name for the element type, such as "float32"."""
        return self._describe().dtype

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._describe().device

    @property
    def requires_grad(self) -> bool:
        return self._describe().requires_grad

    @property
    def nbytes(self) -> int:
        """The number of elements times the size of one."""
        return self._describe().nbytes

    @property
    def data_address(self) -> int:
        """The address of its first element, or 0 if it has no dense memory."""
        return self._describe().data_address

    def numpy(self) -> Array:
        """An array over the same memory, detached from autograd.

        Raises TypeError if NumPy cannot hold the tensor, as with bfloat16 or on a GPU.
        """
        array: Array | Tensor = take(lib.ts_tensor_get(self._ptr), as_numpy)
        if isinstance(array, Tensor):
            raise TypeError(f"NumPy cannot hold {self!r}: convert it through .torch() first")
        return array

    def torch(self) -> torch.Tensor:
        """The same native tensor as a `torch.Tensor`, with its autograd history."""
        return take_typed(lib.ts_tensor_get(self._ptr), torch_wrapper())

    def copy(self) -> Tensor:
        """A tensor with the same values in new memory, detached from autograd."""
        return Tensor._adopt(lib.ts_tensor_copy(self._ptr))

    def _row(self, index: int) -> Tensor:
        return Tensor._adopt(lib.ts_tensor_row(self._ptr, index))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.numpy()
        converted = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
        if copy is False and converted is not array:
            raise ValueError(f"converting {array.dtype} to {converted.dtype} needs a copy")
        return converted

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        """Raises BufferError for a tensor, device or `copy=False` that DLPack cannot serve."""
        own_device = self.__dlpack_device__()
        if own_device[0] != _DLPACK_CPU:
            # Only torch can order the consumer's stream after its own.
            producer = self.torch().detach()
            return producer.__dlpack__(
                stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
            )
        if dl_device is not None and tuple(dl_device) != own_device:
            raise BufferError(f"a CPU tensor cannot be exported to device {dl_device}")
        versioned = max_version is not None and max_version[0] >= 1
        copying = constants.TS_COPY_IF_NEEDED if copy is None else _COPYING[bool(copy)]
        return take(lib.ts_tensor_to_dlpack(self._ptr, versioned, copying))

    def __dlpack_device__(self) -> tuple[int, int]:
        return take_typed(lib.ts_tensor_dlpack_device(self._ptr))

    def _summary(self) -> str:
        shape, dtype, device, *_ = self._describe()
        return f"{dtype}{list(shape)} on {device}"


def as_tensor(impl: int) -> Tensor:
    return Tensor._adopt(lib.ts_tensor_from_impl(impl))


def as_numpy(impl: int) -> Array | Tensor:
    from torchshim._common.numpy_arrays import view_of

    array = view_of(impl)
    return as_tensor(impl) if array is None else array


def is_array(value: object) -> bool:
    return isinstance(value, Tensor) or is_torch(value) or is_numpy(value)


def wrapper_for(array: object) -> Wrapper:
    """The wrapper that returns tensors in the same form as `array`: torch, NumPy or `Tensor`."""
    return torch_wrapper() if is_torch(array) else as_numpy if is_numpy(array) else as_tensor


class DType(str):
    """Marks the name of a dtype in a request."""


_torch_tensor_types: set[type] = set()


class Values(Request):
    """Encodes TorchScript values. `wrap` converts results to the array type of the arguments."""

    __slots__ = ("wrap",)

    def __init__(self, value: object, wrap: Wrapper = as_tensor) -> None:
        self.wrap = wrap
        self._kept = [value]
        if type(value) is tuple and value and _torch_tensor_types.issuperset(map(type, value)):
            # Fast path for a tuple of torch tensors. The general path measurably slows a call.
            self.wrap = torch_wrapper()
            self += (_TUPLE, len(value), len(value))
            for tensor in value:
                self += (_TENSOR, tensor_impl(tensor), 0)
        else:
            self.add(value, 0)

    def add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in _torch_tensor_types:
            self.wrap = torch_wrapper()
            self += (_TENSOR, tensor_impl(value), 0)
        elif kind is DType:
            self.add_bytes(constants.TS_DTYPE, value.encode())
        else:
            Request.add(self, value, depth)

    def add_other(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._kept.append(native := Tensor.cast(value))
            self += (_TENSOR, native.address, 0)
        elif is_torch(value):
            _torch_tensor_types.add(type(value))
            self.add(value, depth)
        elif is_numpy(value):
            self.add_numpy(value, depth)
        elif hasattr(type(value), "__dlpack__"):
            self.add(Tensor(value), depth)
        elif is_numpy(value, "generic") and isinstance(value.item(), (int, float, complex)):
            self.add(value.item(), depth)
        elif is_torch(value, "dtype"):
            self.add(DType(str(value).removeprefix("torch.")), depth)
        elif is_torch(value, "device"):
            self.add(str(value), depth)
        elif isinstance(value, enum.Enum):
            self.add(value.value, depth)
        elif isinstance(value, bytes):
            raise TypeError("TorchScript has no bytes: pass a str")
        elif (
            isinstance(value, (Handle, Opaque)) or callable(value) or not hasattr(value, "__dict__")
        ):
            super().add_other(value, depth)
        else:
            self.add_instance(value, depth)

    def add_numpy(self, array: Any, depth: int) -> None:
        if self.wrap is as_tensor:
            self.wrap = as_numpy
        self.add(Tensor(array), depth)

    def add_instance(self, value: object, depth: int) -> None:
        """Sends the fields of a plain object, which may stand for a TorchScript class instance."""
        try:
            self.add_pairs(constants.TS_INSTANCE, vars(value), depth)
        except TypeError:
            raise TypeError(f"libtorch cannot take a {type(value).__name__}") from None
