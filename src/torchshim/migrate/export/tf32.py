"""How closely a program can be expected to match its original on a GPU."""

from __future__ import annotations

import re

import torch

from torchshim._common.trees import leaves

# TF32 has the same ten bits of precision as float16.
_TOLERANCE = 1e-2
_CUDNN = re.compile(r"aten\._?(conv|cudnn_|lstm\.|gru\.|rnn_(tanh|relu)\.)")


def tolerance_for(program: torch.export.ExportedProgram) -> float:
    """0, for the usual tolerances, unless a GPU computes some of the program in TF32.

    cuDNN does so by default for convolutions and recurrent layers, and a trace keeps that setting
    in its code. Another kernel for the same operator then rounds differently.
    """
    graphs = [each.graph for each in program.graph_module.modules() if hasattr(each, "graph")]
    in_products = torch.backends.cuda.matmul.fp32_precision == "tf32"
    for node in (node for graph in graphs for node in graph.nodes):
        if in_products or _CUDNN.match(str(node.target)):
            results = (leaf for _, leaf in leaves(node.meta.get("val")))
            if any(isinstance(each, torch.Tensor) and each.is_cuda for each in results):
                return _TOLERANCE
    return 0.0
