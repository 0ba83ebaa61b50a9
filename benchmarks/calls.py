"""Calling a loaded model and a two-operator plan, on one thread and without gradients."""

import copy
import functools
import timeit

import torch

import torchshim
from benchmarks.stock import SILERO
from benchmarks.timing import interleaved, print_ratios


def add_relu(x, y):
    return torch.relu(x + y)


def per_call(contenders, *arguments, calls):
    timers = {
        name: timeit.Timer(functools.partial(run, *arguments)) for name, run in contenders.items()
    }
    seconds = interleaved(
        {name: functools.partial(t.timeit, calls) for name, t in timers.items()}, 21
    )
    return {name: total / calls for name, total in seconds.items()}


def swapped(times):
    """A small model whose layer was replaced that many times."""
    module = torchshim.trace(torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(4))
    for _ in range(times):
        module["0"] = copy.deepcopy(module["0"])
    return module


@torch.no_grad()
def main():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    module = torchshim.load(SILERO)
    models = {"module": module, "view": module.to_torch(), "stock": torch.jit.load(SILERO)}
    silero = per_call(models, torch.randn(512), 16000, calls=200)
    function = torch.jit.script(add_relu)
    plan = torchshim.ExecutionPlan(torchshim.Graph.parse(str(function.graph)))
    small = per_call({"plan": plan, "stock": function}, torch.randn(4), torch.randn(4), calls=5000)
    swaps = per_call({"many": swapped(3000), "none": swapped(0)}, torch.ones(4), calls=200)
    torch.set_num_threads(threads)
    print_ratios(
        [
            ("silero `Module`", silero["module"], "`ScriptModule`", silero["stock"]),
            ("silero `to_torch()`", silero["view"], "`ScriptModule`", silero["stock"]),
            ("Two-operator plan", small["plan"], "`ScriptFunction`", small["stock"]),
            ("After 3,000 swaps of a layer", swaps["many"], "No swaps", swaps["none"]),
        ]
    )
