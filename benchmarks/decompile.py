"""Decompiled models against their eager source, and the time that decompiling takes."""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch import nn

import benchmarks.stock  # noqa: F401
import torchshim
from benchmarks.timing import duration, interleaved, print_ratios, print_table

# A new process, so that the time includes every import that decompiling needs beyond torch.
ONE_RUN = """
import sys, time, torch, torchshim
started = time.perf_counter()
module = torchshim.load(sys.argv[1])
loaded = time.perf_counter()
torchshim.decompile(module, sys.argv[2])
print(loaded - started, time.perf_counter() - loaded)
"""


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


class Unrolled(nn.Module):
    """Four operators for each step, in one method."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 4)

    def forward(self, x):
        state, outputs = x[0], []
        for step in range(x.size(0)):
            state = torch.tanh(state @ self.weight + x[step])
            outputs.append(state)
        return torch.stack(outputs)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = (
            nn.Embedding(50, 32),
            nn.GRUCell(32, 32),
            nn.Linear(32, 50),
        )

    def forward(self, state):
        tokens = [1]
        while len(tokens) < 40:
            state = self.cell(self.embed(torch.tensor([tokens[-1]])), state)
            tokens.append(int(self.out(state).argmax()))
        return tokens


def traced(model, example):
    return torch.jit.trace(model, example, check_trace=False)


def loaded(compiled, folder):
    torch.jit.save(compiled, path := Path(folder, "model.pt"))
    return torchshim.load(path)


def compare_calls(folder, bert):
    resnet = FirstOutput(transformers.ResNetModel(transformers.ResNetConfig()))
    small = transformers.BertConfig(hidden_size=32, num_attention_heads=2, intermediate_size=64)
    tokens = torch.randint(1000, (1, 32))
    cases = [
        ("BERT-base, traced", bert, tokens),
        ("BERT of width 32, traced", FirstOutput(transformers.BertModel(small)), tokens),
        ("ResNet-50, traced", resnet, torch.randn(1, 3, 128, 128)),
        ("Unrolled recurrence, traced", Unrolled(), torch.randn(200, 8)),
        ("Greedy decoder, scripted", Decoder(), torch.randn(1, 32)),
    ]
    rows = []
    for name, eager, example in cases:
        eager.eval()
        compiled = torch.jit.script(eager) if "scripted" in name else traced(eager, example)
        models = {"ours": loaded(compiled, folder).to_python(), "eager": eager}
        times = interleaved({key: functools.partial(m, example) for key, m in models.items()}, 31)
        rows.append((name, times["ours"], "Eager source", times["eager"]))
    print_ratios(rows)


def time_bert(folder, bert):
    torch.jit.save(traced(bert, torch.randint(1000, (1, 32))), path := Path(folder, "bert.pt"))
    command = [sys.executable, "-c", ONE_RUN, path, Path(folder, "bert")]
    loading, decompiling = map(float, subprocess.check_output(command).split())
    row = ["BERT-base", duration(loading), duration(decompiling), f"{decompiling / loading:.1f}"]
    print_table(["Archive", "Loading", "Decompiling and writing", "Ratio"], [row])


def time_growth(folder):
    rows = []
    for steps in (500, 2000, 8000):
        torchshim.trace(Unrolled(), torch.randn(steps, 8)).save(path := Path(folder, "steps.pt"))
        module = torchshim.load(path)
        started = time.perf_counter()
        torchshim.decompile(module, Path(folder, f"steps{steps}"))
        seconds = time.perf_counter() - started
        rows.append([f"{4 * steps:,}", duration(seconds), duration(seconds / (4 * steps))])
    print_table(["Operators in one method", "Decompiling", "For each operator"], rows)


@torch.no_grad()
def main():
    bert = FirstOutput(transformers.BertModel(transformers.BertConfig())).eval()
    with tempfile.TemporaryDirectory() as folder:
        compare_calls(folder, bert)
        time_bert(folder, bert)
        time_growth(folder)
