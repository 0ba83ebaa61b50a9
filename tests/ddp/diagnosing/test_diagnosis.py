import json

import pytest
from ddp.diagnosing.simulation import simulate
from support import DDP_RUNS

from torchshim import DDPLoggingData, ddp

EXPECTED = json.loads((DDP_RUNS / "expected.json").read_text())


def stragglers(records):
    findings = ddp.diagnose(records)
    assert {finding.kind for finding in findings} <= {"straggler"}
    return {finding.phase: finding.ranks for finding in findings}


@pytest.mark.parametrize("name", EXPECTED)
def test_real_runs(name):
    findings = ddp.diagnose(ddp.read(DDP_RUNS / name))
    assert sorted(f.kind for f in findings) == sorted(
        expected["kind"] for expected in EXPECTED[name]
    )
    for expected in EXPECTED[name]:
        assert any(expected.items() <= vars(finding).items() for finding in findings)
    assert all(f.model == "Net" and f.evidence and f.ranks for f in findings)


def test_unused_parameters_are_info_only_when_handled():
    def unused(name):
        return next(
            f for f in ddp.diagnose(ddp.read(DDP_RUNS / name)) if f.kind == "unused_parameters"
        )

    assert (unused("unused_found").severity, unused("unused_found").evidence["indices"]) == (
        "info",
        [6, 7],
    )
    assert "Keep find_unused_parameters=True" in unused("unused_every_other_step").message
    assert (
        unused("log_info_unused").severity == "error"
        and "spare.weight" in unused("log_info_unused").message
    )
    # A sample that happens to show none unused must not lead to turning the flag off.
    quiet = [
        s for s in ddp.read(DDP_RUNS / "unused_every_other_step") if s.unused_parameter_size == 0
    ]
    assert [finding.kind for finding in ddp.diagnose(quiet)] == ["unused_parameters"]


def test_the_advice_on_find_unused_states_its_condition():
    (finding,) = ddp.diagnose(ddp.read(DDP_RUNS / "needless_find_unused"))
    assert finding.severity == "info" and "only if the loss uses every output" in finding.message


def test_one_native_record_from_each_rank_is_enough():
    last = {
        snapshot.rank: snapshot.data for snapshot in ddp.read(DDP_RUNS / "slow_input_batchnorm")
    }
    assert isinstance(last[0], DDPLoggingData) and stragglers(last.values()) == {"input": [1]}
    (missing,) = ddp.diagnose([last[0]])
    assert (missing.kind, missing.ranks) == ("missing_rank", [1])


@pytest.mark.parametrize("cuda", [False, True])
@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize("phase", ["input", "forward", "backward"])
@pytest.mark.parametrize("ranks, slow", [(2, [0]), (4, [0, 1, 3]), (64, [5, 40])])
def test_slow_ranks(ranks, slow, phase, buffers, every, cuda):
    records = simulate(
        ranks,
        60,
        lambda rank, step: {phase: 50 if cuda else 20} if rank in slow else {},
        buffers=buffers,
        every=every,
        cuda=cuda,
    )
    assert stragglers(records) == {phase: slow}


def test_ranks_that_are_slow_in_different_ways():
    delays = {2: {"input": 50}, 5: {"forward": 50}, 7: {"backward": 30}}
    expected = {"input": [2], "forward": [5], "backward": [7]}
    assert stragglers(simulate(8, 30, lambda rank, step: delays.get(rank, {}))) == expected


@pytest.mark.parametrize("when", [lambda step: step % 3 == 0, lambda step: 150 < step < 180])
def test_a_rank_that_is_slow_part_of_the_time(when):
    assert stragglers(
        simulate(4, 300, lambda r, step: {"forward": 40 * (r == 2 and when(step))})
    ) == {"forward": [2]}


@pytest.mark.parametrize(
    "delays",
    [
        lambda rank, step: {"input": 50, "forward": 50},
        lambda rank, step: {"forward": 500 * (rank == 1 and step <= 5)},
        lambda rank, step: {"input": 300 * (rank == 0 and step == 50)},
        lambda rank, step: {"backward": 1.5 * rank / 8},
    ],
    ids=["all slow", "warm-up", "one pause", "slightly uneven"],
)
@pytest.mark.parametrize("noise", [0.3, 5])
def test_healthy_jobs(delays, noise):
    for seed in range(3):
        assert stragglers(simulate(8, 100, delays, noise=noise, seed=seed, buffers=seed == 1)) == {}


def test_survivors_in_ddps_maps_alone_are_not_blamed():
    def ended(ranks, last_steps, lost):
        for record in simulate(ranks, 30):
            rank = record["rank"]
            if record["iteration"] <= last_steps[rank]:
                is_lost = rank in lost and record["iteration"] == last_steps[rank]
                yield record | ({"error": "Connection closed by peer"} if is_lost else {})

    for last_steps, lost, culprits in [
        ([30, 29], [0], [1]),
        ([30, 30, 29, 30], [0], [2]),
        ([30, 30, 30, 30], [0], []),
    ]:
        findings = ddp.diagnose(ended(len(last_steps), last_steps, lost))
        assert [(f.kind, f.ranks) for f in findings] == [("stopped", culprits)]
