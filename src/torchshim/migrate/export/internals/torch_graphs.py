"""The private parts of torch that record operators into the graph of the export under way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchshim._common.trees import map_leaves


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """Torch's own Python form of an operator, in simpler ones."""
    from torch._decomp import decomposition_table

    function: Callable[..., Any] = decomposition_table[operator]
    return function


@contextlib.contextmanager
def recording_below_autograd() -> Iterator[None]:
    """Makes the current export record operators below autograd, including a backward pass."""
    from unittest.mock import patch

    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental import proxy_tensor

    outer: Any = proxy_tensor.get_proxy_mode()
    if outer is None or not outer.pre_dispatch:
        yield
        return
    # Other runtimes lack the operators that only a backward pass uses.
    plain = {op: form for op, form in core_aten_decompositions().items() if "backward" in op.name()}
    inner = proxy_tensor.ProxyTorchDispatchMode(
        outer.tracer,
        outer.tracing_mode,
        _allow_fake_constant=outer._allow_fake_constant,
        _error_on_data_dependent_ops=outer._error_on_data_dependent_ops,
    )
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        patch.multiple(
            proxy_tensor._CURRENT_MAKE_FX_TRACER, pre_dispatch=False, decomposition_table=plain
        ),
        inner,
        proxy_tensor.decompose(plain),
    ):
        yield


def not_recording() -> Any:
    """A context whose operators stay out of the export under way."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def traced_apart(function: Any, outside: list[Any]) -> Any:
    """A graph of `function()` over the values that it may read, apart from any export under way."""
    from torch._higher_order_ops.utils import reenter_make_fx
    from torch.fx.experimental import proxy_tensor

    make_fx: Any = reenter_make_fx if proxy_tensor.get_proxy_mode() else proxy_tensor.make_fx
    with proxy_tensor.disable_proxy_modes_tracing():
        return make_fx(lambda *_: function())(*outside)


def placeholder(graph: Any, name: str, value: Any) -> Any:
    """A new input of an fx graph, which knows the shape of the value that it stands for."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, extract_val

    node = graph.placeholder(name)
    with disable_proxy_modes_tracing():
        node.meta["val"] = extract_val(value)
    return node


def recorded_without_running(operator: Any, args: Any, results: Callable[[], Any]) -> Any:
    """Adds an operator to the export under way. `results` makes tensors of its results' shapes."""
    from torch.fx.experimental import proxy_tensor

    with proxy_tensor.disable_proxy_modes_tracing():
        made = results()
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is not None:
        given = map_leaves(mode.tracer.unwrap_proxy, args)
        proxy = mode.tracer.create_proxy("call_function", operator, given, {})
        proxy_tensor.track_tensor_tree(made, proxy, constant=None, tracer=mode.tracer)
    return made


def clone_node(node: Any) -> Any:
    """Adds a copy of a node's tensor to the end of its fx graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    with disable_proxy_modes_tracing():
        copy.meta["val"] = node.meta["val"].clone()
    return copy


def cond_of_graphs(flag: Any, graphs: Any, outputs: Any, operands: list[Any]) -> list[Any]:
    """Records a `torch.cond` without running its graphs. `outputs` has the results of each."""
    from torch._higher_order_ops.cond import _merge_output
    from torch._higher_order_ops.utils import unique_graph_id
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    cond = torch.ops.higher_order.cond
    # Programs are checked under our private random generator, which uses this dispatch key. cond
    # has no kernel for it.
    cond.fallthrough(torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode"))
    fake_mode: Any = torch._guards.detect_fake_mode([flag, *outputs[0]])
    with proxy_tensor.disable_proxy_modes_tracing():
        merged: list[Any] = [_merge_output(a, b, fake_mode) for a, b in zip(*outputs, strict=True)]
    for tensor, first, second in zip(merged, *outputs, strict=True):
        for size, a, b in zip(tensor.shape, first.shape, second.shape, strict=True):
            # Torch would assert that a choice between two dynamic sizes is at least 2.
            if has_free_unbacked_symbols(size) and not (isinstance(a, int) and isinstance(b, int)):
                ranges, symbol = fake_mode.shape_env.var_to_range, size.node.expr
                ranges[symbol] = type(ranges[symbol])(0, ranges[symbol].upper)
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is not None:
        tracer = mode.tracer
        number, _ = unique_graph_id(mode, prefix="true_graph")
        for side, graph in zip(("true", "false"), graphs, strict=True):
            tracer.root.register_module(f"{side}_graph_{number}", graph)
        given = tracer.unwrap_proxy(flag), *graphs, tuple(map(tracer.unwrap_proxy, operands))
        proxy = tracer.create_proxy("call_function", cond, given, {})
        proxy_tensor.track_tensor_tree(tuple(merged), proxy, constant=None, tracer=tracer)
    return merged
