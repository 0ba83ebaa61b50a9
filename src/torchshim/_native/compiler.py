"""Compiles the shim into the cache, once however many processes ask."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from filelock import FileLock, Timeout

from torchshim._native import cache
from torchshim._native.torch_install import LINKED_LIBRARIES, TorchInstall
from torchshim.errors import BuildError

_PROGRESS_SECONDS = 10
_SHOWN_OUTPUT_LINES = 30


def find_compiler() -> list[str] | None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if program := shutil.which(command[0]):
            return [program, *command[1:]]
    return None


def _report(message: str) -> None:
    print(f"torchshim: {message}", file=sys.stderr, flush=True)


def _failure(command: list[str], output: str, torch: TorchInstall, log: Path) -> BuildError:
    log.write_text(f"{shlex.join(command)}\n{output}", encoding="utf-8")
    needs = "It needs a C++20 compiler, such as g++ 11 or clang 16, and 3 GB of memory."
    lines = output.splitlines()
    first_error = next((i for i, line in enumerate(lines) if "error" in line), 0)
    shown = "\n".join(lines[first_error : first_error + _SHOWN_OUTPUT_LINES])
    return BuildError(
        f"compiling the shim for torch {torch.version} failed. {torch.advice_if_too_new or needs} "
        f"The whole output is in {log}.\n{shown}"
    )


def _wait(process: subprocess.Popen[bytes], started: float) -> int:
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(_PROGRESS_SECONDS)
        _report(f"still compiling after {time.monotonic() - started:.0f} s")


def _run_together(
    commands: list[list[str]], torch: TorchInstall, log: Path, started: float
) -> None:
    """Runs the commands in parallel, without threads, which an exit handler cannot start."""
    with contextlib.ExitStack() as stack:
        running = []
        for command in commands:
            output = stack.enter_context(
                tempfile.TemporaryFile("w+", errors="replace", dir=log.parent)
            )
            process = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
            running.append((command, process, output))
        for command, process, output in running:
            if _wait(process, started) != 0:
                output.seek(0)
                raise _failure(command, output.read(), torch, log)


def _compile_command(unit: cache.Unit, torch: TorchInstall, output: Path) -> list[str]:
    *included, last = unit.sources
    return [
        *cache.common_flags(torch),
        *unit.flags,
        *cache.extra_flags(),
        *cache.include_flags(torch),
        *(word for source in included for word in ("-include", str(source))),
        *("-c", str(last), "-o", str(output)),
    ]


def _link_command(objects: list[Path], torch: TorchInstall, output: Path) -> list[str]:
    """What libtorch itself links, such as its OpenMP runtime, is left to the dynamic loader."""
    return [
        *("-shared", *cache.extra_flags(), *map(str, objects), "-o", str(output)),
        *(f"-L{torch.root / 'lib'}", *(f"-l{name}" for name in LINKED_LIBRARIES)),
        f"-Wl,--version-script={cache.SOURCE_ROOT / 'exports.map'}",
        # libtorch keeps pointers to our hooks, so the library must never be unloaded.
        "-Wl,-z,nodelete",
    ]


def _compile(compiler: list[str], torch: TorchInstall, key: str) -> None:
    library = cache.library_path(key)
    for abandoned in library.parent.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    _report(f"compiling the shim for torch {torch.version}; this happens once, in about 30 s")
    started = time.monotonic()
    log = library.with_name("build.log")
    with tempfile.TemporaryDirectory(prefix="work-", dir=library.parent) as folder:
        objects = [Path(folder, f"{unit.name}.o") for unit in cache.UNITS]
        commands = [
            compiler + _compile_command(unit, torch, output)
            for unit, output in zip(cache.UNITS, objects, strict=True)
        ]
        cores = len(os.sched_getaffinity(0))
        for first in range(0, len(commands), cores):
            _run_together(commands[first : first + cores], torch, log, started)
        linked = Path(folder, library.name)
        _run_together([compiler + _link_command(objects, torch, linked)], torch, log, started)
        cache.seal(linked, key)
        linked.replace(library)
    _report(f"built {library} in {time.monotonic() - started:.0f} s")


def build(torch: TorchInstall, key: str, why_not_prebuilt: str) -> None:
    """Makes sure that the cache holds the library. Raises BuildError, which says what to do."""
    compiler = find_compiler()
    if compiler is None:
        wanted = f" (CXX is {os.environ['CXX']!r})" if os.environ.get("CXX") else ""
        raise BuildError(
            f"no C++ compiler found{wanted}: install g++ (`apt install g++`, `dnf install "
            "gcc-c++`, `conda install cxx-compiler`), or a wheel with a prebuilt shim for your "
            "torch, or point TORCHSHIM_CACHE_DIR to a cache made by `torchshim build`. "
            f"{why_not_prebuilt}".strip()
        )
    if why_not_prebuilt:
        _report(why_not_prebuilt)
    folder = cache.library_path(key).parent
    # The kernel drops this lock when its process dies, so a killed build blocks nobody.
    lock = FileLock(folder / "build.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _report("waiting for another process to build the shim")
            lock.acquire()
        try:
            if not cache.is_whole(cache.library_path(key), key):
                _compile(compiler, torch, key)
        finally:
            lock.release()
    except OSError as error:
        raise BuildError(
            f"cannot build in {folder}: {error}. Set TORCHSHIM_CACHE_DIR to a writable folder."
        ) from None
