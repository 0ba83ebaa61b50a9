"""Real NCCL jobs whose last rank hangs, dies or calls another collective."""

import contextlib
from pathlib import Path

import pytest
from ddp.recording.jobs import (
    blamed_in,
    errors_in,
    kill,
    marked_line,
    run_to_the_end,
    running,
    wait_for,
)
from support import needs_gpu

pytestmark = needs_gpu

JOB = Path(__file__).parents[1] / "ddp" / "recording" / "cuda_job.py"
# The kind of job, its fault, the findings, and the word that marks their line.
CASES = [
    ("ddp", "hang", ["stopped"], "hang"),
    ("ddp", "hang_and_item", ["stopped"], "hang"),
    ("ddp", "hang_norm", ["stopped"], "hang"),
    ("ddp", "hang_until_timeout", ["stopped"], "hang"),
    ("ddp", "kill", ["stopped"], None),
    ("ddp", "raise", ["stopped", "error"], "raise"),
    ("ddp", "out_of_memory", ["stopped", "error"], "out_of_memory"),
    ("ddp", "all_reduce", ["collective_mismatch"], "all_reduce"),
    ("ddp", "barrier", ["collective_mismatch"], "barrier"),
    ("fsdp", "hang", ["stopped"], "hang"),
    ("by_hand", "hang", ["stopped"], "hang"),
    ("alone", "hang", ["stopped"], "hang"),
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each case's folder and processes. They start together, so that their hangs overlap."""
    root, started = tmp_path_factory.mktemp("jobs"), {}
    with contextlib.ExitStack() as stack:
        for kind, fault, *_ in CASES:
            folder = root / f"{kind}-{fault}"
            job = running(2 * (kind != "alone"), folder, JOB, kind, fault, hang_after=3)
            started[kind, fault] = folder, stack.enter_context(job)
        yield started


@pytest.mark.parametrize("kind, fault, findings, word", CASES)
def test_the_culprit_and_its_line_are_named(jobs, kind, fault, findings, word):
    folder, processes = jobs[kind, fault]
    expected = [(each, [len(processes) - 1], word and marked_line(JOB, word)) for each in findings]
    wait_for(lambda: blamed_in(folder), expected)
    kill(*processes)
    assert blamed_in(folder) == expected


def test_a_failed_kernel_is_reported_as_late(tmp_path, capfd):
    run_to_the_end(0, tmp_path, JOB, "alone", "bad_index")
    (finding,) = errors_in(tmp_path)
    assert "device-side assert" in finding.message and "CUDA_LAUNCH_BLOCKING" in finding.message
    printed = capfd.readouterr().err
    assert "~CUDAEvent" not in printed and "stopped recording" not in printed
