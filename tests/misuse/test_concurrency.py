"""Threads and forks. The loader's own cases are in data/test_loader.py."""

import contextlib
import copy
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import Versatile
from support import run_python, scripted
from torch.utils._python_dispatch import TorchDispatchMode

import torchshim as ts

pytestmark = pytest.mark.isolated

NEGATE = "graph(%x : Tensor):\n  %y : Tensor = aten::neg(%x)\n  return (%y)"


class DuringOperators(TorchDispatchMode):
    """Runs a function in the middle of a native call."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.action()
        return operator(*args, **(kwargs or {}))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        before = self.calls
        for _ in range(50):
            x = x.neg()
        self.calls = before + 1
        return x


def race(*functions, repeats=1500):
    sys.setswitchinterval(1e-5)

    def repeat(function):
        return [function() for _ in range(repeats)]

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(repeat, functions))


def test_closing_during_a_call():
    model, x = Versatile().eval(), torch.ones(1, 3)
    for callee, expected in [
        (scripted(model), model(x)),
        (ts.ExecutionPlan(ts.Graph.parse(NEGATE)), -x),
    ]:
        with DuringOperators(callee.close):
            result = callee(x)
        assert callee.closed and torch.equal(result, expected)


def test_a_module_and_a_state_may_be_used_from_inside_an_operator():
    module, seen = scripted(Versatile()), []
    with DuringOperators(lambda: seen.append(module["threshold"])):
        assert module.method("count")(2) == 2
    x = torch.ones(1)
    with (
        ts.TracingSession() as session,
        DuringOperators(lambda: seen.append(session.state.has_value(x))),
    ):
        session.output(session.input(x) + 1)
    assert set(seen) == {0.5, True} and session.module(x) == 2


def test_closing_and_replacing_while_other_threads_call():
    graph, x = ts.Graph.parse(NEGATE), np.ones(1)
    plans = [ts.ExecutionPlan(graph)]

    def call():
        with contextlib.suppress(ts.ClosedError):
            return plans[-1](x).item()

    def replace():
        plans[-1].graph = graph
        plans.append(ts.ExecutionPlan(graph))
        plans.pop(0).close()

    first, second, _ = race(call, call, replace)
    assert set(first + second) - {None} == {-1}


def test_several_threads_on_one_graph_state_map_and_sampler():
    state, data, sampler = ts.TracingState(), ts.DDPLoggingData(), ts.ElasticSampler(3000)
    graph, x = state.graph, torch.ones(2)
    state.set_value(x, graph.add_input())

    def edit():
        node = state.create_node("aten::relu", 1)
        node.add_input(state.get_value(x))
        state.insert_node(node)
        str(graph.copy())
        node.destroy()
        data.ints_map = dict.fromkeys("abc", threading.get_ident())
        assert len(set(data.ints_map.copy().values())) == 1
        return sampler.next(1)[0]

    first, second = race(edit, edit)
    assert graph.nodes == [] and sorted(first + second) == list(range(3000))


def test_a_trace_takes_turns_with_the_modules_that_it_calls():
    first, second, x = scripted(Counting()), scripted(Counting()), torch.ones(1)
    both = ts.trace(lambda x: first(x) + second(x), x)
    race(lambda: first(x), lambda: second(x), lambda: both(x), repeats=300)
    assert first["calls"] == second["calls"] == 1 + 2 * 300


def test_a_forked_child_finishes_the_open_session_and_so_does_the_parent():
    with ts.TracingSession() as session:
        x = session.input(torch.ones(1))
        child = os.fork()
        signal.alarm(60)
        session.output(x * (2 if child else 3))
    if not child:
        os._exit(int(session.module(x).item()))
    assert session.module(x) == 2 and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_a_tensor_resized_between_calls():
    x = torch.ones(2)
    wrapped, plan = ts.Tensor(x), ts.ExecutionPlan(ts.Graph.parse(NEGATE))
    x.resize_(100_000).fill_(2)
    assert plan(wrapped).numpy().sum() == -200_000
    module = ts.trace(torch.nn.Linear(1000, 1000), torch.ones(1000))
    module["weight"].torch().untyped_storage().resize_(0)
    with pytest.raises((ValueError, ts.TorchError)):
        module(torch.ones(1000))


def test_an_endless_loop_blocks_neither_other_threads_nor_the_exit():
    code = """
        import threading, time, torchshim as ts
        graph = ts.Graph.parse('''graph(%trips : int, %go : bool):
           = prim::Loop(%trips, %go)
            block0(%i : int):
              -> (%go)
          return (%trips)''')
        plan = ts.ExecutionPlan(graph)
        (stuck := threading.Thread(target=plan, args=(2**63 - 1, True), daemon=True)).start()
        while time.clock_gettime(time.pthread_getcpuclockid(stuck.ident)) < 0.1:
            time.sleep(0.01)
        print(plan(3, True), stuck.is_alive())
    """
    assert run_python(code).stdout == "3 True\n"


class Parent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Counting()

    def forward(self, x):
        return self.child(x)


def test_a_swapped_in_submodule_takes_turns_with_its_new_parent():
    parent, x = scripted(Parent()), torch.ones(1)
    children = [parent["child"], *(copy.deepcopy(parent["child"]) for _ in range(300))]
    upcoming, newest = iter(children[1:]), [children[0]]

    def swap():
        newest[0] = next(upcoming)
        parent["child"] = newest[0]

    race(swap, lambda: parent(x), lambda: parent(x), lambda: newest[0](x), repeats=300)
    assert sum(child["calls"] for child in children) == 3 * 300


def test_opposite_swaps_do_not_wait_for_each_other():
    template = scripted(Parent())
    pairs = [(copy.deepcopy(template), copy.deepcopy(template)) for _ in range(300)]
    forwards, backwards = iter(pairs), map(reversed, pairs)

    def adopt(order):
        taker, giver = next(order)
        taker["child"] = giver["child"]

    race(lambda: adopt(forwards), lambda: adopt(backwards), repeats=300)
    for one, other in pairs:
        one(torch.ones(1))
        assert one["child"]["calls"] == 1 and other["child"]["calls"] == (
            one["child"] == other["child"]
        )
