"""The rules on stored records, and on simulated maps as in dumps and recorder files of format 1."""

import pytest
from ddp.diagnosing.simulation import simulate
from support import DDP_RUNS, FIXTURES

from torchshim import ddp

ALL = [0, 1, 2, 3]


def found(records):
    return [(f.kind, f.ranks, f.evidence.get("period")) for f in ddp.diagnose(records)]


def late(when, ms=200, phase="input"):
    return lambda rank, step: {phase: ms * when(rank, step)}


@pytest.mark.parametrize("cuda", [False, True])
@pytest.mark.parametrize(
    "delays, expected",
    [
        (late(lambda r, s: True), ("input_bound", [], None)),
        (late(lambda r, s: True, phase="wait"), ("comm_bound", [], None)),
        (late(lambda r, s: s % 4 == r, phase="backward"), ("rotating_straggler", ALL, None)),
        (late(lambda r, s: s // 15 % 4 == r, 50, "forward"), ("rotating_straggler", ALL, None)),
        (late(lambda r, s: r == 1 + s % 2, phase="forward"), ("rotating_straggler", [1, 2], None)),
        (
            lambda r, s: {"backward": 200, "forward": 60 * (s % 4 == r)},
            ("rotating_straggler", ALL, None),
        ),
        (late(lambda r, s: r == 3 and s % 7 == 0), ("stall", [3], 7)),
        (late(lambda r, s: r == 0 and s % 50 == 0, 2000), ("stall", [0], 50)),
        (late(lambda r, s: r == 0 and 15 <= s % 25 < 19), ("stall", [0], 25)),
        (late(lambda r, s: s % 30 == 0, 500), ("stall", ALL, 30)),
        (late(lambda r, s: s % 12 == 3 * r), ("stall", ALL, 3)),
        (late(lambda r, s: r < 2 and s % 10 == 3 * r), ("stall", [0, 1], 10)),
        (late(lambda r, s: r == 2 and s in (17, 30, 71, 78), 600), ("stall", [2], None)),
        (late(lambda r, s: s, 0.2, "backward"), ("drift", ALL, None)),
        (lambda r, s: {"backward": s / 5, "wait": 12 * (s // 20 % 2)}, ("drift", ALL, None)),
        (late(lambda r, s: s * (r == 1), 1, "forward"), ("drift", [1], None)),
        (late(lambda r, s: s > 60, 15, "forward"), None),
    ],
)
def test_one_fault_gives_one_finding(delays, expected, cuda):
    assert found(simulate(4, 120, delays, cuda=cuda)) == [expected] * bool(expected)


def test_two_faults_give_two_findings_and_the_verdict_names_the_costlier():
    def delays(rank, step):
        return {"forward": 15 * (rank == 1), "input": 1500 * (rank == 0 and step % 20 == 0)}

    records = list(simulate(4, 120, delays))
    assert found(records) == [("straggler", [1], None), ("stall", [0], 20)]
    assert ddp.summarize(records)[0].verdict.startswith("Rank 0 stalls every 20 steps")


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize(
    "cuda, input_ms, step_ms", [(False, 0, 95), (False, 200, 295), (True, 0, 93), (True, 200, 203)]
)
@pytest.mark.parametrize("slow_ranks", [[2], ALL])
def test_the_step_time_is_right_on_any_device_at_any_rate(
    every, cuda, input_ms, step_ms, slow_ranks
):
    def delays(rank, step):
        return {"backward": 67, "input": input_ms * (rank in slow_ranks)}

    records = list(simulate(4, 200, delays, noise=0.01, every=every, cuda=cuda))
    (summary,) = ddp.summarize(records)
    assert summary.step_ms["mean"] == pytest.approx(step_ms, rel=0.01)
    assert summary.status == "unknown" and sum(summary.shares.values()) == pytest.approx(1)
    fault = ("input_bound", [], None) if slow_ranks == ALL else ("straggler", [2], None)
    assert found(records) == [fault] * bool(input_ms)


def test_the_promised_gain_is_what_the_job_without_the_fault_shows():
    (healthy,) = ddp.summarize(simulate(4, 120))
    for when in (lambda r, s: r == 1, lambda r, s: s % 4 == r, lambda r, s: s % 10 == r == 0):
        records = list(simulate(4, 120, late(when)))
        (finding,), (summary,) = ddp.diagnose(records), ddp.summarize(records)
        lost = summary.step_ms["mean"] - healthy.step_ms["mean"]
        assert finding.evidence["gain_ms"] == pytest.approx(lost, rel=0.05)


def test_what_all_ranks_do_is_not_judged_from_some_of_them():
    records = [r for r in simulate(4, 60, late(lambda r, s: r == 3)) if r["rank"] < 3]
    assert found(records) == [("missing_rank", [3], None)]


def test_records_without_timings_say_why():
    (summary,) = ddp.summarize(ddp.read(DDP_RUNS / "log_info_healthy"))
    assert (summary.step_ms, summary.shares) == (None, None) and "DETAIL" in summary.verdict
    (summary,) = ddp.summarize([{"rank": 0, "world_size": 1, "is_multi_device_module": 1}])
    assert "several devices" in summary.verdict
    with pytest.raises(ValueError, match="baseline has no step time.*DETAIL"):
        ddp.diagnose(simulate(2, 30), baseline=ddp.read(DDP_RUNS / "log_info_healthy"))


def test_a_pause_of_the_machine_is_no_regression():
    paused = simulate(4, 60, late(lambda r, s: s == 30, 400), seed=1)
    assert ddp.diagnose(paused, baseline=simulate(4, 60)) == []


def test_a_stall_on_the_sampled_steps_does_not_distort_the_mean():
    stalls = late(lambda r, s: r == 0 and s % 20 == 0, 1000)
    (sampled,) = ddp.summarize(simulate(4, 210, stalls, every=10))
    (whole,) = ddp.summarize(simulate(4, 210, stalls))
    assert sampled.step_ms["mean"] == pytest.approx(whole.step_ms["mean"], rel=0.03)
    assert sampled.shares == pytest.approx(whole.shares, abs=0.03)


@pytest.mark.parametrize(
    "delays, severity",
    [
        (late(lambda r, s: True, 3 * 23.2), "info"),
        (late(lambda r, s: s % 25 == 0, 1000), "info"),
        (late(lambda r, s: True, 55), "warning"),
        (late(lambda r, s: s % 25 == 0 == r, 1000), "warning"),
    ],
)
def test_what_may_be_accumulation_or_evaluation_is_no_warning(delays, severity):
    records = list(simulate(4, 120, delays, noise=0.05))
    assert [finding.severity for finding in ddp.diagnose(records)] == [severity]
    assert ("may be evaluation" in ddp.summarize(records)[0].verdict) == (severity == "info")


def test_work_that_grows_only_as_the_waiting_shrinks_is_no_drift():
    records = simulate(4, 120, lambda rank, step: {"backward": step / 8, "wait": 15 - step / 8})
    assert found(records) == []


def test_a_line_that_was_sampled_more_often_by_chance_shares_no_blame():
    """Line 30 takes 20 ms everywhere. Line 32 adds 30 ms on rank 1, and line 77 calls both."""
    records = ddp.read(FIXTURES / "few-samples")
    slow, healthy = ([s for s in records if s.model == m] for m in ("slow_layer", "healthy"))
    lines = {finding.kind: finding.line for finding in ddp.diagnose(slow, baseline=healthy)}
    assert lines == {"straggler": 32, "regression": 32}
