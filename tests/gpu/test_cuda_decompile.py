"""Decompiled models on a GPU."""

import copy

import pytest
import torch
import zoo
from decompiling import imported
from gpu.cuda_models import (
    PORTABLE,
    assert_near,
    first_call,
    stock_results,
    to_cpu,
    to_gpu,
    vision,
)
from support import needs_gpu, stock
from torch import nn

import torchshim as ts

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("name", [*PORTABLE, "traced_device_dtype", "hf_bert_traced"])
def test_an_archive_from_a_cpu_runs_on_the_gpu(name, tmp_path):
    ts.decompile(ts.load(zoo.archive(name)), tmp_path / "plain")
    folder, (method, args) = imported(tmp_path / "plain"), first_call(name)
    for model in (folder.load("cuda"), folder.load().cuda()):
        for expected in stock_results(name):
            assert_near(getattr(model, method)(*copy.deepcopy(args)), expected)


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes))

    def forward(self, ids):
        return self.bert(ids, ids > 0).last_hidden_state


MODELS = {
    "bert": lambda: (Bert(), torch.randint(50, (2, 9))),
    "lstm": lambda: (zoo.Recurrent(), torch.randn(2, 7, 4)),
    "resnet": lambda: vision("resnet18"),
    "swin": lambda: vision("swin_t"),
}


@pytest.mark.parametrize("tracer", ["torch", "torchshim"])
@pytest.mark.parametrize("name", MODELS)
def test_a_trace_from_the_gpu_runs_anywhere_and_goes_back(name, tracer, tmp_path):
    model, x = (each.cuda() for each in MODELS[name]())
    trace = stock("trace") if tracer == "torch" else ts.compat.trace
    trace(model.eval(), x, check_trace=False).save(str(tmp_path / "m.pt"))
    ts.decompile(tmp_path / "m.pt", tmp_path / "plain", example_inputs=x)
    folder, expected = imported(tmp_path / "plain"), model(x)
    assert_near(folder.load("cuda")(x), expected)
    assert_near(folder.load("cpu")(to_cpu(x)), expected, 1e-2)

    ts.export(tmp_path / "plain", tmp_path / "again.pt", to_gpu(x))
    assert_near(stock("load")(tmp_path / "again.pt")(x), expected)
