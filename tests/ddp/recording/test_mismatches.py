"""Real ranks that call different collectives, which gloo answers with a hang or an abort."""

import contextlib
from pathlib import Path

import pytest
from ddp.recording.jobs import HANG_AFTER, errors_in, kill, marked_line, running, wait_for

JOB = Path(__file__).with_name("mismatched_job.py")
CASES = [
    ("all_reduce", 2, "all_reduce of 4 B"),
    ("barrier", 3, "barrier"),
    ("recv", 2, "from rank 0"),
    ("send", 3, "to rank 0"),
    ("coalesced", 2, "all_reduce_coalesced"),
    ("object", 4, "all_gather"),
    ("functional", 2, "all_reduce"),
    ("on_a_thread", 2, "all_reduce of 20 B"),
    ("in_backward", 2, "all_reduce of 12 B"),
    ("validation", 2, "model.module"),
    ("like_the_next", 3, "all_reduce of 4 B"),
    ("ring", 4, "rank 0 called recv of 4 B from rank 3"),
    ("size", 2, "one size"),
    ("at_the_end", 2, "no other rank"),
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each fault's folder and processes. They start together, so that their hangs overlap."""
    root, started = tmp_path_factory.mktemp("jobs"), {}
    with contextlib.ExitStack() as stack:
        for fault, ranks, _ in CASES:
            job = running(ranks, root / fault, JOB, fault, hang_after=HANG_AFTER)
            started[fault] = root / fault, stack.enter_context(job)
        yield started


@pytest.mark.parametrize("fault, ranks, words", CASES)
def test_the_odd_rank_and_its_line_are_named(jobs, fault, ranks, words):
    folder, processes = jobs[fault]

    def found():
        return [(f.kind, f.ranks, f.file, f.line, words in f.message) for f in errors_in(folder)]

    expected = [("collective_mismatch", [ranks - 1], str(JOB), marked_line(JOB, fault), True)]
    wait_for(found, expected)
    kill(*processes)
    assert found() == expected
