"""What the recorder measures in live jobs. Their verdicts are tested on stored recordings.

A slow host only lengthens a sleep, so each time here is a lower bound.
"""

import functools
import json

import pytest
from ddp.recording.jobs import marked_line
from ddp.stored_jobs import FAULTS_OF, JOBS, RANKS, SCRIPTS, record
from support import run_cli

from torchshim import ddp
from torchshim.ddp.recording.record_format import STEP_COLUMNS

# The part of the step, the milliseconds that the last rank sleeps in it, and the marked line.
SLEEPS = {
    "healthy": ("forward", 20, "healthy"),
    "slow_batch": ("other", 60, "slow_batch"),
    "logging_on_all": ("other", 30, "logging"),
    "save": ("other", 30, "save"),
    "logging": ("other", 30, "logging"),
    "slow_layer": ("forward", 50, "slow_layer"),
    "logging_after_backward": ("other", 30, "logging"),
    "uneven": ("forward", 60, "uneven"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: record(name, tmp_path_factory.mktemp(name)))


@functools.cache
def report_on(folder):
    report = json.loads(run_cli("ddp", folder, "--json").stdout)
    jobs = {job["model"]: job | {"findings": []} for job in report["jobs"]}
    for finding in report["findings"]:
        jobs[finding["model"]]["findings"].append(finding)
    return jobs


@pytest.mark.parametrize(
    "kind, fault", [(k, f) for k in RANKS for f in FAULTS_OF[k] if f in SLEEPS]
)
def test_a_sleep_is_charged_to_its_part_and_line(folder_of, kind, fault):
    job, (part, least_ms, word) = report_on(folder_of(kind))[fault], SLEEPS[fault]
    assert (job["status"], job["world_size"]) == ("finished", RANKS[kind] or 1)
    assert job["ranks"][-1][f"{part}_ms"] >= least_ms
    script = SCRIPTS / "any_job.py"
    lines = {(line["file"], line["line"]): line["parts"] for line in job["lines"]}
    assert part in lines[str(script), marked_line(script, word)]


@pytest.mark.parametrize("kind", [kind for kind in RANKS if kind != "alone"])
def test_a_rank_waits_for_a_late_one(folder_of, kind):
    assert report_on(folder_of(kind))["logging"]["ranks"][0]["wait_ms"] > 15


@pytest.mark.parametrize("kind", ["ddp", "alone"])
def test_a_leak_and_a_collection_are_measured(folder_of, kind):
    findings = report_on(folder_of(kind))["leak"]["findings"]
    (growth,) = (finding["evidence"] for finding in findings if finding["kind"] == "memory_growth")
    assert growth["bytes_per_step"] == pytest.approx(2**21, rel=0.2)

    text = max(folder_of(kind).glob("*.jsonl")).read_text()
    lines = list(map(json.loads, text.splitlines()))
    (model,) = (line["id"] for line in lines if line.get("model") == "collector")
    rows = [line["step"] for line in lines if line["id"] == model and "step" in line]
    # No machine goes through 400,000 lists in a millisecond.
    assert sum(row[STEP_COLUMNS.index("gc")] > 1000 for row in rows) >= 4


@pytest.mark.parametrize(
    "model, rank, part, least_ms",
    [
        ("eval", 0, "evaluation", 12),
        ("eval_of_a_copy", 0, "evaluation", 12),
        ("eval0", 0, "evaluation", 12),
        ("norm_accum", 0, "forward", 30),
        ("synced_accum", 0, "forward", 30),
        ("data", 2, "data", 40),
        ("norm_accum_data", 2, "data", 40),
        ("norm_accum_forward", 2, "forward", 150),
        ("reentrant_forward", 2, "forward", 50),
        ("backward", 2, "backward", 40),
        ("logged_optimizer", 2, "optimizer", 40),
        ("gan_forward.critic", 2, "forward", 50),
        ("chained_forward.critic", 2, "forward", 50),
        ("chained_first_backward", 2, "backward", 40),
        ("starved", 0, "data", 40),
        ("comm", 0, "wait", 20),  # a part of the delay passes while the backward pass still runs
        ("save", 0, "other", 15),
        ("save_barrier", 1, "wait", 10),
    ],
)
def test_a_sleep_is_charged_to_its_rank_and_part(folder_of, model, rank, part, least_ms):
    assert report_on(folder_of("slowdowns"))[model]["ranks"][rank][f"{part}_ms"] >= least_ms


def test_each_job_is_recorded_to_its_end(folder_of):
    jobs = report_on(folder_of("slowdowns"))
    assert {model.split(".")[0] for model in jobs} == set(JOBS["slowdowns"][3])
    for model, job in jobs.items():
        assert (job["status"], job["micro_steps"]) == ("finished", 3 if "accum" in model else 1)


def test_only_every_nth_map_is_saved(folder_of):
    assert {s.iteration for s in ddp.read(folder_of("sampled"))} == set(range(0, 41, 8))


def test_steps_without_averaged_gradients_are_seen(folder_of):
    found = {
        model: finding["line"]
        for model, job in report_on(folder_of("causes")).items()
        for finding in job["findings"]
        if finding["kind"] == "unsynced_step"
    }
    step, by_hand = (marked_line(SCRIPTS / "causes_job.py", word) for word in ("step", "by_hand"))
    assert found == {"first": step, "bypassed": step} | {
        f"{model}_by_hand": by_hand for model in ("first", "late", "never")
    }


@pytest.mark.parametrize(
    "model, kind, word", [("each", "redundant_sync", "backward"), ("workers", "stall", "loader")]
)
def test_a_cause_that_is_counted_is_seen(folder_of, model, kind, word):
    findings = report_on(folder_of("causes"))[model]["findings"]
    line = marked_line(SCRIPTS / "causes_job.py", word)
    assert (kind, line) in [(finding["kind"], finding["line"]) for finding in findings]
