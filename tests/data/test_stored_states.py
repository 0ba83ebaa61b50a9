"""States that earlier releases have saved, each with the batches that its run went on to give."""

import json
import lzma
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from loading import loader_of, seed_all, set_epoch
from random_runs import Augmented, KeepsItsPlace, ShuffledStream
from support import FIXTURES
from torch.utils import data

import torchshim as ts

ROWS = torch.arange(23)
WORKERS = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
SPLIT = data.Subset(ROWS, list(range(22, 2, -1)))
LOADERS = {
    "own generator": lambda: loader_of(ts.DataLoader, ROWS, "shared replacement"),
    "distributed": lambda: loader_of(ts.DataLoader, SPLIT, "distributed", 2),
    "python rows": lambda: loader_of(ts.DataLoader, range(23), "distributed", 2),
    "python sampler": lambda: loader_of(ts.DataLoader, ROWS, "python"),
    "saves itself": lambda: loader_of(ts.DataLoader, ROWS, "saves itself"),
    "workers": lambda: loader_of(ts.DataLoader, range(23), "shuffle", **WORKERS),
    "stream": lambda: ts.DataLoader(ShuffledStream(), 4),
    "bound": lambda: ts.make_data_loader(SPLIT, 4),
    "augmented": lambda: loader_of(ts.DataLoader, Augmented(), "elastic", **WORKERS),
    "stream with a state": lambda: ts.DataLoader(KeepsItsPlace(), 4, **WORKERS),
}


def listed(batches):
    return [[each.tolist() for each in batch] for batch in batches]


def stored(folder):
    return json.loads(lzma.decompress((FIXTURES / folder / "runs.json.xz").read_bytes()))


@pytest.mark.isolated
@pytest.mark.parametrize("folder", ["format-2-loader-runs", "format-3-loader"])
def test_each_state_goes_on_as_its_run_did(folder):
    for name, run in stored(folder).items():
        seed_all(9)
        (loader := LOADERS[name]()).load_state_dict(run["state"])
        assert listed(loader) == run["rest"], name
        set_epoch(loader, 2)
        assert listed(loader) == run["next epoch"], name


@pytest.mark.isolated
def test_distributed_checkpoints_of_version_1(tmp_path):
    for name, run in stored("format-2-loader-runs").items():
        dcp.save({"loader": run["state"]}, checkpoint_id=tmp_path / name)
        loader = LOADERS[name]()
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / name)
        assert listed(loader) == run["rest"], name


@pytest.mark.isolated
def test_only_a_loaders_key_for_its_rank_may_be_missing_from_a_checkpoint(tmp_path):
    run = stored("format-2-loader-runs")["python rows"]
    dcp.save({"app": {"loaders": [run["state"]]}, "other": {"step": 1}}, checkpoint_id=tmp_path)
    loader = LOADERS["python rows"]()
    nested = {"app": {"loaders": [loader.state_dict()]}}
    dcp.load(nested, checkpoint_id=tmp_path)
    loader.load_state_dict(nested["app"]["loaders"][0])
    assert listed(loader) == run["rest"]
    for wanted in ({"other": {"rank_0": {"generators": ""}}}, {"unsaved": loader}):
        with pytest.raises(dcp.CheckpointException, match="Missing key"):
            dcp.load(wanted, checkpoint_id=tmp_path)


@pytest.mark.parametrize("moment", range(3))
def test_damage_to_version_1_is_refused(moment):
    state = stored("format-2-loader-runs")["own generator"]["state"]
    own, loader = state["rank_0"], LOADERS["own generator"]()
    before = loader.state_dict()

    def edited(text, item):
        items = json.loads(text)
        items[moment] = item
        return json.dumps(items)

    damaged = [{"epochs": edited(state["epochs"], item)} for item in (7, ["a"])]
    for item in ([["00"], []], [[7], []], [None, []]):
        damaged.append({"rank_0": {**own, "generators": edited(own["generators"], item)}})
    for damage in [*damaged, {"epochs": "x"}]:
        with pytest.raises(ValueError, match="the state"):
            loader.load_state_dict(state | damage)
    assert loader.state_dict() == before


def test_pickles_of_version_2():
    loaders = pickle.loads((FIXTURES / "format-3-loader" / "pickles.pkl").read_bytes())
    for name, loader in loaders.items():
        assert listed(loader) == stored("format-3-loader")[name]["rest"], name
