"""How decompiling grows with a model's width and depth."""

import io

import torch
from torch import nn

import torchshim
from benchmarks.timing import duration, interleaved, print_table


class Heads(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x):
        return torch.stack([head(x) for head in self.heads]).sum(0)


def heads(count):
    return torchshim.trace(Heads(count), torch.ones(2, 4))


def loops(depth):
    lines = [*(f"for i{level} in range(k):" for level in range(depth)), "x = x + 1"]
    body = "".join(" " * indent + f"{line}\n" for indent, line in enumerate(lines, 1))
    function = torch.jit.CompilationUnit(f"def f(x, k: int):\n{body} return x\n").f
    return torchshim.load(io.BytesIO(function.save_to_buffer()))


def main():
    for title, make, sizes in [
        ("Parallel heads", heads, (500, 2000, 8000)),
        ("Nested loops", loops, (5, 10, 20)),
    ]:
        times = interleaved({size: make(size).to_python for size in sizes}, 3)
        rows = [
            [f"{size:,}", duration(seconds), f"{seconds / times[sizes[0]]:.1f}"]
            for size, seconds in times.items()
        ]
        print_table([title, "`to_python()`", "Ratio to the smallest"], rows)
