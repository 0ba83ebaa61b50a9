"""Which rows a loader's splits hold, so that a state of another split is refused."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from torchshim._common.argument_checks import is_from
from torchshim.data.indices import as_rows
from torchshim.data.reachable import reachable
from torchshim.data.sampler_state import AnotherSplit

_PROBED_ROWS = 16


def _indices_of(value: Any) -> Any:
    if any(is_from("torch.utils.data", name, value) for name in ("Subset", "SubsetRandomSampler")):
        return vars(value).get("indices")
    if is_from("datasets", "Dataset", value) and value._indices is not None:
        return value._indices.column(0)
    return None


def _checksum(indices: Any) -> int | None:
    if isinstance(indices, range):
        return zlib.crc32(repr(indices).encode())
    rows = as_rows(indices.to_numpy() if hasattr(indices, "to_numpy") else indices)
    return None if rows is None else zlib.crc32(rows.data)


class Splits:
    """Checksums of the splits' indices, both from when the loader was made and as last seen.

    A state may match either, since a program may change the indices as it runs, and make the same
    changes after resuming.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._known: dict[str, tuple[object, int | None]] = {}
        self.latest: dict[str, int] = {}
        self.refresh(roots)
        self._first = self.latest

    def refresh(self, roots: Mapping[str, Any]) -> None:
        """Updates the checksums, recomputing one only if a sample of its indices has changed."""
        known = {}
        for path, value in reachable(roots).items():
            if isinstance(indices := _indices_of(value), Mapping) or not hasattr(
                indices, "__len__"
            ):
                continue
            if isinstance(indices, (list, tuple)) or hasattr(indices, "tolist"):
                step = len(indices) // _PROBED_ROWS + 1
                sample = as_rows(indices[::step])
                probe: object = len(indices), None if sample is None else sample.tobytes()
            else:
                probe = indices
            old_probe, checksum = self._known.get(path, (None, None))
            known[path] = probe, checksum if probe == old_probe else _checksum(indices)
        self._known = known
        self.latest = {path: value for path, (_, value) in known.items() if value is not None}

    def saved(self) -> list[dict[str, int]]:
        return [self._first] if self._first == self.latest else [self._first, self.latest]

    def require_same(self, saved: list[dict[str, int]], roots: Mapping[str, Any]) -> None:
        self._known = {}
        self.refresh(roots)
        for path in self.latest:
            theirs = {each[path] for each in saved if path in each}
            if theirs and theirs.isdisjoint((self._first.get(path), self.latest[path])):
                raise AnotherSplit(
                    f"the state is for another split: `{path}` holds other rows than when it was "
                    f"saved, so held-out rows could be trained on. Seed the split, as in "
                    f"random_split(..., generator=torch.Generator().manual_seed(0))"
                )
