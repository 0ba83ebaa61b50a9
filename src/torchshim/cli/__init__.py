"""The `torchshim` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from torchshim import __version__
from torchshim._common.out_of_memory import reporting_out_of_memory
from torchshim._common.text import one_line
from torchshim.cli import audit, ddp, decompile, export, inspect, record, setup
from torchshim.errors import BuildError, TorchShimError

__all__ = ["main"]

_BAD_INPUT = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {one_line(message)} (see --help)\n")


def _message(error: Exception) -> str:
    if isinstance(error, BuildError):
        return str(error)  # may quote the compiler, line by line
    if isinstance(error, OSError) and error.filename is not None:
        return one_line(f"{error.filename}: {error.strerror}")
    return one_line(str(error.args[0] if isinstance(error, KeyError) else error))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 2 for bad input."""
    parser = _Parser(prog="torchshim", description="Tools for TorchScript files and DDP runs.")
    parser.add_argument("--version", action="version", version=f"torchshim {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (setup, audit, inspect, decompile, export, record, ddp):
        module.add_commands(commands)
    options = parser.parse_args(argv)
    try:
        with reporting_out_of_memory("running the command"):
            status: int | None = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The program that reads our output, such as `head`, has closed the pipe. Python must not
        # flush to it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (TorchShimError, OSError, ValueError, KeyError) as error:
        print(f"torchshim: {_message(error)}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status or 0
