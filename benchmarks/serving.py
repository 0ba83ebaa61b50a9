"""A call of each format that `export` writes, against a call of the archive."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from torch import nn

import torchshim
from benchmarks.decompile import FirstOutput
from benchmarks.stock import SILERO
from benchmarks.timing import duration, interleaved, print_table


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(48, 64)
        self.actor = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))
        self.register_buffer("hidden", torch.zeros(1, 1, 64))
        self.register_buffer("cell", torch.zeros(1, 1, 64))

    def forward(self, x):
        out, (hidden, cell) = self.memory(x.unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:], self.cell[:] = hidden, cell
        return self.actor(out.squeeze(0))


def traced(model, x):
    return torch.jit.trace(FirstOutput(model).eval(), x, check_trace=False), (x,)


def cases():
    """Each is a name, the calls in one round, a TorchScript module and its arguments."""
    yield "LSTM policy, with state", 500, torch.jit.script(Policy().eval()), (torch.randn(1, 48),)
    yield "silero-vad, with state", 200, torch.jit.load(SILERO), (torch.randn(1, 512) / 10, 16000)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    yield "ResNet-18", 5, *traced(transformers.ResNetModel(config), torch.randn(1, 3, 224, 224))
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    yield (
        "BERT of 6 layers",
        10,
        *traced(transformers.BertModel(config), torch.randint(999, (1, 32))),
    )


def onnx_caller(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    name, state_file = session.get_inputs()[0].name, path.with_suffix(".state.npz")
    state = dict(np.load(state_file)) if state_file.exists() else {}

    def call(x, *_):
        _, *next_state = session.run(None, {name: x.numpy(), **state})
        state.update(zip(list(state), next_state, strict=True))

    return call


FORMATS = {
    ".pt2": ("plain.pt2", False, lambda path: torch.export.load(path).module()),
    "--compile": ("compiled.pt2", True, lambda path: torch._inductor.aoti_load_package(str(path))),
    ".onnx": ("model.onnx", False, onnx_caller),
    ".pt, from the folder": ("again.pt", False, torch.jit.load),
}


def measure(folder, count, module, args):
    """The seconds of a call for each format and the archive, and of each export."""
    module.save(archive := folder / "model.pt")
    torchshim.decompile(archive, folder / "plain")
    models, exports = {"archive": torch.jit.load(archive)}, {}
    for name, (file, compile, load) in FORMATS.items():
        source, started = folder / "plain" if file == "again.pt" else archive, time.perf_counter()
        torchshim.export(source, folder / file, args, compile=compile)
        exports[name], models[name] = time.perf_counter() - started, load(folder / file)

    def run(model):
        for _ in range(count):
            model(*args)

    with torch.no_grad():
        times = interleaved({name: partial(run, model) for name, model in models.items()})
    return {name: seconds / count for name, seconds in times.items()}, exports


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    calls, exports = [], []
    for name, *case in cases():
        with tempfile.TemporaryDirectory() as folder:
            times, took = measure(Path(folder), *case)
        ratios = (f"{times[each] / times['archive']:.2f}" for each in FORMATS)
        calls.append([name, duration(times["archive"]), *ratios])
        exports.append([name, *map(duration, took.values())])
    print_table(["Model", "Archive's call", *FORMATS], calls)
    print_table(["Exporting", *FORMATS], exports)
