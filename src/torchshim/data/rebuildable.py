"""Handles that pickle as the settings from which they can be made again."""

from __future__ import annotations

import copyreg
from typing import Any

from torchshim._native.handle import Handle
from torchshim.data.sampler_state import require_state

PICKLE_VERSION = 2


class Rebuildable(Handle):
    """A subclass's own attributes are kept too, and its `__init__` is not called."""

    def _settings(self) -> dict[str, Any]:
        """The arguments of `_rebuild`. Stored pickles hold them, so their names are fixed."""
        raise NotImplementedError

    def _rebuild(self, settings: dict[str, Any]) -> None:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        self._require_open()
        ours = {
            name
            for base in type(self).__mro__
            if base.__module__.startswith("torchshim.")
            for name in base.__annotations__
        }
        others = {name: value for name, value in vars(self).items() if name not in ours}
        state = {"version": PICKLE_VERSION, "settings": self._settings(), "attributes": others}
        # Pickle refuses `__newobj__` for a sampler, whose `__class__` need not be its type.
        return copyreg._reconstructor, (type(self), object, None), state  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_state(state, PICKLE_VERSION)
        vars(self).update(state["attributes"])
        self._rebuild(state["settings"])
