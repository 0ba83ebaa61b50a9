"""Modules, their methods, classes and slots, and archives."""

import io

import torch
from misuse.random_calls import specimens
from misuse.random_calls.graphs import CONSTANTS
from misuse.random_calls.specimens import METHODS, SLOTS

import torchshim as ts

POLICIES = ts.ModulePolicy, ts.ParameterPolicy, ts.BufferPolicy, ts.AttributePolicy


def new_module(c):
    if c.chance(0.5):
        data = specimens.archive(c)
        file = io.BytesIO(specimens.damaged(c, data) if c.chance(0.1) else data)
        return c.call(ts.load, file, **c.some(device=["cpu", "meta"]))
    example = c.one(torch.ones(2), (torch.ones(2),), (torch.ones(2), 3))
    return c.call(ts.trace, c.keep(specimens.eager(c), "eager"), example, **c.some(strict=[False]))


def call_fittingly(c, method):
    parameters = method.python_signature(as_torch=c.chance(0.5)).parameters
    values = {name: c.value_for(str(each.annotation)) for name, each in parameters.items()}
    return method(**values) if c.chance(0.3) else method(*values.values())


def any_method(c, module):
    return module.method(c.random.choice(module.methods))


def set_constant(c, method):
    nodes = method.graph.all_nodes
    places = [i for i, node in enumerate(nodes) if node.kind == "prim::Constant"]
    method.set_constant(c.one(*places, len(nodes)), c.one(*CONSTANTS))


def called_functions(c, method):
    calls = (node for node in method.graph.all_nodes if node.kind == "prim::CallFunction")
    return [node.inputs[0].function for node in calls]


def branches_and_loops(c, method):
    return [block for node in method.graph.all_nodes for block in node.blocks]


def set_slot(c, module):
    slot = c.random.choice(module.type.attributes)
    module[slot.name] = c.value_for(slot.type) if c.chance(0.7) else c.argument()


def copy_replacing(c, module):
    tensors = [tensor for _, tensor in module.named_parameters()]
    return module.copy(
        [(c.one(*tensors, c.tensor()), c.tensor()) for _ in range(c.choose(0, 1, 2))]
    )


def save_and_load(c, module):
    target = c.choose(io.BytesIO(), "saved.pt", "missing/saved.pt")
    module.save(target, **c.some(extra_files=[{"a": "b"}, {"a/b": b"\0"}, {"": ""}]))
    return ts.load(target if isinstance(target, str) else io.BytesIO(target.getvalue()))


def on_module(c):
    arguments = tuple(c.argument() for _ in range(c.choose(0, 1, 1, 2)))
    name = c.one(*SLOTS)
    c.pick(
        lambda: c.use("Module", "__call__", torch.ones(2)),
        lambda: c.use(c.choose("Module", "Method"), "__call__", *arguments),
        lambda: c.use(
            c.choose("Module", "Object"),
            "call",
            c.one(*METHODS),
            c.one(arguments),
            **c.some(kwargs=[{"x": torch.ones(2)}], hooks=[True], as_torch=[True]),
        ),
        lambda: c.read("Module", "named_children named_modules named_parameters named_buffers"),
        lambda: c.read("Module", "named_attributes type train eval has_forward_hooks"),
        lambda: c.use("Module", "plan", **c.some(name=METHODS, optimize=[True])),
        lambda: c.use("Module", "method", c.one(*METHODS)),
        lambda: c.apply(any_method, c.choose("Module", "Module", "Object")),
        lambda: c.use("Module", c.choose("__getitem__", "__contains__", "read"), name),
        lambda: c.use("Module", "container_addresses", name),
        lambda: c.use("Module", "__setitem__", name, c.argument()),
        lambda: c.apply(set_slot, c.choose("Module", "Module", "Object")),
        lambda: c.read(c.choose("Module", "Object"), "copy shallow_copy shallow_copy type"),
        lambda: c.apply(copy_replacing, "Module"),
        lambda: c.use("Module", "to", c.one("cpu", "cpu", "float32", torch.float64, c.tensor())),
    )


def on_method(c):
    c.pick(
        lambda: c.apply(call_fittingly, "Method"),
        lambda: c.read("Method", "graph inlined_graph source schema signature"),
        lambda: c.apply(set_constant, "Method"),
        lambda: c.apply(c.choose(called_functions, branches_and_loops), "Method"),
        lambda: c.read("ClassType", "attributes attribute_types constants functions forward_hooks"),
    )


def on_policy(c):
    policy = c.random.choice(POLICIES)
    c.pick(
        lambda: c.call(policy),
        lambda: c.read(policy.__name__, "all_slots"),
        lambda: c.use("Module", "slots", c.one(policy), **c.some(recurse=[False])),
        lambda: c.call(policy.valid, c.any("ClassType"), c.one(0, 2, 9), c.argument()),
        lambda: c.call(policy.create, [c.any("SlotCursor")], c.argument()),
        lambda: c.call(ts.SlotCursor, c.any("Module"), c.one(-1, 1)),
        lambda: c.set("SlotCursor", "index", c.one(-1, 1, 9)),
        lambda: c.set("SlotCursor", "module", c.any("Module")),
    )


def step(c):
    if not c.pools["Module"] or c.chance(0.03):
        new_module(c)
    elif c.chance(0.015):
        with c.allowing(OSError):
            c.apply(save_and_load, "Module")
    else:
        c.choose(on_module, on_module, on_module, on_method, on_method, on_policy)(c)
