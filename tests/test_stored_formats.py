"""Files that a release wrote. Every later release must open them, so they are never regenerated."""

import dataclasses
import json
import pickle
import re
import runpy

import numpy as np
import pytest
import torch
from support import FIXTURES

import torchshim as ts
from torchshim._common.moved import MOVES

STORED = FIXTURES / "format-1"


def test_a_module_saved_on_torch_2_13():
    module = ts.load(STORED / "module.pt")
    assert module(np.array([[1, 2], [-9, 0]], "f")).tolist() == [[4, 6.5], [-2, -2]]
    assert list(module.to_torch().state_dict()) == ["scale", "layer.weight", "layer.bias"]
    assert (
        module.extra_files == {"note.txt": b"kept"}
        and module.to("float64")["shift"].dtype == "float64"
    )
    with pytest.raises(ts.TorchError, match="only for negate"):
        module(torch.ones(1, 2), negate=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("version", "expected"), [(1, [[13, 25]]), (2, [[16, 31]])])
def test_a_decompiled_folder(version, expected):
    code = runpy.run_path(str(FIXTURES / f"format-{version}-decompiled" / "model.py"))
    assert code["load"]()(torch.tensor([[1.0, 2]])).tolist() == expected


def test_recorder_files():
    records = ts.ddp.read(STORED / "run")
    assert records[0].parameter_names[:2] == ["layers.0.weight", "layers.0.bias"]
    assert records[-1].exception.startswith("RuntimeError: Expected to have finished")
    found = [(f.kind, f.ranks, f.phase) for f in ts.ddp.diagnose(records)]
    assert found == [
        ("straggler", [1], "forward"),
        ("error", [0], None),
        ("unused_parameters", [0], None),
    ]


def test_recorder_files_of_format_2():
    finished = ts.ddp.read(FIXTURES / "format-2-recorder" / "finished")
    assert [snapshot.iteration for snapshot in finished] == 2 * list(range(41))
    sample = finished[20]
    assert sample.comm_end_ns - sample.comm_start_ns == sample.raw("backward_comm_time") > 0
    (stall,), (summary,) = ts.ddp.diagnose(finished), ts.ddp.summarize(finished)
    assert (stall.kind, stall.ranks, stall.evidence["period"]) == ("stall", [0], 8)
    assert summary.status == "finished" and 150 < summary.step_ms["p95"] < 200

    hung = ts.ddp.read(FIXTURES / "format-2-recorder" / "hung")
    for records in (hung, unpickled("snapshots", "format-2-recorder")):
        (stop,) = ts.ddp.diagnose(records)
        assert records == hung and (stop.kind, stop.ranks) == ("stopped", [1])
        assert "hung after step 6" in stop.message and "/src/train.py:27" in stop.message


def test_recorder_files_of_format_3():
    finished = ts.ddp.read(FIXTURES / "format-3-recorder" / "finished")
    for records in (finished, unpickled("snapshots", "format-3-recorder")):
        (stall,), (summary,) = ts.ddp.diagnose(records), ts.ddp.summarize(records)
        assert (stall.kind, stall.ranks, stall.evidence["period"]) == ("stall", [1], 8)
        assert (stall.file, stall.line, summary.status) == ("/src/train.py", 11, "finished")
        assert records == finished and [snapshot.model for snapshot in records] == ["Net", "Net"]

    aborted = ts.ddp.read(FIXTURES / "format-3-recorder" / "aborted")
    (mismatch,) = ts.ddp.diagnose(aborted)
    assert (mismatch.kind, mismatch.ranks, mismatch.line) == ("collective_mismatch", [1], 26)
    assert max(snapshot.iteration for snapshot in aborted) == 7


def test_loader_states():
    states, dataset = (
        json.loads((STORED / "loader-states.json").read_text()),
        ts.TensorDataset(np.arange(10)),
    )
    elastic = ts.make_data_loader(dataset, 99, seed=7)
    elastic.load_state_dict(states["elastic"])
    assert next(iter(elastic))[0].tolist() == [4, 6, 8, 1, 2, 7]

    sampler = ts.DistributedRandomSampler(10, 2, 1)
    libtorch = ts.DistributedRandomTensorDataLoader(dataset, sampler, ts.DataLoaderOptions(99))
    libtorch.load_state_dict(states["libtorch"])
    expected = list(sampler)[2:]
    assert sampler.epoch == 3 and next(iter(libtorch))[0].tolist() == expected


def test_states_with_weights_and_of_the_dataloader():
    states = json.loads((FIXTURES / "format-2-loader" / "states.json").read_text())
    weighted = ts.make_data_loader(np.arange(10), 99, weights=range(10), seed=7)
    weighted.load_state_dict(states["weighted"])
    assert next(iter(weighted)).tolist() == [4, 8, 5, 3, 8, 9, 8]
    loader = ts.DataLoader(torch.arange(10), 3, shuffle=True)
    loader.load_state_dict(states["DataLoader"])
    assert [batch.tolist() for batch in loader] == [[4, 2, 0], [9, 8, 3], [5]]


def test_pickled_loaders():
    stored = unpickled("pickles", "format-2-loader")
    assert next(iter(stored["bound"]))["x"].tolist() == [4, 6, 8, 1, 2, 7]
    assert [batch.tolist() for batch in stored["DataLoader"]] == [[4, 2, 0], [9, 8, 3], [5]]
    sampler = stored["sampler"]
    assert (sampler.size, sampler.num_replicas, sampler.rank, sampler.epoch) == (10, 2, 1, 3)


def unpickled(name, folder="format-1-pickles"):
    return pickle.loads((FIXTURES / folder / f"{name}.pkl").read_bytes())


def test_pickled_modules_and_views():
    x = torch.tensor([[1.0, 2]])
    module, view = unpickled("module"), unpickled("view")
    assert module(x).tolist() == view(x).tolist() == [[4, 6.5]]
    assert module.extra_files == {"note.txt": b"kept"} and isinstance(view, torch.nn.Module)


def test_pickled_records_findings_and_errors():
    records = ts.ddp.read(STORED / "run")
    assert unpickled("logging_data") == ts.DDPLoggingData({"backend_name": "gloo"}, {"rank": 1})
    assert unpickled("snapshot") == records[0]
    assert isinstance(finding := unpickled("finding"), ts.ddp.Finding)
    assert (finding.kind, finding.ranks, finding.phase) == ("straggler", [1], "forward")
    assert finding.file is finding.line is None
    expected = ts.TraceFinding("output_differs", "it differs", "model.py", 3)
    assert unpickled("trace_finding") == expected
    assert unpickled("instruction").operator == "aten::relu"
    assert isinstance(error := unpickled("error"), ts.TorchError) and "is empty" in str(error)


def test_pickled_errors_of_two_kinds_at_once():
    timeout, refusal = (
        unpickled(n, "format-1-errors") for n in ("loader_timeout", "not_exportable")
    )
    assert isinstance(timeout, ts.TorchError) and isinstance(timeout, TimeoutError)
    assert isinstance(refusal, ts.TorchError) and isinstance(refusal, ValueError)
    assert (str(timeout), str(refusal)) == ("no batch came in time", "the model cannot be exported")


def test_pickled_audit_entries():
    (entry,), (today,) = unpickled("entries", "format-2-audit"), ts.audit(STORED / "module.pt")
    assert entry == dataclasses.replace(today, path="format-1/module.pt", advice=entry.advice)


def test_each_old_module_path_is_named_by_a_stored_pickle():
    stored = b"".join(path.read_bytes() for path in FIXTURES.glob("format-*/*.pkl"))
    for old, (name, _) in MOVES.items():
        # Between the two strings are the instructions that memoize one and announce the other.
        assert re.search(rf"torchshim\.{old}\W.{{0,8}}{name}".encode(), stored, re.DOTALL), old


def test_a_view_pickled_with_its_parameters():
    view, parameters = unpickled("view", "format-2")
    assert view(torch.tensor([[1.0, 2]])).tolist() == [[4, 6.5]] and view.note == "kept"
    assert list(map(id, view.parameters())) == list(map(id, parameters))


def test_a_pickled_result_of_script():
    model = pickle.loads((FIXTURES / "format-1-scripted" / "model.pkl").read_bytes())
    assert model(torch.tensor([1.0, 2.0])).tolist() == [4]
    with pytest.raises(TypeError, match="script"):
        model.save_to_buffer()
