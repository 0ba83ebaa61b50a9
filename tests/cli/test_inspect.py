import json
import shutil

import pytest
import torch
from models import Convolutional, Recurrent
from support import run, run_cli, scripted, stock

import torchshim as ts


def test_tied_weights_count_once_and_plain_tensors_count(tmp_path):
    model = Recurrent()
    scripted(model).save(path := tmp_path / "m.pt")
    report = json.loads(run_cli("inspect", path, "--json").stdout)
    count = sum(parameter.numel() for parameter in model.parameters())
    assert (report["parameters"], report["bytes"]) == (count, 4 * count + model.table.nbytes)
    assert report["operators"]["aten::lstm"] >= 1
    text = run_cli("inspect", path).stdout
    for part in (
        f"Recurrent  ({count} parameters",
        "├── embed: Embedding",
        "weight  float32[9, 4]  parameter, tied to embed.weight",
        "table  float32[9]  attribute, 36 B",
        "forward(ids: Tensor) -> Tensor",
        "aten::embedding",
    ):
        assert part in text


def test_a_frozen_models_constants_count(tmp_path):
    stock("save")(
        stock("freeze")(stock("script")(torch.nn.Linear(8, 4).eval())), path := tmp_path / "m.pt"
    )
    report = json.loads(run_cli("inspect", path, "--json").stdout)
    assert report["bytes"] == 4 * 36 and {entry["kind"] for entry in report["tensors"]} == {
        "constant"
    }


def test_one_methods_graph_or_code(tmp_path):
    scripted(Convolutional()).save(path := tmp_path / "m.pt")
    assert "aten::conv2d" in run_cli("inspect", path, "--graph").stdout
    code = run_cli("inspect", path, "--code", "--method", "head.forward").stdout
    assert "OP" in code and "aten::linear" in code and "conv" not in code
    for arguments in (
        ["--method", "nope"],
        ["--method", "nope.forward"],
        ["--dot", "--json"],
        ["--what"],
    ):
        assert run_cli("inspect", path, *arguments, status=2).stderr.count("\n") == 1


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_names_stay_text_in_the_terminal_and_in_graphviz(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    module = ts.trace(model, torch.ones(2))
    module.extra_files["\x1b[31m"] = b""
    module.save(path := tmp_path / "m.pt")
    assert "\\x1b[31m" in run_cli("inspect", path).stdout
    for flags in ([], ["--graph"]):
        (tmp_path / "m.dot").write_text(run_cli("inspect", path, "--dot", *flags).stdout)
        picture = run("dot", "-Tsvg", tmp_path / "m.dot")
        assert (
            "weight" in picture.stdout and "aten::linear" in picture.stdout and not picture.stderr
        )
