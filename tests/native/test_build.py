"""The cache and its lock. A stand-in compiler that copies the real library keeps these quick."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TIMEOUT, run, run_cli, run_python, wait_until

from torchshim._native.library import ensure_built

USE = "import torchshim; assert torchshim.TracingState().strict"


@pytest.fixture
def env(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f"""#!/bin/sh
echo "$1" >> {tmp_path}/calls
sleep "${{DELAY:-0}}"
while [ "$1" != -o ]; do shift; done
cp "{ensure_built()}" "$2"
""")
    compiler.chmod(0o755)
    return {"CXX": str(compiler), "TORCHSHIM_CACHE_DIR": str(tmp_path / "cache")}


def links(tmp_path):
    calls = tmp_path / "calls"
    return calls.read_text().split().count("-shared") if calls.exists() else 0


def start(env, **more):
    command = [sys.executable, "-c", USE]
    return subprocess.Popen(command, env={**os.environ, **env, **more}, start_new_session=True)


def other_torch(tmp_path, version):
    """The installed torch under another version number."""
    real, fake = Path(torch.__file__).parent, tmp_path / "site" / "torch"
    fake.mkdir(parents=True)
    for name in ("lib", "include"):
        (fake / name).symlink_to(real / name)
    (fake / "__init__.py").touch()
    (fake / "version.py").write_text(f"__version__ = '{version}'\ngit_version = 'abc'\n")
    return {"PYTHONPATH": fake.parent}


def test_eight_cold_processes_compile_once(env, tmp_path):
    processes = [start(env, DELAY="1") for _ in range(8)]
    assert [process.wait(TIMEOUT) for process in processes] == [0] * 8
    assert links(tmp_path) == 1


def test_a_killed_build_blocks_nobody(env, tmp_path):
    builder = start(env, DELAY="600")
    wait_until((tmp_path / "calls").exists)
    builder.kill()  # its compilers live on, and must not hold the lock
    builder.wait()
    try:
        assert "compiling the shim" in run_python(USE, env=env).stderr
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
    assert not list((tmp_path / "cache").glob("*/work-*"))


def test_a_finished_cache_needs_no_compiler_and_no_writes(env, tmp_path):
    assert "not built" in run_cli("info", env=env).stdout
    library = Path(run_cli("build", env=env).stdout.strip())
    moved = tmp_path / "moved" / library.parent.name
    moved.mkdir(parents=True)
    shutil.copy(library, moved)
    moved.chmod(0o555)
    elsewhere = {"CXX": "no-such-compiler", "TORCHSHIM_CACHE_DIR": moved.parent}
    assert run_python(USE, env=elsewhere).stderr == ""
    assert [path.name for path in moved.iterdir()] == [library.name]
    info = run_cli("info", env=elsewhere).stdout
    assert str(moved / library.name) in info and torch.__version__ in info and "none found" in info


def test_another_torch_or_a_damaged_library_rebuilds(env, tmp_path):
    library = Path(run_cli("build", env=env).stdout.strip())
    run_cli("build", env=env)
    assert links(tmp_path) == 1
    other = run_cli("build", env={**env, **other_torch(tmp_path, "2.12.7")}).stdout.strip()
    assert links(tmp_path) == 2 and "2.12.7" in other
    for content in (library.read_bytes()[:50_000], Path(other).read_bytes()):
        library.write_bytes(content)
        assert "compiling" in run_python(USE, env=env).stderr


def test_a_missing_compiler_says_what_to_install(env):
    result = run_python(USE, env={**env, "CXX": "", "PATH": ""}, status=1)
    assert "BuildError: no C++ compiler found: install g++" in result.stderr


@pytest.mark.parametrize(
    "prepare, message",
    [
        ("sys.modules['torch'] = None", "torch is not installed: run `pip install torch`"),
        ("sys.platform = 'darwin'", "torchshim runs only on Linux"),
    ],
)
def test_an_unfit_environment_is_a_build_error(env, prepare, message):
    result = run_python(f"import sys, torchshim; {prepare}; {USE}", env=env, status=1)
    assert f"BuildError: {message}" in result.stderr


def test_an_old_torch_is_refused_and_a_new_one_is_tried(env, tmp_path):
    old = run_cli("build", env={**env, **other_torch(tmp_path / "old", "2.4.0")}, status=2)
    assert "too old" in old.stderr
    failing = {**env, "CXX": "sh -c 'echo error: no such member; exit 1'"}
    new = run_cli("build", env={**failing, **other_torch(tmp_path / "new", "3.1.0")}, status=2)
    assert "newer than" in new.stderr and "error: no such member" in new.stderr


def test_an_unusable_cache_folder_is_named(env, tmp_path):
    (tmp_path / "file").touch()
    result = run_cli("build", env={**env, "TORCHSHIM_CACHE_DIR": tmp_path / "file"}, status=2)
    assert "Set TORCHSHIM_CACHE_DIR to a writable folder" in result.stderr


def test_only_the_c_api_is_exported():
    symbols = run(
        "nm", "-D", "--defined-only", "--format=just-symbols", ensure_built()
    ).stdout.split()
    assert symbols and all(symbol.startswith("ts_") for symbol in symbols)
