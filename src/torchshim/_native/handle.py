"""Ownership of native objects: what Java's `Pointer` does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from torchshim._common.argument_checks import instance, integer, sequence_index
from torchshim._native import _ffi
from torchshim._native.library import check, ffi, handle_classes, is_open, lib, take
from torchshim.errors import ClosedError, TraceError

H = TypeVar("H", bound="Handle")
D = TypeVar("D", bound="DefaultConstructible")

MAX_ARRAY_LENGTH = 100_000


class Handle:
    """Owns one reference to a libtorch object.

    Two handles are equal when they refer to the same object.
    """

    _ctype: ClassVar[Any]
    # An ffi.gc pointer. `close` deletes the instance attribute, which exposes this null default.
    _ptr: _ffi.Pointer = ffi.NULL
    _hash: int | None = None

    def __init_subclass__(cls, struct: str | None = None, kind: str | None = None) -> None:
        if struct is not None:
            cls._ctype = ffi.typeof(f"{struct} *")
            handle_classes[kind or cls.__name__] = cls

    def __init__(self) -> None:
        raise TypeError(f"{type(self).__name__} is not constructed directly")

    @classmethod
    def _adopt(cls: type[H], status: _ffi.NewHandle) -> H:
        handle = object.__new__(cls)
        handle._own(status)
        return handle

    def _own(self, status: _ffi.NewHandle) -> None:
        owned = ffi.gc(ffi.cast(self._ctype, check(status)), lib.ts_release)
        if self._ptr:
            raise TypeError(f"this {type(self).__name__} is initialized already: make a new one")
        self._ptr = owned

    def _require_open(self) -> None:
        if not self._ptr:
            raise ClosedError(f"the {type(self).__name__} is closed")

    @property
    def address(self) -> int:
        """The address of the native object."""
        return check(lib.ts_address(self._ptr))

    @property
    def closed(self) -> bool:
        return not self._ptr

    def close(self) -> None:
        """Drops this reference. Aliases, children and calls in progress keep theirs."""
        self.__dict__.pop("_ptr", None)

    @classmethod
    def cast(cls: type[H], handle: Handle) -> H:
        """Another wrapper of the same object. Raises TypeError if it is not of this class."""
        source = instance("the handle", handle, cls)
        source._require_open()
        alias = object.__new__(type(source))
        alias.__dict__.update(source.__dict__)
        return alias

    def __enter__(self: H) -> H:
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _identity(self) -> object:
        return take(lib.ts_identity(self._ptr))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        if self.closed or other.closed:
            return self is other
        return self._ctype is other._ctype and self._identity() == other._identity()

    def __hash__(self) -> int:
        # Remembered, so that closing a handle does not lose it in a set.
        if self._hash is None:
            self._hash = hash(self._identity())
        return self._hash

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} refers to native memory and cannot be pickled")

    def _summary(self) -> str:
        return f"at {self.address:#x}"

    def __repr__(self) -> str:
        try:
            summary = self._summary()
        except ClosedError:
            summary = "closed"
        except TraceError:
            summary = "in use"
        except (RuntimeError, TypeError, ValueError):
            summary = Handle._summary(self)
        return f"<{type(self).__name__} {summary}>"


class DefaultConstructible(Handle):
    """A handle whose class has Java's array constructor."""

    @classmethod
    def array(cls: type[D], n: int) -> HandleArray[D]:
        """`n` default objects, at most 100,000."""
        return HandleArray([cls() for _ in range(integer("n", n, 0, MAX_ARRAY_LENGTH))])


class HandleArray(Generic[H]):
    """Native objects with a cursor. An element outlives its array."""

    def __init__(self, elements: list[H]) -> None:
        self._elements: list[H] | None = elements
        self._position = 0

    def _open_elements(self) -> list[H]:
        if (elements := self._elements) is None:
            raise ClosedError("the array is closed")
        return elements

    def __len__(self) -> int:
        return len(self._open_elements())

    def __getitem__(self, index: int) -> H:
        elements = self._open_elements()
        element = elements[sequence_index(index, len(elements), "elements")]
        return type(element).cast(element)

    def __iter__(self) -> Iterator[H]:
        return (self[index] for index in range(len(self)))

    @property
    def position(self) -> int:
        """The cursor. Setting it out of range raises IndexError."""
        self._open_elements()
        return self._position

    @position.setter
    def position(self, index: int) -> None:
        self._position = integer("position", index, 0, len(self) - 1, IndexError)

    @property
    def current(self) -> H:
        """The element under the cursor."""
        return self[self._position]

    @property
    def address(self) -> int:
        """The address of the first element, or 0 if there is none."""
        return self[0].address if len(self) else 0

    @property
    def closed(self) -> bool:
        return self._elements is None

    def close(self) -> None:
        self._elements = None

    def __enter__(self) -> HandleArray[H]:
        self._open_elements()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an array refers to native memory and cannot be pickled")

    def __repr__(self) -> str:
        if (elements := self._elements) is None:
            return "<HandleArray closed>"
        kind = type(elements[0]).__name__ if elements else "elements"
        return f"<HandleArray of {len(elements)} {kind}, at position {self._position}>"


def live_handles() -> dict[str, int]:
    """Counts the native objects that handles keep alive, by class. An absent class reads as 0."""
    counts: dict[str, int] = take(lib.ts_live_handles()) if is_open() else {}
    return +Counter(counts)
