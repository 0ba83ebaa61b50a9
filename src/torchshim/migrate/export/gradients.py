"""Exports a method that calls autograd, such as one that derives forces from an energy.

Operators are recorded below autograd, where those of the backward pass are visible too. So the
program computes the gradients with plain operators, and runs under `no_grad`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchshim._common.trees import leaves, map_leaves
from torchshim.jit.module import Module
from torchshim.migrate.export import cond
from torchshim.migrate.export.internals import torch_graphs
from torchshim.migrate.export.refusal import BRANCH, Unsupported
from torchshim.migrate.export.state import Contents
from torchshim.migrate.torch_internals import version_of

NOTE = "the program has the model's backward pass in it, and its own results have no gradients"
CUT = f"{BRANCH} that itself uses autograd, no_grad or detach"
_TWICE = f"{BRANCH} twice"
_CALLS_OF_AUTOGRAD = {"aten::grad", "aten::backward"}


def calls_autograd(module: Module, method: str) -> bool:
    nodes = module.method(method).inlined_graph.all_nodes
    return any(node.kind in _CALLS_OF_AUTOGRAD for node in nodes)


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def call(function: Callable[[Any], Any], arguments: Any) -> Any:
    """Records the function on contiguous copies, since the recording depends on the strides."""
    given = {id(x): x for _, x in leaves(arguments) if isinstance(x, torch.Tensor)}
    copies = {k: x.detach().clone(memory_format=torch.contiguous_format) for k, x in given.items()}
    with torch_graphs.recording_below_autograd(), torch.enable_grad():
        for key, copy in copies.items():
            copy.requires_grad_(given[key].requires_grad)
        versions = {key: version_of(copy) for key, copy in copies.items()}
        result = function(map_leaves(lambda leaf: copies.get(id(leaf), leaf), arguments))
    for key, copy in copies.items():
        if version_of(copy) != versions[key]:
            given[key].detach().copy_(copy.detach())
    return map_leaves(_detached, result)


def _pulled_back(
    graph: torch.fx.GraphModule, operands: Sequence[Any], gradients: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Runs a side again, and gives the gradient for each operand that needs one."""
    with torch.enable_grad():
        inputs = [x.detach().requires_grad_() if _learns(x) else x for x in operands]
        pairs = [pair for pair in zip(graph(*inputs), gradients, strict=True) if _learns(pair[0])]
        wanted = list(filter(_learns, inputs))
        found: Sequence[Any] = [None] * len(wanted)
        if pairs:
            outputs, given = zip(*pairs, strict=True)
            found = torch.autograd.grad(outputs, wanted, given, allow_unused=True)
    filled = (torch.zeros_like(x) if g is None else g for x, g in zip(wanted, found, strict=True))
    return [each.clone(memory_format=torch.contiguous_format) for each in filled]


def _learns(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _ThroughCond(torch.autograd.Function):
    """The gradient of a cond is a second one on the same flag."""

    @staticmethod
    def forward(context: Any, made: cond.Made, obstacle: str | None, fixed: Any, *_: Any) -> Any:
        context.made, context.obstacle = made, obstacle
        context.operands = Contents(made.operands)
        context.mark_non_differentiable(*fixed)
        return tuple(made.outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        made: cond.Made = context.made
        if context.obstacle:
            raise Unsupported(f"it differentiates {context.obstacle}")
        if context.operands.has_written_tensors():
            raise Unsupported(f"it differentiates {BRANCH} whose input it has since changed")
        outside, sides = [*made.operands, *gradients], []
        for graph in made.graphs:
            pull = functools.partial(_pulled_back, graph, made.operands, gradients)
            recording = cond.Recording(pull, list({id(x): x for x in outside}.values()))
            sides.append(cond.Side([recording], recording.outputs))
        found = iter(follow(cond.cond(made.flag, *sides), _TWICE))
        return None, None, None, *(next(found) if _learns(x) else None for x in made.operands)


def follow(
    made: cond.Made, obstacle: str | None, written: Sequence[torch.Tensor] = ()
) -> Sequence[torch.Tensor]:
    """Connects a cond's outputs to its operands for autograd.

    If `obstacle` is given, a backward pass through the cond is refused with that reason. The last
    outputs are the new values of the `written` tensors.
    """
    if not torch.is_grad_enabled() or not any(map(_learns, made.operands)):
        return made.outputs
    count = 0 if obstacle == _TWICE else len(made.outputs) - len(written)
    results = list(zip(made.outputs, *made.sides, strict=True))[:count]
    fixed = [output for output, *sides in results if not any(map(_learns, sides))]
    kept = [x.clone() if any(x is each for each in written) else x for x in made.operands]
    apply: Callable[..., Sequence[torch.Tensor]] = _ThroughCond.apply
    return apply(made._replace(operands=kept), obstacle, fixed, *kept)
