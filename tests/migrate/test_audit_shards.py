"""The files of `torch.distributed.checkpoint`, written by torch itself."""

import gzip
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

import torchshim

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

TENSORS = {"weight": torch.ones(30, 4), "bias": torch.ones(3), "nothing": torch.ones(0)}
MIXED = {**TENSORS, "step": 3, "optimizer": {"lr": 0.1}}
SAFETENSORS = {"serialization_format": SerializationFormat.SAFETENSORS}
CHECKPOINTS = {
    "tensors": (TENSORS, {}),
    "other items": (MIXED, {}),
    "a file for each item": (MIXED, {"single_file_per_rank": False}),
    "empty shards": (MIXED, {"thread_count": 8}),
    "safetensors": (TENSORS, SAFETENSORS),
    "safetensors after other items": (MIXED, SAFETENSORS),
}


def saved(folder, name):
    state, options = CHECKPOINTS[name]
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return max(folder.glob("*.distcp"), key=lambda path: path.stat().st_size)


def format_of(path):
    [entry] = torchshim.audit(path)
    assert entry.fails_check == (entry.format == "damaged")
    return entry.format


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_shard_is_a_checkpoint_and_damaged_wherever_it_is_cut(tmp_path, name):
    shard = saved(tmp_path, name)
    assert {format_of(path) for path in tmp_path.glob("*.distcp")} == {"checkpoint"}
    assert not any(entry.advice for entry in torchshim.audit(tmp_path))
    data = shard.read_bytes()
    between_items = [at + 22 for at in range(len(data) - 22) if data.startswith(b"PK\x05\x06", at)]
    for size in [*range(0, len(data), 97), *between_items, len(data) - 1]:
        shard.write_bytes(data[:size])
        assert format_of(shard) == "damaged", size


def test_a_missing_shard_fails_the_check_if_torch_needs_it(tmp_path):
    state = {"weight": torch.ones(30, 4), "bias": torch.ones(3), "step": 3}
    # With more threads than items, some shards are empty and not needed.
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=5), no_dist=True)
    for shard in list(tmp_path.glob("*.distcp")):
        shard.rename(hidden := tmp_path / "hidden")
        failing = [entry for entry in torchshim.audit(*tmp_path.glob("[._]*")) if entry.fails_check]
        try:
            dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
        except dcp.CheckpointException:
            [entry] = failing
            assert entry.path.endswith(".metadata") and f"{shard.name} is missing" in entry.advice
        else:
            assert not failing
        hidden.rename(shard)


@pytest.mark.parametrize("name", ["other items", "safetensors after other items"])
@pytest.mark.parametrize("metadata", [None, b"garbled"])
def test_without_metadata_a_shard_is_judged_by_its_items(tmp_path, name, metadata):
    shard = saved(tmp_path, name)
    (tmp_path / ".metadata").unlink()
    if metadata:
        (tmp_path / ".metadata").write_bytes(metadata)
    data = shard.read_bytes()
    assert format_of(shard) == "checkpoint"
    garbled = data.replace(b"little", b"liTTle", 1)
    for damaged in (b"", data[:-1], data[:-300], data[100:], data[:900] + data[1000:], garbled):
        shard.write_bytes(damaged)
        assert format_of(shard) == "damaged"


@pytest.mark.parametrize("container", ["tar", "gztar", "zip"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_shards_inside_another_file_are_judged_by_their_items(tmp_path, name, container):
    shard = saved(tmp_path / "step", name)
    [entry] = torchshim.audit(shutil.make_archive(tmp_path / "whole", container, tmp_path, "step"))
    assert (entry.format, entry.advice, entry.fails_check) == ("other", "", False)
    if name != "safetensors":  # Such a member cannot hold TorchScript, so it is not opened.
        shard.write_bytes(shard.read_bytes()[:-9])
        [entry] = torchshim.audit(shutil.make_archive(tmp_path / "cut", container, shard.parent))
        assert entry.fails_check and f"{shard.name}, which is damaged" in entry.advice


def test_a_compressed_shard(tmp_path):
    data = saved(tmp_path, "other items").read_bytes()
    for content, fails in [(data, False), (data[:-9], True)]:
        (tmp_path / "__0_0.distcp.gz").write_bytes(gzip.compress(content))
        assert torchshim.audit(tmp_path / "__0_0.distcp.gz")[0].fails_check == fails
