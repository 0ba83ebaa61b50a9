"""What reads a whole model. Each call takes as long as hundreds of the others."""

import torch
from misuse.random_calls import specimens
from misuse.random_calls.modules import new_module
from misuse.random_calls.specimens import METHODS
from misuse.random_calls.views import compiled

import torchshim as ts


def verify(c):
    model, example = specimens.eager(c), torch.ones(2)
    with torch.set_grad_enabled(c.chance(0.3)):
        module = ts.trace(model, example) if c.chance(0.5) else compiled(c)
    options = c.some(vary=["values", ("sizes", "dtypes"), ["ranks"]], seed=[1, 2**64 - 1])
    c.call(ts.verify, module, c.one(model, model, c.kept("view")), c.one(example), **options)


def decompile(c):
    options = c.some(example_inputs=[torch.ones(2)], imports=[["math"]])
    with c.allowing(OSError):
        c.call(ts.decompile, compiled(c), c.one("plain"), overwrite=c.one(True, False), **options)


def export(c):
    options = c.some(method=METHODS, dynamic_shapes=[({0: torch.export.Dim.AUTO},)])
    c.use("Module", "export", c.one(torch.ones(2), (torch.ones(3, 2),)), **options)


def step(c):
    if not c.pools["Module"]:
        new_module(c)
    if c.chance(0.55):
        c.call(verify, c)
    else:
        c.pick(lambda: c.use("Module", "to_python"), lambda: decompile(c), lambda: export(c))
