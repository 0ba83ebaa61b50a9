"""Lists what a job's records cannot show, so that a quiet report is not taken for health."""

from __future__ import annotations

from torchshim.ddp.diagnosing.analyses.drift import MIN_DRIFT_STEPS
from torchshim.ddp.diagnosing.jobs import Job
from torchshim.ddp.diagnosing.timings import Timings
from torchshim.ddp.snapshot import context_of

_CROWDED = 0.15


def _reason_for_no_timings(job: Job) -> str | None:
    if any(history.python_reducer for history in job.histories):
        return "a Recorder takes no timings of DDP's Python reducer, though `torchshim record` does"
    if any(record.is_multi_device_module for record in job.latest.values()):
        return "DDP takes no timings of a module that is spread over several devices"
    return None


def why_untimed(job: Job, timings: Timings) -> str:
    """Explains why the job's step time is unknown."""
    if len(timings.steady.steps):
        return "no rank is seen to be slow, but these records do not show the time between steps"
    reason = _reason_for_no_timings(job)
    ends = [note for history in job.histories for note in (*history.notes[-1:], history.end)]
    if job.kind == "setup":
        reason = "the job has made no training step"
    elif reason is None and any(n and not n.done and n.optimizer_steps > 1 for n in ends):
        reason = (
            "the optimizer stepped but no all-reduce ever ran, so the ranks do not share their "
            "gradients: call the DDP model and not its .module"
        )
    elif len(timings.steps) or (job.histories and reason is None):
        reason = "no step after the first two, which are warm-up, was recorded"
    elif reason is None and any(context_of(r).run for r in job.latest.values()):
        reason = "the job made no step, or used DDP's Python reducer, which takes no timings"
    elif reason is None:
        reason = "these records have no timings, as in a log below DETAIL or before the first step"
    return f"the speed is unknown, because {reason}"


def _about_lines(job: Job, timings: Timings) -> list[str]:
    histories = job.histories
    if not any(history.process for history in histories):
        return ["Lines, memory, and a slow loss as against a slow backward pass: record it again."]
    notes = []
    if job.kind == "plain" and not timings.phases["forward"].any():
        notes.append(
            "The forward pass, as the script calls no nn.Module or has used model.compile(): it is "
            "in 'other'."
        )
    if any(history.device == "cuda" for history in histories):
        notes.append("Which line inside the model costs the GPU's time: use torch.profiler.")
        backward = timings.steady.phases.get("backward")
        if len(timings.steady.steps) and (backward is None or not backward[:, -1].any()):
            notes.append("The passes and the waiting inside a CUDA graph: all are in 'forward'.")
        if job.kind == "plain" and job.world_size > 1:
            notes.append("Waiting for collectives that code outside torch runs on other streams.")
    return notes


def blind_spots(job: Job, timings: Timings) -> list[str]:
    steady, notes = timings.steady, []
    first = next(iter(job.latest.values()))
    if job.world_size > 1 and (len(steady.steps) < 2 or len(timings.ranks) < 2):
        notes.append("Whether a rank is slow: that takes timings from two ranks, after warm-up.")
    if 0 < len(steady.steps) < MIN_DRIFT_STEPS:
        notes.append("Stalls and drift, which take a longer run to show.")
    if timings.is_timeline:
        if "optimizer" not in timings.phases:
            notes.append(
                "The optimizer's time, if it is compiled or not torch's: it is in 'other'."
            )
        if timings.cpu_wait_share >= _CROWDED:
            notes.append(
                f"Small differences between ranks: they wait {timings.cpu_wait_share:.0%} of the "
                "time for a free CPU core. Run fewer ranks, workers or threads on each host."
            )
        if first.is_multi_device_module:
            notes.append("The other devices of a module on several: DDP takes no timings of one.")
        if devices := {history.device for history in job.histories} - {"cpu", "cuda"}:
            notes.append(f"Time on the {min(devices)} device: these are the host's times.")
        notes += _about_lines(job, timings)
    elif len(steady.steps):
        if not steady.is_every_step or steady.steps[-1] <= 11:
            notes.append(
                "Steps that were not sampled, and so stalls and the spread of step times. By "
                "itself DDP samples steps 1-10, then every 100th."
            )
        if not steady.knows_wall_clock:
            notes.append("Time between steps that all ranks share: 'other' is only a rank's lag.")
        notes.append(
            "Data loading as against the optimizer, evaluation and no_sync steps: all are 'other'."
        )
        if context_of(first).syncs_buffers is not False:
            notes.append("With buffers and no_sync, waiting for a late rank as against being late.")
    if any(history.is_status_unseen for history in job.histories):
        notes.append("Whether the job succeeded: it ended by `raise SystemExit`, with any status.")
    if not job.histories:
        notes.append("Whether the job finished, still runs or is stuck.")
        notes.append("A slow loss as against a slow backward pass.")
    if any(history.may_be_cut and not history.is_running for history in job.histories):
        notes.append(
            "What came after the records' end: they are a copy or from another host, or the disk "
            "was full."
        )
    if job.world_size == 1:
        return [*notes, "Whether the model learns, or holds NaN."]
    if any(h.may_be_cut and h.process and not h.process.calls for h in job.histories):
        notes.append(
            "Whether the ranks called the same collectives: a rank's .collectives file is missing "
            "or damaged. Copy the whole folder."
        )
    return [*notes, "Whether the ranks agree on data, learning rate or weights, or hold NaN."]
