"""The hooks and wrappers in torch that report to a thread's timeline what the thread is doing.

Nothing is stored on a model, where it would be copied or pickled. `torch.compile` sees no more than
the call that a probe wraps.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

import torch
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling as is_compiling
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from torchshim._common.torch_internals import hidden_from_dynamo
from torchshim._workarounds import module_calls
from torchshim.ddp.recording import collective_probes, loader_probes, signal_probe
from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.graph_probes import GraphProbes
from torchshim.ddp.recording.observations import Observations
from torchshim.ddp.recording.patches import Patches, pass_through_compiler
from torchshim.ddp.recording.timeline import (
    CLOSURE,
    DATA,
    FIRST_BATCH,
    OTHER,
    Phase,
    Timeline,
    Track,
)

_MAX_INPUTS = 64

_Tensor, _strided = torch.Tensor, torch.strided
_is_grad_enabled = torch.is_grad_enabled
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


class Trainee(Protocol):
    """What turns the probes' events into the steps of models."""

    def before_pass(self, module: Any) -> None:
        """`module` is None before a backward pass."""

    def after_backward(self, timeline: Timeline) -> None: ...
    def after_optimizer(self, timeline: Timeline, optimizer: Any) -> None: ...


class DdpModel(Protocol):
    track: Track
    is_replicate: bool

    def write(self) -> None: ...
    def after_optimizer(self, timeline: Timeline, optimizer: Any) -> None: ...


def _input_bytes(inputs: Any, depth: int = 3) -> int:
    """A measure of the work in a batch, by which uneven work is told from a slow rank."""
    total = 0
    for item in inputs.values() if isinstance(inputs, dict) else inputs:
        if type(item) is _Tensor:
            total += item.nbytes if item.layout is _strided else 0
        elif isinstance(item, (tuple, list, dict)) and depth and 0 < len(item) <= _MAX_INPUTS:
            total += _input_bytes(item, depth - 1)
    return total


def _has_parameters(module: Any) -> bool:
    """Several times as fast as `parameters()`."""
    if module is None:
        return False
    return len(module._parameters) > 0 or any(map(_has_parameters, module._modules.values()))


def _backward_call() -> object:
    """Identifies the caller of `torch.autograd.backward`, by code and offset in three frames."""
    frame: Any = sys._getframe(4)
    call: list[int] = []
    while (frame := frame.f_back) is not None and len(call) < 6:
        call += id(frame.f_code), frame.f_lasti
    return tuple(call)


def _phase_probe(call: Any, timelines: dict[int, Timeline], begin: Callable[..., Phase]) -> Any:
    def probe(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (timeline := timelines.get(get_ident())) is None:
            return call(*args, **kwargs)
        outer = begin(timeline)
        try:
            return call(*args, **kwargs)
        except StopIteration:
            if timeline.phase is DATA:  # stopping the workers is part of starting them again
                timeline.phase = FIRST_BATCH
            raise
        finally:
            timeline.leave(outer)

    return probe


@pass_through_compiler
def _call_module(timeline: Timeline, begin: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    outer = begin(timeline, module, (args, kwargs))
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        timeline.leave(outer)


class Probes:
    """All of a process's probes. It is also the descriptor that times the calls of modules."""

    def __init__(self) -> None:
        self.seen = Observations()
        self.ddp_models: dict[int, DdpModel] = {}  # by the id of a living model
        self.plain_models: Trainee | None = None  # asked only while there is no DDP model
        self._patches = Patches()
        self._timelines = self.seen.timelines
        self._times_our_loaders = self._times_replicate = False
        self._before_replicate: dict[int, Phase | None] = {}

    def install(self) -> None:
        patches = self._patches
        patches.callback(self.seen.memory.close)
        patches.callback(self.seen.turn_off)
        patches.wrap(DistributedDataParallel, "forward", self._forward_probe)
        patches.wrap(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", self._join_probe)
        patches.wrap(torch.autograd, "_engine_run_backward", self._backward_probe)
        loader_probes.install(patches, self._timelines)
        self._time_loader(dataloader.DataLoader, dataloader._BaseDataLoaderIter)
        collective_probes.install(patches, self.seen)
        GraphProbes(self._timelines, self._write_steps).install(patches)
        signal_probe.install(patches, self.seen)
        _hook_optimizers(self)
        patches.callback(_hook_optimizers, None)
        module_calls.set_timer(self)
        patches.callback(module_calls.set_timer, None)
        gc.callbacks.append(self.seen.gc_clock.callback)
        patches.callback(gc.callbacks.remove, self.seen.gc_clock.callback)

    def uninstall(self) -> None:
        self._patches.close()

    def _write_steps(self) -> None:
        if self.plain_models is not None and not self.ddp_models:
            self.plain_models.before_pass(None)
        for probed in list(self.ddp_models.values()):
            probed.write()

    def _time_loader(self, loader: type, iterator: type | None) -> None:
        self._patches.wrap(loader, "__iter__", _phase_probe, self._timelines, Timeline.begin_pass)
        if iterator is not None:
            begin = Timeline.begin_data
            self._patches.wrap(iterator, "__next__", _phase_probe, self._timelines, begin)

    def time_our_loaders(self) -> None:
        """Deferred, because at startup one of their modules may itself be importing torch."""
        from torchshim.data.batch_iterator import BatchIterator
        from torchshim.data.dropin.loader import DataLoader
        from torchshim.data.loader import DistributedRandomTensorDataLoader

        if not self._times_our_loaders:
            self._times_our_loaders = True
            self._time_loader(DataLoader, BatchIterator)
            self._time_loader(DistributedRandomTensorDataLoader, None)

    def time_replicate(self) -> None:
        """`replicate` never calls its DDP's `forward`, only the parts before and after a model."""
        if not self._times_replicate:
            self._times_replicate = True
            self._patches.wrap(DistributedDataParallel, "_pre_forward", self._replicate_start_probe)
            self._patches.wrap(DistributedDataParallel, "_post_forward", self._replicate_end_probe)

    @hidden_from_dynamo
    def __get__(self, module: Any, owner: type) -> Any:
        """Times the outermost module, in the slot that `Module.compile` fills.

        That costs far less than a global hook.
        """
        if is_compiling() or module is None:  # first, as the compiler traces this method
            return None
        if (timeline := self._timelines.get(get_ident())) is None:
            # Torch reads the slot twice, and another thread may turn the probes off in between.
            return None if self.seen.is_on else module._call_impl
        if timeline.phase is not OTHER and timeline.phase is not CLOSURE:
            return None
        if id(module) in self.ddp_models:
            return None
        return functools.partial(_call_module, timeline, self._begin_module, module)

    @guarded
    def _begin_module(self, timeline: Timeline, module: Any, inputs: Any) -> Phase:
        if not _is_grad_enabled():
            return timeline.begin_evaluation() if timeline.phase is OTHER else timeline.phase
        if not _has_parameters(module):  # a loss, a metric or a transform
            return timeline.phase
        if self.plain_models is not None and not self.ddp_models:
            self.plain_models.before_pass(module)
        return timeline.begin_forward(_input_bytes(inputs), None, False)

    @guarded
    def _begin_forward(self, probed: DdpModel, model: Any, inputs: Any) -> Phase:
        track, reduces = probed.track, model.require_backward_grad_sync
        if (timeline := track.timeline) is None or timeline.thread != get_ident():
            timeline = self.seen.move_here(track)
        outer = timeline.begin_forward(_input_bytes(inputs), track, reduces)
        if not reduces:
            probed.write()
        return outer

    @guarded
    def _end_forward(self, track: Track, output: Any, outer: Phase | None) -> None:
        if (timeline := track.timeline) is None:
            return
        # One backward pass may go through several models, or through only some of them.
        for tensor in _find_tensors(output) if len(timeline.tracks) > 1 else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(functools.partial(timeline.reach, track))
        timeline.loss_of = track
        timeline.leave(outer)

    def _forward_probe(self, forward: Any) -> Any:
        evaluate = _phase_probe(forward, self._timelines, Timeline.begin_evaluation)
        pass_through_compiler(evaluate)

        def probe(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (probed := self.ddp_models.get(id(model))) is None:
                return forward(model, *args, **kwargs)
            if not _is_grad_enabled():
                return evaluate(model, *args, **kwargs)
            outer, output = self._begin_forward(probed, model, (args, kwargs)), None
            try:
                output = forward(model, *args, **kwargs)
            finally:
                self._end_forward(probed.track, output, outer)
            return output

        return probe

    def _replicate_start_probe(self, pre_forward: Any) -> Any:
        def probe(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            probed = None if is_compiling() else self.ddp_models.get(id(model))
            if probed is not None and probed.is_replicate and _is_grad_enabled():
                self._before_replicate[id(model)] = self._begin_forward(probed, model, ())
            return pre_forward(model, *args, **kwargs)

        return probe

    def _replicate_end_probe(self, post_forward: Any) -> Any:
        def probe(model: Any, output: Any) -> Any:
            output = post_forward(model, output)
            if not is_compiling() and id(model) in self._before_replicate:
                outer = self._before_replicate.pop(id(model))
                if (probed := self.ddp_models.get(id(model))) is not None:
                    self._end_forward(probed.track, output, outer)
            return output

        return probe

    @guarded
    def _sit_out(self, model: Any) -> None:
        if (probed := self.ddp_models.get(id(model))) and (timeline := probed.track.timeline):
            if probed.track.announce_reduction is not None:
                probed.track.announce_reduction()
            timeline.sit_out(probed.track)

    def _join_probe(self, answer_all_reduce: Any) -> Any:
        def probe(model: Any) -> None:
            self._sit_out(model)
            answer_all_reduce(model)

        return probe

    @guarded
    def _queue_end_of_compute(self, gradients: Any) -> None:
        """Callbacks run in order, so this one comes just before the one in which DDP waits."""
        if timeline := self.seen.timeline_served():
            _queue_callback(timeline.end_compute)

    @guarded
    def _begin_backward(self, roots: Any, accumulates: bool) -> tuple[Timeline, Phase] | None:
        timeline = self.seen.timeline_served()
        if self.plain_models is not None and not self.ddp_models:
            if timeline is None and torch._C._current_graph_task_id() == -1:
                timeline = self.seen.own_timeline()
            if accumulates and timeline is not None and not timeline.backward_depth:
                self.plain_models.before_pass(None)
        if timeline is None or torch.compiler.is_compiling():
            return None
        outer = timeline.begin_backward(accumulates, _backward_call() if self.ddp_models else None)
        needs_hook = self.ddp_models and not timeline.ddp_times_wait and roots
        if needs_hook and (node := getattr(roots[0], "grad_fn", None)):
            node.register_prehook(self._queue_end_of_compute)
        return timeline, outer

    @guarded
    def _end_backward(self, timeline: Timeline, outer: Phase, has_accumulated: bool) -> None:
        is_whole = timeline.end_backward(outer, has_accumulated)
        if is_whole and self.plain_models is not None and not self.ddp_models:
            self.plain_models.after_backward(timeline)

    def _backward_probe(self, run_backward: Any) -> Any:
        def probe(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self.seen.is_on:
                return run_backward(roots, *args, **kwargs)
            accumulates, has_accumulated = kwargs.get("accumulate_grad", False), False
            begun = self._begin_backward(roots, accumulates)
            try:
                result = run_backward(roots, *args, **kwargs)
                has_accumulated = accumulates
            finally:
                if begun is not None:
                    self._end_backward(*begun, has_accumulated)
            return result

        return probe

    @guarded
    def before_optimizer(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if timeline := self._timelines.get(get_ident()):
            has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
            timeline.begin_optimizer(id(optimizer), has_closure)

    @guarded
    def after_optimizer(self, optimizer: Any) -> None:
        if timeline := self._timelines.get(get_ident()):
            timeline.end_optimizer(id(optimizer))
            for probed in list(self.ddp_models.values()):
                probed.after_optimizer(timeline, optimizer)
            if self.plain_models is not None and not self.ddp_models:
                self.plain_models.after_optimizer(timeline, optimizer)


_optimizer_hooks: list[Any] = []
_optimizers_report_to: Probes | None = None


@hidden_from_dynamo
def _before_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and _optimizers_report_to is not None:
        _optimizers_report_to.before_optimizer(optimizer, args, kwargs)


@hidden_from_dynamo
def _after_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and _optimizers_report_to is not None:
        _optimizers_report_to.after_optimizer(optimizer)


def _hook_optimizers(probes: Probes | None) -> None:
    """A compiled optimizer depends on the list of hooks, which then stays as it is."""
    global _optimizers_report_to
    _optimizers_report_to = probes
    if eval_frame._debug_get_cache_entry_list(optimizers.Optimizer.profile_hook_step(id).__code__):
        return
    while _optimizer_hooks:
        _optimizer_hooks.pop().remove()
    if probes is not None:
        _optimizer_hooks.append(optimizers.register_optimizer_step_pre_hook(_before_optimizer))
        _optimizer_hooks.append(optimizers.register_optimizer_step_post_hook(_after_optimizer))
