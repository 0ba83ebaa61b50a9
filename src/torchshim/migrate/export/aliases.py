"""Tracks tensors that may share memory in TorchScript, but that a cond has copied apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchshim._common.trees import leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export.refusal import BRANCH, refusal
from torchshim.migrate.torch_internals import memory_of, version_of

SHARED = (
    f"{BRANCH} passes on something that is later changed in place, "
    "and torch.cond would pass on a copy"
)


class _Choice(NamedTuple):
    """An output of a cond, and what each side would have given in its place."""

    cond: int
    output: torch.Tensor
    sides: tuple[Any, Any]
    origins: frozenset[int]


class Aliases:
    def __init__(self) -> None:
        self._choices: dict[int, _Choice] = {}
        self._conds = 0
        self._parted: dict[int, tuple[torch.Tensor, SourceLocation | None]] = {}
        self._stale: dict[int, SourceLocation | None] = {}

    def note_cond(
        self, outputs: Iterable[tuple[torch.Tensor, Any, Any]], place: SourceLocation | None
    ) -> None:
        """Records a cond. Each item is an output, and the values that the two sides give for it."""
        self._conds += 1
        for output, first, second in outputs:
            memory = memory_of(output)
            given = (self._origins(x) for x in (first, second) if isinstance(x, torch.Tensor))
            origins = frozenset([memory]).union(*given)
            self._choices[memory] = _Choice(self._conds, output, (first, second), origins)
            for each in (output, first, second):
                if isinstance(each, torch.Tensor):
                    self._parted.setdefault(memory_of(each), (each, place))

    def require_current(self, value: Any) -> list[torch.Tensor]:
        """Refuses a tensor whose copy was written to. Returns the tensors that have copies."""
        found = []
        for _, leaf in leaves(value) if self._parted else ():
            memory = memory_of(leaf) if isinstance(leaf, torch.Tensor) else None
            if memory in self._stale:
                raise refusal(SHARED, self._stale[memory])
            found += [leaf] if memory in self._parted else []
        return found

    @contextlib.contextmanager
    def using(self, arguments: Any) -> Iterator[None]:
        """Wraps an operator. If it writes to a tensor, that tensor's copies are marked stale."""
        tensors = [(each, version_of(each)) for each in self.require_current(arguments)]
        yield
        for tensor, version in tensors:
            if version_of(tensor) != version:
                memory = memory_of(tensor)
                others = (each for key, (each, _) in self._parted.items() if key != memory)
                stale = map(memory_of, self._among(others, tensor))
                self._stale |= dict.fromkeys(stale, self._parted[memory][1])

    def may_share(self, first: Any, second: Any) -> bool:
        """Whether the two are views of one memory on any path through the conds."""
        pending, seen = [(first, second)], set()
        while pending:
            pair = pending.pop()
            if not all(isinstance(each, torch.Tensor) for each in pair):
                continue
            memories = tuple(map(memory_of, pair))
            if memories[0] == memories[1]:
                return True
            choices = [self._choices.get(memory) for memory in memories]
            if memories in seen or not any(choices):
                continue
            seen.add(memories)
            # Outputs of one cond always come from the same side, so trace them back together.
            last = max(choice.cond for choice in choices if choice)
            options = [
                choice.sides if choice and choice.cond == last else (tensor, tensor)
                for choice, tensor in zip(choices, pair, strict=True)
            ]
            pending += zip(*options, strict=True)
        return False

    def _among(self, values: Iterable[Any], tensor: torch.Tensor) -> list[torch.Tensor]:
        """Those of the values that may share the tensor's memory."""
        origins = self._origins(tensor)
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        near = (each for each in tensors if not origins.isdisjoint(self._origins(each)))
        return [each for each in near if self.may_share(each, tensor)]

    def _origins(self, tensor: torch.Tensor) -> frozenset[int]:
        """The storages that the tensor may have, on any path through the conds."""
        memory = memory_of(tensor)
        return self._choices[memory].origins if memory in self._choices else frozenset([memory])
