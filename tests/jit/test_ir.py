import re

import pytest
import torch
from support import kinds

import torchshim as ts

pytestmark = pytest.mark.isolated

BRANCH = """graph(%x : Tensor, %flip : bool):
  %y : Tensor = aten::relu(%x)
  %z : Tensor = prim::If(%flip)
    block0():
      %n : Tensor = aten::neg(%y)
      -> (%n)
    block1():
      -> (%y)
  return (%z)
"""


def test_walking_agrees_with_torch():
    graph, oracle = ts.Graph.parse(BRANCH), torch._C.parse_ir(BRANCH)
    assert str(graph) == str(oracle) == str(ts.Graph.parse(str(graph)))
    assert kinds(graph) == [node.kind() for node in oracle.nodes()]
    assert [(v.debug_name, v.type) for v in graph.inputs] == [("x", "Tensor"), ("flip", "bool")]
    relu, branch = graph.nodes
    taken, skipped = branch.blocks
    assert taken.inputs == [] and skipped.outputs == relu.outputs
    assert taken.outputs[0].node == taken.nodes[0] and graph.outputs == branch.outputs
    assert [(use.user.kind, use.offset) for use in relu.outputs[0].uses] == [
        ("aten::neg", 0),
        ("prim::Return", 0),
    ]


@pytest.mark.parametrize("constant", [None, True, 3, 2.5, 1j, "text", [1, 2], (1, "a"), {"a": 1.5}])
def test_constants_come_back(constant):
    graph = ts.Graph()
    assert graph.register_output(graph.insert_constant(constant)) == 0
    assert ts.ExecutionPlan(graph)() == constant


def test_a_tensor_constant_is_a_copy():
    graph, tensor = ts.Graph(), torch.ones(2)
    value = graph.insert_constant(tensor)
    tensor += 1
    assert value.node.attributes["value"].numpy().tolist() == [1, 1]
    with pytest.raises(ValueError, match="gradients"):
        graph.insert_constant(tensor.requires_grad_())


def test_names_and_types_are_settable():
    value = ts.Graph().add_input()
    value.debug_name = "renamed"
    for text in ("int[]", "(Tensor, float?)", "Dict(str, Tensor)", "Float(2, 3)"):
        value.type = text
        assert (value.debug_name, value.type) == ("renamed", text)
    for text in ("Tensr", "", "int, %y : int", "(" * 100_000, "int" + "[]" * 100_000):
        with pytest.raises(ValueError):
            value.type = text
    with pytest.raises(ValueError):
        value.debug_name = "12"


def test_editing_and_what_removed_elements_do():
    graph = ts.Graph.parse(BRANCH)
    untouched = graph.copy()
    relu, branch = graph.nodes
    inner, block, output = branch.blocks[0].nodes[0], branch.blocks[0], branch.outputs[0]
    for still_needed in (branch, graph.inputs[0].node):
        with pytest.raises(ValueError):
            still_needed.destroy()
    output.replace_all_uses_with(output)
    output.replace_all_uses_with(relu.outputs[0])
    branch.destroy()
    graph.lint()
    assert kinds(graph) == ["aten::relu"] and len(untouched.nodes) == 2
    for use in (branch.destroy, lambda: inner.kind, lambda: block.nodes, lambda: output.type):
        with pytest.raises(ts.ClosedError):
            use()


def test_elements_keep_their_graph_alive():
    with ts.Graph.parse(BRANCH) as graph:
        value = graph.outputs[0]
    del graph
    assert value.node.blocks[0].nodes[0].kind == "aten::neg"


def test_values_of_another_graph_are_refused():
    graph, foreign = ts.Graph.parse(BRANCH), ts.Graph().add_input()
    for edit in (
        graph.register_output,
        graph.nodes[0].add_input,
        graph.inputs[0].replace_all_uses_with,
    ):
        with pytest.raises(ValueError, match="another graph"):
            edit(foreign)
        with pytest.raises(TypeError):
            edit(None)
    assert str(graph) == str(ts.Graph.parse(BRANCH))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "graph(",
        "graph():\n  return (%missing)",
        "graph(%x : Nonsense):\n  return (%x)",
        "graph(%x : Tensor):\n  %a : Tensor, %b : Tensor = aten::relu(%x)\n  return (%a)",
        "graph():\n  %t : Float(2) = prim::Constant[value=<Tensor>]()\n  return (%t)",
    ],
)
def test_bad_text_is_a_torch_error(text):
    with pytest.raises(ts.TorchError) as caught:
        ts.Graph.parse(text)
    assert "frame #" not in str(caught.value) and "frame #" in caught.value.backtrace


def test_text_that_would_crash_libtorch_is_refused():
    deep = "graph(%x : " + "(" * 100_000 + "int" + ")" * 100_000 + "):\n  return (%x)"
    for text in (deep, "graph():\n  %x : Tensor = prim::PythonOp()\n  return (%x)"):
        with pytest.raises(ValueError):
            ts.Graph.parse(text)


def test_dot_keeps_text_as_text():
    graph = ts.Graph.parse(BRANCH)
    graph.register_output(graph.insert_constant('"]; x\\ <b>&\n'))
    dot = graph.to_dot()
    assert dot.startswith("digraph {") and "aten::neg" in dot and "subgraph cluster" in dot
    assert r'''"output 1\n'\"]; x\\\\ <b>&amp;\\n'"''' in dot


def test_nodes_without_outputs_parse_back():
    graph = ts.trace(lambda x, power: x**power, (torch.ones(1), 2)).method("forward").graph
    text = re.sub(r"%self : \S+,\s+", "", str(graph))
    plan = ts.ExecutionPlan(ts.Graph.parse(text))
    assert " = prim::RaiseException" in text and plan(torch.tensor(3.0), 2) == 9
    with pytest.raises(ts.TorchError, match="only for power=2"):
        plan(torch.tensor(3.0), 3)


def test_a_removed_element_equals_no_new_one():
    state = ts.TracingState()
    for _ in range(20):  # the allocator soon gives a freed address out again
        old = state.create_node("aten::relu", 1)
        value, alias, known = old.outputs[0], old.outputs[0].node, {old}
        old.destroy()
        new = state.create_node("aten::relu", 1)
        assert new != old and new not in known and new.outputs[0] != value
        assert alias == old and alias in known
    with pytest.raises(ts.ClosedError, match="removed"):
        _ = old.address


def test_what_tools_read_from_a_graph():
    graph = ts.Graph.parse(BRANCH)
    assert [node.kind for node in graph.all_nodes][:3] == ["aten::relu", "prim::If", "aten::neg"]
    assert graph.nodes[1].blocks[0].all_nodes == [graph.all_nodes[2]]
    assert graph.nodes[1].schema is None and graph.insert_constant(2.5).constant == 2.5
    with pytest.raises(ValueError):
        _ = graph.inputs[0].constant

    traced = ts.trace(lambda x: x.add_(x), torch.ones(1)).method("forward").graph
    node, oracle = traced.nodes[-1], torch.ops.aten.add_.Tensor._schema
    assert (node.schema.name, node.schema.overload) == (oracle.name, oracle.overload_name)
    assert [(a.name, a.keyword_only, a.is_written) for a in node.schema.arguments] == [
        (a.name, a.kwarg_only, bool(a.alias_info and a.alias_info.is_write))
        for a in oracle.arguments
    ]
    assert node.location.file == __file__ and f":{node.location.line}" in node.source
