"""Graphs, their parts, and the plans that run them."""

import torchshim as ts

TYPES = ["Tensor", "int", "bool", "float", "str", "Tensor[]", "int[]", "(Tensor, Tensor)", "(int,)"]
TYPES += ["Tensor?", "Dict(str, Tensor)", "Any", "NoneType", "Float(2)", "?"]
ATEN = (
    "relu neg add add_ mul size cat len __getitem__ append format Int max view wait warn dim nope"
)
PRIM = """If Loop Constant ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex TupleSlice
GetAttr SetAttr CallMethod DictConstruct NumToTensor unchecked_cast Uninitialized isinstance Enter
tolist RaiseException"""
OPERATORS = [f"aten::{name}" for name in ATEN.split()] + [f"prim::{name}" for name in PRIM.split()]
TEXT = """graph(%x : Tensor, %go : bool):
  %two : int = prim::Constant[value=2]()
  %y : Tensor = prim::Loop(%two, %go, %x)
    block0(%i : int, %a : Tensor):
      %b : Tensor = prim::If(%go)
        block0():
          %n : Tensor = aten::neg(%a)
          -> (%n)
        block1():
          -> (%a)
      -> (%go, %b)
  %pair : (Tensor, int) = prim::TupleConstruct(%y, %two)
  %l : Tensor, %r : int = prim::TupleUnpack(%pair)
  return (%l, %r)"""
CONSTANTS = 0, 1, 2, -1, 7, True, False, 0.5, "a", "cpu", 1j


def run_graph(c, graph):
    plan = c.keep(c.choose(ts.ExecutionPlan, ts.ExecutionPlan.optimized)(graph))
    return plan(*(c.value_for(value.type) for value in (graph.inputs if plan else [])))


def parse_edited(c):
    words = TEXT.split(" ")
    for _ in range(c.random.randrange(3)):
        words[c.random.randrange(len(words))] = c.choose(*words, *TYPES)
    return ts.Graph.parse(" ".join(words))


def edit_within(c, graph):
    nodes = graph.all_nodes
    values = graph.inputs + [value for node in nodes for value in node.outputs]
    c.keep([c.random.choice(nodes), *c.random.choices(values, k=2)])
    first, second = c.random.choices(values, k=2)
    c.pick(
        lambda: first.replace_all_uses_with(second),
        lambda: graph.register_output(first),
        lambda: setattr(c.random.choice(nodes).outputs[0], "constant", c.one(*CONSTANTS)),
    )


def edit_and_run(c):
    for graph in c.pools["Graph"][-2:]:
        c.call(edit_within, c, graph)
        c.call(run_graph, c, graph)


def edit(c):
    c.pick(
        lambda: c.call(parse_edited, c) if c.chance(0.9) else c.call(ts.Graph),
        lambda: edit_and_run(c),
        lambda: c.read("Graph", "inputs outputs nodes all_nodes copy lint to_dot __str__"),
        lambda: c.use("Graph", "add_input", c.one("a", "b", None)),
        lambda: c.use("Graph", "register_output", c.any("Value")),
        lambda: c.use("Graph", "insert_constant", c.one(c.argument(), *CONSTANTS)),
        lambda: c.read("Node", "kind inputs outputs blocks attributes source destroy"),
        lambda: c.read("Node", "schema defaults aliased_inputs location __str__"),
        lambda: c.use("Node", "add_input", c.any("Value")),
        lambda: c.read("Block", "inputs outputs nodes all_nodes"),
        lambda: c.read("Value", "node uses type type_info debug_name constant function"),
        lambda: c.set("Value", "type", c.one(*TYPES)),
        lambda: c.set("Value", "debug_name", c.one("a", "a.1", "self")),
        lambda: c.set("Value", "constant", c.one(*CONSTANTS)),
        lambda: c.use("Value", "replace_all_uses_with", c.any("Value")),
    )


def plan(c):
    c.pick(
        lambda: c.call(c.choose(ts.ExecutionPlan, ts.Code), c.any("Graph")),
        lambda: c.call(run_graph, c, c.kept("Graph")),
        lambda: c.read("ExecutionPlan", "graph code __bool__"),
        lambda: c.set("ExecutionPlan", "graph", c.any("Graph")),
        lambda: c.set("ExecutionPlan", "code", c.any("Code")),
        lambda: c.use(
            "ExecutionPlan", "__call__", *(c.argument() for _ in range(c.choose(0, 1, 2)))
        ),
        lambda: c.read("Code", "constants instructions graph __str__"),
    )


def step(c):
    (edit if c.chance(0.7) else plan)(c)
