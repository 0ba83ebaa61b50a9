"""Random calls over the API, sensible and not. None may crash, hang or raise the wrong error."""

import copy
import gc
import io
import itertools
import warnings
from collections import defaultdict

import numpy as np
import torch

import torchshim as ts

ALLOWED = (
    ts.TorchShimError,
    TypeError,
    ValueError,
    IndexError,
    KeyError,
    OverflowError,
    StopIteration,
)
JUNK = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**63,
    0.5,
    float("nan"),
    "",
    "x",
    b"x",
    [],
    (),
    {},
    [1, "a"],
    {"a": 1},
]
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
GRAPH_MEMBERS = ["inputs", "outputs", "nodes", "copy", "lint", "to_dot", "__str__"]
NODE_MEMBERS = ["kind", "inputs", "outputs", "blocks", "attributes", "source", "destroy"]
POOL_SIZE = 6


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)


def all_nodes(scope):
    inner = (all_nodes(block) for node in scope.nodes for block in node.blocks)
    return list(itertools.chain(scope.nodes, *inner))


class Caller:
    """Keeps the last few objects of each class, and passes them to each other."""

    def __init__(self):
        self.pools = defaultdict(list)
        self.blocks = []
        self.calls = self.successes = 0
        self.random = None

    def keep(self, result):
        for item in result if isinstance(result, (list, tuple)) else [result]:
            if type(item).__module__.startswith("torch"):
                pool = self.pools[type(item).__name__]
                pool.append(item)
                if len(pool) > POOL_SIZE:
                    pool.pop(self.random.randrange(POOL_SIZE))

    def one(self, *choices):
        return self.random.choice(JUNK if self.random.random() < 0.08 else choices)

    def any(self, name):
        mixed_up = self.random.random() < 0.04
        pool = self.pools[self.random.choice(sorted(self.pools) or [name]) if mixed_up else name]
        return self.one(*pool or [None])

    def tensor(self):
        fresh = self.random.choice([torch.ones(2), torch.tensor(1), ts.Tensor(np.ones(2, "f"))])
        return self.any("Tensor") if self.random.random() < 0.7 else fresh

    def argument(self):
        tensor = self.tensor()
        return self.one(
            tensor,
            tensor,
            tensor,
            1,
            True,
            [tensor],
            (tensor, tensor),
            {"a": tensor},
            self.any("Module"),
        )

    def call(self, function, *arguments):
        self.calls += 1
        try:
            result = function(*arguments)
        except ALLOWED:
            return None
        self.successes += 1
        self.keep(result)
        return result

    def use(self, class_name, member, *arguments, setting=False):
        if not self.pools[class_name]:
            return None
        target = self.random.choice(self.pools[class_name])
        if setting:
            return self.call(setattr, target, member, *arguments)
        if callable(getattr(type(target), member, None)):
            return self.call(getattr(target, member), *arguments)
        return self.call(getattr, target, member)

    def pick(self, *actions):
        self.random.choice(actions)()

    def run_graph(self, graph):
        """Gives each input something of its type, so that edited graphs really run."""
        samples = {
            "int": 1,
            "bool": True,
            "float": 1.0,
            "str": "a",
            "int[]": [1],
            "Tensor[]": [torch.ones(2)],
        }
        plan = self.random.choice([ts.ExecutionPlan, ts.ExecutionPlan.optimized])(graph)
        self.keep(plan)
        module = self.any("Module")
        return plan(
            *(
                module if "__torch__" in v.type else samples.get(v.type, torch.ones(2))
                for v in (graph.inputs if plan else [])
            )
        )

    def parse_edited(self):
        words = TEXT.split(" ")
        for _ in range(self.random.randrange(3)):
            words[self.random.randrange(len(words))] = self.random.choice([*words, *TYPES])
        return ts.Graph.parse(" ".join(words))

    def edit_within(self, graph):
        nodes = all_nodes(graph)
        values = graph.inputs + [value for node in nodes for value in node.outputs]
        self.keep([self.random.choice(nodes), *self.random.choices(values, k=2)])
        first, second = self.random.choices(values, k=2)
        self.pick(lambda: first.replace_all_uses_with(second), lambda: graph.register_output(first))

    def ir(self):
        use, one, any = self.use, self.one, self.any
        self.pick(
            lambda: self.call(self.parse_edited),
            lambda: [
                self.call(action, graph)
                for graph in self.pools["Graph"][-2:]
                for action in (self.edit_within, self.run_graph)
            ],
            lambda: use("Graph", self.random.choice(GRAPH_MEMBERS)),
            lambda: use("Graph", "add_input", one("a", "b", None)),
            lambda: use("Graph", "register_output", any("Value")),
            lambda: use("Graph", "insert_constant", self.argument()),
            lambda: use(
                "Node",
                self.random.choice(NODE_MEMBERS),
            ),
            lambda: use("Node", "add_input", any("Value")),
            lambda: use("Block", self.random.choice(["inputs", "outputs", "nodes"])),
            lambda: use("Value", self.random.choice(["node", "uses", "type"])),
            lambda: use("Value", "type", one(*TYPES), setting=True),
            lambda: use("Value", "debug_name", one("a", "a.1", "self"), setting=True),
            lambda: use("Value", "replace_all_uses_with", any("Value")),
        )

    def append_node(self, state):
        node = state.create_node(self.one(*OPERATORS), self.random.choice([0, 1, 1, 1, 2]))
        graph = state.graph
        values = graph.inputs + [value for earlier in graph.nodes[-4:] for value in earlier.outputs]
        values += [graph.add_input(), graph.insert_constant(self.one(0, True, [1], "a"))]
        for value in self.random.choices(values, k=self.random.randrange(4)):
            node.add_input(value)
        state.insert_node(node)
        for output in node.outputs:
            output.type = self.random.choice(["Tensor", *TYPES])
            graph.register_output(output)
        return node, graph

    def open_block(self, block):
        entered = block.__enter__()
        self.blocks.append(block)
        return entered

    def close_block(self):
        self.blocks.pop(self.random.randrange(len(self.blocks))).__exit__(None, None, None)

    def operate(self):
        a, b = (ts.Tensor(self.tensor()).torch() for _ in range(2))
        operations = [
            lambda: a + b,
            lambda: a.mm(b),
            lambda: a.view(a.size(0), -1),
            lambda: a.view(b.size(0), 0.5),
        ]
        try:
            return self.random.choice([*operations, lambda: a.sum().item(), a.relu_])()
        except RuntimeError:
            return None  # torch's own

    def tracer(self):
        use, one, any, argument = self.use, self.one, self.any, self.argument
        states, sessions = self.pools["TracingState"], self.pools["TracingSession"]
        self.pick(
            lambda: self.call(self.random.choice([ts.TracingState, ts.TracingState.current])),
            lambda: states and self.call(self.append_node, states[-1]),
            lambda: self.call(lambda: self.run_graph(self.append_node(ts.TracingState())[1])),
            lambda: use(
                "TracingState", self.random.choice(["graph", "enter_frame", "leave_frame", "warn"])
            ),
            lambda: use("TracingState", "graph", any("Graph"), setting=True),
            lambda: use(
                "TracingState",
                self.random.choice(["strict", "force_outplace"]),
                one(True, False),
                setting=True,
            ),
            lambda: use("TracingState", "set_value", argument(), any("Value")),
            lambda: use(
                "TracingState",
                self.random.choice(["get_value", "has_value", "del_value"]),
                argument(),
            ),
            lambda: use("TracingState", "get_output", argument(), one(0)),
            lambda: use("TracingState", "create_node", one(*OPERATORS), one(1, 2)),
            lambda: use("TracingState", "insert_node", any("Node")),
            lambda: states and self.call(self.open_block, self.random.choice(states).activate()),
            lambda: self.call(self.open_block, ts.TracingSession()),
            lambda: sessions and self.call(self.open_block, sessions[-1].paused()),
            lambda: sessions and self.call(sessions[-1].input, argument()),
            lambda: sessions and self.call(sessions[-1].output, argument()),
            lambda: (
                sessions
                and self.call(
                    sessions[-1].splice, one("aten::relu", "aten::add"), [argument()], self.tensor()
                )
            ),
            lambda: use(
                "TracingSession", self.random.choice(["state", "graph", "module", "findings"])
            ),
            lambda: self.call(self.close_block),
            *[lambda: self.call(self.operate)] * 4,
        )

    def plans(self):
        use, one, any = self.use, self.one, self.any
        arguments = [self.argument() for _ in range(self.random.choice([0, 1, 1, 2]))]
        name = one("layer", "layer.weight", "training", "forward")
        self.pick(
            lambda: self.call(
                self.random.choice([ts.ExecutionPlan, ts.Code, self.run_graph]), any("Graph")
            ),
            lambda: use("ExecutionPlan", self.random.choice(["graph", "code", "__bool__"])),
            lambda: use("ExecutionPlan", "graph", any("Graph"), setting=True),
            lambda: use("ExecutionPlan", "code", any("Code"), setting=True),
            lambda: use(
                self.random.choice(["ExecutionPlan", "Module", "Method"]), "__call__", *arguments
            ),
            lambda: use("Code", self.random.choice(["constants", "instructions", "__str__"])),
            lambda: (
                self.call(lambda: ts.trace(Tiny(), torch.ones(2)))
                if self.random.random() < 0.3
                else None
            ),
            lambda: use("Module", self.random.choice(["plan", "named_children", "type", "eval"])),
            lambda: use("Module", self.random.choice(["method", "__getitem__"]), name),
            lambda: use("Module", "__setitem__", name, self.argument()),
            lambda: use("Module", "save", io.BytesIO()) if self.random.random() < 0.2 else None,
            lambda: use("Method", "graph"),
            lambda: self.call(ts.ModulePolicy.valid, any("ClassType"), one(0, 9), self.argument()),
            lambda: self.call(ts.ModulePolicy.create, [any("SlotCursor")], self.argument()),
            lambda: self.call(ts.SlotCursor, any("Module"), one(-1, 1)),
        )

    def make_loader(self):
        size = self.random.randrange(12)
        dataset = self.one(range(size), ts.TensorDataset(torch.arange(size), np.ones((size, 3))))
        sampler = self.random.choice([ts.ElasticSampler, ts.DistributedRandomSampler])(
            size, self.one(1, 3), self.one(0)
        )
        options = ts.DataLoaderOptions(
            self.one(1, 5), self.one(0, 0, 2), self.one(None, 1), None, self.one(True, False)
        )
        return ts.DistributedRandomTensorDataLoader(
            dataset, sampler, options, list if isinstance(dataset, range) else None
        )

    def load_edited_state(self, loader):
        state = loader.state_dict()
        state[self.random.choice([*state, "position", "position"])] = self.one(0, 1, 2, 7, 99)
        loader.load_state_dict(state)

    def loaders(self):
        use, one, loader = self.use, self.one, "DistributedRandomTensorDataLoader"
        sampler = self.random.choice(["ElasticSampler", "DistributedRandomSampler"])
        self.pick(
            lambda: self.call(self.make_loader),
            lambda: use(
                loader,
                self.random.choice(
                    ["__iter__", "__iter__", "__len__", "state_dict", "sampler", "options", "join"]
                ),
            ),
            lambda: use(self.random.choice([loader, sampler]), "set_epoch", one(0, 2)),
            lambda: (
                self.pools[loader]
                and self.call(self.load_edited_state, self.random.choice(self.pools[loader]))
            ),
            lambda: use(sampler, self.random.choice(["next", "reset"]), one(None, 2)),
            lambda: use(sampler, "index"),
            *[lambda: use("Pass", "__next__")] * 4,
        )

    def lifetimes(self):
        name = self.random.choice(sorted(self.pools) or ["Graph"])
        if not self.pools[name]:
            return
        target = self.random.choice(self.pools[name])
        self.pick(
            lambda: self.call(getattr(target, "close", gc.isenabled)),
            lambda: self.pools[name].pop(),
            lambda: self.call(repr, target) if not isinstance(target, torch.Tensor) else None,
            lambda: self.call(getattr(type(target), "cast", id), target),
            lambda: self.call(copy.deepcopy, target) if name == "Module" else gc.collect(0),
        )

    def burst(self, area, random, length):
        self.random = random
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(length):
                getattr(self, area)()

    def finish(self):
        while self.blocks:
            self.call(self.close_block)
        self.pools.clear()
