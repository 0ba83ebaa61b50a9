import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import torchrun

import torchshim as ts

layouts = st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(0, 2))


def job(size, replicas, batch_size, workers=0, **options):
    dataset = ts.TensorDataset(np.arange(size))
    return [
        ts.make_data_loader(
            dataset,
            batch_size,
            workers=workers,
            with_mask=True,
            num_replicas=replicas,
            rank=rank,
            **options,
        )
        for rank in range(replicas)
    ]


def real_rows(loader, steps=None):
    return [row for rows, mask in itertools.islice(loader, steps) for row in rows[mask].tolist()]


@given(
    st.integers(1, 200),
    st.lists(st.tuples(layouts, st.integers(0, 12), st.integers(0, 99)), min_size=1, max_size=4),
    st.sampled_from(["pad", "uneven"]),
)
def test_any_chain_of_restarts_reads_each_row_once(size, legs, remainder):
    state, seen = None, []
    for layout, steps, saver in [*legs, (legs[0][0], None, 0)]:
        loaders = job(size, *layout, remainder=remainder, seed=5)
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
                loader.set_epoch(0)
        position = state["position"] if state else 0
        steps_left = -(-(size - position) // (layout[0] * layout[1]))
        steps = None if steps is None or steps >= steps_left else steps
        for loader in loaders:
            seen += real_rows(loader, steps)
        states = [loader.state_dict() for loader in loaders]
        assert all(other == states[0] for other in states)
        state = json.loads(json.dumps(states[saver % len(states)]))
        if state["epoch"] == 1:
            break
    assert sorted(seen) == list(range(size)) and state["position"] == 0


def test_skipped_rows_are_not_read_and_the_next_epoch_is_whole():
    read = []

    class Rows:
        def __len__(self):
            return 20

        def __getitem__(self, row):
            read.append(row)
            return row

    first, second = (ts.make_data_loader(Rows(), 4, workers=workers) for workers in (2, 0))
    head = torch.cat(list(itertools.islice(first, 2))).tolist()
    first.join()
    second.load_state_dict(first.state_dict())
    next(iter(second))  # a peek does not move the place that the next pass starts from
    read.clear()
    assert head + torch.cat(list(second)).tolist() == head + read == list(ts.ElasticSampler(20))
    assert len(list(second)) == len(second) == 5
    second.load_state_dict(first.state_dict())
    second.set_epoch(9)
    assert second.state_dict()["position"] == 0 and len(list(second)) == 5


def test_a_state_saved_on_the_last_batch_starts_the_next_epoch():
    (loader,) = job(6, 1, 2)
    places = [(state["epoch"], state["position"]) for _ in loader if (state := loader.state_dict())]
    assert places == [(0, 2), (0, 4), (1, 0)]


def test_a_trillion_rows_resume_at_once():
    class Endless:
        def __len__(self):
            return 10**12

        def __getitem__(self, row):
            return row

    loader = ts.make_data_loader(Endless(), 4, collate_fn=list)
    loader.load_state_dict({**loader.state_dict(), "position": 10**12 - 6})
    assert [len(batch) for batch in loader] == [4, 2]


def libtorch_loader(replicas, rank, **options):
    sampler = ts.DistributedRandomSampler(20, replicas, rank)
    return ts.DistributedRandomTensorDataLoader(
        ts.TensorDataset(np.arange(20)), sampler, ts.DataLoaderOptions(**options)
    )


def test_libtorchs_sampler_resumes_only_at_the_same_world_size():
    source, target = (
        libtorch_loader(2, 0, batch_size=3, workers=1),
        libtorch_loader(2, 1, batch_size=2),
    )
    next(iter(source))
    target.load_state_dict(source.state_dict())
    assert (
        np.concatenate([rows for (rows,) in target]).tolist()
        == list(ts.DistributedRandomSampler(20, 2, 1))[3:]
    )
    with pytest.raises(ValueError, match="only ElasticSampler"):
        libtorch_loader(4, 0).load_state_dict(source.state_dict())


def test_states_that_cannot_be_exact_are_refused():
    unordered = libtorch_loader(1, 0, workers=2, enforce_ordering=False)
    next(iter(unordered))
    with pytest.raises(ValueError, match="enforce_ordering"):
        unordered.state_dict()
    (loader,) = job(20, 1, 2)
    state = loader.state_dict()
    changes = [
        {"size": 21},
        {"seed": 1},
        {"shuffle": False},
        {"version": 2},
        {"position": 21},
        {"epoch": -1},
    ]
    for wrong in [
        {},
        {"version": 1},
        libtorch_loader(1, 0).state_dict(),
        *({**state, **c} for c in changes),
    ]:
        with pytest.raises(ValueError):
            loader.load_state_dict(wrong)
    assert loader.state_dict() == state


def test_a_job_killed_on_two_ranks_resumes_on_three(tmp_path):
    script = Path(__file__).with_name("elastic_job.py")
    assert "SIGKILL" in torchrun(2, script, tmp_path, 13, status=1).stderr
    torchrun(3, script, tmp_path, -1)
    checkpoint = json.loads((tmp_path / "checkpoint.json").read_text())
    assert sorted(checkpoint["rows"]) == list(range(1201)) and checkpoint["loader"]["epoch"] == 1
