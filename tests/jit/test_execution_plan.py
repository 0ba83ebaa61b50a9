import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import kinds, scripted, small_network

import torchshim as ts

pytestmark = pytest.mark.isolated

ADD_RELU = """graph(%x : Tensor, %y : Tensor):
  %one : int = prim::Constant[value=1]()
  %sum : Tensor = aten::add(%x, %y, %one)
  %out : Tensor = aten::relu(%sum)
  return (%out)
"""
TWICE = """graph(%x : Float(2), %y : Float(2)):
  %one : int = prim::Constant[value=1]()
  %zero : int = prim::Constant[value=0]()
  %a : Tensor = aten::add(%x, %y, %one)
  %b : Tensor = aten::add(%x, %y, %one)
  %c : Tensor = aten::mul(%a, %b)
  %n : int = aten::size(%x, %zero)
  return (%c, %n)
"""


def plan_of(text):
    return ts.ExecutionPlan(ts.Graph.parse(text))


def identity(declared):
    return plan_of(f"graph(%x : {declared}):\n  return (%x)")


def test_an_empty_plan():
    plan = ts.ExecutionPlan()
    assert not plan and plan.graph is None and plan.code is None
    with pytest.raises(ValueError, match="empty"):
        plan()
    with pytest.raises(TypeError):
        ts.Code(None)


def test_results_are_of_the_kind_that_went_in():
    plan, x = plan_of(ADD_RELU), torch.tensor([-3.0, 1.0], requires_grad=True)
    array = np.ones(2, np.float32)
    expected = torch.relu(x + 1).tolist()
    for inputs, kind in [
        ((x, array), torch.Tensor),
        ((array, x), torch.Tensor),
        ((ts.Tensor(x), array), np.ndarray),
        ((ts.Tensor(x), ts.Tensor(array)), ts.Tensor),
    ]:
        result = plan(*inputs)
        assert type(result) is kind and ts.Tensor(result).numpy().tolist() == expected
    plan(x, x).sum().backward()
    assert x.grad.tolist() == [0, 2]
    narrow = ts.Tensor(torch.ones(2, dtype=torch.bfloat16))
    assert identity("(Tensor, Tensor)")((narrow, array))[0] == narrow


def test_none_one_value_or_a_tuple():
    assert plan_of("graph():\n  return ()")() is None
    assert plan_of("graph(%a : int, %b : str):\n  return (%b, %a)")(1, "x") == ("x", 1)


@pytest.mark.parametrize(
    "declared, given, expected",
    [
        ("float", 2, 2.0),
        ("float", np.float32(0.5), 0.5),
        ("int", np.int8(3), 3),
        ("complex", 1, 1 + 0j),
        ("float[]", (1, 2), [1.0, 2.0]),
        ("Tensor[]", [], []),
        ("Dict(str, int)", {}, {}),
        ("Dict(int, float[])", {1: [2]}, {1: [2.0]}),
        ("float?", None, None),
        ("(int, str?)", [1, None], (1, None)),
        ("Union(int, float)", 1, 1),
        ("Union(str, float)", 1, 1.0),
        ("Any", {"a": [1, "b"]}, {"a": [1, "b"]}),
        ("Device", torch.device("cpu"), "cpu"),
        ("str", "naïve\0", "naïve\0"),
    ],
)
def test_arguments_convert_by_declared_type(declared, given, expected):
    assert repr(identity(declared)(given)) == repr(expected)


@pytest.mark.parametrize(
    "declared, given",
    [
        ("Tensor", 1),
        ("Tensor", None),
        ("int", 1.5),
        ("str", b"bytes"),
        ("bool", "yes"),
        ("int[]", [1, "a"]),
        ("(int, int)", (1,)),
        ("(int, int)", (1, 2, 3)),
        ("(int, (int, int))[]", [(1, (2, 3, 4))]),
        ("Dict(str, int)", {1: 1}),
        ("Any", {1, 2}),
    ],
)
def test_wrong_types_are_refused(declared, given):
    with pytest.raises(TypeError):
        identity(declared)(given)


def test_counts_sizes_and_depths_are_checked():
    for count in (0, 1, 3):
        with pytest.raises(TypeError, match=f"takes 2 input.*got {count}"):
            plan_of(ADD_RELU)(*[torch.ones(1)] * count)
    with pytest.raises(OverflowError):
        identity("int")(2**63)
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="nested"):
        identity("Any")(endless)


def test_what_a_plan_shows_is_what_it_runs():
    graph = ts.Graph.parse(ADD_RELU)
    plan, x = ts.ExecutionPlan(graph, b"named"), torch.tensor([-1.0])
    for edited in (graph, plan.graph, plan.code.graph):
        edited.outputs[0].replace_all_uses_with(edited.nodes[1].outputs[0])
        edited.nodes[2].destroy()
    assert plan(x, x).item() == 0 and "aten::relu" in kinds(plan.graph)
    with pytest.raises(ts.TorchError, match="must match"):
        plan(torch.ones(2), torch.ones(3))

    old_code = plan.code
    plan.graph = graph
    assert plan(x, x).item() == -2 and "relu" not in str(plan.code)
    assert plan.code.function_name == "named"
    plan.code = old_code
    assert plan(x, x).item() == 0 and "aten::relu" in kinds(plan.graph)
    with pytest.raises(ts.TorchError):
        plan.graph = ts.Graph.parse(ADD_RELU.replace("relu", "nope"))
    assert plan and plan.code == old_code
    plan.graph = None
    assert not plan and plan.code is None


def test_code_members():
    code = ts.Code(ts.Graph.parse(ADD_RELU))
    assert (code.num_inputs, code.num_outputs, code.constants) == (2, 1, [1])
    assert code.register_size >= 2 and code.instructions[-1].opcode == "RET"
    operators = [step.operator for step in code.instructions if step.opcode == "OP"]
    assert operators == ["aten::add.Tensor", "aten::relu"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("%y : Tensor = aten::nope(%x)", "unknown operator aten::nope"),
        ("%y : Tensor = aten::relu(%x, %x, %x)", "fit one of these"),
        ("%y : Tensor = prim::If(%x)", "two blocks"),
        ("%y : Tensor = aten::warn(%x, %x, %x)", "another number of inputs"),
        ("%y : Tensor = prim::Loop(%x)", "trip count"),
        ("%y : Tensor = prim::CallMethod(%x)", "method"),
        ("%y : Tensor = prim::Constant()", "a value"),
        ("%y : Tensor = prim::GetAttr(%x)", "an object"),
        ("%y : Tensor = prim::TupleUnpack(%x)", "a tuple"),
        ("%y : Tensor = prim::ListConstruct(%x)", "list type"),
    ],
)
def test_graphs_that_cannot_run_are_refused(line, message):
    graph = ts.Graph.parse(f"graph(%x : Tensor):\n  {line}\n  return (%y)")
    for check in (
        graph.lint,
        lambda: ts.ExecutionPlan(graph),
        lambda: ts.ExecutionPlan.optimized(graph),
    ):
        with pytest.raises(ts.TorchError, match=message):
            check()


@pytest.mark.parametrize(
    "kind, outputs", [("aten::relu", 0), ("aten::relu", 2), ("aten::frexp", 1)]
)
def test_a_wrong_output_count_is_refused(kind, outputs):
    state = ts.TracingState()
    node = state.create_node(kind, outputs)
    node.add_input(state.graph.add_input())
    state.insert_node(node)
    with pytest.raises(ts.TorchError, match="output"):
        ts.ExecutionPlan(state.graph)


def test_a_hand_made_warning_is_refused():
    state = ts.TracingState()
    node = state.create_node("aten::warn", 0)
    for constant in ("careful", 2):
        node.add_input(state.graph.insert_constant(constant))
    state.insert_node(node)
    with pytest.raises(ts.TorchError, match="source line"):
        ts.ExecutionPlan(state.graph)


def test_optimized_merges_work_and_keeps_shapes_free():
    graph = ts.Graph.parse(TWICE)
    plan = ts.ExecutionPlan.optimized(graph)
    assert kinds(plan.graph).count("aten::add") == 1 and kinds(graph).count("aten::add") == 2
    product, size = plan(torch.ones(5), torch.ones(5))
    assert product.tolist() == [4] * 5 and size == 5


def test_a_module_as_first_input_must_be_of_the_same_load():
    model, x = small_network(), torch.randn(3, 4)
    module = scripted(model)
    plan = ts.ExecutionPlan(module.method("forward").graph)
    torch.testing.assert_close(plan(module, x), model(x))
    for wrong in (x, module["0"], scripted(model)):
        with pytest.raises(TypeError):
            plan(wrong, x)


def test_plans_and_graphs_outlive_their_module():
    model, x = small_network(), torch.randn(3, 4)
    with scripted(model) as module:
        graph, plans = module.method("forward").graph, [module.plan(), module.plan(optimize=True)]
    del module
    gc.collect()
    for plan in plans:
        torch.testing.assert_close(plan(x), model(x))
        with pytest.raises(ts.TorchError, match="cannot be multiplied"):
            plan(torch.ones(1, 9))
    del plans, plan
    assert "aten::linear" in kinds(ts.ExecutionPlan.optimized(graph).graph)


def test_threads_share_a_plan():
    plan = plan_of(ADD_RELU)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: plan(torch.tensor(i), torch.tensor(1)).item(), range(400))
    assert list(results) == list(range(1, 401))
