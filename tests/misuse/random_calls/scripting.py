"""`compat.install`, and the copies that `compat.script` makes."""

import contextlib
import copy
import io
import pickle

import torch
from misuse.random_calls import specimens

import torchshim as ts
from torchshim import compat

REMOVED = [name for name in compat.__all__ if name != "install"]


@contextlib.contextmanager
def torch_without(names):
    """Afterwards, torch is as it was before anything was installed."""
    places = [*((torch.jit, name) for name in REMOVED), (torch.Node, "__getitem__")]
    before = [vars(owner).get(name) for owner, name in places]
    for name in names:
        vars(torch.jit).pop(name, None)
    try:
        yield
    finally:
        for (owner, name), value in zip(places, before, strict=True):
            if value is not None:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)


def install(c):
    with torch_without(c.random.sample(REMOVED, c.choose(1, len(REMOVED)))):
        for _ in range(2):
            if c.call(compat.install, c.one("torch", "torchshim")) is not None:
                assert all(hasattr(torch.jit, name) for name in REMOVED)


def script(c):
    source = c.pick(
        *[lambda: specimens.eager(c)] * 3,
        specimens.Scripted,
        lambda: c.choose(specimens.shifted, specimens.Box, specimens.Tiny().forward, {"a": 1}, [1]),
        lambda: torch.nn.Sequential(c.kept("view"), specimens.Tiny()),
    )
    c.keep(c.call(compat.script, c.one(source)), "scripted")


def step(c):
    if not c.pools["scripted"] or c.chance(0.1):
        return script(c)
    scripted, x = c.kept("scripted"), torch.ones(2)
    method = getattr(scripted, c.choose(*specimens.METHODS), scripted)
    c.pick(
        *[lambda: c.call(scripted, x)] * 3,
        *[lambda: c.call(method, c.one(x, 1, 9, c.argument()))] * 3,
        *[lambda: install(c)] * 2,
        lambda: c.call(compat.script, scripted),
        lambda: c.call(c.choose(ts.trace, compat.trace), scripted, x),
        lambda: c.call(c.choose(copy.copy, copy.deepcopy, pickle.dumps, repr), scripted),
        lambda: c.call(compat.save, scripted, io.BytesIO()),
        lambda: c.call(compat.freeze, scripted),
    )
