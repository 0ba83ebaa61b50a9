"""Reading a scalar property, beside a pybind11 call."""

import functools
import timeit

import torch

import torchshim
from benchmarks.timing import interleaved, print_ratios

TEXT = "graph(%x : Tensor):\n  %y : Tensor = aten::relu(%x)\n  return (%y)"
CALLS = 200_000


def main():
    stock_graph = torch._C.parse_ir(TEXT)
    scope = {
        "node": next(stock_graph.nodes()),
        "state": torchshim.TracingState(),
        "code": torchshim.Code(torchshim.Graph.parse(TEXT)),
        "options": torchshim.DataLoaderOptions(),
        "sampler": torchshim.DistributedRandomSampler(10),
    }
    peer = "node.inputsSize()"
    ours = ["state.warn", "code.num_inputs", "options.batch_size", "sampler.epoch"]
    timers = {text: timeit.Timer(text, globals=scope) for text in [peer, *ours]}
    seconds = interleaved({text: functools.partial(t.timeit, CALLS) for text, t in timers.items()})
    print_ratios(
        [(f"`{text}`", seconds[text] / CALLS, f"`{peer}`", seconds[peer] / CALLS) for text in ours]
    )
