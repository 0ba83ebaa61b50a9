"""Real ranks that hang, for the ways of sharing a model that are not DDP."""

from pathlib import Path

import pytest
from ddp.recording.jobs import marked_line, running, wait_for_error
from ddp.stored_jobs import RANKS

JOB = Path(__file__).with_name("any_job.py")


@pytest.mark.parametrize("kind", ["fsdp", "tensor", "alone"])
def test_a_hang_names_its_rank_and_line(tmp_path, kind):
    with running(RANKS[kind], tmp_path, JOB, kind, "hang", hang_after=1):
        (finding,) = wait_for_error(tmp_path, marked_line(JOB, "hang"))
    assert (finding.kind, finding.ranks) == ("stopped", [max(0, RANKS[kind] - 1)])
    assert (finding.line, finding.evidence["last_step"]) == (marked_line(JOB, "hang"), 6)
