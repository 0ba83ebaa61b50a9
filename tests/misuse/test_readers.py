"""Damaged logs and loader states. `make soak` tries far more of them."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DDP_RUNS, FIXTURES, SOAK_CALLS

import torchshim as ts
from torchshim import ddp

fuzzing = settings(max_examples=max(150, SOAK_CALLS // 100))

junk = st.sampled_from(
    [
        b"",
        b"-",
        b"0",
        b"9" * 25,
        b"%d" % (2**63 - 1),
        b"\n",
        b'"',
        b"{",
        b"[",
        b"null",
        b"1e999",
        b"\xff",
        b": ",
        b".",
    ]
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 30)
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda items: st.lists(items, max_size=2) | st.dictionaries(st.text(max_size=1), items),
    max_leaves=3,
)


@fuzzing
@given(
    source=st.sampled_from(
        [
            DDP_RUNS / "slow_forward" / "rank1.jsonl",
            DDP_RUNS / "unused_error" / "rank1.jsonl",
            FIXTURES / "format-2-recorder" / "finished" / "rank1.jsonl",
            FIXTURES / "format-2-recorder" / "hung" / "rank1.jsonl",
            DDP_RUNS / "log_detail_slow_forward" / "rank1.log",
        ]
    ),
    edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), junk), max_size=3),
)
def test_fuzzed_files_are_diagnosed_or_refused(tmp_path, source, edits):
    content = source.read_bytes()
    for place, length, insertion in edits:
        start = int(place * len(content))
        content = content[:start] + insertion + content[start + length :]
    (damaged := tmp_path / source.name).write_bytes(content)
    try:
        records = ddp.read(damaged)
    except ValueError as error:
        assert source.name in str(error) and "\n" not in str(error)
    else:
        records += ddp.read(source.with_stem("rank0"))
        assert all(finding.message for finding in ddp.diagnose(records))
        json.dumps([vars(summary) for summary in ddp.summarize(records)], allow_nan=False)


@pytest.mark.parametrize("sampler_class", [ts.ElasticSampler, ts.DistributedRandomSampler])
@fuzzing
@given(data=st.data())
def test_fuzzed_states_resume_where_they_say_or_change_nothing(sampler_class, data):
    dataset, options = ts.TensorDataset(np.arange(20)), ts.DataLoaderOptions(3)
    loader = ts.DistributedRandomTensorDataLoader(dataset, sampler_class(20), options)
    saved = json.loads(json.dumps(loader.state_dict()))
    keys = st.sampled_from([*saved, "epoch", "position", "other"])
    state = saved | data.draw(st.dictionaries(keys, json_values, max_size=2))
    state.pop(data.draw(st.none() | st.just("other") | keys), None)
    try:
        loader.load_state_dict(state)
    except (TypeError, ValueError):
        assert loader.state_dict() == saved
    else:
        (whole := sampler_class(20)).set_epoch(state["epoch"])
        assert [row for (rows,) in loader for row in rows] == list(whole)[state["position"] :]
