"""Auditing a folder of archives, against loading each one with `torch.jit.load`."""

import shutil
import tempfile
from pathlib import Path

import torch

import torchshim
from benchmarks.stock import SILERO
from benchmarks.timing import interleaved, print_ratios


def row(what, archive, copies):
    with tempfile.TemporaryDirectory() as folder:
        paths = [shutil.copyfile(archive, f"{folder}/{number}.pt") for number in range(copies)]
        assert [entry.format for entry in torchshim.audit(folder)] == ["torchscript"] * copies

        def load_each():
            for path in paths:
                torch.jit.load(path)

        seconds = interleaved({"ours": lambda: torchshim.audit(folder), "peer": load_each}, 3)
    return f"{copies:,} {what}", seconds["ours"], "`torch.jit.load`", seconds["peer"]


def main():
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    with tempfile.TemporaryDirectory() as folder:
        torch.jit.script(torch.nn.Sequential(*layers)).save(small := Path(folder, "small.pt"))
        print_ratios([row("small archives", small, 1000), row("copies of silero-vad", SILERO, 50)])
