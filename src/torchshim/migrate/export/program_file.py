"""Writes a program as a `.pt2` file, without holding the file in memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from torch import fx

from torchshim import _torch
from torchshim.migrate.export.refusal import TOO_DEEP, refusal
from torchshim.migrate.sink import Sink


def _after(node: fx.Node, function: Callable[..., Any], *others: Any) -> fx.Node:
    with node.graph.inserting_after(node):
        result = node.graph.call_function(function, (node, *others))
    result.meta = {**node.meta, "val": function(node.meta["val"], *others)}
    return result


def make_rounding_savable(program: torch.export.ExportedProgram) -> None:
    """Torch saves no `math.floor` or `math.ceil` of a number, but it does save `//`."""
    for module in program.graph_module.modules():
        graph = module.graph if isinstance(module, fx.GraphModule) else fx.Graph()
        for node in [each for each in graph.nodes if each.target in (math.floor, math.ceil)]:
            sign = -1 if node.target is math.ceil else 1
            with graph.inserting_before(node):
                signed = graph.call_function(operator.mul, (node.args[0], sign))
            signed.meta = {**node.meta, "val": node.args[0].meta["val"] * sign}
            whole = _after(_after(signed, operator.floordiv, 1), math.trunc)
            node.target, node.args = operator.mul, (whole, sign)
            module.recompile()


def save(
    program: torch.export.ExportedProgram, file: BinaryIO, extra_files: dict[str, str]
) -> None:
    if any(isinstance(each, str) for each in program.graph.output_node().args[0]):
        raise refusal("its result has a string, and torch cannot load a .pt2 file that gives one")
    sink: Any = Sink(file)
    try:
        with _torch.saving_without_copies():
            torch.export.save(program, sink, extra_files=extra_files)
    except RecursionError:
        raise refusal(TOO_DEEP) from None
    except Exception as error:
        raise refusal(f"torch.export.save refused it: {str(error).strip()[:300]}") from error
    sink.raise_failure()
