"""`torchshim record`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from typing import Any

from torchshim._checks import integer
from torchshim.ddp.recording.recorder import MAX_EVERY, Recorder


def _record_every_model(stack: contextlib.ExitStack, folder: str, every: int) -> list[Recorder]:
    from torch.nn.parallel import DistributedDataParallel

    construct = DistributedDataParallel.__init__
    recorders: list[Recorder] = []

    @functools.wraps(construct)
    def construct_and_record(model: Any, *args: Any, **kwargs: Any) -> None:
        construct(model, *args, **kwargs)
        if model.logger is not None:  # it has none if it has nothing to reduce
            recorders.append(stack.enter_context(Recorder(model, folder, every)))

    DistributedDataParallel.__init__ = construct_and_record  # type: ignore[method-assign,assignment]
    return recorders


def _run_as_main(source: bytes, path: str) -> None:
    """Unlike runpy, leaves the script as `__main__`, where its threads and exit handlers look."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__, main.__loader__ = path, SourceFileLoader("__main__", path)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _record(options: argparse.Namespace) -> int:
    every, folder = integer("--every", options.every, 1, MAX_EVERY), os.path.abspath(options.out)
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ValueError("record needs a SCRIPT to run")
    with open(command[0], "rb") as file:
        script, source = os.path.abspath(file.name), file.read()
    if b"\0" in source:
        raise ValueError(f"{command[0]} is not a Python script")
    os.makedirs(folder, exist_ok=True)
    sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(script))
    try:
        with contextlib.ExitStack() as stack:
            recorders = _record_every_model(stack, folder, every)
            _run_as_main(source, script)
    except Exception as error:
        # The script's failure, to be shown as Python would and not as bad input to this command.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    if not recorders:
        print(f"torchshim: {command[0]} built no DDP model in this process", file=sys.stderr)
    return 0


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("record", help="run a training script and record its DDP models")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder for rank<N>.jsonl")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="record every Nth step")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    parser.set_defaults(run=_record)
