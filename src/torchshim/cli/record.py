"""`torchshim record`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

from torchshim._common.argument_checks import integer
from torchshim.ddp.recording.recorder import HANG_AFTER_SECONDS, MAX_EVERY, checked_seconds
from torchshim.ddp.recording.startup import _torchshim_startup as startup

Main = Callable[[types.ModuleType], types.CodeType]
"""A function that sets the attributes of `__main__`, and returns the code to run in it."""


def _script(command: list[str]) -> Main:
    with open(command[0], "rb") as file:
        path, source = os.path.abspath(file.name), file.read()
    if b"\0" in source:
        raise ValueError(f"{command[0]} is not a Python script")
    sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(path))

    def prepare(main: types.ModuleType) -> types.CodeType:
        main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
        return compile(source, path, "exec", dont_inherit=True)

    return prepare


def _module(command: list[str]) -> Main:
    sys.argv, sys.path[0] = ["-m", *command[1:]], os.getcwd()
    try:
        spec: Any = importlib.util.find_spec(command[0])
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{command[0]}.__main__")
    except ImportError as error:
        raise ValueError(f"cannot run the module {command[0]}: {error}") from None
    if spec is None or not spec.has_location:
        raise ValueError(f"there is no module named {command[0]} that can be run")

    def prepare(main: types.ModuleType) -> types.CodeType:
        vars(main).update(vars(importlib.util.module_from_spec(spec)), __name__="__main__")
        sys.argv[0] = spec.origin
        code: types.CodeType = spec.loader.get_code(spec.name)
        return code

    return prepare


def _run_as_main(prepare: Main) -> int:
    """Unlike runpy, keeps the script installed as `__main__`, for its threads and exit handlers."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        exec(prepare(main), vars(main))
    except Exception as error:
        # The script failed. Show that as Python would, and not as bad input to this command.
        startup.finish(error)
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is not vars(main):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    except BaseException as error:
        startup.finish(error)
        raise
    # Calls the patched sys.exit, so the recorder sees the status; a plain return would not.
    sys.exit(0)


def _become(command: list[str]) -> NoReturn:
    """Replaces this process with the program, so that its status and signals need no forwarding."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None


def _is_program(name: str, after_dashes: bool) -> bool:
    if os.path.isfile(name) and (name.endswith(".py") or not after_dashes):
        return False
    if shutil.which(name) is None and after_dashes and not os.path.exists(name):
        raise ValueError(f"{name} is neither a file nor a program on PATH")
    return shutil.which(name) is not None


def _record_in_children(options: argparse.Namespace) -> None:
    every = "" if options.every is None else integer("--every", options.every, 1, MAX_EVERY)
    hang_after = checked_seconds("--hang-after", options.hang_after)
    if startup.is_installed():
        raise ValueError("this process is already being recorded: use `torchshim record` once")
    launch, folder = os.urandom(3).hex(), os.path.abspath(options.out)
    os.environ[startup.SETTINGS] = f"{os.getpid()}:{launch}:{every}:{hang_after}:{folder}"
    search_path = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


def _record(options: argparse.Namespace) -> int:
    is_module, after_dashes = options.module is not None, options.command[:1] == ["--"]
    command = [*(options.module or []), *options.command[after_dashes and not is_module :]]
    if not command:
        raise ValueError("record needs a SCRIPT, -m MODULE or -- PROGRAM to run")
    _record_in_children(options)
    if not is_module and _is_program(command[0], after_dashes):
        os.makedirs(options.out, exist_ok=True)
        _become(command)
    prepare = _module(command) if is_module else _script(command)
    os.makedirs(options.out, exist_ok=True)
    startup.install()
    return _run_as_main(prepare)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "record",
        help="run a training job and record where its time goes",
        usage="%(prog)s --out DIR [--every N] [--hang-after SECONDS] "
        "(SCRIPT | -m MODULE | -- PROGRAM) [ARGS]",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for rank<N>.jsonl")
    parser.add_argument(
        "--every",
        type=int,
        metavar="N",
        help="save DDP's maps at every Nth step (default: 1 on a CPU, 100 on a GPU); "
        "every step is timed regardless",
    )
    parser.add_argument(
        "--hang-after",
        type=float,
        default=HANG_AFTER_SECONDS,
        metavar="SECONDS",
        help="save all stacks after this long without progress (default: %(default)g)",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT | -- PROGRAM",
        help="a Python script, or a launcher such as torchrun, and its arguments",
    )
    parser.set_defaults(run=_record)
