"""A lack of memory is reported as that, under a real limit on the address space."""

import contextlib
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import torchshim as ts
from torchshim._common.out_of_memory import reporting_out_of_memory
from torchshim.cli import main

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.memory]
MIB = 2**20


@contextlib.contextmanager
def room_for(size):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.isolated
def test_weights_that_do_not_fit(tmp_path):
    ids = torch.zeros(1, dtype=torch.int64)
    ts.trace(nn.Embedding(2, 2), ids).to_python()  # imports all that is needed
    module = ts.trace(nn.Embedding.from_pretrained(torch.zeros(64, MIB // 4)), ids)
    module.save(tmp_path / "m.pt")
    attempts = {
        "loading .*m.pt": lambda: ts.load(tmp_path / "m.pt"),
        "decompiling": module.to_python,
        "(decompiling|loading)": lambda: ts.decompile(module, tmp_path / "out", example_inputs=ids),
    }
    for task, attempt in attempts.items():
        with room_for(32 * MIB), pytest.raises(MemoryError, match=f"out of memory while {task}"):
            attempt()
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.isolated
def test_an_archive_is_checked_with_one_set_of_weights_in_memory(tmp_path):
    ids = torch.zeros(1, dtype=torch.int64)
    ts.decompile(ts.trace(nn.Embedding(2, 2), ids), tmp_path / "small", example_inputs=ids)
    table = nn.Embedding.from_pretrained(torch.zeros(64 * 1024, 256))
    ts.trace(table, ids).save(tmp_path / "m.pt")
    with room_for(96 * MIB):
        ts.decompile(tmp_path / "m.pt", tmp_path / "out", example_inputs=ids)
    assert (tmp_path / "out" / "weights.pt").stat().st_size > 64 * MIB


def test_the_command_does_not_blame_the_inputs(tmp_path, capsys):
    ts.trace(lambda x: x.repeat(x.size(0) ** 2), torch.ones(1)).save(tmp_path / "m.pt")
    assert main(["decompile", f"{tmp_path}/m.pt", f"{tmp_path}/out", "--input", "1000000"]) == 2
    message = capsys.readouterr().err
    assert "ran out of memory" in message and "rejects" not in message


def test_an_earlier_lack_of_memory_is_not_blamed():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(KeyError), reporting_out_of_memory("looking"):
            raise KeyError("other")  # noqa: B904
