"""Tracing states and sessions, whose blocks stay open while other calls are made."""

import torch
from misuse.random_calls import specimens
from misuse.random_calls.graphs import OPERATORS, TYPES, run_graph

import torchshim as ts


def append_node(c, state):
    node = state.create_node(c.one(*OPERATORS), c.choose(0, 1, 1, 1, 2))
    graph = state.graph
    values = graph.inputs + [value for earlier in graph.nodes[-4:] for value in earlier.outputs]
    values += [graph.add_input(), graph.insert_constant(c.one(0, True, [1], "a"))]
    for value in c.random.choices(values, k=c.random.randrange(4)):
        node.add_input(value)
    state.insert_node(node)
    for output in node.outputs:
        output.type = c.choose("Tensor", *TYPES)
        graph.register_output(output)
    return node, graph


def bind(c, state):
    state.set_value(tensor := c.tensor(), state.graph.add_input())
    return tensor


def retype(node):
    node.outputs[0].type = "str"


def fail_to_parse(c, a, b):
    """Leaves a traced size behind in torch's argument parser, which no later trace may see."""
    try:
        a.view(b.size(0), 0.5)
    finally:
        if (state := ts.TracingState.current()) is not None and c.chance(0.5):
            for node in [node for node in state.graph.nodes if node.kind == "aten::Int"]:
                c.call(node.destroy) if c.chance(0.5) else c.call(retype, node)
        # In this same trace, libtorch would read past the end of the next, shorter list of sizes.
        c.close_blocks()


def switch_gradients(c, a, b):
    """The blocks nest, and an error may leave them."""
    modes = torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode
    outer, inner = c.choose(*modes), c.choose(*modes)
    with outer():
        total = a + b
        with inner():
            return c.pick(lambda: total * a, lambda: a.data.mul_(total), lambda: total.mm(b))


def operate(c):
    a, b = (ts.Tensor(c.tensor()).torch() for _ in range(2))
    return c.pick(
        lambda: a + b,
        lambda: a.mm(b),
        lambda: a.view(a.size(0), -1),
        lambda: fail_to_parse(c, a, b),
        lambda: a.sum().item(),
        a.relu_,
        lambda: torch.no_grad()(torch.mul)(a, b),
        lambda: switch_gradients(c, a, b),
    )


def open_session(c):
    model = c.keep(specimens.eager(c), "eager") if c.chance(0.3) else c.one(None, c.kept("view"))
    options = c.some(strict=[False], force_outplace=[True])
    session = c.open_block(ts.TracingSession(model, **options))
    return session, session.input(torch.ones(2))


def trace_assignments(c):
    model = torch.nn.Identity()
    model.first, model.rest = torch.ones(2), ts.Tensor(c.tensor()).torch()
    model.register_buffer("total", torch.zeros(2))
    with ts.TracingSession(model) as session:
        x = session.input(torch.ones(2))
        session.output(x + model.total + model.first)
        for name in ("first", "rest", "total"):
            setattr(model, name, c.choose(x, x * 2, model.rest, None))
    return session.module(torch.ones(2))


def splice(c, session):
    x = ts.Tensor(c.tensor()).torch()
    with session.paused():
        y = x.relu()
    name = c.one("aten::relu", "aten::relu", "aten::add")
    return session.splice(name, c.one([x], [x], [c.argument()]), c.one(y, y, c.tensor()))


def on_state(c):
    states = c.pools["TracingState"]
    c.pick(
        lambda: c.call(c.choose(ts.TracingState, ts.TracingState.current)),
        lambda: states and c.call(append_node, c, states[-1]),
        lambda: c.call(lambda: run_graph(c, append_node(c, ts.TracingState())[1])),
        lambda: c.read("TracingState", "graph enter_frame leave_frame warn strict force_outplace"),
        lambda: c.set("TracingState", "graph", c.any("Graph")),
        lambda: c.set(
            "TracingState", c.choose("warn", "strict", "force_outplace"), c.one(True, False)
        ),
        lambda: c.apply(bind, "TracingState"),
        lambda: c.use("TracingState", "set_value", c.argument(), c.any("Value")),
        lambda: c.use(
            "TracingState", c.choose("get_value", "has_value", "del_value"), c.argument()
        ),
        lambda: c.use("TracingState", "get_output", c.argument(), c.one(0)),
        lambda: c.use("TracingState", "create_node", c.one(*OPERATORS), c.one(1, 2)),
        lambda: c.use("TracingState", "insert_node", c.any("Node")),
        lambda: c.apply(lambda c, state: c.open_block(state.activate()), "TracingState"),
    )


def on_session(c):
    if c.chance(0.1):
        c.call(trace_assignments, c)
    if not c.pools["TracingSession"] or c.chance(0.15):
        c.call(open_session, c)
        return
    session = c.pools["TracingSession"][-1]
    c.pick(
        lambda: c.call(c.open_block, session.paused()),
        lambda: c.call(session.input, c.argument()),
        lambda: c.call(session.output, c.argument()),
        lambda: c.call(splice, c, session),
        lambda: c.apply(lambda c, model: model(ts.Tensor(c.tensor()).torch()), "eager"),
        lambda: c.read("TracingSession", "state graph module findings"),
        lambda: c.call(c.close_block),
    )


def step(c):
    c.choose(on_state, on_state, on_state, on_session, on_session, lambda c: c.call(operate, c))(c)
