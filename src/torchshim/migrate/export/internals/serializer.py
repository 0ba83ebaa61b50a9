"""Works around the limits of `torch.export.save`, by patching it or editing the program."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx


@contextlib.contextmanager
def saving_without_copies() -> Iterator[None]:
    """Makes `torch.export.save` write each weight from its own memory, and not copy it twice.

    The patch affects the whole process until the block ends.
    """
    from unittest.mock import patch

    from torch.export.pt2_archive import _package

    as_bytes, write_bytes = _package._get_raw_tensor_bytes, _package.PT2ArchiveWriter.write_bytes

    def as_storage(tensor: Any) -> Any:
        return tensor.untyped_storage() if tensor.is_cpu and tensor.numel() else as_bytes(tensor)

    def write(writer: Any, name: str, data: Any) -> None:
        if isinstance(data, bytes):
            write_bytes(writer, name, data)
        else:
            writer.archive_file.write_record(name, data, data.nbytes())

    with (
        patch.object(_package, "_get_raw_tensor_bytes", as_storage),
        patch.object(_package.PT2ArchiveWriter, "write_bytes", write),
    ):
        yield


def remove_empty_grad_blocks(program: Any) -> None:
    """Torch exports an empty block after a nested `no_grad`, and then cannot load the program."""
    root, block = program.graph_module, torch.ops.higher_order.wrap_with_set_grad_enabled
    for node in root.graph.find_nodes(op="call_function", target=block):
        body = node.args[1]
        if all(inner.op == "output" for inner in getattr(root, body.target).graph.nodes):
            root.graph.erase_node(node)
            root.graph.erase_node(body)
            delattr(root, body.target)
    root.recompile()


def make_numbers_savable(program: Any) -> None:
    """Torch can save neither its own sum of sizes, nor an `item()` that it found to be constant."""
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    for module in modules:
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
            total, *terms = node.args[0]
            for term in terms:
                values = [getattr(each, "meta", {"val": each})["val"] for each in (total, term)]
                with module.graph.inserting_before(node):
                    total = module.graph.call_function(operator.add, (total, term))
                total.meta = node.meta | {"val": values[0] + values[1]}
            node.replace_all_uses_with(total)
            module.graph.erase_node(node)
        aten = torch.ops.aten
        for target in (aten.item.default, aten._local_scalar_dense.default):
            for node in module.graph.find_nodes(op="call_function", target=target):
                if not node.users and node.meta.get("val") is None:
                    module.graph.erase_node(node)
        module.recompile()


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


def with_savable_named_tuples(value: Any) -> Any:
    """Wraps the named tuples in a result, so that the program returns them and can be saved.

    Torch saves and loads a named tuple only if its class is registered in that process. The wrapped
    ones are saved as plain tuples.
    """
    if isinstance(value, dict):
        return {key: with_savable_named_tuples(item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)):
        return value
    items = [with_savable_named_tuples(item) for item in value]
    if hasattr(value, "_fields"):
        return _named_tuple_node()(items, type(value))
    return items if isinstance(value, list) else tuple(items)


@functools.cache
def _named_tuple_node() -> Any:
    from torch.utils import _pytree as pytree

    class NamedTupleNode:
        def __init__(self, items: list[Any], cls: type) -> None:
            self.items, self.cls = items, cls

    pytree._private_register_pytree_node(
        NamedTupleNode,
        lambda node: (node.items, node.cls),
        lambda items, cls: cls(*items),
        serialized_type_name="builtins.tuple",
        to_dumpable_context=lambda _: "null",
        from_dumpable_context=lambda _: None,
        flatten_with_keys_fn=lambda node: (
            [(pytree.SequenceKey(index), item) for index, item in enumerate(node.items)],
            node.cls,
        ),
    )
    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE["builtins.tuple"] = tuple
    return NamedTupleNode
