"""The torch view, and the functions of `compat`, which make and take views."""

import copy
import io
import pickle

import torch
from misuse.random_calls import specimens
from misuse.random_calls.graphs import CONSTANTS
from misuse.random_calls.specimens import METHODS, SLOTS
from support import stock

import torchshim as ts
from torchshim import compat


def compiled(c):
    """Any of the things that stand for a TorchScript module."""
    if c.chance(0.1) and ts.TracingState.current() is None:
        c.keep(stock("load")(io.BytesIO(specimens.archive(c))), "ScriptModule")
    return c.any(c.choose("view", "view", "Module", "ScriptModule"))


def trace(c):
    model = c.one(c.keep(specimens.eager(c), "eager")) if c.chance(0.8) else compiled(c)
    options = c.some(check_trace=[False], strict=[False], _force_outplace=[True])
    if c.chance(0.7):
        options |= c.some(check_inputs=[[torch.zeros(2)], [(torch.ones(3, 2),)]])
        return c.call(compat.trace, model, c.one(torch.ones(2)), **options)
    names = c.random.sample(["forward", "scaled"], c.choose(1, 2))
    inputs = {name: c.one(torch.ones(2)) for name in names if hasattr(model, name)}
    return c.call(compat.trace_module, model, c.one(inputs), **options)


def new_view(c):
    c.pick(
        lambda: c.call(trace, c),
        lambda: c.call(
            compat.load, io.BytesIO(specimens.archive(c)), **c.some(map_location=["cpu"])
        ),
        lambda: c.use("Module", "to_torch"),
    )


def fuse(c):
    stages = [(c.one("STATIC", "DYNAMIC"), c.one(0, 2)) for _ in range(c.choose(0, 1, 2))]
    if (before := c.call(compat.set_fusion_strategy, c.one(stages))) is not None:
        compat.set_fusion_strategy(before)


def costly(c):
    names = c.one(None, None, [c.one(*METHODS, *SLOTS)])
    c.pick(
        lambda: c.call(compat.freeze, compiled(c), names, **c.some(optimize_numerics=[False])),
        lambda: c.call(compat.optimize_for_inference, compiled(c), names),
        lambda: c.call(compat.save, compiled(c), io.BytesIO()),
        lambda: c.apply(lambda c, view: pickle.loads(pickle.dumps(view)), "view"),
        lambda: c.apply(lambda c, view: copy.deepcopy(view), "view"),
        lambda: c.apply(lambda c, view: ts.trace(torch.nn.Sequential(view), torch.ones(2)), "view"),
    )


def eagerly(c):
    c.pick(
        lambda: c.call(fuse, c),
        lambda: c.call(
            c.choose(compat.script, compat.script_method, compat.interface), c.any("view")
        ),
        lambda: (
            (future := c.call(compat.fork, c.any("view"), torch.ones(2)))
            and c.call(compat.wait, future)
        ),
        lambda: c.call(lambda: compat.script(torch.nn.ReLU()).save("x")),
    )


def train(c, view):
    torch.sum(view(torch.ones(2))).backward()
    view.zero_grad()


def assign(c, view):
    layer = c.choose(*view.modules())
    value = c.one(torch.nn.Parameter(torch.ones(2, 2)), c.argument(), c.any("view"), 2.0, [2], None)
    name = c.choose("weight", "bias", *(slot for slot in SLOTS if "." not in slot))
    setattr(layer, name, value) if c.chance(0.9) else delattr(layer, name)


def use_method(c, view):
    method = getattr(view, c.choose(*METHODS))
    if c.chance(0.5):
        return method(c.one(torch.ones(2), 1))
    return getattr(method, c.choose("graph", "inlined_graph", "code", "schema"))


def edit_as_in_torch(c, view):
    node = c.random.choice(view.forward.graph.findAllNodes("prim::Constant"))
    node.output().toIValue()
    return c.choose(node.i_, node.f_, node.s_)(c.one("value"), c.one(*CONSTANTS))


def load_state(c, view):
    state = view.state_dict()
    if state and c.chance(0.5):
        state[c.choose(*state)] = c.tensor()
    view.load_state_dict(state, **c.some(strict=[False], assign=[True]))


def on_view(c):
    c.pick(
        lambda: c.use("view", "__call__", c.one(torch.ones(2), torch.ones(2), c.argument())),
        lambda: c.apply(train, "view"),
        lambda: c.apply(load_state, "view"),
        lambda: c.apply(edit_as_in_torch, "view"),
        lambda: c.apply(lambda c, view: list(view.children()), "view"),
        lambda: c.apply(lambda c, view: copy.copy(view), "view"),
        lambda: c.read("view", "eval eval train float double _replicate_for_data_parallel"),
        lambda: c.read("view", "training state_dict __repr__ __dir__ _torchshim_module"),
        lambda: c.use("view", "requires_grad_", c.choose(True, False)),
        lambda: c.use("view", "register_forward_hook", specimens.after),
    )


def step(c):
    if not c.pools["view"] or c.chance(0.03):
        new_view(c)
    elif c.chance(0.08):
        costly(c)
    elif c.chance(0.7):
        (on_view if c.chance(0.9) else eagerly)(c)
    else:
        with c.allowing(AttributeError):  # as from any nn.Module
            c.apply(c.choose(assign, use_method), "view")
