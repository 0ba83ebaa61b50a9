"""Hostile names, files that must not be lost, and the command."""

import ast
import errno
import io
import resource
import signal
import zipfile

import pytest
import torch
import zoo
from decompiling import assert_same_calls, decompiled, imported, source_of
from support import archive_of, run_cli, stock
from torch import nn
from warm import warm_python

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 8).reshape(2, 4)
HOSTILE = "'''\"\"\"\n{x}\\ \r\x1b[2J\u2028 __import__('os').abort() # é"


def edited(archive, **replacements):
    """The archive with words replaced in its code and, at the same length, in its pickle."""
    result = io.BytesIO()
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            for word, replacement in (
                replacements.items() if name.endswith((".py", "data.pkl")) else ()
            ):
                content = content.replace(word.encode(), replacement.encode())
            new.writestr(name, content)
    return result


class Names(nn.Module):
    def __init__(self):
        super().__init__()
        self.aaaaaa, self.text = nn.Linear(4, 4), HOSTILE
        self.layers = nn.ModuleDict({"a b": nn.ReLU(), "it's": nn.Tanh()})
        self.register_buffer("two words", torch.ones(4))

    def forward(self, ppppp, qq, rrr: list[int], ssssss: int = 2):
        vvvvv = torch.cat([self.aaaaaa(ppppp), torch.relu(qq)]) * len(rrr)
        for layer in self.layers.values():
            vvvvv = layer(vvvvv) + vvvvv
        if ssssss < 0:
            raise ValueError("'''\"\"\"\n{x}\\ __import__('os').abort()")
        return self.mmmmm(vvvvv), self.text

    def mmmmm(self, x):
        return x.to(torch.float64)


@pytest.mark.parametrize(
    "names",
    [
        dict(aaaaaa="lambda", mmmmm="yield", vvvvv="async", Names="await"),
        dict(ppppp="super", qq="nn", rrr="len", vvvvv="range", Names="torch"),
        dict(aaaaaa="__mine", mmmmm="__own", qq="F", Names="build"),
    ],
)
def test_names_and_strings_stay_data(names):
    archive = edited(archive_of(stock("script")(Names())), **names)
    assert_same_calls(archive, [("forward", (X, X, [1, 2]))])
    with pytest.raises(ValueError, match="__import__"):
        decompiled(archive)(X, X, [], -1)
    assert "abort" not in {
        getattr(node, "attr", "") for node in ast.walk(ast.parse(source_of(archive)))
    }


def test_a_parameter_may_shadow_an_import():
    module = ts.trace(lambda x, F: (x + F).relu(), (X, X))
    torch.testing.assert_close(module.to_python()(x=X, F=-2 * X), module(X, -2 * X))


def test_extra_files_cannot_leave_the_folder(tmp_path):
    module = ts.load(zoo.archive("script_function"))
    names = ["../../escaped", "/absolute", "a", "a/b", "sub/ok.txt", "..", "x" * 300, "../model.py"]
    module.extra_files = {name: f"#{number}" for number, name in enumerate(names)}
    notes = ts.decompile(module, out := tmp_path / "deep" / "out")
    files = {path for path in tmp_path.rglob("*") if path.is_file()}
    extras = files - {out / "model.py", out / "weights.pt"}
    assert all(path.is_relative_to(out / "extra") for path in extras)
    assert sorted(path.read_text() for path in extras) == sorted(module.extra_files.values())
    assert (out / "extra/sub/ok.txt").exists() and len(notes) == 6


def listing(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def test_nothing_is_overwritten_unasked_and_other_files_never(tmp_path):
    ts.decompile(zoo.archive("tied_extra_files"), out := tmp_path / "out")
    (out / "train.py").write_text("mine")
    before = listing(tmp_path)
    with pytest.raises(FileExistsError, match="--force"):
        ts.decompile(zoo.archive("script_function"), out)
    with pytest.raises(NotADirectoryError):
        ts.decompile(zoo.archive("script_function"), out / "train.py", overwrite=True)
    with pytest.raises(ValueError, match="would replace the archive"):
        ts.decompile(out / "weights.pt", out, overwrite=True)
    assert listing(tmp_path) == before
    ts.decompile(zoo.archive("script_function"), out, overwrite=True)
    assert sorted(listing(tmp_path)) == ["out", "out/model.py", "out/train.py", "out/weights.pt"]
    torch.testing.assert_close(imported(out).load()(X), zoo.swish(X))


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failure_while_writing_changes_nothing(tmp_path, monkeypatch, exists, failure):
    if exists:
        ts.decompile(zoo.archive("tied_extra_files"), tmp_path / "out")
    before = listing(tmp_path)

    def fail(*_):
        raise failure(errno.ENOSPC, "full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(failure):
        ts.decompile(zoo.archive("script_function"), tmp_path / "out", overwrite=True)
    assert listing(tmp_path) == before


@pytest.mark.isolated
def test_a_full_disk_is_an_error_and_no_crash(tmp_path):
    module = ts.trace(nn.Linear(512, 512), torch.ones(512))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    with pytest.raises(OSError, match="File too large.*out"):
        ts.decompile(module, tmp_path / "out")
    assert listing(tmp_path) == {}


def test_a_wrong_translation_is_caught_by_the_example(tmp_path, monkeypatch):
    from torchshim.migrate.decompile import folder_writer

    formatted = folder_writer.formatted
    monkeypatch.setattr(folder_writer, "formatted", lambda code: formatted(code).replace("+=", "="))
    with pytest.raises(ts.TorchError, match=r"is wrong for float32\[2, 4\]"):
        ts.decompile(zoo.archive("state_buffer"), tmp_path / "out", example_inputs=X)
    assert listing(tmp_path) == {}


def test_checking_leaves_the_state_as_it_was_saved(tmp_path):
    module = ts.load(zoo.archive("state_buffer"))
    ts.decompile(module, tmp_path / "out", example_kwargs={"x": X})
    assert not imported(tmp_path / "out").load().total.any() and not module["total"].torch().any()


def test_what_has_no_translation_is_refused_with_its_line(tmp_path):
    generator = torch.Generator()
    module = ts.trace(lambda x: torch.bernoulli(x.abs(), generator=generator), X)
    with pytest.raises(ValueError, match=r"test_safety\.py:\d+.*holds a torch\.Generator"):
        ts.decompile(module, tmp_path / "out")
    with pytest.raises(TypeError, match="TorchScript module"):
        ts.decompile(nn.ReLU(), tmp_path / "out")


def test_branches_past_the_limit_are_refused(tmp_path):
    cases = "".join(f"    if k == {n}:\n        return {n}\n" for n in range(160))
    function = torch.jit.CompilationUnit(f"def f(k: int):\n{cases}    return -1\n").f
    with pytest.raises(ValueError, match="nested over 150 deep"):
        ts.decompile(function, tmp_path / "out")


CUSTOM_OPERATOR = """
import torch

torch.library.define("shapes::twice", "(Tensor x) -> Tensor")
torch.library.impl("shapes::twice", "CompositeImplicitAutograd", lambda x: 2 * x)
"""


def test_the_command_names_a_missing_operator_and_imports_its_package(tmp_path):
    (tmp_path / "shapes.py").write_text(CUSTOM_OPERATOR)
    archive = edited(zoo.archive("script_function"), **{"torch.sigmoid": "ops.shapes.twice"})
    (tmp_path / "m.pt").write_bytes(archive.getvalue())
    failed = run_cli("decompile", "m.pt", "out", cwd=tmp_path, status=2).stderr
    assert "shapes::twice" in failed and "--import shapes" in failed and failed.count("\n") == 1
    place = dict(python=warm_python(), cwd=tmp_path)
    done = run_cli("decompile", "m.pt", "out", "--import", "shapes", "--input", "2x4", **place)
    assert "matches the original for float32[2, 4]" in done.stdout
    source = (tmp_path / "out" / "model.py").read_text()
    assert "import shapes" in source and "torch.ops.shapes.twice(" in source
    assert (
        "--force"
        in run_cli("decompile", "m.pt", "out", "--import=shapes", **place, status=2).stderr
    )


def test_a_methods_source_is_torchs_own(tmp_path):
    (tmp_path / "m.pt").write_bytes(zoo.archive("several_methods").getvalue())
    expected = stock("load")(zoo.archive("several_methods")).encode.code
    assert ts.load(tmp_path / "m.pt").method("encode").source == expected
    assert (
        run_cli("inspect", tmp_path / "m.pt", "--source", "--method", "encode").stdout == expected
    )


def test_nothing_is_decompiled_inside_a_trace(tmp_path):
    x = torch.ones(1, 2)
    module = ts.trace(nn.Sequential(nn.Linear(2, 2)), x)
    attempts = (
        module.to_python,
        lambda: ts.decompile(module, tmp_path),
        lambda: module.export(x),
    )
    with ts.TracingSession() as session:
        for attempt in attempts:
            with pytest.raises(ts.TraceError, match="inside a trace"):
                attempt()
        session.output(session.input(x).neg())
    assert [node.kind for node in session.graph.nodes] == ["aten::neg"]
