import json
import os
import shutil
import sys
from typing import Any

import pytest
import torch
import zoo
from model_files import on_cuda, torchscript
from models import Convolutional, Recurrent
from support import run, run_cli, scripted, stock

import torchshim as ts
from torchshim.cli import main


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


class Tangled(torch.nn.Module):
    """After loading, it holds itself, a list inside itself and a tensor without a shape."""

    itself: Any
    loop: list[Any]

    def __init__(self):
        super().__init__()
        self.itself, self.loop, self.ragged = None, [], torch.ones(1)

    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, training: bool):
        self.training, self.itself = training, self
        self.loop = torch.jit.annotate(list[Any], [])
        self.loop.append(self.loop)
        self.ragged = torch._nested_tensor_from_tensor_list([torch.ones(1), torch.ones(2)])


def unusual_tensors():
    model = torch.nn.Identity()
    model.sparse, model.meta = torch.eye(2).to_sparse(), torch.ones(2, device="meta")
    model.quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    return model


def assert_every_view_opens(path, capsys):
    for flags in ([], ["--dot"], ["--graph"], ["--code"], ["--source"], ["--json"]):
        assert main(["inspect", str(path), *flags]) == 0, capsys.readouterr().err
        printed = capsys.readouterr().out
        assert printed.startswith("def ") == (flags == ["--source"])
    return json.loads(printed)


@pytest.mark.parametrize(
    "name",
    ["class_and_enum", "cnn_frozen", "no_forward", "quantized_dynamic", "quantized_static"],
)
def test_every_view_of_the_zoos_odd_ones(tmp_path, capsys, name):
    (path := tmp_path / "m.pt").write_bytes(zoo.archive(name).getvalue())
    assert assert_every_view_opens(path, capsys)["training"] is False


def test_unusual_tensors(tmp_path, capsys):
    (path := tmp_path / "m.pt").write_bytes(torchscript(unusual_tensors()))
    tensors = assert_every_view_opens(path, capsys)["tensors"]
    assert [tensor["name"] for tensor in tensors] == ["sparse", "meta", "quantized"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="torch.jit takes `Any` for `Final` there")
def test_values_that_hold_themselves(tmp_path, capsys):
    (path := tmp_path / "m.pt").write_bytes(torchscript(Tangled()))
    attributes = assert_every_view_opens(path, capsys)["attributes"]
    assert attributes == {"itself": "Any", "loop": "List[Any]", "ragged": "Tensor"}


def test_the_training_flag_and_baked_devices(tmp_path, capsys):
    (path := tmp_path / "m.pt").write_bytes(on_cuda(zoo.archive("traced_device_dtype").getvalue()))
    report = assert_every_view_opens(path, capsys)
    assert (report["training"], report["devices"]) == (True, ["cuda:0"])
    for flags in ([], ["--dot"]):
        main(["inspect", str(path), *flags])
        printed = capsys.readouterr().out
        assert "training: True" in printed and "baked into the code: cuda:0" in printed


def test_an_archive_from_a_pipe(capsys):
    reader, writer = os.pipe()
    os.write(writer, zoo.archive("traced_device_dtype").getvalue())
    os.close(writer)
    assert main(["inspect", f"/dev/fd/{reader}", "--json"]) == 0
    os.close(reader)
    assert json.loads(capsys.readouterr().out)["devices"] == ["cpu"]
