"""A folder holds the old model or the new one, whether a run is killed or has a rival."""

import errno
import itertools
import os
import py_compile
import shutil
import signal
import sys
import threading

import pytest
import torch
import zoo
from decompiling import imported

import torchshim as ts
from torchshim.migrate.decompile import folder_swap

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = {"model.py": "plain code", "weights.pt": "plain weights"}
OLD = {"model.py": "old code", "weights.pt": "old weights", "extra/a": "old", "extra/b": "old"}
NEW = {"model.py": "new code", "weights.pt": "new weights", "extra/a/b": "new"}
MINE = {"train.py": "mine", "data/rows.csv": "1,2"}
# Audit events. Looking up `renameat2` is the last one before each exchange.
CHANGES = {
    "os.mkdir",
    "os.rename",
    "os.link",
    "os.symlink",
    "os.remove",
    "os.rmdir",
    "ctypes.dlsym",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def visible(folder):
    """What a reader finds, through links too."""
    files = {}
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [child for child in children if not child.startswith(".")]
        for path in (folder / parent / name for name in names):
            if path.exists():
                files[str(path.relative_to(folder))] = path.read_text()
    return files


def assert_tidy(root):
    assert not [path for path in root.rglob("*") if path.is_symlink() or path.name[0] == "."]


def replace(out, files, overwrite=True):
    folder_swap.require_free(out, overwrite, None)
    with folder_swap.replacing_model(out, overwrite) as new:
        write(new, files)


def is_killed_at(step, work):
    """Does the work in a child, which is killed before its nth change to a folder."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def count(event, _):
            if event in CHANGES and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            signal.alarm(60)
            sys.addaudithook(count)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("old", "new"), [(OLD, NEW), (PLAIN, NEW), (OLD, PLAIN), ({}, NEW), (None, NEW)]
)
def test_a_kill_at_any_step_leaves_one_whole_model(tmp_path, old, new):
    out, mine, outcomes = tmp_path / "out", MINE if old else {}, set()
    for step in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if old is not None:
            out.mkdir()
            write(out, old | mine)
        if not is_killed_at(step, lambda: replace(out, new, overwrite=bool(old))):
            break
        left = visible(out)
        assert left in ((old or {}) | mine, new | mine), step
        outcomes.add(left == new | mine)
        if step % 2:
            replace(out, left := PLAIN)
        elif left:
            with pytest.raises(FileExistsError, match="--force"):
                replace(out, PLAIN, overwrite=False)
        else:
            replace(out, left := PLAIN, overwrite=False)
        assert visible(out) == left | mine, step
        assert_tidy(tmp_path)
    assert outcomes == {False, True} and visible(out) == new | mine
    assert_tidy(tmp_path)


def refusing(*_, **__):
    raise OSError(errno.ENOTSUP, "not supported")


@pytest.mark.parametrize("lack", ["symlink", "link", "flock", "exchange"])
def test_a_file_system_may_lack_links_and_locks(tmp_path, monkeypatch, lack):
    write(tmp_path, OLD | MINE)
    if lack == "exchange":
        monkeypatch.setattr(folder_swap, "_exchange", lambda *_: False)
    else:
        monkeypatch.setattr(folder_swap.fcntl if lack == "flock" else os, lack, refusing)
    replace(tmp_path, NEW)
    assert visible(tmp_path) == NEW | MINE
    assert_tidy(tmp_path)


def test_a_link_of_the_users_is_replaced_and_its_target_kept(tmp_path):
    write(tmp_path, {"store/weights": "stored", "store/files/a": "stored", "out/model.py": "old"})
    (tmp_path / "out/weights.pt").symlink_to("../store/weights")
    (tmp_path / "out/extra").symlink_to("../store/files")
    replace(tmp_path / "out", NEW)
    assert visible(tmp_path / "out") == NEW
    assert visible(tmp_path / "store") == {"weights": "stored", "files/a": "stored"}
    assert_tidy(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_runs_without_force_one_fails(tmp_path, exists):
    out = tmp_path if exists else tmp_path / "out"
    folder_swap.require_free(out, False, None)
    with folder_swap.replacing_model(out, False) as new:
        write(new, NEW)
        with pytest.raises(FileExistsError, match="another run"):
            ts.decompile(zoo.archive("script_function"), out)
    # This run passed its first check before the other one began.
    with pytest.raises(FileExistsError, match="--force"), folder_swap.replacing_model(out, False):
        pass
    assert visible(out) == NEW
    assert_tidy(tmp_path)


def test_forced_runs_take_turns(tmp_path):
    def keep_replacing(files):
        for _ in range(10):
            replace(tmp_path / "out", files)
        finished.append(files)

    finished = []
    runs = [threading.Thread(target=keep_replacing, args=(each,)) for each in (OLD, NEW, PLAIN)]
    for step in (threading.Thread.start, threading.Thread.join):
        for run in runs:
            step(run)
    assert len(finished) == 3 and visible(tmp_path / "out") in finished
    assert_tidy(tmp_path)


def test_a_failed_run_leaves_no_parent_folders(tmp_path):
    with pytest.raises(ts.TorchError):
        module = ts.trace(torch.nn.Linear(2, 2), torch.ones(2))
        ts.decompile(module, tmp_path / "a" / "b" / "out", example_inputs=torch.ones(3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_cache_elsewhere", [False, True])
def test_cached_bytecode_of_the_old_model_is_not_run(tmp_path, monkeypatch, is_cache_elsewhere):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path) if is_cache_elsewhere else None)
    out, x = tmp_path / "out", torch.ones(1)
    for function in (torch.sin, torch.cos, torch.tan):  # whose code has one length
        ts.decompile(ts.trace(lambda x: function(x), x), out, overwrite=True)  # noqa: B023
        assert imported(out).load()(x) == function(x)
        py_compile.compile(out / "model.py")
