"""The steps between torch's ONNX exporter and the file."""

from __future__ import annotations

from typing import Any

import onnx_ir
from onnx_ir.passes import common
from onnxscript import optimizer

from torchshim.deploy.onnx_operators import MESSAGE


def _simplify(model: onnx_ir.Model) -> None:
    """Runs the exporter's optimizer, without its pattern rewrites.

    Those treat any constant up to 1e-8 as 0, and so drop the epsilon from `x / (norm + 1e-8)`.
    Little is lost, because ONNX Runtime fuses layers when it loads the model.
    """
    common.InlinePass()(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        common.RemoveUnusedNodesPass()(model)
    onnx_ir.passes.Sequential(
        common.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.LiftSubgraphInitializersToMainGraphPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _widen_indices(node: Any) -> None:
    """The exporter passes on torch's int32 indices, which ONNX does not allow here."""
    if node.inputs[1].dtype == onnx_ir.DataType.INT32:
        cast = onnx_ir.node("Cast", [node.inputs[1]], {"to": onnx_ir.DataType.INT64})
        cast.outputs[0].name = f"{node.outputs[0].name}_indices"
        node.prepend(cast)
        node.replace_input_with(1, cast.outputs[0])


def finish(model: onnx_ir.Model, metadata: dict[str, str]) -> None:
    _simplify(model)
    for number, node in enumerate(list(model.graph.all_nodes())):
        if node.op_type == "ScatterND":
            _widen_indices(node)
        if MESSAGE in node.metadata_props:  # ONNX Runtime's errors name the node that failed.
            node.name = f"{node.metadata_props[MESSAGE]} (assertion {number})"
    common.ClearMetadataAndDocStringPass()(model)  # It has stack traces, with local paths.
    model.metadata_props.update(metadata)
