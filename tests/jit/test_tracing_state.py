import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import kinds, on_thread, stock

import torchshim as ts

pytestmark = pytest.mark.isolated


def state_with_input(tensor):
    state = ts.TracingState()
    state.set_value(tensor, state.graph.add_input("x"))
    return state


def plan_for(state, result):
    state.graph.register_output(state.get_output(result, 0))
    return ts.ExecutionPlan(state.graph)


@pytest.mark.parametrize(
    "name, default", [("warn", True), ("strict", True), ("force_outplace", False)]
)
def test_flags_are_the_native_ones(name, default):
    state = ts.TracingState()
    assert getattr(state, name) is default
    setattr(ts.TracingState.cast(state), name, not default)
    assert getattr(state, name) is not default
    with pytest.raises(TypeError):
        setattr(state, name, "no")


def test_an_active_state_records_torch_code_with_its_sizes():
    x = torch.ones(2, 3)
    state = state_with_input(x)
    state.force_outplace = True
    with state.activate():
        assert ts.TracingState.current() is state and torch.jit.is_tracing()
        assert on_thread(ts.TracingState.current) is None
        y = (x + 1).relu_().view(x.size(0), -1, 1)
    assert ts.TracingState.current() is None and "aten::relu" in kinds(state.graph)
    assert f"{__file__}:" in state.get_value(y).node.source
    assert plan_for(state, y)(torch.ones(5, 3)).shape == (5, 3, 1)


def test_a_graph_built_by_hand_on_an_inactive_state():
    x, y = ts.Tensor(np.ones(2)), ts.Tensor(np.ones(2))
    state = ts.TracingState()
    state.set_value(x, state.graph.add_input())
    node = state.create_node("aten::neg", 1)
    node.add_input(state.get_value(x))
    state.create_node("aten::never_inserted", 1)
    state.set_value(y, node.outputs[0])
    state.insert_node(node)
    state.graph.lint()
    assert plan_for(state, y)(np.array([2.0])).tolist() == [-2]
    with pytest.raises(TypeError, match="identity"):
        state.has_value(np.ones(2))


def test_one_state_answers_for_itself_while_another_is_active():
    x = torch.ones(2)
    first, second = state_with_input(x), state_with_input(x)
    with second.activate():
        assert first.get_output(x, 0) == first.get_value(x) == first.graph.inputs[0]
        assert ts.TracingState.current() is second


def test_frames():
    outer, inner = torch.ones(2), torch.ones(2)
    state = state_with_input(outer)
    state.enter_frame()
    state.set_value(inner, state.graph.add_input())
    assert state.has_value(inner) and state.get_value(outer) == state.graph.inputs[0]
    with pytest.raises(ts.TraceError, match="leave the frame"):
        state.get_output(outer, 0)
    carried = state.get_value(inner)
    state.leave_frame()
    assert not state.has_value(inner)
    state.set_value(inner, carried)
    for _ in range(2):
        with pytest.raises(ts.TraceError, match="enter_frame"):
            state.leave_frame()
    assert state.get_output(inner, 0) == state.graph.inputs[1]


def test_a_forgotten_or_unknown_tensor_becomes_a_constant():
    x = torch.ones(2)
    state = state_with_input(x)
    for anything in (x, x, 5):
        state.del_value(anything)
    assert not state.has_value(x)
    with pytest.raises(ts.TraceError, match="never saw"):
        state.get_output(x, 0)
    assert state.get_value(x).node.kind == "prim::Constant" and state.has_value(x)
    parameter = torch.ones(2, requires_grad=True)
    with state.activate():
        with pytest.raises(ts.TraceError, match="requires gradients"):
            state.get_value([parameter])
        assert torch.jit.is_tracing()


def test_the_state_does_not_keep_tensors_alive():
    array = np.ones(2)
    alive = weakref.ref(array)
    state = state_with_input(torch.from_numpy(array))
    del array
    gc.collect()
    assert alive() is None and not any(state.has_value(torch.ones(2)) for _ in range(100))


def test_set_value_checks_graph_type_and_length():
    state, x = ts.TracingState(), torch.ones(2)
    tensor, number, pair = (state.graph.add_input() for _ in range(3))
    number.type, pair.type = "int", "(Tensor, Tensor)"
    misfits = [(x, None), (x, number), (1, number), (1, tensor), (None, tensor), ([x], tensor)]
    for variable, value in [*misfits, ((x, x, x), pair), ((x,), pair), ((x, 1), pair)]:
        with pytest.raises(TypeError):
            state.set_value(variable, value)
    with pytest.raises(ValueError, match="another graph"):
        state.set_value(x, ts.Graph().add_input())
    with pytest.raises(ValueError, match="insert the node"):
        state.set_value(torch.tensor(1), state.create_node("aten::relu", 1).outputs[0])
    assert state.graph.nodes == [] and not state.has_value(x)
    state.set_value((torch.ones(1), x), pair)
    assert state.get_value(x) == state.graph.nodes[0].outputs[1]


def test_value_kinds():
    x = torch.ones(2)
    state = state_with_input(x)
    made = {
        "Constant": [1, 2.5, "a", None, [1]],
        "ListConstruct": [[x], []],
        "TupleConstruct": [(x, 1)],
    }
    for kind, variables in {**made, "DictConstruct": [{"a": x}, {1: x}]}.items():
        assert {state.get_value(variable).node.kind for variable in variables} == {f"prim::{kind}"}
    assert (
        not state.has_value((x,))
        and state.get_output((x, x), 0).node.kind == "prim::TupleConstruct"
    )
    for variable in (1, "a", (x, 1), {"a": x}):
        with pytest.raises(ts.TraceError):
            state.get_output(variable, 0)
    with pytest.warns(torch.jit.TracerWarning, match="list"):
        state.get_output([x], 0)
    state.strict = False
    assert state.get_output({"a": x}, 0).node.kind == "prim::DictConstruct"
    with pytest.raises(ts.TraceError):
        state.get_output({1: x}, 0)


def test_create_and_insert_node_check_their_arguments():
    state = ts.TracingState()
    for arguments in [
        ("relu", 1),
        ("aten::", 1),
        ("prim::PythonOp", 1),
        ("a::b", -1),
        ("a::b", 2**64 - 1),
    ]:
        with pytest.raises(ValueError):
            state.create_node(*arguments)
    with pytest.raises(TypeError):
        state.create_node(123456, 1)
    with pytest.raises(TypeError):
        state.insert_node(None)
    node = state.create_node("aten::relu", 1)
    with pytest.raises(ValueError, match="another graph"):
        ts.TracingState().insert_node(node)
    state.graph.register_output(node.outputs[0])
    with pytest.raises(ValueError, match="before the node that defines it"):
        ts.ExecutionPlan(state.graph)
    state.insert_node(node)
    with pytest.raises(ValueError, match="already"):
        state.insert_node(node)


def test_setting_the_graph_forgets_the_values():
    x = torch.ones(2)
    state = state_with_input(x)
    with pytest.raises(TypeError):
        state.graph = None
    with state.activate():
        y = x + 1
        state.graph = graph = ts.Graph()
        assert state.graph == graph and not state.has_value(x) and not state.has_value(y)
        state.set_value(x, graph.add_input())
        y = x * 3
    assert plan_for(state, y)(torch.tensor(2.0)).item() == 6


def test_destroying_a_recorded_node_forgets_its_tensor():
    x = torch.ones(2)
    state = state_with_input(x)
    with state.activate():
        dropped = x.neg()
        state.get_value(dropped).node.destroy()
        assert not state.has_value(dropped)
        y = x + dropped
    assert plan_for(state, y)(torch.tensor([5.0, 6.0])).tolist() == [4, 5]


def test_an_active_state_belongs_to_its_thread():
    x = torch.ones(2)
    state = state_with_input(x)
    graph = state.graph
    with state.activate():
        for use in (state.activate().__enter__, lambda: state.has_value(x), lambda: str(graph)):
            assert isinstance(on_thread(use), ts.TraceError)
        with pytest.raises(ts.TraceError, match="nested"), ts.TracingState().activate():
            pass
    assert on_thread(lambda: state.has_value(x)) is True


def test_a_state_recovers_from_a_failed_operator():
    x = torch.ones(2)
    state = state_with_input(x)
    with (
        pytest.raises(ts.TraceError, match="aten::mm at .*test_tracing_state.py"),
        state.activate(),
    ):
        with pytest.raises(RuntimeError, match="matrix"):
            x.mm(x)
    with state.activate():
        y = x * 2
    assert plan_for(state, y)(torch.tensor(4.0)).item() == 8


def test_warnings_point_to_the_user_and_may_be_errors():
    x = torch.ones(1)
    state = state_with_input(x)
    with pytest.warns(torch.jit.TracerWarning) as caught, state.activate():
        x.item()
    assert caught[0].filename == __file__
    warnings.simplefilter("error")
    with pytest.raises(torch.jit.TracerWarning), state.activate():
        x.item()
    state.warn = False
    with state.activate():
        assert x.item() == 1


def test_python_nodes_are_freed_safely_on_any_thread():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    x = torch.ones(2)
    state = state_with_input(x)
    with state.activate():
        y = Double.apply(x)
    plan = plan_for(state, y)
    assert plan(x + 1).tolist() == [4, 4] and "^Double" in str(plan.graph)
    unused = state.graph.copy()
    unused.outputs[0].replace_all_uses_with(unused.inputs[0])
    assert on_thread(lambda: ts.ExecutionPlan.optimized(unused)(x)) is x
    assert on_thread(unused.nodes[0].destroy) is None
    assert on_thread(lambda: (state.close(), plan.close())) == (None, None)


def test_torchs_own_traces_are_visible_but_only_while_they_run():
    with ts.TracingState().activate():
        pass
    seen = []

    def function(x):
        state = ts.TracingState.current()
        seen.append(state.get_value(x * 2).node)
        assert seen[0].kind == "aten::mul"
        with pytest.raises(ts.TraceError):
            state.leave_frame()
        return x + x.item()

    traced = stock("trace")(function, torch.ones(1), check_trace=False)
    assert "test_tracing_state.py" in str(traced.graph)
    with pytest.raises(ts.TraceError, match="outside torchshim"):
        seen.pop().destroy()


@pytest.mark.parametrize("lose", ["in a frame", "del_value", "on a thread"])
def test_a_tensor_that_the_state_lost_is_a_constant_until_it_is_set_again(lose):
    def traced(carry):
        x = torch.tensor(1.0)
        state = state_with_input(x)
        with state.activate():
            state.enter_frame()
            y = x * 3
            value = state.get_value(y)
            if lose == "in a frame":
                state.leave_frame()
            elif lose == "del_value":
                state.del_value(y)
            else:
                y = on_thread(lambda: x * 3)
            if carry:
                state.set_value(y, value)
            total = x + y
        return plan_for(state, total)(torch.tensor(10.0)).item()

    assert (traced(carry=False), traced(carry=True)) == (13, 40)


def test_a_bare_states_constant_shares_memory():
    x, captured = torch.ones(1), torch.ones(1)
    state = state_with_input(x)
    with state.activate():
        y = x + captured
    plan = plan_for(state, y)
    captured += 99
    assert plan(x).item() == 101


def test_optimizing_a_live_graph_leaves_its_dead_nodes_to_the_state():
    x = torch.ones(1)
    state = state_with_input(x)
    with state.activate():
        unused = x.neg()
        assert ts.ExecutionPlan.optimized(state.graph).graph.nodes == []
        y = unused * 2
    assert plan_for(state, y)(torch.tensor(4.0)).item() == -8


def test_torchs_own_wrappers_of_a_node_do_not_disturb_ours():
    x = torch.ones(1)
    state = state_with_input(x)
    with state.activate():
        before = state.get_value(x.neg()).node
        theirs = list(torch._C._get_tracing_state().graph().nodes())
        (after,) = state.graph.nodes
        assert theirs[0].kind() == after.kind == "aten::neg"
        after.destroy()
    with pytest.raises(ts.ClosedError, match="removed"):
        _ = before.kind


def test_a_state_from_current_stays_that_state():
    with ts.TracingState().activate() as first:
        seen = ts.TracingState.current()
    with ts.TracingState().activate() as second:
        assert seen == first != second


def test_a_trace_cannot_start_where_torch_has_switched_the_tracer_off():
    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C._parse_dispatch_key("Tracer"))
    ):
        with pytest.raises(ts.TraceError, match="switched the tracer off"):
            ts.trace(torch.neg, torch.ones(1))
    assert ts.trace(torch.neg, torch.ones(1))(torch.tensor(2.0)) == -2
