"""Real ranks that call different collectives, which gloo answers with a hang or an abort."""

from pathlib import Path

import pytest
from ddp.recording.jobs import errors_in, marked_line, running, wait_for_error

JOB = Path(__file__).with_name("mismatched_job.py")


@pytest.mark.parametrize(
    "fault, ranks, words",
    [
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
    ],
)
def test_the_odd_rank_and_its_line_are_named(tmp_path, fault, ranks, words):
    line = marked_line(JOB, fault)
    with running(ranks, tmp_path, JOB, fault, hang_after=1):
        while_stuck = wait_for_error(tmp_path, line)
    for findings in (while_stuck, errors_in(tmp_path)):
        found = [(f.kind, f.ranks, f.file, f.line) for f in findings]
        assert found == [("collective_mismatch", [ranks - 1], str(JOB), line)]
        assert words in findings[0].message
