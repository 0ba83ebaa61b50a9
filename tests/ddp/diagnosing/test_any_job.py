"""The same verdicts and lines for each way of sharing a model, in recordings of real ranks."""

import json

import pytest
from ddp.recording.jobs import run_ddp
from ddp.stored_jobs import FAULTS_OF, RANKS, records_of, stored, stored_place

from torchshim import ddp

# The finding, whether it names the last rank, the marked line, and the milliseconds to gain.
FAULTS = {
    "healthy": None,
    "slow_batch": ("input_bound", False, "slow_batch", 60),
    "logging_on_all": ("slow_line", False, "logging", 30),
    "save": ("stall", True, "save", 40),
    "logging": ("straggler", True, "logging", 30),
    "slow_layer": ("straggler", True, "slow_layer", 30),
    "logging_after_backward": ("straggler", True, "logging", 30),
    "uneven": ("straggler", True, "uneven", 20),
    "collector": ("stall", True, "collector", None),
    "leak": ("memory_growth", True, None, None),
}


@pytest.mark.parametrize("kind, fault", [(k, fault) for k in RANKS for fault in FAULTS_OF[k]])
def test_each_fault_gives_one_finding_with_its_line(kind, fault):
    records = records_of(stored(kind), fault)
    findings, (summary,) = ddp.diagnose(records), ddp.summarize(records)
    assert (summary.status, summary.world_size) == ("finished", RANKS[kind] or 1)
    if FAULTS[fault] is None:
        assert findings == [] and summary.shares["forward"] * summary.step_ms["mean"] >= 20
        return
    expected, names_rank, word, gain_ms = FAULTS[fault]
    ranks = [summary.world_size - 1] * names_rank
    place = stored_place(kind, word) if word else (None, None)
    assert [(f.kind, f.ranks, f.file, f.line) for f in findings] == [(expected, ranks, *place)]
    evidence = findings[0].evidence
    if gain_ms is not None:
        assert evidence["gain_ms"] == pytest.approx(gain_ms, rel=0.3)
    assert (evidence.get("cause") == "gc") == (fault == "collector")
    if fault == "leak":
        assert evidence["bytes_per_step"] == pytest.approx(2**21, rel=0.2)


@pytest.mark.parametrize("kind", [kind for kind in RANKS if kind != "alone"])
def test_waiting_is_told_from_computing(kind):
    jobs = json.loads(run_ddp(stored(kind), "--json").stdout)["jobs"]
    (ranks,) = (job["ranks"] for job in jobs if job["model"] == "logging")
    assert ranks[0]["wait_ms"] > 20 > ranks[0]["backward_ms"] + ranks[0]["other_ms"]
    assert ranks[0]["forward_ms"] < 35 and ranks[-1]["other_ms"] >= 30 > ranks[-1]["wait_ms"]


@pytest.mark.parametrize("late_ms, others", [(7, []), (30, ["straggler"])])
def test_a_leak_explains_only_the_delay_that_new_memory_can_cost(late_ms, others):
    records = records_of(stored("leaks"), f"leak_and_{late_ms}")
    assert sorted(finding.kind for finding in ddp.diagnose(records)) == ["memory_growth", *others]


@pytest.mark.parametrize("name, phase", [("accelerate", "input"), ("lightning", "forward")])
def test_a_frameworks_slow_rank_is_its_only_finding(name, phase):
    records = ddp.read(stored(name))
    assert [(f.kind, f.ranks, f.phase) for f in ddp.diagnose(records)] == [
        ("straggler", [1], phase)
    ]
    assert [(job.status, job.micro_steps) for job in ddp.summarize(records)] == [("finished", 2)]


def test_a_healthy_job_lists_its_costliest_lines():
    folder, (file, line) = stored("alone"), stored_place("alone", "healthy")
    report = json.loads(run_ddp(folder, "--json").stdout)
    costliest = report["jobs"][0]["lines"][0]
    assert (costliest["file"], costliest["line"]) == (file, line) and costliest["ms"] > 18
    assert f"{file}:{line} in forward (forward)" in run_ddp(folder).stdout
    assert {finding["line"] for finding in report["findings"]} > {stored_place("alone", "save")[1]}


def test_a_regression_names_its_line():
    healthy, slow = (records_of(stored("ddp"), fault) for fault in ("healthy", "slow_layer"))
    (finding,) = (f for f in ddp.diagnose(slow, baseline=healthy) if f.kind == "regression")
    assert (finding.file, finding.line) == stored_place("ddp", "slow_layer")
