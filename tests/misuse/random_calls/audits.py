"""`audit`, on a folder of models, source files and notebooks, whole or damaged."""

import json
import shutil
from pathlib import Path

from misuse.random_calls import specimens
from model_files import rezipped, tarred, zipped

import torchshim as ts

LINES = [
    "import torch",
    "import torch.jit as jit",
    "from torch.jit import *",
    "from torch.jit import load as read, script",
    "from torchshim import compat; compat.install()",
    "model = torch.jit.load('model.pt')",
    "jit.trace(model, x).save(f'{read(path)!r:>{width}}')",
    "getattr(torch.jit, 'freeze')(model)",
    "@torch.jit.script\ndef double(x):\n\treturn 2 * x",
    "class Old(torch.jit.ScriptModule):\n  @jit.script_method\n  def forward(self): ...",
    "try:\n    from torch.jit import fork\nexcept ImportError:\n    fork = None",
    "# -*- coding: latin-1 -*-",
    "'''torch.jit.load, in a string: é'''",
]
ODD_LINES = [
    "# coding: nonsense",
    "print 'torch.jit.load'",
    "%time torch.jit.load(path)",
    "%%bash",
    "!pip install torch \\",
    "torch.jit.load(" + "(" * 300,
    "torch.jit.load" + ".a" * 3000,
    "\0\f\r",
]


def code(c):
    lines = [c.choose(*(ODD_LINES if c.chance(0.1) else LINES)) for _ in range(c.choose(0, 2, 6))]
    return c.choose("\n", "\n", "\r\n").join(lines)


def script(c):
    return code(c).encode(c.choose("utf-8", "utf-8", "utf-8-sig", "latin-1", "utf-16"))


def notebook(c):
    def cell():
        text = code(c)
        source = c.one(text, text.splitlines(keepends=True))
        return c.one({"cell_type": c.one("code", "code", "markdown"), "source": source})

    cells = c.one([cell() for _ in range(3)])
    layout = c.choose({"cells": cells}, {"cells": cells}, {"worksheets": c.one([{"cells": cells}])})
    metadata = c.one({}, {"kernelspec": c.one({"language": c.one("python", "R")})})
    return json.dumps(layout | {"metadata": metadata, "nbformat": c.one(4)}, default=repr).encode()


def model(c):
    content = (
        specimens.archive(c) if c.chance(0.6) else c.choose(*specimens.OLD_ARCHIVES).read_bytes()
    )
    if c.chance(0.5):  # inside a zip file that is sound, so that the damage gets past its checksums
        return rezipped(content, lambda _, old: specimens.damaged(c, old) if c.chance(0.2) else old)
    return content


def any_file(c):
    suffix, make = c.choose((".py", script), (".py", script), (".ipynb", notebook), (".pt", model))
    content = specimens.damaged(c, make(c)) if c.chance(0.4) else make(c)
    if c.chance(0.15):
        packed = c.choose(zipped, tarred, lambda files: tarred(files, "gz"))(
            {f"a{suffix}": content}
        )
        return c.choose(".zip", ".tar"), specimens.damaged(c, packed) if c.chance(0.5) else packed
    return c.choose(*[suffix] * 9, ".py", ".ipynb", ".onnx", ""), content


def step(c):
    shutil.rmtree(folder := Path("audited"), ignore_errors=True)
    folder.mkdir()
    for number in range(c.choose(1, 2)):
        suffix, content = any_file(c)
        (folder / f"{number}{suffix}").write_bytes(content)
    if c.chance(0.15):
        c.call(ts.audit, c.one(folder, "missing"), c.one("saved.pt", b"audited"))
        return
    entries = c.call(ts.audit, folder)
    assert entries is not None, "a file that cannot be read gets an entry, not an error"
    assert {entry.path for entry in entries} == set(map(str, folder.iterdir()))
    c.reached["a use in audited source"] += any(entry.uses for entry in entries)
