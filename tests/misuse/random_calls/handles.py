"""What all objects share: closing, copying, and public members that are found by looking."""

import copy
import functools
import gc
import inspect
import pickle

import numpy as np
import torch

import torchshim as ts

SLOW = {"export", "to_python"}
WITH_ARRAYS = ts.TracingState, ts.ExecutionPlan, ts.DDPLoggingData, ts.ModulePolicy


@functools.cache
def members(cls):
    """The public properties, and the public methods with their numbers of parameters."""
    own = (base for base in cls.__mro__ if base.__module__.startswith("torchshim."))
    names = {name for base in own for name in vars(base) if name[0] != "_"} - SLOW
    found = {name: getattr(cls, name) for name in sorted(names)}
    return [
        (name, None if isinstance(member, property) else len(inspect.signature(member).parameters))
        for name, member in found.items()
        if isinstance(member, property) or inspect.isroutine(member)
    ]


def use_any_member(c, target):
    name, count = c.random.choice(members(type(target)) or [("__class__", None)])
    if count is None:
        return getattr(target, name)
    arguments = (c.one(c.anything(), c.argument(), 1) for _ in range(c.random.randint(0, count)))
    return getattr(target, name)(*arguments)


def on_anything(c):
    name = c.choose(*sorted(c.pools), "Graph")
    target = c.kept(name)
    if not type(target).__module__.startswith("torchshim."):
        return
    # Junk may name a file, and a DataLoader's pass refuses to be copied as torch's does.
    with c.allowing(OSError, *[NotImplementedError] * (name == "pass")):
        c.pick(
            *[lambda: c.call(use_any_member, c, target)] * 8,
            lambda: c.call(getattr(target, "close", gc.isenabled)),
            lambda: c.pools[name].pop(),
            lambda: c.call(repr, target),
            lambda: c.call(hash, target),
            lambda: c.call(target.__eq__, c.any(name)),
            lambda: c.call(getattr(type(target), "cast", id), target),
            lambda: (
                c.chance(0.3) and c.call(c.choose(copy.copy, copy.deepcopy, pickle.dumps), target)
            ),
            lambda: gc.collect(0),
        )


def new_tensor(c):
    array = c.pick(
        lambda: np.arange(2.0)[::-1],
        lambda: torch.ones(2, dtype=c.choose(torch.bfloat16, torch.complex64, torch.bool)),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.ones(0, 2),
        c.tensor,
    )
    return ts.Tensor(array)


def on_tensor(c):
    with c.allowing(BufferError):
        c.pick(
            lambda: c.call(new_tensor, c),
            lambda: c.read("Tensor", "numpy torch copy shape __array__"),
            lambda: c.use(
                "Tensor", "__dlpack__", **c.some(max_version=[(1, 0)], copy=[True, False])
            ),
            lambda: c.apply(lambda c, tensor: torch.from_dlpack(tensor), "Tensor"),
        )


def on_array(c):
    c.pick(
        lambda: c.keep(c.call(c.choose(*WITH_ARRAYS).array, c.one(0, 2)), "HandleArray"),
        lambda: c.use("HandleArray", "__getitem__", c.one(0, -1, 2)),
        lambda: c.set("HandleArray", "position", c.one(1, 2)),
        lambda: c.call(ts.live_handles),
    )


def step(c):
    c.choose(on_anything, on_anything, on_anything, on_anything, on_tensor, on_array)(c)
