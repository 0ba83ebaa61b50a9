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
    to_gpu,
    vision,
)
from serving import Served, tensors_of
from support import needs_gpu, run_cli

import torchshim as ts
from torchshim.migrate.export.tf32 import tolerance_for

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


@pytest.mark.parametrize("name", ["state_buffer", "early_return_on_value"])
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


@pytest.mark.parametrize("name", ["resnet50", "lstm"])
@pytest.mark.parametrize("file, compile", [("m.onnx", False), ("m.pt2", True)])
def test_a_deep_model_passes_the_check(name, file, compile, tmp_path):
    if name == "lstm":
        model, x = torch.nn.LSTM(256, 256, 3), torch.randn(8, 4, 256)
    else:
        model, x = vision("resnet50")
    expected, path = tensors_of(model.eval()(x)), tmp_path / file
    ts.export(ts.trace(model.cuda(), x.cuda()), path, x.cuda(), compile=compile)
    if compile:
        results = tensors_of(torch._inductor.aoti_load_package(str(path))(x.cuda()))
    else:
        results = Served(path)(x)
    scale = expected[0].abs().max().item()
    assert_near([each / scale for each in results], [each / scale for each in expected], 1e-2)


@pytest.mark.parametrize("layer", [torch.nn.Linear(4, 4), torch.nn.Conv1d(4, 4, 1)])
def test_only_tf32_widens_the_tolerance(layer):
    example, is_convolution = (torch.ones(1, 4, 4),), isinstance(layer, torch.nn.Conv1d)
    assert not tolerance_for(torch.export.export(layer, example))
    program = torch.export.export(copy.deepcopy(layer).cuda(), to_gpu(example))
    assert bool(tolerance_for(program)) == is_convolution


@pytest.mark.isolated
def test_a_rejected_input_leaves_the_gpu_usable():
    x = torch.ones(2, 4, device="cuda")
    program = ts.load(zoo.archive("raise_assert"), "cuda").export(x).module()
    with pytest.raises(RuntimeError, match="NaN in input"):
        program(x * torch.nan)
    assert_near(program(x), x / 4)


@pytest.mark.isolated
@pytest.mark.parametrize("name", ["cnn_traced", "lstm_packed", "state_buffer", "silero_vad"])
def test_with_the_gpu_as_the_default_device(name, tmp_path):
    (_, args), (expected,) = first_call(name), stock_results(name, 1)
    torch.set_default_device("cuda")
    module = ts.load(zoo.archive(name), "cuda")
    ts.decompile(module, tmp_path / "plain", example_inputs=args)
    ts.export(module, tmp_path / "m.pt2", args)
    ts.export(module, tmp_path / "m.onnx", args)
    assert_near(torch.export.load(tmp_path / "m.pt2").module()(*args), expected)
    assert_near(Served(tmp_path / "m.onnx")(*to_cpu(args)), tensors_of(expected))
