"""`torchshim export`."""

import inspect
import logging
import sys
import tracemalloc
from typing import NamedTuple

import pytest
import torch
from models import Convolutional
from support import run_cli, run_python, scripted
from torch import Tensor, nn
from torch._export.serde.serialize import serialize
from warm import warm_python

from torchshim.cli import main
from torchshim.migrate.export.program_file import save


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, which has already imported torch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        assert main(["export", *arguments]) == status
        return capsys.readouterr()

    yield run
    logging.disable(logging.NOTSET)
    sys.modules.pop("local_operators", None)


class Pair(NamedTuple):
    given: Tensor
    total: Tensor


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(0)

    def forward(self, x):
        while x.abs().sum() > 1:
            x = x / 2
        return x

    @torch.jit.export
    def step(self, parts: dict[str, Tensor]) -> Pair:
        x = parts["x"]
        self.total = x.clone() if self.total.numel() == 0 else self.total + x
        return Pair(x * 1, self.total)


def test_it_writes_files_that_need_no_torchshim(tmp_path, export):
    model, image = Convolutional().eval(), torch.randn(7, 3, 8, 8)
    scripted(model).save("m.pt")
    torch.save((image, model(image)), "expected.pt")
    export("m.pt", "m.pt2", "--input", "1x3x8x8:float32", "--dynamic-batch")

    scripted(Stream()).save("s.pt", extra_files={"labels.txt": "cat", "blob": b"\x00\xff"})
    torch.save(({"x": torch.ones(2)},), "inputs.pt")
    (tmp_path / "local_operators.py").write_text("print('imported')")
    options = ["--method", "step", "--warm-up", "2", "--inputs", "inputs.pt"]
    said = export("s.pt", "s.pt2", *options, "--import", "local_operators").out
    assert said.startswith("imported") and "leaves out forward" in said and "blob.base64" in said
    code = """
        import sys, torch
        sys.modules["torchshim"] = None
        image, expected = torch.load("expected.pt")
        program = torch.export.load("m.pt2").module()
        torch.testing.assert_close(program(image), expected)
        torch.testing.assert_close(program(image[:1]), expected[:1])

        files = {"labels.txt": ""}
        step = torch.export.load("s.pt2", extra_files=files).module()
        assert [step({"x": torch.ones(2)})[1].tolist() for _ in range(2)] == [[3, 3], [4, 4]]
        assert files == {"labels.txt": "cat", "blob.base64": "AP8="}
    """
    run_python(code, cwd=tmp_path, python=warm_python())


def test_a_refusal_is_all_that_it_prints(tmp_path):
    scripted(Stream()).save(tmp_path / "m.pt")
    result = run_cli("export", "m.pt", "out.pt2", "--input", "4", cwd=tmp_path, status=2)
    assert "while x.abs().sum() > 1" in result.stderr and "decompile" in result.stderr
    assert result.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["out.pt2", "--input", "4xq:float32"], "such as 1x3x224x224:float32"),
        (["out.pt2", "--input", "4", "=1"], "forward(x: Tensor)"),
        (["out.pt2", "--inputs", "m.pt"], "is not a file of arguments"),
        (["out.pt2", "--method", "decode"], "no method 'decode'"),
        (["out.pt2", "--import", "no_such_package"], "--import no_such_package"),
        (["m.pt", "--input", "4"], "the model itself"),
    ],
)
def test_it_fails_in_one_line_and_writes_nothing(tmp_path, export, arguments, message):
    scripted(Stream()).save("m.pt")
    said = export("m.pt", *arguments, status=2).err
    assert message in said and said.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


class Window(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.register_buffer("whole", torch.arange(6.0))
        self.parts = [self.whole[2:4] if kind == "list" else torch.zeros(2)]
        if kind == "buffer":
            self.register_buffer("part", self.whole[1:3])
        else:
            self.part = self.whole[1:3] if kind == "attribute" else torch.zeros(2)

    def forward(self, x):
        self.part.add_(x)
        self.parts[0].add_(x)
        return self.whole * 1


@pytest.mark.parametrize("kind", ["buffer", "attribute"])
def test_tensors_that_share_storage_do_so_in_the_file(export, kind):
    scripted(Window(kind)).save("m.pt")
    export("m.pt", "m.pt2", "--input", "2")
    program, model, x = torch.export.load("m.pt2").module(), Window(kind), torch.ones(2)
    for _ in range(3):
        torch.testing.assert_close(program(x), model(x))


def test_sharing_that_the_file_would_lose_is_refused(export):
    scripted(Window("list")).save("m.pt")
    assert "memory that 'whole', " in export("m.pt", "m.pt2", "--input", "2", status=2).err


class Greedy(nn.Module):
    def forward(self, x):
        return x + torch.ones(x.size(0) << 50).sum()


def test_running_out_of_memory_says_so(export):
    scripted(Greedy()).save("m.pt")
    said = export("m.pt", "m.pt2", "--input", "2", status=2).err
    assert "ran out of memory" in said and "rejects" not in said


@pytest.mark.skipif(
    "serialize_state_dict" not in inspect.signature(serialize).parameters,
    reason="this torch's serializer pickles the weights once more, and then drops them",
)
def test_saving_copies_no_weight(tmp_path):
    layer = nn.Linear(1024, 2048)
    program = torch.export.export(layer, (torch.ones(1024),))
    with open(tmp_path / "m.pt2", "wb") as file:
        tracemalloc.start()
        try:
            save(program, file, {})
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < layer.weight.nbytes / 2
    assert torch.equal(torch.export.load(tmp_path / "m.pt2").state_dict["weight"], layer.weight)


def test_a_full_disk_is_an_error(tmp_path):
    scripted(nn.Linear(64, 64)).save(tmp_path / "m.pt")
    (tmp_path / "full.pt2").symlink_to("/dev/full")
    result = run_cli("export", "m.pt", "full.pt2", "--input", "64", cwd=tmp_path, status=2)
    assert "No space left" in result.stderr
