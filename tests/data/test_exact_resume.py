"""With `state_dict` and `load_state_dict` alone, later batches equal the uninterrupted run's."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from loading import SAMPLINGS, loader_of, seed_all
from random_runs import HUGGING_FACE, LOOPS, MAPS, STREAMS, noise, restore, run
from support import torchrun
from torch.utils import data

import torchshim as ts

SCALE = int(os.environ.get("TORCHSHIM_RESUME_SCALE", "1"))


def with_noise(batch):
    return batch, noise()


def check(case, make, rng, saves):
    """`make` takes the class of loader. Torch's is the oracle for the uninterrupted run."""
    loop, has_dropout, checkpoints = LOOPS[case["loop"]], rng.random() < 0.6, []
    seed_all(1)
    whole = run(loop, make(ts.DataLoader), has_dropout, checkpoints=checkpoints)
    if "transform" not in case and "bound" not in case:
        seed_all(1)
        assert whole == run(loop, make(data.DataLoader), has_dropout), case
    for done, counters, state, generators in rng.sample(checkpoints, min(saves, len(checkpoints))):
        by_hand = rng.choice([None, None, "before", "after"])
        seed_all(rng.choice([1, 99]))
        loader = make(ts.DataLoader)
        if by_hand == "before":
            restore(generators)
        loader.load_state_dict(json.loads(json.dumps(state)))
        if by_hand == "after":
            restore(generators)
        again = []
        resumed = run(loop, loader, has_dropout, counters, again, done)
        assert resumed == whole[done:], (case, has_dropout, done, counters, by_hand)
        if again and rng.random() < 0.3:
            done, counters, state, _ = rng.choice(again)
            (loader := make(ts.DataLoader)).load_state_dict(state)
            resumed = run(loop, loader, has_dropout, counters, None, done)
            assert resumed == whole[done:], (case, has_dropout, done, counters, "again")


def in_turn(choices, seed):
    """Where the lengths of two lists share no factor, successive seeds go through every pair."""
    return list(choices)[seed % len(choices)]


def workers_of(rng, seed, has_workers):
    if not has_workers:
        return {}
    return {
        "num_workers": rng.choice([1, 2, 3]),
        "persistent_workers": seed % 4 in (1, 2),
        "prefetch_factor": rng.choice([1, 2]),
        "multiprocessing_context": "fork",
    }


def random_case(rng, seed, kinds, has_workers):
    case = {"dataset": in_turn(kinds, seed), "loop": in_turn(LOOPS, seed)}
    options = workers_of(rng, seed, has_workers) | {"drop_last": rng.random() < 0.2}
    options["batch_size"] = rng.choice([2, 3, 4, 5])
    if rng.random() < 0.15:
        case["transform"] = options["transform"] = with_noise
    return case | {"options": options}


@pytest.mark.isolated
@pytest.mark.parametrize(("has_workers", "cases", "saves"), [(False, 81, 3), (True, 10, 2)])
def test_any_dataset_and_sampler(has_workers, cases, saves):
    for seed in range(cases * SCALE):
        rng = random.Random(seed)
        sampling = rng.choice(list(SAMPLINGS)) if has_workers else in_turn(SAMPLINGS, seed)
        case = random_case(rng, seed, MAPS, has_workers) | {"sampling": sampling}
        if case["sampling"] == "elastic" and case["loop"] == "no set_epoch":
            continue  # its state names the next epoch, which such a loop would never reach

        def make(cls, case=case):
            return loader_of(cls, MAPS[case["dataset"]](), case["sampling"], **case["options"])

        check(case, make, rng, saves)


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("kinds", "has_workers", "cases"),
    [("own", False, 35), ("own", True, 10), ("hub", False, 18), ("hub", True, 6)],
)
def test_any_stream(kinds, has_workers, cases):
    kinds = STREAMS if kinds == "own" else HUGGING_FACE
    for seed in range(cases * SCALE):
        rng = random.Random(seed)
        case = random_case(rng, seed, kinds, has_workers)
        check(case, lambda cls, c=case: cls(kinds[c["dataset"]](), **c["options"]), rng, 2)


def resumed_from(checkpoint, loop, loader, later=None):
    done, counters, state, _ = checkpoint
    loader.load_state_dict(state)
    return run(LOOPS[loop], loader, True, counters, later, done)


@pytest.mark.isolated
def test_a_run_that_resumes_at_a_pass_end_and_saves_before_it_reads():
    def make():
        return ts.DataLoader(MAPS["augmented"](), 3, shuffle=True)

    whole = run(LOOPS["limited"], make(), True, checkpoints=(saved := []))
    at_the_end = next(each for each in saved if each[1] == (2, 2))
    resumed_from(at_the_end, "limited", make(), later := [])
    assert later[0][:2] == (6, (3, 0))
    assert resumed_from(later[0], "limited", make()) == whole[6:]


@pytest.mark.isolated
def test_a_hugging_face_stream_that_is_read_again_in_a_second_pass_of_one_epoch():
    def make():
        return ts.DataLoader(HUGGING_FACE["batched with noise"](), 4)

    whole = run(LOOPS["no set_epoch"], make(), True, checkpoints=(saved := []))
    in_the_second = next(each for each in saved if each[0] == 8)
    assert resumed_from(in_the_second, "no set_epoch", make()) == whole[8:]


@pytest.mark.isolated
def test_the_bound_loader():
    for seed in range(50 * SCALE):
        rng = random.Random(seed)
        loop = in_turn(["epochs", "reseeding", "drawing first", "limited", "endless"], seed)
        case = {"dataset": in_turn(MAPS, seed // 5), "loop": loop, "bound": True}
        options = {"transform": rng.choice([None, with_noise]), "drop_last": rng.random() < 0.2}
        options |= {"num_replicas": 2, "rank": 1} if rng.random() < 0.5 else {}

        def make(_, case=case, options=options):
            return ts.make_data_loader(MAPS[case["dataset"]](), 3, **options)

        check(case, make, rng, 3)


def test_a_job_that_is_killed_twice_on_two_ranks_ends_in_the_same_weights(tmp_path):
    def results_of(name, *last_steps):
        (folder := tmp_path / name).mkdir()
        for step in last_steps:
            done = torchrun(
                2, Path(__file__).with_name("killed_job.py"), folder, step, status=step > 0
            )
            assert ("SIGKILL" in done.stderr) == (step > 0)
        return [torch.load(folder / f"results-{rank}.pt") for rank in range(2)]

    whole, resumed = results_of("whole", 0), results_of("resumed", 5, 10, 0)
    for expected, got in zip(whole, resumed, strict=True):
        for name in expected.keys() - {"one state", "shuffled"}:
            assert got[name] == {**expected[name], "batches": expected[name]["batches"][10:]}, name
    # With only the first rank's state, the other has its own rows, and its own random numbers.
    first, second = (each["one state"]["batches"] for each in resumed)
    assert first == whole[0]["one state"]["batches"][10:]
    assert [rows for rows, _ in second] == [
        rows for rows, _ in whole[1]["one state"]["batches"][10:]
    ]
    assert not {x for _, drawn in first for x in drawn} & {x for _, drawn in second for x in drawn}
    assert whole[0]["shuffled"] == 2 and "this rank seeds otherwise" in whole[1]["shuffled"]


@pytest.mark.isolated
def test_a_stream_whose_persistent_workers_read_ahead_of_a_loop_that_is_left():
    def make(cls):
        options = dict(num_workers=3, persistent_workers=True, prefetch_factor=1)
        return cls(STREAMS["augmented stream"](), 2, multiprocessing_context="fork", **options)

    check({"loop": "limited"}, make, random.Random(0), 8)
