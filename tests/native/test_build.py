"""The cache and its lock. A stand-in compiler that copies the real library keeps these quick."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from stand_ins import USE, copying_compiler, links, other_torch, rebuild
from support import TIMEOUT, run_cli, run_python, wait_until


@pytest.fixture
def env(tmp_path):
    return copying_compiler(tmp_path)


def start(env, **more):
    command = [sys.executable, "-c", USE]
    return subprocess.Popen(command, env={**os.environ, **env, **more}, start_new_session=True)


def with_torch(env, site, version):
    return {**env, "PYTHONPATH": other_torch(site, version).parent}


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
    other = run_cli("build", env=with_torch(env, tmp_path / "site", "2.12.7")).stdout.strip()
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
    old = run_cli("build", env=with_torch(env, tmp_path / "old", "2.4.0"), status=2)
    assert "too old" in old.stderr
    failing = {**env, "CXX": "sh -c 'echo error: no such member; exit 1'"}
    new = run_cli("build", env=with_torch(failing, tmp_path / "new", "3.1.0"), status=2)
    assert "newer than" in new.stderr and "error: no such member" in new.stderr


def test_an_unusable_cache_folder_is_named(env, tmp_path):
    (tmp_path / "file").touch()
    result = run_cli("build", env={**env, "TORCHSHIM_CACHE_DIR": tmp_path / "file"}, status=2)
    assert "Set TORCHSHIM_CACHE_DIR to a writable folder" in result.stderr


def test_the_key_follows_the_build_of_torch_and_not_its_path(env, tmp_path):
    library = run_cli("build", env=env).stdout
    moved = with_torch(env, tmp_path / "site", torch.__version__)
    assert run_cli("build", env=moved).stdout == library
    rebuild(tmp_path / "site" / "torch")
    assert run_cli("build", env=moved).stdout != library and links(tmp_path) == 2


def test_a_cache_from_a_newer_system_says_what_to_mend(env):
    library = Path(run_cli("build", env=env).stdout.strip())
    library.write_bytes(library.read_bytes().replace(b"GLIBCXX_3.4.21\0", b"GLIBCXX_3.4.99\0"))
    message = run_python(USE, env=env, status=1).stderr
    assert re.search(r"it needs GLIBCXX_3.4.99, and /\S+/libstdc\+\+\S+ is too old", message)
    assert "Update that library" in message and f"delete {library}" in message
