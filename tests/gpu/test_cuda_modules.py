"""Loading, moving and calling archives on a GPU, beside eager torch and torch's interpreter."""

import copy
import pickle

import pytest
import torch
import zoo
from decompiling import imported
from gpu.cuda_models import (
    PORTABLE,
    Positions,
    assert_near,
    convnet,
    first_call,
    images,
    saved,
    stock_results,
)
from support import needs_gpu, run_cli, run_python, stock
from torch import nn

import torchshim as ts

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def path(tmp_path):
    ts.trace(convnet(), images()).save(tmp_path / "m.pt")
    return tmp_path / "m.pt"


@pytest.mark.parametrize("name", PORTABLE)
def test_an_archive_that_is_loaded_onto_the_gpu(name):
    module, (method, args) = ts.load(zoo.archive(name), "cuda"), first_call(name)
    for expected in stock_results(name, 4):
        actual = module.method(method)(*copy.deepcopy(args))
        assert_near(actual, expected)


@pytest.mark.parametrize("name", ["cnn_traced", "lstm", "state_buffer", "transformer_scripted"])
def test_a_view_moves_there_and_back(name):
    view, (_, args) = ts.load(zoo.archive(name)).to_torch().cuda(), first_call(name)
    first, second, third = stock_results(name)
    assert_near(view(*args), first)
    assert_near(pickle.loads(pickle.dumps(view))(*args), second)
    assert_near(copy.deepcopy(view)(*args), second)
    assert_near(view(*args), second)
    assert_near(view.cpu()(*zoo.calls(name)[0][1]), third)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_view_trains(path, dtype):
    view, model = ts.load(path).to_torch().to("cuda", dtype), convnet().to("cuda", dtype)
    x = images(device="cuda", dtype=dtype)
    for _ in range(4):  # libtorch fuses operators after the second call
        ours, theirs = (
            torch.autograd.grad(each(x).square().mean(), list(each.parameters()))
            for each in (view, model)
        )
        assert_near(ours, theirs, 3e-2)


def test_a_call_follows_autocast(path):
    module, model, x = ts.load(path, "cuda"), convnet().cuda(), images(device="cuda")
    with torch.autocast("cuda", torch.float16), torch.no_grad():
        for _ in range(4):
            assert_near(module(x), model(x), 2e-2)


def test_a_call_runs_on_the_current_stream_and_can_be_captured(path):
    module, model, x = ts.load(path, "cuda"), convnet().cuda(), images(device="cuda")
    late, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            results = [module(late.copy_(x)) for _ in range(4)]
        torch.cuda.synchronize()
        assert_near(results, [model(x)] * 4)
        with torch.cuda.graph(graph):
            replayed = module(x)
        x.normal_()
        graph.replay()
        assert_near(replayed, model(x))


def test_data_parallel(path):
    """With one GPU, both replicas run on it."""
    devices, x = [0, torch.cuda.device_count() - 1], images(device="cuda")
    view, model = ts.load(path, "cuda").to_torch(), convnet().cuda()
    results = []
    for each in (view, model):
        (output := nn.DataParallel(each, devices)(x)).square().mean().backward()
        results.append((output, [parameter.grad for parameter in each.parameters()]))
    assert_near(*results)


@pytest.mark.parametrize("step", ["freeze", "optimize_for_inference"])
def test_freezing(path, step):
    frozen, x = getattr(ts.compat, step)(ts.compat.load(path, "cuda")), images(device="cuda")
    for each in (frozen, stock("load")(saved(frozen))):
        for _ in range(4):
            assert_near(each(x), convnet().cuda()(x))


@pytest.mark.parametrize("traced_on, runs_on", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_device_in_the_code_is_named_and_decompiling_frees_it(traced_on, runs_on):
    model, x = Positions().to(traced_on), torch.randn(2, 5, 4, device=traced_on)
    module, expected = ts.trace(model, x), model(x)
    with pytest.raises(ts.TorchError, match=f"the device {traced_on}.* is a constant"):
        ts.load(saved(module), runs_on)(x.to(runs_on))
    assert_near(module.to_python().to(runs_on)(x.to(runs_on)), expected)


def test_a_process_without_torch_runs_a_model_on_the_gpu(tmp_path):
    class Moving(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.cuda()).relu().mul(2).add(1).sum().cpu()

    model = Moving(3, 4, 3).cuda()
    ts.trace(model, torch.ones(1, 3, 8, 8)).save(tmp_path / "m.pt")
    code = """
        import sys, numpy, torchshim
        module = torchshim.load(sys.argv[1]).eval()
        results = [module(numpy.ones((1, 3, 8, 8), "float32")) for _ in range(4)]
        print(module["weight"].device, float(results[-1]), "torch" in sys.modules)
    """
    device, result, has_torch = run_python(code, tmp_path / "m.pt").stdout.split()
    assert (device, has_torch) == ("cuda:0", "False")
    assert float(result) == pytest.approx(model(torch.ones(1, 3, 8, 8)).item(), rel=1e-2)


def test_a_gpus_archive_on_a_machine_without_one(tmp_path):
    ts.trace(convnet().cuda(), images(device="cuda")).save(path := tmp_path / "m.pt")
    assert "cuda:0" in run_cli("inspect", path).stdout
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    (message,) = run_cli("inspect", path, env=hidden, status=2).stderr.splitlines()
    assert "cpu" in message
    run_cli("inspect", path, "--device", "cpu", env=hidden)


def test_running_out_of_memory_leaves_the_module_usable():
    module = ts.trace(lambda x: x.repeat(1 << 20, 1), small := torch.ones(1, 1, device="cuda"))
    with pytest.raises(ts.TorchError, match="CUDA out of memory"):
        module(torch.ones(1, 1 << 20, device="cuda"))
    assert module(small).sum() == 1 << 20


def test_dlpack_waits_for_the_producers_stream():
    x, stream = torch.zeros(1 << 20, device="cuda"), torch.cuda.Stream()
    tensor = ts.Tensor(x)
    for value in (1, 2):  # a kernel's first launch waits for the device anyway
        torch.cuda._sleep(500_000_000)
        x.fill_(value)
        capsule = tensor.__dlpack__(stream=stream.cuda_stream)
        with torch.cuda.stream(stream):
            total = torch.from_dlpack(capsule).sum()
        torch.cuda.synchronize()
        assert total == value << 20


def test_cupy_arrays(path):
    cupy, x = pytest.importorskip("cupy"), images(device="cuda")
    result = ts.load(path, "cuda")(cupy.from_dlpack(x))
    assert_near(torch.from_numpy(cupy.from_dlpack(result).get()), convnet().cuda()(x))


@pytest.mark.isolated
def test_a_decompiled_quantized_model_is_refused_without_a_crash(tmp_path):
    ts.decompile(zoo.archive("quantized_dynamic"), tmp_path / "plain")
    with pytest.raises(RuntimeError, match="only on the CPU"):
        imported(tmp_path / "plain").load("cuda")
