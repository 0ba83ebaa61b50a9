"""Real ranks that hang, for the ways of sharing a model that are not DDP."""

from pathlib import Path

import pytest
from ddp.recording.jobs import HANG_AFTER, errors_in, marked_line, running, wait_for
from ddp.stored_jobs import RANKS

JOB = Path(__file__).with_name("any_job.py")


@pytest.mark.parametrize("kind", ["fsdp", "tensor", "alone"])
def test_a_hang_names_its_rank_and_line(tmp_path, kind):
    def found():
        return [(f.kind, f.ranks, f.line, f.evidence.get("last_step")) for f in errors_in(tmp_path)]

    with running(RANKS[kind], tmp_path, JOB, kind, "hang", hang_after=HANG_AFTER):
        wait_for(found, [("stopped", [max(0, RANKS[kind] - 1)], marked_line(JOB, "hang"), 6)])
