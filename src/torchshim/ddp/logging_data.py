"""`DDPLoggingData`, the wrapper of `c10::DDPLoggingData`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from torchshim._common.argument_checks import instance, utf8, whole_number, wrong_type
from torchshim._native import _ffi
from torchshim._native.handle import DefaultConstructible
from torchshim._native.library import check, constants, lib, take, take_typed
from torchshim._native.request import Request
from torchshim.ddp.torch_internals import logger_maps, unwrap_ddp

V = TypeVar("V", str, int)

_STRS, _INTS = constants.TS_STRS_MAP, constants.TS_INTS_MAP


def split_maps(data: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The strs and the ints of a dict of the two maps, or of one flat dict."""
    if not isinstance(data, Mapping):
        raise wrong_type("data", "a mapping", data)
    if "strs_map" not in data and "ints_map" not in data:
        strs = {key: value for key, value in data.items() if isinstance(value, str)}
        return strs, {key: value for key, value in data.items() if key not in strs}
    strs, ints = data.get("strs_map") or {}, data.get("ints_map") or {}
    if not (isinstance(strs, Mapping) and isinstance(ints, Mapping)):
        raise TypeError("strs_map and ints_map must be mappings")
    return strs, ints


def _checked(which: int, items: Mapping[str, Any]) -> Request:
    if not isinstance(items, Mapping):
        raise wrong_type("a map", "a mapping", items)
    checked: dict[str, object] = {}
    for key, value in items.items():
        name = f"the value of {instance('a key', key, str)!r}"
        if which == _STRS:
            checked[key] = instance(name, value, str)
        else:
            checked[key] = int(value) if isinstance(value, bool) else whole_number(name, value)
    return Request(checked)


class MapView(MutableMapping[str, V]):
    """A live view of one C++ map, in key order. It keeps the map alive."""

    def __init__(self, owner: DDPLoggingData, which: int) -> None:
        owner._require_open()
        self._ptr = owner._ptr
        self._which = which

    def copy(self) -> dict[str, V]:
        return take_typed(lib.ts_ddp_items(self._ptr, self._which))

    def __len__(self) -> int:
        return check(lib.ts_ddp_size(self._ptr, self._which))

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and super().__contains__(key)

    def __getitem__(self, key: str) -> V:
        value: V | None = take(lib.ts_ddp_get(self._ptr, self._which, *utf8("a key", key)))
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: V) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        if not check(lib.ts_ddp_erase(self._ptr, self._which, *utf8("a key", key))):
            raise KeyError(key)

    def update(self, items: Any = (), /, **more: V) -> None:
        """Changes every item, or none if one is wrong."""
        changes = _checked(self._which, dict(items, **more))
        check(lib.ts_ddp_update(self._ptr, self._which, changes, False))

    def clear(self) -> None:
        self._replace_all({})

    def _replace_all(self, items: Mapping[str, V]) -> None:
        check(lib.ts_ddp_update(self._ptr, self._which, _checked(self._which, items), True))

    def __repr__(self) -> str:
        return repr(self.copy())


class DDPLoggingData(DefaultConstructible, struct="ts_ddp"):
    """The two maps in which DDP logs one rank's settings and timings. It compares by value."""

    _ptr: _ffi.ts_ddp

    def __init__(
        self, strs_map: Mapping[str, str] | None = None, ints_map: Mapping[str, int] | None = None
    ) -> None:
        self._own(lib.ts_ddp_new())
        if strs_map is not None:
            self.strs_map = strs_map
        if ints_map is not None:
            self.ints_map = ints_map

    @classmethod
    def from_torch(cls, ddp_model: Any) -> DDPLoggingData:
        """A copy of a running DistributedDataParallel's maps."""
        return cls(*logger_maps(unwrap_ddp(ddp_model).logger))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> DDPLoggingData:
        """Takes what `to_dict` gives, or one flat dict of strings and integers."""
        return cls(*split_maps(data))

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {"strs_map": self.strs_map.copy(), "ints_map": self.ints_map.copy()}

    @property
    def strs_map(self) -> MapView[str]:
        """Assigning replaces the whole map, or raises and leaves it as it was."""
        return MapView(self, _STRS)

    @strs_map.setter
    def strs_map(self, items: Mapping[str, str]) -> None:
        self.strs_map._replace_all(items)

    @property
    def ints_map(self) -> MapView[int]:
        """As `strs_map`. A value outside 64 bits raises OverflowError."""
        return MapView(self, _INTS)

    @ints_map.setter
    def ints_map(self, items: Mapping[str, int]) -> None:
        self.ints_map._replace_all(items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DDPLoggingData):
            return NotImplemented
        return self.to_dict() == other.to_dict()

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        return type(self), (self.strs_map.copy(), self.ints_map.copy())

    def _summary(self) -> str:
        return f"strs_map={self.strs_map!r}, ints_map={self.ints_map!r}"
