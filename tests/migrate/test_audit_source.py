"""The uses of removed functions in Python files and notebooks."""

import codecs
import json
import os
import sys
import textwrap
import warnings

import pytest
import torch
from model_files import audited, torchscript

import torchshim
from torchshim.migrate.audit.source import files, workers
from torchshim.migrate.audit.source.uses import REMOVED

USE = "import torch\ntorch.jit.load(path)\n"

# Each runs. A comment such as `#> load` names the uses on its line.
PROGRAMS = {
    "imports": """
        import torch as th
        import torch.jit as J
        import torch.jit.annotations
        from torch import jit, nn
        from torch import jit as compiler
        th.jit.load  #> load
        J.save, jit.trace  #> save trace
        compiler.trace_module  #> trace_module
        (torch
            .jit
            .freeze)  #> freeze
    """,
    "functions by name": """
        from torch.jit import (
            export,
            load as l,  #> load
            script,  #> script
        )
        l  #> load
        f"{script}"  #> script
        again = l  #> load
        again  #> load
    """,
    "a star": """
        from torch.jit import *
        script_method = 1
        fork, wait, script_method  #> fork wait
    """,
    "assignments": """
        import sys, torch
        jit: object = torch.jit
        a = b = jit
        c, d = torch, sys
        e = None if sys is None else torch.jit
        b.load, c.jit.save, e.wait, d.argv  #> load save wait
        class Holder:
            def use(self):
                return self._torch.jit.load, self.compiler.save  #> load save
            def __init__(self):
                self._torch, self.compiler = torch, jit
        Holder().use()
    """,
    "classes": """
        import json, torch
        class Base:
            jit = torch.jit
            from torch import jit as compiler
            def use(this):
                this.jit.load, type(this).compiler.save, this.late.wait  #> load save wait
        class Middle(Base): pass
        class Leaf(Middle):
            def __init__(self): self.late = super().jit
            @classmethod
            def make(cls): return cls.compiler.fork  #> fork
        class Unrelated:
            def __init__(self): self.jit = self.late = json
            def use(self): return self.jit.load, self.late.load
        Leaf().use(), Leaf.make(), Unrelated().use()
        Base.compiler.trace, Leaf().late.freeze  #> trace freeze
    """,
    "defaults, walruses and loops": """
        import json, torch
        def use(a, backend=torch.jit, b=json, *, c, torch=torch, last=torch.jit):
            b.load
            backend.load  #> load
            return last.save, torch.jit.wait  #> save wait
        use(1, c=1), (lambda J=torch.jit: J.fork)()  #> fork
        if j := torch.jit:
            j.trace  #> trace
        (k := torch).jit.freeze and k.jit.script  #> freeze script
        for each in (torch.jit,):
            each.interface  #> interface
        [one.trace_module for one in [torch.jit]]  #> trace_module
    """,
    "results": """
        def lazy():
            import torch
            return torch
        class Holder:
            def __init__(self, torch): self.torch = torch
            @property
            def library(self): return lazy()
            def compiler(self): return self.library.jit
            def use(self):
                self.compiler().save  #> save
                self.torch.jit.wait  #> wait
        th = lazy()
        th.jit.load, Holder(th).use()  #> load
    """,
    "definitions": """
        import torch
        @torch.jit.interface  #> interface
        class Base:
            @torch.jit.script_method  #> script_method
            def forward(self, loader=torch.jit.load): pass  #> load
        with open(__file__) as file, memoryview(bytes(torch.jit.save is None)):  #> save
            pass
    """,
    "lookups by text": """
        import importlib, sys, torch
        from importlib import import_module
        getattr(torch.jit, "load")  #> load
        getattr(getattr(torch, "jit"), "save", None)  #> save
        importlib.import_module("torch.jit").trace  #> trace
        library = import_module("torch")
        library.jit.wait  #> wait
        __import__("torch.jit").jit.fork  #> fork
        __import__("torch.jit", fromlist=["x"]).freeze  #> freeze
        sys.modules["torch.jit"].script  #> script
    """,
    "late and guarded imports": """
        J = None
        def use():
            return jit.load, J.save, T.jit.wait  #> load save wait
        def prepare():
            global J
            import torch.jit as J
        try:
            from torch import jit
            import torch as T
        except ImportError:
            jit = T = None
        prepare(), use()
        jit.fork  #> fork
        def outer():
            from torch import jit as inner
            return (lambda: [inner.trace for _ in "a"])()  #> trace
        outer()
    """,
    "shadows": """
        import json, pickle
        from torch import jit
        from torch.jit import load  #> load
        def parameter(jit, *, load=1): return jit.load, load
        def local():
            import json as jit
            return jit.load
        class Class:
            jit = json
            jit.load
            def load(self): return jit.save  #> save
        parameter(json), local(), Class().load()
        [jit.load for jit in [json]], (lambda load: load)(1)
        def loop():
            for jit in [json]: jit.load
        loop()
        load  #> load
        from pickle import load
        jit = pickle
        jit.load, load
    """,
    "no uses": """
        '''Call torch.jit.load(path).'''
        import torch, types  # torch.jit.script
        paddle = types.SimpleNamespace(jit=types.SimpleNamespace(load=1))
        paddle.jit.load, torch.load, torch.jit.export, torch.jit.script_if_tracing
        "from torch.jit import load"
        torch.jit.unused
    """,
}


def marked(code):
    lines = enumerate(code.split("\n"), 1)
    return [
        {"line": number, "name": f"torch.jit.{name}"}
        for number, line in lines
        for name in line.partition("#>")[2].split()
    ]


def notebook(*sources, **metadata):
    cells = [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in sources]
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4}).encode()


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_use_is_named_and_no_other(tmp_path, monkeypatch, name):
    code = textwrap.dedent(PROGRAMS[name])
    entry = audited(tmp_path, code.encode(), "program.py")
    assert entry.uses == marked(code)
    assert (entry.format, entry.fails_check) == (
        ("source", True) if entry.uses else ("other", False)
    )

    # Python itself says which of the functions the program reaches.
    reached = set()

    def reach(function):
        if function not in REMOVED:
            raise AttributeError(function)
        reached.add(f"torch.jit.{function}")
        return lambda value: value

    for function in REMOVED:
        monkeypatch.delitem(vars(torch.jit), function, raising=False)
    monkeypatch.setitem(vars(torch.jit), "__getattr__", reach)
    monkeypatch.setattr(torch.jit, "__all__", ["fork", "wait"])
    exec(code, {"__file__": entry.path})
    assert reached == {use["name"] for use in entry.uses}


def test_the_list_is_what_compat_replaces_and_torch_lacks():
    assert sorted([*REMOVED, "install"]) == sorted(torchshim.compat.__all__)
    listed = set(REMOVED) & set(torch.jit.__all__)
    assert listed == (set() if torch.__version__ >= "2.16" else set(REMOVED) - {"script_method"})


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("from fastai.vision.all import *\ntorch.jit.load(path)", 1),
        ("torch, nn = try_import_torch()\ntorch.jit.load(path)", 1),
        ("from .backend import torch as th\nth.jit.load(path)", 1),
        ("th = pytest.importorskip('torch')\nth.jit.load(path)", 1),
        ("th = lazy_loader.load('torch')\nth.jit.load(path)", 1),
        ("from torch import jit\n@jit.script\ndef f(): pass", 1),
        ("import torch as th\ndef f():\n  global J\n  J = th.jit\ndef g():\n  J.load.__doc__", 1),
        ("import paddle as torch\ntorch.jit.load(path)", 0),
        ("import torch\nfrom paddle import jit\njit.load(path)", 0),
        ("import torch\nfrom numba import jit\n@jit\ndef load(): jax.jit(load)", 0),
        ("from .torch.jit import load\nload(path)", 0),
        ("import torch\nhasattr(torch.jit, 'load')\ntorch.jit.script = identity", 0),
        ("import torch\nfrom torchshim import compat as jit\njit.load(path)", 0),
        ("import torch\njit = a\na = jit\njit.load(path)", 0),
        ("import torch\nif a: pass\n" + "elif a: pass\n" * 600 + "else: torch.jit.load", 1),
    ],
    ids=lambda value: str(value)[:40],
)
def test_names_that_come_from_other_packages(tmp_path, code, count):
    entry = audited(tmp_path, code.encode(), "program.py")
    assert (len(entry.uses), entry.fails_check) == (count, bool(count))


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + USE.encode(),
        USE.replace("\n", "\r\n").encode(),
        USE.replace("\n", "\r").encode(),
        "import torch  # \x0c \u2028\ntorch.jit.load('\\d') is 1".encode(),
        "# coding: latin-1\nimport torch as é; é.jit.load('ü')".encode("latin-1"),
        "# coding: shift_jis\nimport torch; torch.jit.load('表')".encode("shift_jis"),
    ],
)
def test_files_are_decoded_as_python_does_and_warn_of_nothing(tmp_path, data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert audited(tmp_path, data, "a.py").uses == [{"line": 2, "name": "torch.jit.load"}]
    assert not caught


def test_which_files_are_source(tmp_path):
    for start in ["bash", "-S uv run bash", "node"]:
        entry = audited(tmp_path, f"#!/usr/bin/env {start}\n{USE}".encode(), "serve")
        assert entry.format == "other"
    nix = "nix-shell\n#!nix-shell -i python3"
    for start in ["python3", "ipython", "-S uv run --script", "-S uv -q run", "-S pipx run", nix]:
        assert audited(tmp_path, f"#!/usr/bin/env {start}\n{USE}".encode(), "serve").uses
    assert not audited(tmp_path, USE.encode(), "notes.md").uses
    assert audited(tmp_path, torchscript(torch.nn.ReLU()), "model.py").format == "torchscript"
    (tmp_path / "serve.py").symlink_to("notes.md")
    assert [entry.path for entry in torchshim.audit(tmp_path) if entry.uses] == [
        str(tmp_path / name) for name in ("serve", "serve.py")
    ]


UNPARSABLE = {
    "Line 1 does not parse": lambda code: b"print 'old'\n" + code.encode(),
    "null bytes": lambda code: code.encode() + b"\0",
    "does not parse as Python 3": lambda code: code.encode("utf-16"),
    "unknown encoding": lambda code: b"# coding: none\n" + code.encode(),
    "decode": lambda code: code.encode() + b"'\xff'",
    "nested too deeply": lambda code: code.encode() + b"1+" * 200_000 + b"1",
    "too many nested": lambda code: code.encode() + b"(" * 1000,
}


@pytest.mark.parametrize("cause", UNPARSABLE)
def test_a_file_that_does_not_parse_is_reported_and_fails_if_it_may_have_a_use(tmp_path, cause):
    for code, fails in [(USE, True), ("import torch\ntorch.load(path)\n", False)]:
        entry = audited(tmp_path, UNPARSABLE[cause](code), "a.py")
        assert (entry.format, entry.fails_check, entry.uses) == ("source", fails, [])
        assert cause in entry.advice


def test_a_huge_file_is_searched_and_not_parsed(tmp_path):
    table = b"x = 1\n" * 2**20
    assert audited(tmp_path, table, "a.py").only_searched
    entry = audited(tmp_path, table + USE.encode(), "a.py")
    assert entry.fails_check and "4 MiB" in entry.advice


def test_in_a_large_tree_the_largest_files_without_uses_are_only_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_CHECKED_FOR_SYNTAX", 100)
    for name, code in {"a.py": "(", "b.py": "#" * 100, "c.py": USE + "#" * 100}.items():
        (tmp_path / name).write_text(code)
    found = [(e.format, e.only_searched, e.fails_check) for e in torchshim.audit(tmp_path)]
    assert found == [("source", False, False), ("other", True, False), ("source", False, True)]


def test_workers_give_the_same_entries_and_import_nothing_from_the_folder(tmp_path, monkeypatch):
    contents = {
        "a.py": USE.encode(),
        os.fsdecode(b"caf\xe9.py"): b"def f(:",
        "c.ipynb": notebook("def", USE),
        "d.py": torchscript(torch.nn.ReLU()),
        "json.py": b"open('ran', 'w')",
        "parses_but_does_not_compile.py": b"nonlocal x",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    alone = torchshim.audit(".")
    assert [entry.format for entry in alone] == [*["source"] * 3, "torchscript", "other", "other"]

    monkeypatch.setattr(workers, "_LEAST_BYTES_EACH", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with monkeypatch.context() as patch:
        patch.setattr(files, "_read_python", None)  # so that only a worker can read one
        assert torchshim.audit(".") == alone
    assert not (tmp_path / "ran").exists()
    monkeypatch.setattr(workers, "_PROGRAM", "raise MemoryError")
    assert torchshim.audit(".") == alone


CELLS = [
    "def early():\n    return J.fork  #> fork",
    "%matplotlib inline\n!echo it's (not closed \\\n  torch.jit.load\nimport torch.jit as J",
    "pip install torch",
    "files = !ls\nfor name in files:\n    !cat {name}\n    J.load(name)  #> load",
    "J.load?\n??J.save\n%env A=torch.jit.load",
    "%%bash\npython -c 'import torch; torch.jit.load(1)'",
    "\n%%markdown\ntorch.jit.load",
    "%%time\nJ.trace(f, x)  #> trace",
    "%%capture out\n%time m = J.script(m)  #> script\nt = %timeit -o -n 10 -r3 J.wait(x)  #> wait",
    "%lprun -f step J.fork(step)  #> fork",
    "await serve(J.freeze(m))  #> freeze",
    "x = (7\n% J.save  #> save\n!= 1)",
    "text = '''\n%time ''' + str(J.load)  #> load",
    "  y = 1\r\n  J.save  #> save\r\n",
    "%%writefile other.py\nimport json as J\nimport torch\nJ.load, torch.jit.save  #> save",
    "%%writefile main.cpp\nauto m = torch::jit::load(path);",
    "J.load  #> load",
    "import json as J",
    "J.load",
]


def test_a_notebook_is_read_as_ipython_runs_it(tmp_path):
    entry = audited(tmp_path, notebook(*CELLS), "a.ipynb")
    numbered = enumerate(CELLS, 1)
    assert entry.uses == [{"cell": cell, **use} for cell, code in numbered for use in marked(code)]
    assert entry.fails_check and "parse" not in entry.advice


def test_notebook_formats_and_kernels(tmp_path):
    text = {"cell_type": "markdown", "source": "torch.jit.load"}
    old = {"worksheets": [{"cells": [text, {"cell_type": "code", "input": [USE]}]}], "nbformat": 3}
    new = {"cells": [text, {"cell_type": "code", "source": USE, "outputs": [{"text": USE}]}]}
    for data in (json.dumps(old).encode(), json.dumps(new).encode("utf-8-sig")):
        uses = audited(tmp_path, data, "a.ipynb").uses
        assert uses == [{"cell": 2, "line": 2, "name": "torch.jit.load"}]
    entry = audited(tmp_path, notebook(USE, "x <- {", kernelspec={"language": "R"}), "a.ipynb")
    assert (entry.format, entry.advice) == ("other", "")


def test_a_broken_cell_or_notebook_is_reported(tmp_path):
    entry = audited(tmp_path, notebook("x = 1\ndef", USE), "a.ipynb")
    assert len(entry.uses) == 1 and "cell 1, line 2 does not parse" in entry.advice
    entry = audited(tmp_path, notebook("def"), "a.ipynb")
    assert entry.format == "source" and not entry.fails_check
    wrong = b'{"cells": [{"cell_type": "code", "source": 1}]}'
    for data in (notebook(USE)[:-9], b"[]", b"[" * 100_000, b"<html>", wrong):
        entry = audited(tmp_path, data, "a.ipynb")
        assert (entry.format, entry.fails_check) == ("source", True)
