"""Probes that log each collective before it starts, and time the waiting for it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from torch.compiler import is_dynamo_compiling as is_compiling

from torchshim.ddp.recording.failure import guarded
from torchshim.ddp.recording.observations import Observations
from torchshim.ddp.recording.patches import Patches, pass_through_compiler
from torchshim.ddp.recording.record_format import BUFFERS
from torchshim.ddp.recording.timeline import Phase, Timeline

_UNCOMPARED = -1


class _Call(NamedTuple):
    """A name as in `torch.distributed`, and the argument whose size all ranks must agree on."""

    operation: str
    sized: int | None = None


_METHODS = {
    "allreduce": _Call("all_reduce", 0),
    "allreduce_coalesced": _Call("all_reduce_coalesced", 0),
    "allgather": _Call("all_gather", 0),
    "allgather_coalesced": _Call("all_gather_coalesced", 0),
    "_allgather_base": _Call("all_gather_into_tensor", 0),
    "all_gather_single": _Call("all_gather_into_tensor", 0),
    "allgather_into_tensor_coalesced": _Call("all_gather_coalesced", 0),
    "all_gather_single_coalesced": _Call("all_gather_coalesced", 0),
    "reduce_scatter": _Call("reduce_scatter", 1),
    "_reduce_scatter_base": _Call("reduce_scatter_tensor", 1),
    "reduce_scatter_single": _Call("reduce_scatter_tensor", 1),
    "reduce_scatter_tensor_coalesced": _Call("reduce_scatter_coalesced", 1),
    "reduce_scatter_single_coalesced": _Call("reduce_scatter_coalesced", 1),
    "alltoall": _Call("all_to_all"),
    "alltoall_base": _Call("all_to_all_single"),
    "all_to_all_single": _Call("all_to_all_single"),
    "barrier": _Call("barrier"),
    "monitored_barrier": _Call("monitored_barrier"),
    "broadcast": _Call("broadcast", 0),
    "reduce": _Call("reduce", 0),
    "gather": _Call("gather", 1),
    "gather_into_tensor": _Call("gather", 1),
    "gather_single": _Call("gather", 1),
    "scatter": _Call("scatter", 0),
    "send": _Call("send", 0),
    "recv": _Call("recv", 0),
    "recv_anysource": _Call("recv", 0),
}
# The operators that DTensor and compiled code call. They reach the process group from C++.
_OPERATORS = {
    "all_reduce": _Call("all_reduce", 0),
    "all_reduce_": _Call("all_reduce", 0),
    "all_reduce_coalesced": _Call("all_reduce_coalesced", 0),
    "all_reduce_coalesced_": _Call("all_reduce_coalesced", 0),
    "all_gather_into_tensor": _Call("all_gather_into_tensor"),
    "all_gather_into_tensor_out": _Call("all_gather_into_tensor"),
    "all_gather_into_tensor_coalesced": _Call("all_gather_coalesced"),
    "reduce_scatter_tensor": _Call("reduce_scatter_tensor", 0),
    "reduce_scatter_tensor_out": _Call("reduce_scatter_tensor", 0),
    "reduce_scatter_tensor_coalesced": _Call("reduce_scatter_coalesced", 0),
    "all_to_all_single": _Call("all_to_all_single"),
    "broadcast": _Call("broadcast", 0),
    "broadcast_": _Call("broadcast", 0),
    "reduce": _Call("reduce", 0),
    "gather": _Call("gather"),
    "scatter": _Call("scatter"),
    "isend": _Call("send", 0),
    "irecv": _Call("recv", 0),
}
_DDP_FUNCTIONS = {
    "_broadcast_coalesced": _Call(BUFFERS),
    "_verify_params_across_processes": _Call("DDP's constructor"),
}

Logger = Callable[[Timeline | None, tuple[Any, ...], dict[str, Any]], None]

_threads = threading.local()


def _bytes_in(tensors: Any) -> int:
    if isinstance(tensors, (list, tuple)):
        sizes = list(map(_bytes_in, tensors))
        return _UNCOMPARED if _UNCOMPARED in sizes else sum(sizes)
    is_dense = isinstance(tensors, torch.Tensor) and tensors.layout is torch.strided
    return int(tensors.nbytes) if is_dense else _UNCOMPARED


def _is_among(gradient: Any, tensors: Any) -> bool:
    if type(gradient) is not torch.Tensor or gradient.is_sparse or type(tensors) is not list:
        return False
    return any(type(t) is torch.Tensor and t.data_ptr() == gradient.data_ptr() for t in tensors)


def _log(
    seen: Observations,
    timeline: Timeline | None,
    call: _Call,
    group: Any,
    arguments: tuple[Any, ...],
    peer: Any,
) -> None:
    """`peer` is the other end of a message, or the root of a collective that has one."""
    operation, route, log = call.operation, None, seen.collectives
    if not isinstance(peer, int):
        peer = getattr(peer, "rootRank", -1)
    if operation in ("send", "recv"):
        route = (group.rank(), peer) if operation == "send" else (peer, group.rank())
    if (channel := log.channel(group, route)) is None:
        return
    is_sized = call.sized is not None and call.sized < len(arguments)
    size = _bytes_in(arguments[call.sized or 0]) if is_sized else _UNCOMPARED
    is_in_ddp = timeline and timeline.backward_depth and any(t.will_reduce for t in timeline.tracks)
    if size > 0 and operation.startswith(("all_reduce", "reduce")) and not is_in_ddp:
        log.reduced_bytes += size
        if (gradient := log.watched and log.watched()) is not None:
            log.is_watched_reduced |= _is_among(gradient, arguments[0])
    if route or (timeline and timeline.phase.name in ("forward", "backward")):
        log.model_calls += 1
    log.add(channel, operation, size, -1 if route else peer, seen.site_of_call(timeline))


def _method_logger(seen: Observations, name: str, call: _Call) -> Logger:
    def log(timeline: Timeline | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        peer: Any = -1
        if name in ("send", "recv"):
            peer = args[2] if len(args) > 2 else kwargs.get("dstRank", kwargs.get("srcRank"))
        elif call.operation in ("broadcast", "reduce", "gather", "scatter"):
            peer = kwargs.get("opts", None if isinstance(args[-1], int) else args[-1])
        # Messages with tags need not be received in the order in which they were sent.
        has_tag = call.operation in ("send", "recv") and kwargs.get("tag", args[-1])
        _log(seen, timeline, call, args[0], () if has_tag else args[1:], peer)

    return log


def _operator_logger(seen: Observations, call: _Call, schema: Any) -> Logger:
    names = [argument.name for argument in schema.arguments]

    def log(timeline: Timeline | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(names, args, strict=False)) | kwargs
        first = given.get(names[0])
        tensor = first[0] if isinstance(first, (list, tuple)) and first else first
        # The compiler calls the operators on tensors that hold no data.
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or _is_being_traced():
            return
        group = given["group_name"]
        try:
            group = _resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]
        except RuntimeError:  # torch is about to refuse the call
            return
        _log(
            seen,
            timeline,
            call,
            group,
            () if given.get("tag") else args,
            given.get("src", given.get("dst")),
        )

    return log


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch._guards.active_fake_mode() is not None


def _function_logger(seen: Observations, call: _Call) -> Logger:
    def log(timeline: Timeline | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args:
            _log(seen, timeline, call, args[0], (), None)

    return log


@guarded
def _begin(
    seen: Observations, log: Logger | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Timeline, Phase] | None:
    timeline = seen.timeline_served()
    # A tensor subclass calls the operator again, on the tensor inside it.
    if log is not None and not getattr(_threads, "depth", 0):
        log(timeline, args, kwargs)
    return None if timeline is None else (timeline, timeline.begin_wait())


def _probe(call: Any, seen: Observations, log: Logger | None) -> Any:
    def probe(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not seen.is_on:
            return call(*args, **kwargs)
        begun, depth = _begin(seen, log, args, kwargs), getattr(_threads, "depth", 0)
        _threads.depth = depth + (log is not None)
        try:
            return call(*args, **kwargs)
        finally:
            _threads.depth = depth
            if begun is not None:
                begun[0].leave(begun[1])

    return probe


def _stream_probe(call: Any, seen: Observations) -> Any:
    """FSDP runs its collectives on other CUDA streams, and makes the model's stream wait for those.

    A wait that other code asks for may be for anything, such as the copy of a batch.
    """
    timed = pass_through_compiler(_probe(call, seen, None))

    def probe(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_for_ranks = (
            not is_compiling()
            and sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.")
            and stream == torch.cuda.current_stream()
        )
        return (timed if is_for_ranks else call)(stream, *args, **kwargs)

    return probe


def install(patches: Patches, seen: Observations) -> None:
    """gloo blocks in `wait`. NCCL does not, but puts the collective on the stream in the call."""
    for name, call in _METHODS.items():
        if hasattr(dist.ProcessGroup, name):
            log = _method_logger(seen, name, call)
            patches.wrap_virtual(dist.ProcessGroup, name, _probe, seen, log)
    for name, call in _DDP_FUNCTIONS.items():
        patches.wrap(dist, name, _probe, seen, _function_logger(seen, call))
    patches.wrap_virtual(dist.Work, "wait", _probe, seen, None)
    patches.wrap(torch._C.Future, "wait", _probe, seen, None)
    for name in ("wait_event", "wait_stream"):
        patches.wrap(torch.cuda.Stream, name, _stream_probe, seen)
    # Under join(), this answers a call that the other ranks make from C++, so neither is logged.
    ddp = torch.nn.parallel.DistributedDataParallel
    patches.wrap(ddp, "_match_unused_params_allreduce", _probe, seen, lambda *_: None)
    functional = torch.ops._c10d_functional
    operators = [(functional, name, _OPERATORS.get(name)) for name in _OPERATORS]
    operators += [(functional, "wait_tensor", None), (functional, "wait_tensors", None)]
    operators += [(torch.ops._dtensor, "shard_dim_alltoall", _Call("all_to_all"))]
    for namespace, name, logged in operators:
        if (packet := getattr(namespace, name, None)) is not None:
            logger = logged and _operator_logger(seen, logged, packet.default._schema)
            # Patch the `_op` that both call, so that the operator objects, which the compiler
            # recognizes by identity, stay the same.
            for operator in (packet, packet.default):
                patches.wrap(operator, "_op", _probe, seen, logger)
