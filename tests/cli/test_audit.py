"""Walking folders, the report, and the exit status."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from model_files import torchscript, written
from support import run_cli, run_python

import torchshim

KEYS = [
    "path",
    "format",
    "methods",
    "training",
    "custom_operators",
    "devices",
    "quantized",
    "advice",
    "uses",
]


@pytest.fixture
def estate(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "1a2b").write_bytes(torchscript(torch.nn.ReLU()))
    (tmp_path / "weights.pt").write_bytes(written(torch.save, {}))
    return tmp_path


def by_name(folder, *paths):
    entries = torchshim.audit(*(paths or [folder]))
    named = {str(Path(entry.path).relative_to(folder)): entry for entry in entries}
    assert len(named) == len(entries)
    return named


def test_links_pipes_and_git_folders_are_each_reported(estate):
    links = {"a.pt": "blobs/1a2b", "again": "blobs", "blobs/up": "../..", "x": "x", "lost": "no"}
    for name, target in links.items():
        (estate / name).symlink_to(target)
    os.mkfifo(estate / "pipe")
    (estate / ".git").mkdir()
    (estate / ".git" / "empty").touch()
    found = by_name(estate)
    assert {name: entry.format for name, entry in found.items()} == {
        **dict.fromkeys(["a.pt", "blobs/1a2b"], "torchscript"),
        "weights.pt": "checkpoint",
        **dict.fromkeys(["x", "lost"], "damaged"),
        **dict.fromkeys(["again", "blobs/up", "pipe", ".git"], "other"),
    }
    assert [name for name, entry in found.items() if not entry.advice] == ["weights.pt"]
    named = by_name(estate, estate / ".git", estate / "pipe", estate / "absent")
    assert list(named) == [".git/empty", "pipe", "absent"]
    assert all(entry.fails_check for entry in named.values())


def test_a_link_to_a_folder_elsewhere_is_followed(estate):
    (estate / "project").mkdir()
    (estate / "project" / "models").symlink_to(estate / "blobs")
    assert list(by_name(estate, estate / "project")) == ["project/models/1a2b"]


def test_overlapping_paths_give_each_file_once(estate):
    found = by_name(estate, estate / "blobs", estate, estate / "weights.pt", f"{estate}/")
    assert list(found) == ["blobs/1a2b", "weights.pt"]


@pytest.mark.parametrize(("function", "name"), [("listdir", "blobs"), ("open", "weights.pt")])
def test_what_cannot_be_read_fails_the_check(estate, monkeypatch, function, name):
    original = getattr(os, function)

    def refusing(path, *args):  # root may read anything, whatever its mode
        if path == str(estate / name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(path, *args)

    monkeypatch.setattr(os, function, refusing)
    found = by_name(estate)
    assert len(found) == 2 and found[name].fails_check and "Permission denied" in found[name].advice


@pytest.mark.parametrize(
    "marker", ["env/pyvenv.cfg", "env/conda-meta/history", ".ipynb_checkpoints/a"]
)
def test_environments_and_backups_are_skipped_unless_they_are_named(tmp_path, marker):
    folder = tmp_path / marker.partition("/")[0]
    for path in (tmp_path / marker, folder / "lib" / "old.py"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("from torch.jit import load")
    [entry] = torchshim.audit(tmp_path)
    assert entry.path == str(folder) and "skipped" in entry.advice and not entry.fails_check
    for paths in ([folder], [folder / "lib"], [tmp_path, folder]):
        entries = torchshim.audit(*paths)
        assert [Path(entry.path).name for entry in entries if entry.advice] == ["old.py"]


def test_the_report_names_each_use(tmp_path):
    (tmp_path / "a.py").write_text("import torch\ntorch.jit.load('\\d')")
    cell = {"cell_type": "code", "source": "from torch.jit import trace"}
    (tmp_path / "b.ipynb").write_text(json.dumps({"cells": [cell]}))
    (tmp_path / "c.py").write_text("#" * 5_000_000)
    result = run_cli("audit", tmp_path, "--check", status=1)
    assert f"  {tmp_path}/a.py:2: torch.jit.load\n" in result.stdout and not result.stderr
    assert f"  {tmp_path}/b.ipynb:cell 1:1: torch.jit.trace\n" in result.stdout
    assert "not checked for syntax errors" in result.stdout
    files = json.loads(run_cli("audit", tmp_path, "--json").stdout)["files"]
    assert [file.get("only_searched") for file in files] == [None, None, True]


def test_json_and_exit_status(estate):
    files = json.loads(run_cli("audit", estate, "--json").stdout)["files"]
    assert files == [{key: getattr(e, key) for key in KEYS} for e in torchshim.audit(estate)]
    run_cli("audit", estate, "--check", status=1)
    run_cli("audit", estate / "weights.pt", "--check")
    result = run_cli("audit", estate / "absent", estate, status=2)
    assert "1a2b: torchscript" in result.stdout and result.stderr.count("\n") == 1
    with pytest.raises(TypeError):
        torchshim.audit([estate])


def test_the_report_keeps_names_as_text_and_shortens_the_rest(estate):
    for name in ["\x1b[2J\n.pt", os.fsdecode(b"caf\xe9.pt"), *(f"{n}.txt" for n in range(30))]:
        (estate / name).write_text("no model")
    lines = run_cli("audit", estate).stdout.splitlines()
    assert lines[:3] == [
        f"{estate}/blobs/1a2b: torchscript",
        "  methods: forward",
        "  training: True",
    ]
    assert f"{estate}/\\x1b[2J\\n.pt: other" in lines and f"{estate}/caf\\udce9.pt: other" in lines
    assert lines[-3].startswith("and 12 more")
    assert lines[-1] == (
        "34 files: 32 other, 1 torchscript, 1 checkpoint; 1 with advice, 1 failing --check"
    )


def test_it_needs_neither_torch_nor_the_shim(estate):
    code = """
        import sys
        from torchshim.cli import main
        main(["audit", sys.argv[1]])
        assert "torch" not in sys.modules and "libtorch" not in open("/proc/self/maps").read()
    """
    cache = estate / "cache"
    (estate / "serve.py").write_text("import torch\ntorch.jit.load")
    assert "torchscript" in run_python(code, estate, env={"TORCHSHIM_CACHE_DIR": cache}).stdout
    assert not cache.exists()
