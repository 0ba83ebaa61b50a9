"""Each slowdown, in the recording of a real job of three ranks."""

import json

import pytest
from ddp.recording.jobs import run_ddp
from ddp.stored_jobs import records_of, stored

from torchshim import ddp

ALL = [0, 1, 2]
EXPECTED = {
    "healthy": None,
    "eval": None,
    "eval_of_a_copy": None,
    "norm_accum": None,
    "synced_accum": ("redundant_sync", [], "wait"),
    "gan": None,
    "joined": None,
    "data": ("straggler", [2], "input"),
    "norm_accum_data": ("straggler", [2], "input"),
    "norm_accum_forward": ("straggler", [2], "forward"),
    "reentrant_forward": ("straggler", [2], "forward"),
    "backward": ("straggler", [2], "backward"),
    "logged_optimizer": ("straggler", [2], "optimizer"),
    "gan_forward": ("straggler", [2], "forward"),
    "chained_forward": ("straggler", [2], "forward"),
    "chained_first_backward": ("straggler", [2], "backward"),
    "starved": ("input_bound", [], None),
    "starved_workers": ("input_bound", [], None),
    "comm": ("comm_bound", [], None),
    "rotating": ("rotating_straggler", ALL, "input"),
    "rotating_rows": ("rotating_straggler", ALL, "input"),
    "save": ("stall", [0], "input"),
    "save_barrier": ("stall", [0], "input"),
    "gc": ("stall", [0, 1], "input"),
    "eval0": ("stall", [0], "evaluation"),
    "drift": ("drift", ALL, "input"),
}


def of(fault):
    return records_of(stored("slowdowns"), fault)


@pytest.mark.parametrize("fault", EXPECTED)
def test_each_fault_gives_its_one_finding(fault):
    findings = ddp.diagnose(of(fault))
    found = [(f.kind, f.ranks, f.phase) for f in findings]
    assert found == list(filter(None, [EXPECTED[fault]]))
    model = f"{fault}.critic" if fault in ("gan_forward", "chained_forward") else fault
    assert all(finding.model == model for finding in findings)
    for summary in ddp.summarize(of(fault)):
        assert summary.status == "finished" and sum(summary.shares.values()) == pytest.approx(1)
        assert ("fixing that would save" in summary.verdict) == bool(findings)
        assert summary.micro_steps == (3 if "accum" in fault else 1)


@pytest.mark.parametrize("fault, period", [("save", 8), ("gc", 5), ("eval0", 8)])
def test_a_stall_has_its_period(fault, period):
    assert ddp.diagnose(of(fault))[0].evidence["period"] == period


@pytest.mark.parametrize(
    "fault, share, least_ms",
    [
        ("starved", "data", 40),
        ("comm", "wait", 40),
        ("eval", "evaluation", 15),
        ("synced_accum", "forward", 30),
        ("gan", "forward", 20),
    ],
)
def test_injected_time_shows_in_its_share(fault, share, least_ms):
    summary = ddp.summarize(of(fault))[0]
    # A little of an all-reduce's delay passes while the backward pass is still running.
    assert summary.shares[share] * summary.step_ms["mean"] >= 0.95 * least_ms
    assert summary.shares["other"] < 0.2


def test_sampling_does_not_distort():
    records = ddp.read(stored("sampled"))
    assert {snapshot.iteration for snapshot in records} == set(range(0, 41, 8))
    found = [(f.kind, f.ranks) for f in ddp.diagnose(records)]
    assert found == [("rotating_straggler", [0, 1]), ("stall", [0])]
    rotating, saving = (summary.step_ms for summary in ddp.summarize(records))
    assert rotating["mean"] >= 50 and saving["p50"] < saving["mean"] < 150 < saving["p95"]


@pytest.mark.parametrize(
    "fault, phase", [("starved", "data"), ("comm", "wait"), ("backward", "backward")]
)
def test_a_regression_names_its_phase(fault, phase):
    slow, healthy = of(fault), of("healthy")
    (finding,) = (f for f in ddp.diagnose(slow, baseline=healthy) if f.kind == "regression")
    assert (finding.phase, finding.ranks) == (phase, []) and phase in finding.message
    assert ddp.diagnose(healthy, baseline=slow) == []
    assert ddp.diagnose(slow, baseline=healthy, tolerance=20) == ddp.diagnose(slow)


def test_leaving_out_snapshots_leaves_out_their_steps():
    early = [snapshot for snapshot in of("drift") if snapshot.iteration <= 15]
    late = [snapshot for snapshot in of("drift") if snapshot.iteration >= 30]
    assert ddp.summarize(early)[0].step_ms["p50"] + 10 < ddp.summarize(late)[0].step_ms["p50"]


def test_the_command_agrees_with_the_functions():
    folder = stored("slowdowns")
    report, records = json.loads(run_ddp(folder, "--json").stdout), ddp.read(folder)
    assert report["findings"] == [vars(finding) for finding in ddp.diagnose(records)]
    assert "SystemExit" not in str(report)
    for job, summary in zip(report["jobs"], ddp.summarize(records), strict=True):
        assert vars(summary).items() <= job.items()
