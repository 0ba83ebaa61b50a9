from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from torchshim._native._ffi import NewHandle, Reply, Status

_T = TypeVar("_T")

def configure(
    raise_failure: Callable[[int, str, Any], NoReturn],
    adopt_handle: Callable[[str, int], object],
    named_tuple: Callable[[str, tuple[str, ...], tuple[Any, ...]], object],
    /,
) -> int:
    """Sets what replies are built with, and returns the address of the ts_host."""

def check(status: Status | NewHandle, /) -> int:
    """Returns a status, or raises the failure that it stands for."""

def take(reply: Reply, wrap: int | Callable[[int], object] = ..., /) -> Any:
    """Converts and frees a reply, or raises its failure.

    `wrap` makes each tensor's Python object. It takes the address of a TensorImpl, or is itself
    the address of torch's C++ function for that.
    """

def take_typed(reply: Reply, wrap: int | Callable[[int], object] = ..., /) -> _T:  # type: ignore[type-var]
    """As `take`, for a caller whose return annotation states what the reply holds."""

def consume_capsule(capsule: object, consumer: Callable[[int, int], NewHandle], /) -> NewHandle:
    """Passes a DLPack capsule's tensor to `consumer`, with whether it is versioned.

    It marks the capsule as used, unless that fails.
    """

def call_then_clean_up(
    cleanup: Callable[[], object], function: Callable[..., _T], /, *arguments: Any
) -> _T:
    """Calls `function` and then `cleanup`, wherever Ctrl-C strikes.

    A `cleanup` that raises is called again, so it must be safe to repeat from any point.
    """

def gather_planned(planned: list[Any], /) -> Any:
    """Gathers the batch at the last offset of `[job, *offsets]`, and removes that offset.

    Raises IndexError if there is none, or if Python must see to this batch.
    """

def guards_hold(guards: tuple[list[Any], ...], /) -> bool:
    """Whether attributes, lists and the results of calls are as `data/guards.py` noted them."""

def read_items(root: Any, rows: bytes, path: tuple[Any, ...], form: Any, /) -> Any:
    """What lies at the end of `path` in each of these int64 rows of a list or tuple.

    A step of the path is (a container's type, its length, a key). If `form` is a type, the result
    is a list of such objects. If it is (shape, type, type, are_floats), it is a bytearray of
    float64 or int64. Raises ValueError for a row that is missing or has another form.
    """

def index_table(items: tuple[Any, ...], /) -> bytes:
    """The addresses and values of a list's items. It is valid for as long as `items` lives."""

def look_up(indices: list[Any], table: bytes, rows: bytes, /) -> bytes | None:
    """The items of a list at these positions. Both `rows` and the result are arrays of int64.

    Returns None unless each position is in the list, and holds a plain int of at least 0. `table`
    only saves time, so it may be empty or out of date.
    """

def next_thread_number() -> int:
    """Uses up one of the numbers that Python gives out, in order, to each thread that enters it."""
