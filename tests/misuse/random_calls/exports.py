"""Decompiled folders, old archives and `export`: the slowest calls, so the rarest."""

import contextlib
import functools
import importlib.util
import io
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from misuse.random_calls import specimens
from misuse.random_calls.modules import new_module
from misuse.random_calls.specimens import METHODS
from misuse.random_calls.views import compiled

import torchshim as ts

# Exporting to .pt2 or ONNX takes as long as thousands of other calls.
SUFFIXES = {".pt": 50, ".ts": 5, ".JIT": 5, ".pt2": 8, ".onnx": 5, ".pth": 5, ".pt.zip": 5, "": 5}
SOURCE_EDITS = [
    (b"nn.Linear(2, 2", b"nn.Linear(2, 3"),
    (b"self.layer", b"self.renamed"),
    (b"super().__init__()", b"super().__init__(); self.added = nn.Linear(1, 1)"),
]
AUTO = torch.export.Dim.AUTO


@functools.cache
def folders():
    """The files of each specimen's decompiled folder."""
    found = []
    for archive in specimens.archives():
        with tempfile.TemporaryDirectory() as parent:
            ts.decompile(ts.load(io.BytesIO(archive)), folder := Path(parent, "plain"))
            found.append(
                {name: (folder / name).read_bytes() for name in ("model.py", "weights.pt")}
            )
    return found


def write_folder(c):
    files = dict(c.choose(*folders()))
    if c.chance(0.3):
        files["model.py"] = files["model.py"].replace(*c.choose(*SOURCE_EDITS))
    if c.chance(0.15):
        files["weights.pt"] = c.choose(
            specimens.damaged(c, files["weights.pt"]), c.choose(*folders())["weights.pt"]
        )
    shutil.rmtree(folder := Path("edited"), ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@contextlib.contextmanager
def imported(folder):
    spec = importlib.util.spec_from_file_location("edited_model", folder / "model.py")
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile((folder / "model.py").read_text(), spec.origin, "exec"), vars(code))
        yield code
    finally:
        del sys.modules[spec.name]


def edit_model(c, model):
    c.pick(
        lambda: model(torch.ones(2)),
        lambda: model.train(c.chance(0.5)).requires_grad_(c.chance(0.5)),
        lambda: model.to(c.choose(torch.float64, torch.bfloat16, "meta")),
        lambda: setattr(model, c.choose("layer", "added"), torch.nn.Linear(2, c.choose(2, 3))),
        lambda: setattr(model, c.choose("gain", "history", "steps"), c.one(torch.ones(3), 2.0)),
    )


def save_whole_or_not_at_all(code, model, folder):
    before = (folder / "weights.pt").read_bytes()
    try:
        code.save(model)
    except Exception:
        assert (folder / "weights.pt").read_bytes() == before
        raise
    finally:
        assert sorted(os.listdir(folder)) == ["model.py", "weights.pt"]
    try:
        return code.load()
    except Exception as error:
        raise AssertionError("what was saved does not load") from error


def use_folder(c):
    # A damaged weights.pt raises whatever torch.load raises.
    with imported(folder := write_folder(c)) as code, c.allowing(OSError, pickle.UnpicklingError):
        options = c.some(device=["cpu", "cpu", "meta"]) | {"strict": c.one(True, False)}
        if (model := c.call(code.load, **options)) is None:
            return
        for _ in range(c.choose(0, 1, 2)):
            c.call(edit_model, c, model)
        if c.call(save_whole_or_not_at_all, code, model, folder) is not None:
            c.reached["a folder's load and save"] += 1


def old_archive(c):
    """Its path, and the arguments that it was called with."""
    path = c.choose(*specimens.OLD_ARCHIVES)
    calls = Path(f"{path}.calls")
    inputs = torch.load(calls)[0][1] if calls.exists() else torch.ones(2)
    if c.chance(0.4):
        content, path = specimens.damaged(c, path.read_bytes()), Path(path.name)
        path.write_bytes(content)
    return path, inputs


def revive(c):
    path, inputs = old_archive(c)
    with c.allowing(OSError):
        if c.chance(0.7):
            c.call(ts.load, path)
        elif c.call(ts.decompile, path, "old", example_inputs=inputs, overwrite=True) is not None:
            c.reached["decompiling an old archive"] += 1


def any_source(c):
    """Something to export, and inputs that it takes."""
    if c.chance(0.1):
        return old_archive(c)
    if c.chance(0.4):
        folder = write_folder(c)
        if c.chance(0.1):
            (folder / c.choose("model.py", "weights.pt")).unlink()
        return folder, torch.ones(2)
    if c.chance(0.5):
        new_module(c)
        return c.one(compiled(c), compiled(c), specimens.eager(c)), torch.ones(2)
    content = specimens.archive(c)
    Path("source.pt").write_bytes(specimens.damaged(c, content) if c.chance(0.2) else content)
    return c.one("source.pt"), torch.ones(2)


def odd_arguments(c, inputs, out):
    """`compile` is true only for a format that refuses it, since compiling takes a minute."""
    elsewhere = Path("missing", out), Path("edited", "weights.pt"), "source.pt", "."
    return c.choose(
        {"out": c.one(*elsewhere)},
        {"example_inputs": c.one(None, torch.ones(3, 2), (inputs, inputs), c.argument())},
        {"example_inputs": None, "example_kwargs": c.one({"x": inputs}, {"scale": 3})},
        {"method": c.one(*METHODS)},
        {"dynamic_shapes": c.one(({0: AUTO},), {"x": {0: AUTO}}, ({5: AUTO},))},
        {"compile": c.one(True) if out.suffix != ".pt2" else False},
    )


def export(c):
    source, inputs = any_source(c)
    (suffix,) = c.random.choices(list(SUFFIXES), SUFFIXES.values())
    (out := Path(f"exported{suffix}")).write_bytes(b"earlier")
    arguments = {"out": out, "example_inputs": inputs}
    arguments |= odd_arguments(c, inputs, out) if c.chance(0.5) else {}
    with c.allowing(OSError), c.without_foreign_errors():
        notes = c.call(ts.export, source, **arguments)
    is_written = notes is not None and arguments["out"] is out
    assert is_written == (out.read_bytes() != b"earlier")
    if is_written:
        c.reached[f"export to {suffix}"] += 1


def step(c):
    if c.chance(0.8):
        c.close_blocks()
    c.choose(use_folder, revive, export, export, export)(c)
