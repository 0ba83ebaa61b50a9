"""Tracing a model, beside torch.jit.trace(check_trace=False) and one eager forward pass."""

import functools
import warnings

import torch
import transformers

import torchshim
from benchmarks.timing import duration, interleaved, print_ratios, print_table


class Logits(torch.nn.Module):
    """torch.jit.trace takes neither flags nor, by default, dict outputs."""

    def __init__(self, kind, name, **flags):
        super().__init__()
        self.model, self.flags = kind.from_pretrained(name), flags

    def forward(self, x):
        return self.model(x, **self.flags).logits


def workloads():
    ids = torch.randint(1000, (1, 32))
    classifier, masked = (
        transformers.AutoModelForImageClassification,
        transformers.AutoModelForMaskedLM,
    )
    yield "ResNet-50", Logits(classifier, "microsoft/resnet-50"), torch.randn(1, 3, 224, 224)
    yield "DistilBERT", Logits(masked, "distilbert/distilbert-base-uncased"), ids
    yield (
        "DistilGPT2",
        Logits(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", use_cache=False),
        ids,
    )
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    yield (
        "8-layer `TransformerEncoder`",
        torch.nn.TransformerEncoder(layer, 8),
        torch.randn(2, 16, 64),
    )


def chain(steps, x):
    for _ in range(steps):
        x = (x.view(x.size(0), -1) + 1).relu_()
    return x


def constant_views(count):
    """Each is one of the two rows of a tensor from outside the trace."""
    rows = [row for _ in range(count // 2) for row in torch.randn(2, 4)]
    x = torch.ones(4)

    def add_rows(x):
        return sum(rows, x)

    ours, stock = interleaved(
        {
            "ours": functools.partial(torchshim.trace, add_rows, x),
            "stock": functools.partial(torch.jit.trace, add_rows, x, check_trace=False),
        },
        3,
    ).values()
    return f"{count:,} constant views", ours, "`torch.jit.trace`", stock


def main():
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    rows = []
    for name, model, x in workloads():
        model.eval()
        ours, stock, eager = interleaved(
            {
                "ours": functools.partial(torchshim.trace, model, x),
                "stock": functools.partial(torch.jit.trace, model, x, check_trace=False),
                "eager": functools.partial(model, x),
            }
        ).values()
        rows.append([name, *map(duration, (ours, stock, eager)), f"{ours / stock:.2f}"])
    print_table(
        ["Model", "torchshim", "`torch.jit.trace`", "Eager forward", "Ratio to `torch.jit.trace`"],
        rows,
    )

    chains = {n: functools.partial(chain, n // 4) for n in (400, 4000, 40_000)}
    seconds = interleaved(
        {n: functools.partial(torchshim.trace, f, torch.ones(2, 2)) for n, f in chains.items()}, 3
    )
    rows = [[f"{n:,}", duration(total), duration(total / n)] for n, total in seconds.items()]
    print_table(["Operators", "Time to trace", "Per operator"], rows)
    print_ratios([constant_views(n) for n in (1000, 16_000)])
