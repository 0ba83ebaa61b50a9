"""One rank's logging maps, as typed fields."""

from __future__ import annotations

import array
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, overload

from torchshim._common.argument_checks import wrong_type
from torchshim.ddp.logging_data import DDPLoggingData, split_maps

T = TypeVar("T")

_TORCH_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}

KEY_TYPES: dict[str, type] = {}
"""Whether each key that has a field is in the map of ints or of strs."""


class Context(NamedTuple):
    """What a recorder or a text log knows beyond the two maps."""

    run: str | None = None
    model: str | None = None
    started_ns: int = 0
    parameter_names: tuple[str, ...] = ()
    syncs_buffers: bool | None = None
    exception: str | None = None
    unused_names: tuple[str, ...] = ()
    history: Any = None  # of the whole recording, and shared by its snapshots


class _Field(Generic[T]):
    def __init__(self, key: str, stored: type, parse: Callable[[Any], T | None]) -> None:
        self._key, self._parse = key, parse
        KEY_TYPES[key] = stored

    @overload
    def __get__(self, snapshot: None, owner: type) -> _Field[T]: ...
    @overload
    def __get__(self, snapshot: Snapshot, owner: type) -> T | None: ...
    def __get__(self, snapshot: Snapshot | None, owner: type) -> _Field[T] | T | None:
        if snapshot is None:
            return self
        value = snapshot.raw(self._key)
        return None if value is None or value == "N/A" else self._parse(value)


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"-?\d+", text)]


def _count(key: str) -> _Field[int]:
    return _Field(key, int, int)


def _flag(key: str) -> _Field[bool]:
    return _Field(key, int, bool)


def _seconds(key: str) -> _Field[float]:
    return _Field(key, int, lambda nanoseconds: nanoseconds / 1e9 if nanoseconds > 0 else None)


def _instant(key: str) -> _Field[int]:
    return _Field(key, int, lambda nanoseconds: nanoseconds if nanoseconds > 0 else None)


def _text(key: str) -> _Field[str]:
    return _Field(key, str, str)


def _list(key: str) -> _Field[list[int]]:
    return _Field(key, str, _numbers)


@functools.lru_cache(maxsize=256)
def _positions(keys: tuple[str, ...]) -> dict[str, int]:
    mistyped = [key for key in keys if KEY_TYPES.get(key) is str]
    if mistyped:
        raise TypeError(f"{mistyped[0]} must be a string")
    return {key: position for position, key in enumerate(keys)}


@functools.lru_cache(maxsize=256)
def _shared(items: tuple[tuple[str, str], ...]) -> dict[str, str]:
    for key, value in items:
        if not isinstance(value, str) or KEY_TYPES.get(key) is int:
            raise TypeError(
                f"{key} must be {'an integer' if KEY_TYPES.get(key) is int else 'a string'}"
            )
    return dict(items)


class Snapshot:
    """A `DDPLoggingData`, or a dict of its maps, with units.

    Times are seconds, sizes are bytes, and `*_ns` are exact Unix nanoseconds on the rank's own
    clock. A field is None for an absent key, for "N/A" and for an event that never happened.
    """

    # Long runs hold a million of these, so equal key layouts and strings are stored once.
    __slots__ = ("_context", "_ints", "_positions", "_strs")

    def __init__(self, data: DDPLoggingData | Mapping[str, Any]) -> None:
        if not isinstance(data, (DDPLoggingData, Mapping)):
            raise wrong_type("data", "a DDPLoggingData or a dict", data)
        strs, ints = split_maps(data.to_dict() if isinstance(data, DDPLoggingData) else data)
        self._strs = _shared(tuple(strs.items()))
        self._positions = _positions(tuple(ints))
        try:
            self._ints = array.array("q", ints.values())
        except TypeError:
            key = next(key for key, value in ints.items() if not hasattr(value, "__index__"))
            raise wrong_type(key, "an integer", ints[key]) from None
        self._context = Context()

    def raw(self, key: str) -> Any:
        """The string or integer that DDP stored under a key, or None if the key is absent."""
        position = self._positions.get(key)
        return self._strs.get(key) if position is None else self._ints[position]

    rank = _count("rank")
    world_size = _count("world_size")
    iteration = _count("iteration")
    module_name = _text("module_name")
    backend_name = _text("backend_name")
    num_parameter_tensors = _count("num_parameter_tensors")
    total_parameter_size_bytes = _count("total_parameter_size_bytes")
    dtypes = _Field(
        "dtypes", str, lambda text: [_TORCH_DTYPES.get(n, n) for n in text.split(", ") if n]
    )
    device_ids = _list("device_ids")
    output_device = _Field("output_device", int, lambda index: int(index) if index >= 0 else None)

    bucket_cap_bytes = _count("bucket_cap_bytes")
    broadcast_buffers = _flag("broadcast_buffers")
    find_unused_parameters = _flag("find_unused_parameters")
    gradient_as_bucket_view = _flag("gradient_as_bucket_view")
    has_sync_bn = _flag("has_sync_bn")
    is_multi_device_module = _flag("is_multi_device_module")
    static_graph = _flag("static_graph")
    join_uneven_inputs = _flag("join_uneven_inputs")
    comm_hook = _text("comm_hook")

    master_addr = _text("master_addr")
    master_port = _Field("master_port", str, lambda text: next(iter(_numbers(text)), None))
    cuda_visible_devices = _text("cuda_visible_devices")
    gloo_socket_ifname = _text("gloo_socket_ifname")
    gloo_device_transport = _text("gloo_device_transport")
    gloo_num_threads = _count("gloo_num_threads")
    torch_distributed_debug = _text("torch_distributed_debug")

    forward_time = _seconds("forward_compute_time")
    backward_time = _seconds("backward_compute_time")
    comm_time = _seconds("backward_comm_time")
    overlap_time = _seconds("backward_compute_comm_overlap_time")
    avg_forward_time = _seconds("avg_forward_compute_time")
    avg_backward_time = _seconds("avg_backward_compute_time")
    avg_comm_time = _seconds("avg_backward_comm_time")
    avg_overlap_time = _seconds("avg_backward_compute_comm_overlap_time")
    forward_start_ns = _instant("forward_compute_time_start")
    backward_start_ns = _instant("backward_compute_time_start")
    backward_end_ns = _instant("backward_compute_time_end")
    comm_start_ns = _instant("backward_comm_time_start")
    comm_end_ns = _instant("backward_comm_time_end")

    bucket_sizes = _list("bucket_sizes")
    has_rebuilt_buckets = _flag("has_rebuilt_buckets")
    rebuilt_bucket_sizes = _list("rebuilt_bucket_sizes")
    rebuilt_per_bucket_param_indices = _Field(
        "rebuilt_per_bucket_param_indices",
        str,
        lambda text: [_numbers(b) for b in text.split(",") if b],
    )
    num_buckets_reduced = _count("num_buckets_reduced")
    grad_ready_order = _list("prev_iteration_grad_ready_order_indices")
    unused_parameter_size = _count("unused_parameter_size")
    can_set_static_graph = _flag("can_set_static_graph")
    has_error = _flag("has_error")
    error = _text("error")

    @property
    def run(self) -> str | None:
        """The recorder's id of the job that this came from; a restart has another."""
        return self._context.run

    @property
    def model(self) -> str | None:
        """The recorder's id of the DDP model, or else the module's class name."""
        return self._context.model or self.module_name

    @property
    def parameter_names(self) -> list[str] | None:
        """In the order of DDP's indices. Only a recorder knows them."""
        return list(self._context.parameter_names) or None

    @property
    def exception(self) -> str | None:
        """The exception that ended the recording. Only its last snapshot has it."""
        return self._context.exception

    @property
    def extra(self) -> dict[str, str | int]:
        """The keys that have no field, as they are."""
        return {key: value for key, value in self.to_dict().items() if key not in KEY_TYPES}

    @property
    def data(self) -> DDPLoggingData:
        """The raw maps, as a new native object."""
        return DDPLoggingData.from_dict(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Every raw key, in one flat dict as torch gives it."""
        return {**self._strs, **dict(zip(self._positions, self._ints, strict=True))}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot):
            return NotImplemented
        return (self.to_dict(), self._context) == (other.to_dict(), other._context)

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}, iteration {self.iteration}"
        return f"<Snapshot of {self.model!r}, {place}>"


# Functions rather than members, so that Context stays out of the public API.
def context_of(snapshot: Snapshot) -> Context:
    return snapshot._context


def set_context(snapshot: Snapshot, context: Context) -> None:
    snapshot._context = context
