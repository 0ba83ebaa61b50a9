"""Tracing and `verify` on a GPU."""

import threading

import pytest
import torch
from gpu.cuda_models import Positions, assert_near, convnet, images, saved, vision
from support import line_of, needs_gpu
from torch import nn
from tracing import test_device_asserts as asserting

import torchshim as ts

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 16, 64)


MODELS = {
    "convnet": lambda: (convnet(), images()),
    "transformer": transformer,
    "lstm": lambda: (nn.LSTM(64, 64, 2), torch.randn(9, 2, 64)),
    "resnet": lambda: vision("resnet18"),
    "convnext": lambda: vision("convnext_tiny"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_right_trace_has_no_findings(name, dtype):
    model, x = (each.to("cuda", dtype) for each in MODELS[name]())
    assert ts.verify(ts.trace(model.eval(), x), model, x) == []
    assert_near(ts.compat.trace(model, x)(x), model(x), 5e-2)


def test_a_wrong_trace_is_found():
    def mean_row(x):
        return x.sum(0) / len(x)

    x = torch.randn(3, 4, device="cuda")
    (finding,) = ts.verify(ts.trace(mean_row, x), mean_row, x)
    assert (finding.kind, finding.line) == ("output_differs", line_of(mean_row, "len(x)"))


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_trace_under_autocast_follows_its_weights(is_warm):
    """Autocast keeps the weights' casts from an earlier call, which a trace must not store."""
    model, x = convnet().cuda(), images(device="cuda")
    with torch.autocast("cuda", torch.float16):
        if is_warm:
            model(x)
        module = ts.trace(model, x)
    with torch.no_grad():
        model[0].weight.mul_(3)
    with torch.autocast("cuda", torch.float16):
        expected = model(x)
    assert_near(module(x), expected, 2e-2)
    assert_near(ts.load(saved(module))(x), expected, 2e-2)


class MixedPrecision(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x).softmax(-1)


def test_autocast_inside_the_model():
    model, x = MixedPrecision(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    module = ts.trace(model, x)
    assert ts.verify(module, model, x) == []
    assert_near(module.to_python()(x), model(x), 2e-2)


@pytest.mark.isolated
def test_no_variant_ends_the_use_of_the_gpu():
    functions = [
        *(asserting.positions, asserting.fixed_index, asserting.index_from_values),
        *(asserting.fixed_in_the_trace, asserting.scatter_in_place, asserting.classes),
        *(asserting.probabilities, asserting.sampling),
    ]

    def verdicts(device):
        asserting.table = asserting.table.to(device)
        x = torch.tensor([0.1, 0.9, 0.4, 0.6], device=device)
        with torch.device(device):
            found = [ts.verify(ts.trace(each, x), each, x) for each in functions]
        return [[(each.kind, each.line) for each in findings] for findings in found]

    assert verdicts("cpu") == verdicts("cuda")
    model, x = Positions().cuda(), torch.randn(2, 8, 4, device="cuda")
    assert ts.verify(ts.trace(model, x), model, x) == []
    torch.cuda.synchronize()


@pytest.mark.isolated
def test_random_numbers_are_compared_and_the_generator_is_left_as_it_was():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), torch.ones(4, 8).cuda()
    module, before = ts.trace(model, x), torch.cuda.get_rng_state()
    assert {each.kind for each in ts.verify(module, model, x)} == {"training_mode"}
    assert torch.equal(torch.cuda.get_rng_state(), before)

    (idle := threading.Thread(target=(done := threading.Event()).wait)).start()
    kinds = {each.kind for each in ts.verify(module, model, x)}
    done.set()
    idle.join()
    assert kinds == {"training_mode", "unchecked"}
