"""Exporting a model that is on a GPU, and calling the file in its own runtime."""

import copy

import pytest
import torch
import zoo
from gpu.cuda_models import (
    PORTABLE,
    assert_near,
    convnet,
    first_call,
    images,
    stock_results,
    to_cpu,
)
from serving import Served, tensors_of
from support import needs_gpu, run_cli

import torchshim as ts

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", PORTABLE)
def test_an_exported_program(name, tmp_path):
    method, args = first_call(name)
    ts.export(ts.load(zoo.archive(name), "cuda"), tmp_path / "m.pt2", args, method=method)
    program = torch.export.load(tmp_path / "m.pt2").module()
    for expected in stock_results(name):
        assert_near(program(*copy.deepcopy(args)), expected)


@pytest.mark.parametrize("name", PORTABLE)
def test_onnx(name, tmp_path):
    method, args = first_call(name)
    ts.export(ts.load(zoo.archive(name), "cuda"), tmp_path / "m.onnx", args, method=method)
    served = Served(tmp_path / "m.onnx")
    for expected in stock_results(name):
        assert_near(served(*to_cpu(args)), tensors_of(expected), 1e-3)


@pytest.mark.parametrize("name", ["cnn_traced", "state_buffer", "lstm", "early_return_on_value"])
def test_a_compiled_package(name, tmp_path):
    _, args = first_call(name)
    ts.export(ts.load(zoo.archive(name), "cuda"), path := tmp_path / "m.pt2", args, compile=True)
    package = torch._inductor.aoti_load_package(str(path))
    for expected in stock_results(name):
        assert_near(package(*copy.deepcopy(args)), expected)
    with pytest.raises(RuntimeError):
        package(*to_cpu(args))
    torch.cuda.synchronize()


@pytest.mark.parametrize("file, flags", [("m.onnx", []), ("m.pt2", []), ("m.pt2", ["--compile"])])
def test_the_command_accepts_a_model_that_cudnn_runs_in_tf32(file, flags, tmp_path):
    model, x = convnet().cuda(), torch.randn(5, 3, 32, 32, device="cuda")
    ts.trace(model, images(device="cuda")).save(tmp_path / "m.pt")
    options = "--input", "2x3x32x32", "--dynamic-batch", *flags
    run_cli("export", tmp_path / "m.pt", out := tmp_path / file, *options)
    if file == "m.onnx":
        (result,) = Served(out)(x.cpu())
    elif flags:
        result = torch._inductor.aoti_load_package(str(out))(x)
    else:
        result = torch.export.load(out).module()(x)
    assert_near(result, model(x))


@pytest.mark.isolated
def test_a_rejected_input_leaves_the_gpu_usable():
    x = torch.ones(2, 4, device="cuda")
    program = ts.load(zoo.archive("raise_assert"), "cuda").export(x).module()
    with pytest.raises(RuntimeError, match="NaN in input"):
        program(x * torch.nan)
    assert_near(program(x), x / 4)
