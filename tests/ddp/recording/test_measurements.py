"""What the recorder measures in live jobs. Their verdicts are tested on stored recordings.

Most models run on a fake clock, where each time is exact. A wait for another rank and the split of
a backward pass need real time. A slow host only lengthens a sleep, so those are lower bounds.
"""

import contextlib
import functools

import pytest
from ddp.recording import jobs
from ddp.recording.jobs import lines_of, marked_line, running, statuses_of
from ddp.stored_jobs import FAULTS_OF, JOBS, RANKS, SCRIPTS

from torchshim import ddp
from torchshim.ddp.recording.record_format import STEP_COLUMNS

IN_REAL_TIME = ["backward", "comm", "save_barrier", "starved_workers"]
ON_THE_FAKE_CLOCK = [fault for fault in JOBS["slowdowns"][3] if fault not in IN_REAL_TIME]
ARGUMENTS = {
    kind: [kind, *["late"] * (kind != "alone"), "--fake-clock", *FAULTS_OF[kind]] for kind in RANKS
} | {
    "slowdowns": [*IN_REAL_TIME, "--fake-clock", *ON_THE_FAKE_CLOCK],
    "sampled": ["--fake-clock", "rotating", "save"],
    "causes": [],
}
STEPS = dict.fromkeys(ARGUMENTS, 10) | {"sampled": 24}  # two to warm up, and one period of eight

# The part of the step, the milliseconds that the last rank sleeps in it, and the marked line.
SLEEPS = {
    "healthy": ("forward", 20, "healthy"),
    "slow_batch": ("other", 60, "slow_batch"),
    "logging_on_all": ("other", 30, "logging"),
    "save": ("other", 300 / 8, "save"),
    "logging": ("other", 30, "logging"),
    "slow_layer": ("forward", 50, "slow_layer"),
    "logging_after_backward": ("other", 30, "logging"),
    "uneven": ("forward", 60, "uneven"),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """Starts all the jobs together, so that their sleeps overlap."""
    root, started = tmp_path_factory.mktemp("jobs"), {}

    def once_finished(name):
        assert not any(statuses_of(started[name]))
        return root / name

    with contextlib.ExitStack() as stack:
        for name, arguments in ARGUMENTS.items():
            ranks, flags, script, _ = JOBS[name]
            options = {"flags": flags, "env": {"STEPS": str(STEPS[name])}}
            job = running(ranks, root / name, SCRIPTS / script, *arguments, **options)
            started[name] = stack.enter_context(job)
        yield once_finished


report_on = functools.cache(jobs.report_on)


def recorded(folder, model, key):
    """The values of that key in the last rank's recording of the model."""
    lines = lines_of(max(folder.glob("*.jsonl")))
    (number,) = (line["id"] for line in lines if line.get("model") == model)
    return [line[key] for line in lines if line["id"] == number and key in line]


def column(folder, model, name):
    return [row[STEP_COLUMNS.index(name)] for row in recorded(folder, model, "step")]


@pytest.mark.parametrize(
    "kind, fault", [(k, f) for k in RANKS for f in FAULTS_OF[k] if f in SLEEPS]
)
def test_a_sleep_is_charged_to_its_part_and_line(folder_of, kind, fault):
    job, (part, ms, word) = report_on(folder_of(kind))[fault], SLEEPS[fault]
    assert (job["status"], job["world_size"]) == ("finished", RANKS[kind] or 1)
    assert job["ranks"][-1][f"{part}_ms"] == ms
    script = SCRIPTS / "any_job.py"
    lines = {(line["file"], line["line"]): line["parts"] for line in job["lines"]}
    assert part in lines[str(script), marked_line(script, word)]


@pytest.mark.parametrize("kind", [kind for kind in RANKS if kind != "alone"])
def test_a_rank_waits_for_a_late_one(folder_of, kind):
    # The last rank is 200 ms late.
    assert report_on(folder_of(kind))["late"]["ranks"][0]["wait_ms"] > 50


@pytest.mark.parametrize("kind", ["ddp", "alone"])
def test_a_leak_and_a_collection_are_measured(folder_of, kind):
    findings = report_on(folder_of(kind))["leak"]["findings"]
    (growth,) = (finding["evidence"] for finding in findings if finding["kind"] == "memory_growth")
    assert growth["bytes_per_step"] == pytest.approx(2**21, rel=0.2)

    # No machine goes through 400,000 lists in a millisecond.
    assert sum(us > 1000 for us in column(folder_of(kind), "collector", "gc")) >= 4


@pytest.mark.parametrize(
    "model, rank, part, ms",
    [
        ("eval", 0, "evaluation", 120 / 8),
        ("eval_of_a_copy", 0, "evaluation", 120 / 8),
        ("eval0", 0, "evaluation", 120 / 8),
        ("norm_accum", 0, "forward", 30),
        ("synced_accum", 0, "forward", 30),
        ("data", 2, "data", 40),
        ("norm_accum_data", 2, "data", 40),
        ("norm_accum_forward", 2, "forward", 150),
        ("reentrant_forward", 2, "forward", 50),
        ("logged_optimizer", 2, "optimizer", 40),
        ("gan_forward.critic", 2, "forward", 60),  # 10 are the other model's
        ("chained_forward.critic", 2, "forward", 60),
        ("chained_first_backward", 2, "backward", 40),
        ("starved", 0, "data", 40),
        ("save", 0, "other", 150 / 8),
    ],
)
def test_a_sleep_is_charged_to_its_rank_and_part(folder_of, model, rank, part, ms):
    assert report_on(folder_of("slowdowns"))[model]["ranks"][rank][f"{part}_ms"] == ms


@pytest.mark.parametrize(
    "model, rank, part, least_ms",
    [
        ("backward", 2, "backward", 40),
        ("comm", 0, "wait", 10),  # a part of the 40 ms passes while the backward pass still runs
        ("save_barrier", 1, "wait", 5),  # of 150 ms in eight steps
    ],
)
def test_a_real_sleep_is_charged_to_its_rank_and_part(folder_of, model, rank, part, least_ms):
    assert report_on(folder_of("slowdowns"))[model]["ranks"][rank][f"{part}_ms"] >= least_ms


def test_each_job_is_recorded_to_its_end(folder_of):
    report = report_on(folder_of("slowdowns"))
    assert {model.split(".")[0] for model in report} == set(JOBS["slowdowns"][3])
    for model, job in report.items():
        assert (job["status"], job["micro_steps"]) == ("finished", 3 if "accum" in model else 1)


def test_only_every_nth_map_is_saved(folder_of):
    assert {s.iteration for s in ddp.read(folder_of("sampled"))} == {0, 8, 16, 24}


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


def sampled_lines(folder, model, phases):
    """The script's lines at which the last rank's stack was sampled in those phases."""
    numbers = {site for row in recorded(folder, model, "lines") for site in row[1::2]}
    sites = (s for s in lines_of(max(folder.glob("*.jsonl"))) if s.get("site") in numbers)
    frames = (frame for site in sites if site["phase"] in phases for frame in site["where"])
    return {line for file, line, _ in frames if file == str(SCRIPTS / "causes_job.py")}


def test_micro_steps_that_are_all_reduced_are_seen(folder_of):
    folder = folder_of("causes")
    assert report_on(folder)["each"]["micro_steps"] == 3
    assert [len(recorded(folder, model, "step")) for model in ("each", "right")] == [24, 8]
    line = marked_line(SCRIPTS / "causes_job.py", "backward")
    assert line in sampled_lines(folder, "each", ["backward", "wait"])


def test_the_wait_for_each_epochs_first_batch_is_seen(folder_of):
    folder = folder_of("causes")
    waits = column(folder, "workers", "first_batch")
    assert [step for step, us in enumerate(waits) if us] == [0, 10, 20, 30, 40]
    assert min(waits[::10]) >= 300_000
    line = marked_line(SCRIPTS / "causes_job.py", "loader")
    assert line in sampled_lines(folder, "workers", ["data"])
