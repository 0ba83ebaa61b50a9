"""What reads a whole model or file. Each call takes as long as hundreds of the others."""

from pathlib import Path

import torch
from misuse.random_calls import specimens
from misuse.random_calls.modules import new_module
from misuse.random_calls.specimens import METHODS
from misuse.random_calls.views import compiled
from model_files import zipped

import torchshim as ts


def verify(c):
    model, example = specimens.eager(c), torch.ones(2)
    module = ts.trace(model, example) if c.chance(0.5) else compiled(c)
    options = c.some(vary=["values", ("sizes", "dtypes"), ["ranks"]], seed=[1, 2**64 - 1])
    return ts.verify(module, c.one(model, model, c.kept("view")), c.one(example), **options)


def audit(c):
    data = specimens.archive(c)
    data = zipped({"inner.pt": data}) if c.chance(0.2) else data
    Path("audited.pt").write_bytes(specimens.damaged(c, data) if c.chance(0.7) else data)
    return ts.audit(c.one("audited.pt", "audited.pt", "saved.pt"))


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
    if c.chance(0.7):
        c.call(c.choose(verify, audit), c)
    else:
        c.pick(lambda: c.use("Module", "to_python"), lambda: decompile(c), lambda: export(c))
