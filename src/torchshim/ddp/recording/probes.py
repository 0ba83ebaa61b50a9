"""The places in torch that tell a thread's timeline what it is doing, while a model is recorded.

Nothing is stored on a model, where it would be copied or pickled. `torch.compile` sees no more
than the call that a probe wraps.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling as is_compiling
from torch.nn.parallel.distributed import DistributedDataParallel, _find_tensors
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from torchshim.data.dropin.loader import DataLoader
from torchshim.data.loader import DistributedRandomTensorDataLoader
from torchshim.data.passes import Pass
from torchshim.ddp.recording.timeline import OTHER, Phase, Timeline, Track

_COLLECTIVES = (
    "_allgather_base",
    "_reduce_scatter_base",
    "all_gather_single",
    "all_to_all_single",
    "allgather",
    "allreduce",
    "alltoall",
    "alltoall_base",
    "barrier",
    "broadcast",
    "gather",
    "monitored_barrier",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_single",
    "scatter",
)


def keep_from_compiler(*functions: Any, with_callees: bool = True) -> None:
    """Under `torch.compile`, every Python function that is called is compiled, unless marked."""
    action = eval_frame._FrameAction
    callees = action.SKIP if with_callees else action.DEFAULT
    strategy = eval_frame._FrameExecStrategy(action.SKIP, callees)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


class Probed:
    """A model whose steps are being timed."""

    def __init__(self, model: Any, track: Track, on_micro_step: Callable[[], None]) -> None:
        self.track, self.on_micro_step = track, on_micro_step
        self.key = key = id(model)
        # Another object may come to have a dead model's id.
        self._model = weakref.ref(model, lambda _: _probed.pop(key, None))
        self._optimizers: dict[weakref.ref[Any], bool] = {}

    def is_trained_by(self, optimizer: Any) -> bool:
        if (known := self._optimizers.get(weakref.ref(optimizer))) is None:
            model = self._model()
            own = set(map(id, model.parameters() if model is not None else ()))
            trained = (id(p) for group in optimizer.param_groups for p in group["params"])
            known = not own.isdisjoint(trained)
            self._optimizers = {ref: is_own for ref, is_own in self._optimizers.items() if ref()}
            self._optimizers[weakref.ref(optimizer)] = known
        return known


_attached: list[Probed] = []
_probed: dict[int, Probed] = {}  # by the id of a living model
_timelines: dict[int, Timeline] = {}  # by thread; others, such as a prefetcher's, are not timed
_installed = contextlib.ExitStack()
_optimizer_hooks: list[Any] = []
_is_grad_enabled = torch.is_grad_enabled
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


def _move_here(track: Track) -> Timeline:
    if (timeline := _timelines.get(get_ident())) is None:
        timeline = _timelines[get_ident()] = Timeline()
    timeline.add(track)
    return timeline


def _phase_probe(call: Any, begin: Callable[[Timeline], Phase]) -> Any:
    def probe(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (timeline := _timelines.get(get_ident())) is None:
            return call(*args, **kwargs)
        outer = begin(timeline)
        try:
            return call(*args, **kwargs)
        finally:
            timeline.enter(outer)

    keep_from_compiler(probe, with_callees=False)
    return probe


def _hook_outputs(timeline: Timeline, track: Track, output: Any) -> None:
    """One backward pass may go through several models, or through only some of them."""
    for tensor in _find_tensors(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(functools.partial(timeline.reach, track))


def _forward_probe(forward: Any) -> Any:
    evaluate = _phase_probe(forward, Timeline.begin_evaluation)

    def probe(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (probed := _probed.get(id(self))) is None:
            return forward(self, *args, **kwargs)
        if not _is_grad_enabled():
            return evaluate(self, *args, **kwargs)
        track, reduces = probed.track, self.require_backward_grad_sync
        if (timeline := track.timeline) is None or timeline.thread != get_ident():
            timeline = _move_here(track)
        outer = timeline.begin_forward(track, reduces)
        try:
            if not reduces:
                probed.on_micro_step()
            output = forward(self, *args, **kwargs)
            if len(timeline.tracks) > 1:
                _hook_outputs(timeline, track, output)
            timeline.loss_of = track
        finally:
            timeline.enter(outer)
        return output

    keep_from_compiler(probe, with_callees=False)
    return probe


def _join_probe(answer_all_reduce: Any) -> Any:
    def probe(self: Any) -> None:
        answer_all_reduce(self)
        if (probed := _probed.get(id(self))) and (timeline := probed.track.timeline):
            timeline.sit_out(probed.track)

    return probe


def _timeline_in_backward() -> Timeline | None:
    """On a GPU, autograd's own thread runs the pass while the caller's thread is blocked."""
    if torch._C._current_graph_task_id() == -1:
        return None
    return next((other for other in list(_timelines.values()) if other.backward_depth), None)


def _queue_end_of_compute(gradients: Any) -> None:
    """Callbacks run in order, so this one comes just before the one in which DDP waits."""
    if timeline := _timelines.get(get_ident()) or _timeline_in_backward():
        _queue_callback(timeline.end_compute)


def _backward_probe(run_backward: Any) -> Any:
    def probe(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not (
            timeline := _timelines.get(get_ident()) or _timeline_in_backward()
        ):
            return run_backward(roots, *args, **kwargs)
        outer, has_accumulated = timeline.begin_backward(), False
        try:
            if (
                not timeline.ddp_times_wait
                and roots
                and (node := getattr(roots[0], "grad_fn", None))
            ):
                node.register_prehook(_queue_end_of_compute)
            result = run_backward(roots, *args, **kwargs)
            has_accumulated = kwargs.get("accumulate_grad", False)
        finally:
            timeline.end_backward(outer, has_accumulated)
        return result

    keep_from_compiler(probe, with_callees=False)
    return probe


def _before_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and (timeline := _timelines.get(get_ident())):
        timeline.begin_optimizer(id(optimizer))


def _after_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not is_compiling() and (timeline := _timelines.get(get_ident())):
        timeline.end_optimizer(id(optimizer))
        for probed in _attached:
            probed.track.optimizer_steps += probed.is_trained_by(optimizer)


def _call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


keep_from_compiler(_call_module, with_callees=False)
_evaluate = _phase_probe(_call_module, Timeline.begin_evaluation)


class _EvaluationProbe:
    """Times any module that is called between steps without gradients.

    It sits in the slot that `Module.compile` fills, which costs far less than a global hook.
    """

    def __get__(self, module: Any, owner: type) -> Any:
        if _is_grad_enabled() or module is None or is_compiling():
            return None
        timeline = _timelines.get(get_ident())
        if timeline is None or timeline.phase is not OTHER:
            return None
        return functools.partial(_evaluate, module)


def _replace(owner: Any, name: str, replacement: Any) -> None:
    missing = object()
    original = vars(owner).get(name, missing)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return  # somebody has wrapped ours, which from now on only passes calls through
        if original is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    _installed.callback(restore)


def _wrap(owner: Any, name: str, make_probe: Callable[..., Any], *more: Any) -> None:
    original = getattr(owner, name)
    _replace(owner, name, functools.wraps(original)(make_probe(original, *more)))


def _hook_optimizers(is_wanted: bool) -> None:
    """A compiled optimizer depends on the list of hooks, which then stays as it is."""
    if eval_frame._debug_get_cache_entry_list(optimizers.Optimizer.profile_hook_step(id).__code__):
        return
    while _optimizer_hooks:
        _optimizer_hooks.pop().remove()
    if is_wanted:
        _optimizer_hooks.append(optimizers.register_optimizer_step_pre_hook(_before_optimizer))
        _optimizer_hooks.append(optimizers.register_optimizer_step_post_hook(_after_optimizer))


def _install() -> None:
    _wrap(DistributedDataParallel, "forward", _forward_probe)
    _wrap(DistributedDataParallel, "_match_all_reduce_for_bwd_pass", _join_probe)
    _wrap(torch.autograd, "_engine_run_backward", _backward_probe)
    _hook_optimizers(True)
    _installed.callback(_hook_optimizers, False)
    loading = [
        (dataloader.DataLoader, "__iter__"),
        (dataloader._BaseDataLoaderIter, "__next__"),
        (DistributedRandomTensorDataLoader, "__iter__"),
        (DataLoader, "__iter__"),
        (Pass, "__next__"),
    ]
    # gloo blocks in `wait`. NCCL does not, but puts the collective on the stream in the call.
    waiting = [
        (dist, "_broadcast_coalesced"),
        (dist.Work, "wait"),
        *((dist.ProcessGroup, name) for name in _COLLECTIVES if hasattr(dist.ProcessGroup, name)),
    ]
    for places, begin in ((loading, Timeline.begin_data), (waiting, Timeline.begin_wait)):
        for owner, name in places:
            _wrap(owner, name, _phase_probe, begin)
    _replace(torch.nn.Module, "_compiled_call_impl", _EvaluationProbe())
    _installed.callback(_timelines.clear)


def attach(probed: Probed) -> None:
    if not _attached:
        _install()
    _attached.append(probed)
    _probed[probed.key] = probed
    _move_here(probed.track)


def detach(probed: Probed) -> None:
    _attached.remove(probed)
    if _probed.get(probed.key) is probed:
        del _probed[probed.key]
    if (timeline := probed.track.timeline) is not None:
        timeline.tracks.remove(probed.track)
    if not _attached:
        _installed.close()


def _forget_in_child() -> None:
    """A forked process, such as a loader's worker, must not touch the parent's GPU or files."""
    _attached.clear()
    _probed.clear()
    _installed.close()


os.register_at_fork(after_in_child=_forget_in_child)
keep_from_compiler(
    *(member for member in vars(Timeline).values() if hasattr(member, "__code__")),
    _move_here,
    _hook_outputs,
    _timeline_in_backward,
    _queue_end_of_compute,
    _before_optimizer,
    _after_optimizer,
    _EvaluationProbe.__get__,
)
