"""What `torchshim.export` takes and refuses, whatever the format."""

import os
import pty
import runpy
import subprocess
import sys

import pytest
import torch
from serving import Served
from support import scripted
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        y = self.layer(x)
        self.total += y.sum(0)
        return torch.tanh(y) + self.total


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripted(Gated().eval()).save("m.pt", extra_files={"labels.txt": "cat"})
    ts.decompile("m.pt", "plain")
    return tmp_path / "plain"


def edit(folder, new):
    """Returns the folder's model after an edit and a step of training."""
    source = (path := folder / "model.py").read_text()
    assert "torch.tanh(y)" in source
    path.write_text(source.replace("torch.tanh(y)", new))
    code = runpy.run_path(str(path))
    model = code["load"]()
    with torch.no_grad():
        model.layer.weight += 1
    code["save"](model)
    return model


BRANCH = "(y.sin() if bool(x.sum() > 0) else -y)"
NOT_SCRIPTABLE = "(lambda z: z.sin())(y)"


@pytest.mark.parametrize("new", [BRANCH, NOT_SCRIPTABLE])
@pytest.mark.parametrize("out", ["m.pt2", "m.onnx"])
def test_an_edited_and_trained_folder_is_exported_as_it_is_now(folder, new, out):
    model = edit(folder, new)
    notes = " ".join(ts.export(folder, out, torch.ones(1, 3), dynamic_shapes=[{0: "batch"}]))
    assert "has state" in notes and "labels.txt" in notes
    assert ("traced its Python" in notes) == (new == NOT_SCRIPTABLE)
    served = Served(out) if out == "m.onnx" else torch.export.load(out).module()
    for x in torch.rand(4, 3), -torch.rand(1, 3), torch.rand(2, 3):
        assert_close(served(x)[0] if out == "m.onnx" else served(x), model(x))


def test_state_that_plain_python_would_lose_is_refused(folder):
    edit(folder, "(lambda: setattr(self, 'calls', getattr(self, 'calls', 0) + 1) or y)()")
    with pytest.raises(ts.TorchError, match=r"model\.py:\d+.*changes 'calls'"):
        ts.export(folder, "m.pt2", torch.ones(1, 3))


def test_a_module_keeps_its_state(folder):
    module, x = ts.load("m.pt"), torch.ones(2, 3)
    ts.export(module, "m.pt2", example_kwargs={"x": x})
    assert_close(torch.export.load("m.pt2").module()(x=x), module.to_torch()(x))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["m.pt", "m.bin"], ".pt2 for an exported program, .onnx"),
        (["m.pt", "absent/m.pt2"], "absent: no such folder"),
        (["plain", "plain/weights.pt"], "the model itself"),
        (["m.pt", "inputs.pt", "--inputs", "inputs.pt"], "holds the inputs"),
        (["m.pt", "m.pt2", "--input", "2x3", "--dynamic", "0:2"], "names no axis of float32[2, 3]"),
        (["m.pt", "m.pt2", "--input", "2x3", "--dynamic", "0:0=n", "0:1=n"], "named n differ"),
        (["m.pt", "m.pt2", "--input", "2x3", "--dynamic", "0:1"], "fixes a size"),
        (["m.pt", "m.pt2", "--input", "(2x3"], "expected a tensor such as"),
        (["plain", "m.pt2", "--input", "2x4"], "rejects these inputs in"),
        (["plain", "m.onnx"], "missing a required argument"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(folder, capsys, arguments, message):
    def files():
        return {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}

    torch.save((torch.ones(2, 3),), "inputs.pt")
    before = files()
    assert main(["export", *arguments]) == 2
    said = capsys.readouterr().err
    assert message in said and said.count("\n") == 1
    assert files() == before


def test_a_terminal_shows_the_stage(folder, monkeypatch):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        ["cat"], stdin=ours, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as cat:
        with open(theirs, "w") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            patch.setenv("TERM", "xterm")
            assert main(["export", "m.pt", "m.pt2", "--input", "2x3"]) == 0
        os.close(ours)
        assert b"checking it with torch.export.load" in cat.communicate(timeout=60)[0]
