"""State that does not fit one fixed buffer: counters, lists, tensors set up by the first call.

A call loads each such attribute from buffers, and stores it again. If the initial values are of
another kind than the later ones, the program holds the method twice, in a cond on a flag.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchshim._common.trees import leaves, map_leaves
from torchshim.jit.source import SourceLocation
from torchshim.migrate.export import numbers, state, state_layouts
from torchshim.migrate.export.aliases import Aliases
from torchshim.migrate.export.branch import ModelRaises
from torchshim.migrate.export.dynamic_sizes import DynamicSizes
from torchshim.migrate.export.internals import torch_symbols
from torchshim.migrate.export.refusal import NotExportable, Unsupported, named, refusal
from torchshim.migrate.export.state_cells import Buffer, Cell
from torchshim.migrate.export.tensor_list import TensorList
from torchshim.migrate.torch_internals import buffers_of, version_of


class Wanted(NamedTuple):
    """An attribute's layout, and the line that last called for more room."""

    layout: Any
    place: SourceLocation | None


Layouts = dict[int, Wanted]
"""The layout of each attribute, keyed by its index in `slots_below` of the freshly built model."""


class NeedsRoom(NotExportable):
    """The export must start again with these layouts."""

    layouts: Layouts


class Host(Protocol):
    """What is needed of the `Run`."""

    sizes: DynamicSizes
    aliases: Aliases
    notes: dict[str, None]
    place: SourceLocation | None

    def changed_at(self, name: str) -> SourceLocation | None: ...

    def move_to(self, place: SourceLocation | None) -> None: ...

    def choose(self, flag: torch.Tensor, then: Callable[[], Any], otherwise: Any) -> Any: ...


def _containers(value: Any) -> Iterator[Any]:
    """The lists, dicts and objects in a value, which can all be changed in place."""
    if isinstance(value, (list, dict)) or state.is_object(value):
        yield value
    if isinstance(value, (list, dict, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item)


def _seen_in_lists(value: Any) -> list[tuple[torch.Tensor, int]]:
    return [each for _, leaf in leaves(value) if isinstance(leaf, TensorList) for each in leaf.seen]


def _tensors(value: Any) -> list[torch.Tensor]:
    listed = {id(tensor): tensor for tensor, _ in _seen_in_lists(value)}
    return [*state.Contents(value).tensors, *listed.values()]


def _sharers(values: Sequence[Any], kept: Sequence[int], aliases: Aliases) -> set[int]:
    """The indices of values that share a tensor, where at least one of the pair is in `kept`."""
    held = [(key, tensor) for key, value in enumerate(values) for tensor in _tensors(value)]
    containers = [id(each) for value in values for each in _containers(value)]
    if any(containers.count(id(each)) > 1 for key in kept for each in _containers(values[key])):
        raise Unsupported("the model changes a list, dict or object that two attributes hold")
    return {
        each
        for ours in held
        if ours[0] in kept
        for theirs in held
        if ours is not theirs and aliases.may_share(ours[1], theirs[1])
        for each in (ours[0], theirs[0])
    }


def _copy(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if leaf.numel() == 0:
        return torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    return leaf.detach().clone()


class KeptState:
    """Gives a model that has just been built the buffers for these layouts."""

    def __init__(self, model: torch.nn.Module, wanted: Layouts, classes: Mapping[str, Any]) -> None:
        slots = state.slots_below(model)
        self._model, self.layouts = model, wanted
        self._shared = _sharers([slot.value for slot in slots], list(wanted), Aliases())
        self._cells = {
            key: Cell(slots[key], each.layout, model, classes) for key, each in wanted.items()
        }
        self._addresses = [
            (self._cells[key].holder if key in wanted else slot.holder, slot.name)
            for key, slot in enumerate(slots)
        ]
        cells = self._cells.values()
        self._last_sizes = {
            name: Buffer(model, f"last_{name}", numbers.as_tensor(0))
            for name in dict.fromkeys(name for cell in cells for name in cell.input_sizes())
        }
        self._is_set_up: Buffer | None = None
        if all(
            state_layouts.has_room(c.layout, state_layouts.described(c.initial, {}), {})
            for c in cells
        ):
            for cell in cells:
                cell.store(cell.initial)
        else:
            self._is_set_up = Buffer(model, "is_set_up", numbers.as_tensor(False))

    def call(self, run: Host, method: Callable[[], Any]) -> Any:
        """Calls the method, and assigns the new state to the buffers' attributes."""
        uses = _Uses(set(self._shared))
        phase = functools.partial(self._phase, run, method, uses)
        run.notes.update({note: None for cell in self._cells.values() for note in cell.notes()})

        def later() -> Any:
            steady = functools.partial(phase, lambda cell: cell.load(run.sizes.named))
            if not self._last_sizes:
                return steady()
            sizes = self._last_sizes.items()
            same = (buffer.get() == numbers.as_tensor(run.sizes.named[n]) for n, buffer in sizes)
            flag = functools.reduce(torch.logical_and, same)
            return run.choose(flag, steady, lambda: self._at_new_sizes(run, phase))

        if self._is_set_up is None:
            return later()
        first = functools.partial(phase, lambda cell: map_leaves(_copy, cell.initial))
        result = run.choose(self._is_set_up.get(), later, first)
        self._is_set_up.set(numbers.as_tensor(True))
        return result

    def _at_new_sizes(self, run: Host, phase: Callable[..., Any]) -> Any:
        """Records the case where the input sizes differ from those of the previous call."""
        last = {name: buffer.get().item() for name, buffer in self._last_sizes.items()}
        for name, size in last.items():
            torch_symbols.expect(size >= 1)
            if len(last) == 1:
                torch_symbols.expect(size != run.sizes.named[name])
        try:
            return phase(lambda cell: cell.load(last))
        except NeedsRoom:
            raise
        except Exception:
            note = (
                f"the program rejects a call where {' or '.join(last)} is not as in the call "
                f"before, because of {named(run.place)}"
            )
            run.notes[note] = None
            raise ModelRaises(note) from None

    def _phase(
        self, run: Host, method: Callable[[], Any], uses: _Uses, load: Callable[[Cell], Any]
    ) -> Any:
        resting = {key: cell.holder[cell.name] for key, cell in self._cells.items()}
        try:
            for key, cell in self._cells.items():
                run.move_to(self.layouts[key].place)  # It is the origin of any unknown size.
                cell.holder[cell.name] = load(cell)
            run.move_to(None)
            before = [state.Contents(holder[name]) for holder, name in self._addresses]
            result = method()
            values = [holder[name] for holder, name in self._addresses]
            self._require_room(run, before, values)
        finally:
            for key, cell in self._cells.items():
                cell.holder[cell.name] = resting[key]
        run.aliases.require_current([result, values])
        if self._cells:
            self._require_own_copies(run, uses, before, values)
        for key, cell in self._cells.items():
            cell.store(values[key])
        for name, buffer in self._last_sizes.items():
            buffer.set(numbers.as_tensor(run.sizes.named[name]))
        return result

    def _require_room(self, run: Host, before: list[state.Contents], values: list[Any]) -> None:
        buffers = {id(holder) for holder in map(buffers_of, self._model.modules())}
        wanted, sizes = dict(self.layouts), run.sizes.named
        for key, (holder, name) in enumerate(self._addresses):
            old, new = before[key], values[key]
            if key not in wanted and old.equals(old.value):
                is_buffer = id(holder) in buffers
                if old.equals(new) or (is_buffer and state.is_alike(old.value, new)):
                    continue
            try:
                if key not in wanted and any(map(state.is_object, old.leaves.values())):
                    raise Unsupported("a program cannot replace an object that the model came with")
                layout = state_layouts.described(new, sizes)
                if key in wanted:
                    layout = state_layouts.widened(wanted[key].layout, layout, sizes)
                    if repr(layout) == repr(wanted[key].layout):
                        continue
                wanted[key] = Wanted(layout, run.changed_at(name))
            except Unsupported as error:
                reason = f"the model changes {name!r}, and {error}"
                raise refusal(reason, run.changed_at(name)) from None
        if any(each is not self.layouts.get(key) for key, each in wanted.items()):
            needs = NeedsRoom("the model's state needs other buffers")
            needs.layouts = wanted
            raise needs

    def _require_own_copies(
        self, run: Host, uses: _Uses, before: list[state.Contents], values: list[Any]
    ) -> None:
        """Refuses a shared tensor that is changed in place, since each buffer holds a copy."""
        uses.shared |= _sharers(values, list(self._cells), run.aliases)
        for key, old in enumerate(before):
            listed = itertools.chain(_seen_in_lists(old.value), _seen_in_lists(values[key]))
            if any(version_of(tensor) != version for tensor, version in listed):
                uses.shared.add(key)
                uses.written.add(key)
            uses.written |= {key} if old.has_written_tensors() else set()
            uses.moved |= {key} if key in self._cells or not old.equals(values[key]) else set()
        if uses.shared and uses.written & (uses.shared | uses.moved):
            name = self._addresses[min(uses.shared & self._cells.keys())][1]
            raise refusal(
                f"{name!r} shares a tensor that the model may change in place, "
                "but a program would give each holder its own copy",
                run.changed_at(name),
            )


class _Uses:
    """The indices of the attributes whose tensors some call shares, writes to or replaces."""

    def __init__(self, shared: set[int]) -> None:
        self.shared, self.written, self.moved = shared, set[int](), set[int]()
