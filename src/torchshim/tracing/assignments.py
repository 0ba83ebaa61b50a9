"""Finds the traced code's assignments, as in `self.total = self.total + x`, and repeats them.

An assignment runs no operator. So the tensors that the layers hold are compared before and after.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torchshim._common.argument_checks import MAX_NESTING
from torchshim._common.torch_internals import is_torch
from torchshim._common.trees import map_leaves
from torchshim._common.uninterrupted_exit import call_then_clean_up
from torchshim.errors import TraceError
from torchshim.jit.module_builder import ModuleBuilder
from torchshim.jit.warning_listener import WarningListener
from torchshim.tracing.mirror import Mirror, identifier

_Keys = tuple[Hashable, ...]
_CONTAINERS = (tuple, list, dict, collections.deque)
_REGISTRIES = ("_parameters", "_buffers")
_MADE_ONCE = (
    ", which a second call does not, so the trace leaves that out and always starts from the "
    "earlier tensor: to trace the later calls, call the model once beforehand"
)
_ALWAYS_MADE = (
    ", which each call of the trace will repeat: if only the model's first call does so, call it "
    "once beforehand"
)


class _Place(NamedTuple):
    """A layer's position in the mirror, then an attribute's name and any subscripts."""

    layer: int
    keys: _Keys


def _tensors_in(container: Any, outer: tuple[int, ...] = ()) -> Iterator[tuple[_Keys, Any]]:
    if len(outer) > MAX_NESTING:
        return
    torch = sys.modules["torch"]
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item):
            yield (key,), item
        elif isinstance(item, _CONTAINERS) and item and id(item) not in outer:
            for keys, tensor in _tensors_in(item, (*outer, id(item))):
                yield (key, *keys), tensor


def _held_tensors(mirror: Mirror) -> dict[_Place, Any]:
    return {
        _Place(position, keys[1:] if keys[0] in _REGISTRIES else keys): tensor
        for position, layer in enumerate(mirror.layers)
        for keys, tensor in _tensors_in(vars(layer))
    }


def _detached(leaf: Any) -> Any:
    return leaf.detach() if is_torch(leaf) else leaf


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


class Assignments:
    """Tracks the assignments of one model, across all the methods that are traced from it."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._slots = {
            _Place(position, (name,)): name
            for position, (_, _, *slots, _) in enumerate(mirror.entries)
            for names in slots
            for name in names
        }
        self._held: dict[_Place, Any] = {}
        self._versions: dict[_Place, int] = {}
        # For each tensor that is not an attribute of the traced module: whether an earlier method
        # read it, and whether one changed it.
        self._earlier: dict[_Place, tuple[bool, bool]] = {}
        self.first_call_state: str | None = None
        """The name of a tensor that the latest trace created, or assigned only in that call."""

    def begin(self) -> None:
        self._held = _held_tensors(self.mirror)
        self._versions = {place: _version(tensor) for place, tensor in self._held.items()}

    def held_among(self, example: object) -> set[int]:
        """The ids of the example's tensors that are also plain attributes."""
        plain = {id(tensor) for place, tensor in self._held.items() if place not in self._slots}
        return plain and plain & {id(tensor) for _, tensor in _tensors_in([example])}

    def _describe(self, place: _Place) -> str:
        name, *subscripts = place.keys
        owner = type(self.mirror.layers[place.layer]).__name__
        return f"{owner}.{name}" + "".join(f"[{key!r}]" for key in subscripts)

    def _require_one_method(self, place: _Place, is_read: bool, is_changed: bool) -> None:
        was_read, was_changed = self._earlier.get(place, (False, False))
        if (was_read and is_changed) or (was_changed and is_read):
            raise TraceError(
                f"one traced method changes {self._describe(place)} and another reads it, but "
                "each would have its own copy: register it as a buffer or, if only its first "
                "use changes it, call the model once beforehand"
            )
        self._earlier[place] = was_read or is_read, was_changed or is_changed

    def _require_repeatable(
        self, place: _Place, now: dict[_Place, Any], twins: list[_Place]
    ) -> None:
        if place not in now:
            raise TraceError(
                f"the traced code took the tensor out of {self._describe(place)}, which a trace "
                "cannot repeat: assign another tensor, or update it in place"
            )
        for twin in twins:
            if now.get(twin) is not now[place]:
                raise TraceError(
                    f"the traced code assigns to {self._describe(place)}, which was the same "
                    f"tensor as {self._describe(twin)}, so the trace cannot tell which of them it "
                    "read: give one of them a clone"
                )

    def _add_slot(self, builder: ModuleBuilder, place: _Place) -> None:
        layer = self.mirror.layers[place.layer]
        name = identifier("_".join(map(str, place.keys)))
        taken = {each for other, each in self._slots.items() if other.layer == place.layer}
        while name in taken or ((name,) != place.keys and hasattr(layer, name)):
            name += "_"
        builder.add_attribute(place.layer, name, self._held[place])
        self._slots[place] = name

    def _made_once(self, replaced: list[_Place], call: Callable[[], object]) -> set[_Place]:
        """The assignments that a second call leaves out, such as one that fills a cache."""
        from torchshim.tracing.random_replay import RandomReplay
        from torchshim.tracing.verify.saved_state import Parts, SavedState

        def observe() -> set[_Place]:
            # Swap in new tensor objects, so that storing the same tensor again shows as a change.
            for position, name in {(place.layer, place.keys[0]) for place in replaced}:
                members = vars(self.mirror.layers[position])
                for holder in (members, *(members[registry] for registry in _REGISTRIES)):
                    if name in holder:
                        holder[name] = map_leaves(_detached, holder[name])
            before = _held_tensors(self.mirror)
            try:
                RandomReplay(0).call(call)
            except Exception:
                return set()  # a model that fails when called again has no later calls to match
            after = _held_tensors(self.mirror)
            return {place for place in replaced if after.get(place) is before.get(place)}

        saved = SavedState(Parts(self.mirror.layers[-1:], []))
        return call_then_clean_up(saved.restore, observe)

    def _warn(self, listener: WarningListener, place: _Place, consequence: str) -> None:
        listener.hear(f"the code assigned to {self._describe(place)}{consequence}", sys._getframe())

    def repeat(
        self,
        builder: ModuleBuilder,
        listener: WarningListener,
        call_again: Callable[[], object] | None,
    ) -> None:
        """Appends to the trace each assignment to a buffer, or to a tensor that the trace read."""
        held, now = self._held, _held_tensors(self.mirror)
        places_of = collections.defaultdict(list)
        for place, tensor in held.items():
            places_of[id(tensor)].append(place)

        def matters(place: _Place) -> bool:
            return place in self._slots or builder.is_constant(held[place])

        replaced = [place for place in held if now.get(place) is not held[place]]
        written = {p for p, version in self._versions.items() if _version(held[p]) != version}
        set_up = [place for place in now if place not in held]
        if call_again and any(map(matters, replaced)):
            once = self._made_once(replaced, call_again)
            for place in filter(matters, replaced):
                if place in once:
                    self._warn(listener, place, _MADE_ONCE)
                    set_up.append(place)
            replaced = [place for place in replaced if place not in once]
        self.first_call_state = self._describe(set_up[0]) if set_up else None
        # Recording one assignment can make the trace read another attribute, as in a shift
        # register. So repeat until no more become due.
        while due := list(filter(matters, replaced)):
            for place in due:
                self._require_repeatable(place, now, places_of[id(held[place])])
                if call_again is None:
                    self._warn(listener, place, _ALWAYS_MADE)
                if place not in self._slots:
                    self._require_one_method(place, True, True)
                    self._add_slot(builder, place)
                builder.assign(
                    place.layer, self._slots[place], now[place], needs_copy=place in written
                )
                replaced.remove(place)
            # The assignments run in the top method, so a layer's own method no longer does all that
            # calling the layer did.
            self.mirror.specialized.update(range(len(self.mirror.layers)))
        for place in (now.keys() | held.keys()) - self._slots.keys():
            is_read = place in held and builder.is_constant(held[place])
            is_changed = place not in held or place in replaced or place in written
            self._require_one_method(place, is_read, is_changed)
        self._held, self._versions = {}, {}
