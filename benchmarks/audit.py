"""Auditing archives, against loading each one, and source files, against parsing each one."""

import ast
import contextlib
import itertools
import random
import shutil
import sysconfig
import tempfile
import warnings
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


def source_row(what, originals):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paths = [Path(shutil.copyfile(p, f"{folder}/{n}.py")) for n, p in enumerate(originals)]
        using = sum(bool(entry.uses) for entry in torchshim.audit(folder))
        megabytes = sum(path.stat().st_size for path in paths) / 1e6

        def parse_each():
            for path in paths:
                with contextlib.suppress(SyntaxError):
                    ast.parse(path.read_bytes())

        seconds = interleaved({"ours": lambda: torchshim.audit(folder), "peer": parse_each}, 1)
    what = f"{len(paths):,} {what}: {megabytes:.0f} MB, {using:,} with uses"
    return what, seconds["ours"], "`ast.parse`", seconds["peer"]


def source_rows():
    installed = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(installed)
    files = list(itertools.islice(itertools.cycle(installed), 10_000))
    using = [entry.path for entry in torchshim.audit(*installed) if entry.uses]
    mixed = [*itertools.islice(itertools.cycle(using), 500), *files[500:]]
    return [source_row("installed source files", files), source_row("such files", mixed)]


def main():
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    with tempfile.TemporaryDirectory() as folder:
        torch.jit.script(torch.nn.Sequential(*layers)).save(small := Path(folder, "small.pt"))
        print_ratios([row("small archives", small, 1000), row("copies of silero-vad", SILERO, 50)])
    print_ratios(source_rows())
