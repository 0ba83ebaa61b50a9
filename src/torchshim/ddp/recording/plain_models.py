"""The steps of models without DDP: sharded, tensor-parallel, reduced by hand, or in one process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torchshim.ddp.recording import identity
from torchshim.ddp.recording.session import Recording, Session
from torchshim.ddp.recording.sync_check import SyncCheck, gradient_bytes
from torchshim.ddp.recording.timeline import Timeline, Track

# An inner loop may make an optimizer for new parameters at every step.
_MAX_AT_ONCE = 8
_MAX_IN_ALL = 100
_MAX_MODULES = 64
# After this many backward passes without a step, assume that the optimizer's steps cannot be
# observed.
_LONGEST_ACCUMULATION = 256


class _Model:
    """It has no weak reference to a parameter, as `torch.utils.swap_tensors` would refuse that."""

    def __init__(
        self, recording: Recording, first: int | None, owner: Any, check: SyncCheck
    ) -> None:
        self.recording, self.track, self.check = recording, recording.track, check
        self.first = first  # the id of its optimizer's first parameter, which `owner` keeps alive
        self.owner = None if owner is None else weakref.ref(owner)
        # The log's `reduced_bytes` at the step's first and last backward pass.
        self.reduced_at_passes: list[int] = []

    @property
    def is_alive(self) -> bool:
        return self.owner is not None and self.owner() is not None

    def write(self) -> None:
        if self.track.rows:
            rows, self.track.rows = self.track.rows, []
            self.recording.file.write(rows, None)


class PlainModels:
    """Each optimizer that follows a backward pass of its own stands for one model.

    Until an optimizer is built, and if none is ever seen to step, each backward pass is a step.
    """

    def __init__(self, session: Session, prepare: Callable[[], None]) -> None:
        self.expects_optimizer = False
        self._session, self._prepare = session, prepare
        self._log = session.seen.collectives
        self._models: list[_Model] = []
        self._begun = self._unstepped_passes = 0
        self._modules: dict[int, weakref.ref[Any]] = {}  # called since the latest step
        # Optimizers that step right after another, and so train a part of the same model.
        self._companions: weakref.WeakSet[Any] = weakref.WeakSet()

    def before_pass(self, module: Any) -> None:
        if module is not None and len(self._modules) < _MAX_MODULES:
            self._modules[id(module)] = weakref.ref(module)
        for model in self._models:
            model.write()
            model.track.forwards = 1
            if module is None:
                model.reduced_at_passes[1:] = [self._log.reduced_bytes]
                self._log.watched = None  # the gradient is about to be another step's

    def after_backward(self, timeline: Timeline) -> None:
        self._unstepped_passes += 1
        if not self.expects_optimizer or self._unstepped_passes > _LONGEST_ACCUMULATION:
            model = next((model for model in self._models if model.first is None), None)
            self._end_step(model or self._begin(timeline, None), timeline, None)

    def after_optimizer(self, timeline: Timeline, optimizer: Any) -> None:
        if timeline.backward_depth or optimizer in self._companions:
            return
        if (first := next(_trained_by(optimizer), None)) is None:
            return
        model = next((m for m in self._models if m.first == id(first) and m.is_alive), None)
        if model is None and self._models and not self._unstepped_passes and not self._modules:
            self._companions.add(optimizer)
            return
        self._unstepped_passes, self.expects_optimizer = 0, True
        model = model or self._begin(timeline, optimizer)
        if model is not None:
            model.track.optimizer_steps += 1
        self._end_step(model, timeline, optimizer)

    def _end_step(self, model: _Model | None, timeline: Timeline, optimizer: Any) -> None:
        self._modules.clear()
        if model is None:
            return
        model.write()  # in case no pass was seen since the last step
        track = model.track
        if track.timeline is not timeline:
            timeline.add(track)
        passes, model.reduced_at_passes = model.reduced_at_passes, []
        if passes and optimizer is not None and len(self._models) == 1 and self._session.has_peers:
            gradient = functools.partial(_first_gradient, weakref.ref(optimizer))
            model.check.at_plain_step(track.done + 1, passes[0], passes[-1], gradient)
        track.forwards = max(1, timeline.backwards - track.totals[1])
        track.iteration = track.done + 1
        timeline.end_step(track)

    def _largest_module(self, parameters: list[Any]) -> tuple[Any, bool]:
        """The largest module that the script called, and whether it has the first parameter."""
        own = set(map(id, parameters))

        def size(module: Any) -> int:
            return sum(p.numel() for p in module.parameters() if not own or id(p) in own)

        modules = [module for ref in self._modules.values() if (module := ref()) is not None]
        largest = max(modules, key=size, default=None)
        return largest, bool(own) and any(p is parameters[0] for p in _parameters(largest))

    def _begin(self, timeline: Timeline, optimizer: Any) -> _Model | None:
        if self._begun >= _MAX_IN_ALL:
            return None  # the last recording stays open, to note a later hang or exception
        self._end(None, [model for model in self._models if not model.is_alive])
        if len(self._models) >= _MAX_AT_ONCE:
            return None
        self._begun += 1
        self._prepare()
        parameters = [] if optimizer is None else list(_trained_by(optimizer))
        module, is_owner = self._largest_module(parameters)
        session, name = self._session, "model" if module is None else identity.class_name(module)
        known = parameters or _parameters(module)
        device = next((p.device for p in known if p.device.type != "cpu"), None)
        track = Track(device if device is not None and device.type == "cuda" else None)
        if session.place is None:
            return None
        recording = session.begin(
            track,
            ({"module_name": name}, session.maps[1]),
            model=identity.unique_name(name, session.run),
            device="cpu" if device is None else device.type,
            plain=True,
        )
        if recording is None:
            return None
        timeline.add(track)
        recording.start()
        check = SyncCheck(gradient_bytes(known), self._log, recording.file.add)
        first = id(parameters[0]) if parameters else None
        self._models.append(_Model(recording, first, module if is_owner else optimizer, check))
        return self._models[-1]

    def end(self, error: BaseException | None) -> None:
        self._end(error, list(self._models))

    def _end(self, error: BaseException | None, models: list[_Model]) -> None:
        for model in models:
            self._models.remove(model)
            timeline = model.track.timeline
            if timeline is not None and timeline.device_clock is not None and error is None:
                timeline.device_clock.catch_up()
            model.write()
            model.recording.end(error, self._session.maps if error else None)
            if timeline is not None:
                timeline.remove(model.track)


def _trained_by(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _first_gradient(optimizer: weakref.ref[Any]) -> Any:
    return None if (alive := optimizer()) is None else next(_trained_by(alive)).grad


def _parameters(module: Any) -> list[Any]:
    return [] if module is None else list(module.parameters())
