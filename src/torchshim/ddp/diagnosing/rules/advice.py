"""The wording that several rules share."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Sequence

from torchshim._common.text import byte_size, one_line
from torchshim.ddp.diagnosing.analyses.collective_order import Calls
from torchshim.ddp.diagnosing.analyses.lines import Blame
from torchshim.ddp.diagnosing.analyses.memory import Growth
from torchshim.ddp.diagnosing.findings import name_ranks
from torchshim.ddp.diagnosing.group import Group
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.phases import Phase
from torchshim.ddp.reading.history import Call
from torchshim.ddp.recording.stacks import Frame, described, users_frames

EVEN_OUT = "Even out the work among the ranks, for example by batching samples of like size."
SHARE_EVALUATION = "Share the evaluation out among all ranks."
SAME_BATCHES = (
    "Give every rank the same number of batches and the same collectives, or train under "
    "model.join()."
)
IN_A_WORKER = "If the loader has workers, a run with num_workers=0 shows the dataset's own line."
_MAX_CALLS = 3
_COLLECTOR = (
    "Call gc.freeze() once the model and the data are built, so that the collector skips them, and "
    "leave any gc.collect() out of the loop."
)
_AT_A_LINE = {
    "other": "Make that line faster, run it less often, or move its work to a background thread.",
    "data": "Read in more workers, or make the work for each sample or the storage faster.",
    "optimizer": "Make that line faster, or run it less often.",
}


def place(where: Sequence[Frame]) -> str:
    return f" at {described(where)}" if where else ""


def at(phase: Phase, blamed: Blame) -> str:
    """Such as "in the forward pass, at model.py:12 in forward"."""
    is_training = blamed.line is not None and blamed.line.site.role == "training"
    doing = "in training code" if is_training else phase.where
    doing = "in Python's garbage collection" if blamed.is_gc else doing
    return f"{doing},{place(blamed.where)}" if blamed.where else doing


def advice_for(phase: Phase, blamed: Blame) -> str:
    if blamed.is_gc:
        return _COLLECTOR
    if blamed.line is None or phase.part == "wait":
        return phase.advice
    if phase.part == "data" and len(users_frames(blamed.where)) == 1:
        return f"{_AT_A_LINE['data']} {IN_A_WORKER}"
    in_model = "See what makes that line slower there."
    return _AT_A_LINE.get(phase.part, f"{in_model} {phase.advice}")


def described_call(call: Call) -> str:
    facts = [f"of {byte_size(call.size)}"] * (call.size >= 0)
    members = call.channel.ranks or ()
    root = members[call.root] if 0 <= call.root < len(members) else call.root
    facts += [f"with root {root}"] * (root >= 0)
    if call.channel.is_route and call.channel.ranks:
        source, destination = call.channel.ranks
        facts.append(
            f"to rank {destination}" if call.operation == "send" else f"from rank {source}"
        )
    elif call.channel.ranks:
        facts.append(f"in the group of {name_ranks(call.channel.ranks)}")
    return " ".join([call.operation, *facts]) + place(call.site.where)


def who_called(calls: Calls, group: Group) -> str:
    """Such as "rank 0 called barrier at train.py:9 in main", for each different call."""
    callers: dict[str, list[int]] = collections.defaultdict(list)
    for rank, call in calls.items():
        callers[described_call(call)].append(rank)
    clauses = (f"{name_ranks(group.local(r))} called {text}" for text, r in callers.items())
    return ", and ".join(itertools.islice(clauses, _MAX_CALLS))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def every_rank(job: Job) -> str:
    return "Every rank" if job.world_size > 1 else "The job"


def first_sentence(error: str) -> str:
    first = re.split(r"(?<=\.) |\n(?=Search for `|CUDA kernel errors)", error)[0]
    return one_line(first)[:300].rstrip(".")


def fix_first(error: str) -> str:
    """The advice for a rank's own exception."""
    if "asynchronously reported" not in error:
        return "Fix that first."
    return (
        "A GPU reports its errors late, so an earlier line may be at fault: to find it, run with "
        "CUDA_LAUNCH_BLOCKING=1."
    )


def growth_of(growth: Growth) -> str:
    return f"{byte_size(growth.bytes_per_step)} a step, to {byte_size(growth.last_bytes)}"


def skipped_backward(job: Job, rank: int, others: Collection[int]) -> str:
    """A sentence about the first step with more forward passes than another rank's, or nothing."""
    histories = [job.ranks[r].history for r in (rank, *others) if r in job.ranks][:2]
    counted = [dict(h.counts[:, [0, 2]].tolist()) for h in histories if h is not None]
    if len(counted) < 2 or rank not in job.ranks:
        return ""
    extra = next((step for step, n in counted[0].items() if n > counted[1].get(step, n)), None)
    return (
        f"In step {extra} it ran more forward passes than the others, as if it had skipped a "
        "backward pass. "
    ) * (extra is not None)
