"""Arrays nested in tuples, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each item that is no container, with the subscripts that lead to it."""
    if isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(tree, (tuple, list)):
        for index, item in enumerate(tree):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, tree


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same classes, around the changed leaves."""
    if isinstance(tree, Mapping):
        changed: Any = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, item in tree.items():
            changed[key] = map_leaves(change, item)
        return changed
    if isinstance(tree, (tuple, list)):
        items = [map_leaves(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return change(tree)
