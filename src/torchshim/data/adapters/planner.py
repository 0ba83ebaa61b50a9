"""The `Planner`, through which an adapter records guards and describes nested datasets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchshim.data.guards import Guards
from torchshim.data.layout import Layout
from torchshim.data.refusal import NotNative

_MAX_TRANSLATED = 256  # each takes time to translate, and has guards to check at every batch


class Planner(Guards):
    """`index` is a zero of the sampler's index type, which a dataset's code may depend on."""

    def __init__(
        self,
        describe: Callable[[Any, Planner], Layout],
        index: Any,
        collate_fn: Any,
        makes_trials: bool,
    ) -> None:
        super().__init__()
        self._describe, self.index, self.collate_fn = describe, index, collate_fn
        self.makes_trials = makes_trials
        self.translated = 0  # datasets whose own code had to be read

    def layout_of(self, dataset: Any, index: Any = None) -> Layout:
        outer = self.index
        self.index = outer if index is None else index
        try:
            return self._describe(dataset, self)
        finally:
            self.index = outer

    def note_translation(self) -> None:
        self.translated += 1
        if self.translated > _MAX_TRANSLATED:
            raise NotNative(
                f"it joins more than {_MAX_TRANSLATED} datasets", "Join their arrays instead."
            )

    def members(self, dataset: object, name: str) -> Any:
        """Reads an attribute that is a short list, tuple or dict, and guards its items."""
        container = self.attribute(dataset, name)
        if not isinstance(container, (list, tuple, dict)):
            kind = type(container).__name__
            raise NotNative(f"`{name}` of a {type(dataset).__name__} is a {kind}", "Use a list.")
        return self.items(container)
