"""Verdicts on recordings of real jobs on a GPU, with NCCL where there are several ranks."""

import pytest
from ddp.stored_jobs import CUDA_JOBS, records_of, stored, stored_place

from torchshim import ddp

# The finding, its phase, and the word that marks its line. The other faults are harmless.
FAULTS = {
    "starved": ("input_bound", None, "starved"),
    "graph_starved": ("input_bound", None, "starved"),
    "whole_graph_starved": ("input_bound", None, "starved"),
    "data": ("straggler", "input", "starved"),
    "data_norm": ("straggler", "input", "starved"),
    "data_and_item": ("straggler", "input", "starved"),
    "forward": ("straggler", "forward", None),
    "backward": ("straggler", "backward", None),
    "logging": ("straggler", "input", "logging"),
    "logging_on_all": ("slow_line", None, "logging"),
    "save": ("stall", "input", "save"),
    "leak": ("memory_growth", None, None),
}
CASES = [(job, fault) for job, (*_, (_, *faults)) in CUDA_JOBS.items() for fault in faults]


def mean_step(job, fault):
    (summary,) = ddp.summarize(records_of(stored(job), fault))
    assert summary.status == "finished"
    return summary.step_ms["mean"]


@pytest.mark.parametrize("job, fault", CASES)
def test_each_fault_gives_one_finding_whose_gain_is_the_real_one(job, fault):
    findings = ddp.diagnose(records_of(stored(job), fault))
    if fault not in FAULTS:
        assert findings == [] and mean_step(job, fault) >= 15
        return
    kind, phase, word = FAULTS[fault]
    ranks = [] if kind in ("input_bound", "slow_line") else [max(0, CUDA_JOBS[job][0] - 1)]
    (finding,) = findings
    assert (finding.kind, finding.phase, finding.ranks) == (kind, phase, ranks)
    if word:
        assert (finding.file, finding.line) == stored_place(job, word)
    if fault == "leak":
        assert finding.evidence["bytes_per_step"] == pytest.approx(2**22, rel=0.05)
    else:
        healthy = "graph_healthy" if "graph" in fault else "healthy"
        gain_ms = mean_step(job, fault) - mean_step(job, healthy)
        assert finding.evidence["gain_ms"] == pytest.approx(gain_ms, rel=0.1)
