"""The peak memory of `torchshim decompile --input`, as a multiple of the archive's size."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import benchmarks.stock  # noqa: F401
from benchmarks.timing import print_table

# `getrusage` would report the parent's peak if that is higher, since it is kept across `exec`.
PEAK = """
import re, sys, torch, torchshim, torchshim.cli
if sys.argv[1:2] == ["command"]:
    assert torchshim.cli.main(["decompile", *sys.argv[2:4], "--input", sys.argv[4], "--force"]) == 0
elif sys.argv[1:2] == ["module"]:
    example = torch.randn([int(size) for size in sys.argv[4].split("x")])
    module = torchshim.load(sys.argv[2])
    torchshim.decompile(module, sys.argv[3], example_inputs=example, overwrite=True)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


def linear_layers(count, width):
    layers = (layer for _ in range(count) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*layers), (1, width)


def convolutions(count, width):
    layers = (nn.Conv2d(width, width, 3, padding=1) for _ in range(count))
    return nn.Sequential(*layers), (1, width, 4, 4)


def quantized_layers(count, width):
    quantize = torch.ao.quantization.quantize_dynamic
    layers = (quantize(nn.Sequential(nn.Linear(width, width))) for _ in range(count))
    return nn.Sequential(*layers), (1, width)


def traced(model, shape):
    return torch.jit.trace(model, torch.randn(shape), check_trace=False)


def scripted(model, shape):
    return torch.jit.script(model)


def frozen(model, shape):
    return torch.jit.freeze(traced(model, shape))


CASES = [
    ("400 linear layers", linear_layers, 400, 512, (traced, scripted, frozen)),
    ("2 linear layers", linear_layers, 2, 7168, (traced, scripted, frozen)),
    ("2 convolutions", convolutions, 2, 2400, (traced, scripted, frozen)),
    ("100 quantized layers", quantized_layers, 100, 2048, (scripted,)),
]


def peak(*arguments):
    command = [sys.executable, "-c", PEAK, *arguments]
    return int(subprocess.check_output(command, text=True).splitlines()[-1])


def main():
    baseline, rows = peak(), []
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "model.pt"), Path(folder, "out")
        for name, make, count, width, compilers in CASES:
            model, shape = make(count, width)
            for compile_model in compilers:
                torch.jit.save(compile_model(model.eval(), shape), path)
                size, spec = path.stat().st_size, "x".join(map(str, shape))
                peaks = [peak(way, path, out, spec) - baseline for way in ("command", "module")]
                ratios = [f"{each / size:.2f}" for each in peaks]
                rows.append([f"{name}, {compile_model.__name__}", f"{size / 1e6:.0f} MB", *ratios])
    print_table(["Archive", "Size", "The command", "A loaded `Module`"], rows)
    print(f"Importing torch takes {baseline / 1e6:.0f} MB, which is left out.\n")
