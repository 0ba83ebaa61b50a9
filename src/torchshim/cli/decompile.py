"""`torchshim decompile`."""

from __future__ import annotations

import argparse
import os
import pathlib
import warnings
from typing import Any

from torchshim._text import printable
from torchshim.cli import examples
from torchshim.errors import TorchError
from torchshim.jit.module import load
from torchshim.migrate.decompile.entry import imported_packages
from torchshim.migrate.decompile.folders import require_free


def _decompile(options: argparse.Namespace) -> None:
    require_free(out := pathlib.Path(options.out), options.force, options.model)
    warnings.simplefilter("ignore")
    from torchshim.migrate.decompile.publishing import publish

    examples.import_packages(options)
    packages = imported_packages(options.imports)
    module = load(options.model, options.device)
    example = examples.example_of(options, module)
    try:
        notes = publish(module, out, example, packages, overwrite=options.force, is_disposable=True)
    except (TorchError, TypeError) as error:
        # The module is closed once it has accepted the example.
        called = None if example is None or module.closed else "forward"
        raise examples.failure(options, error, module, called) from None
    written = os.path.join(options.out, "model.py")
    if example is None:
        print(
            printable(f"wrote {written}, which was not run: --input compares it with the original")
        )
    else:
        print(printable(f"wrote {written}, which matches the original for {example.describe()}"))
    for note in notes:
        print(printable(f"note: {note}"))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("decompile", help="turn a TorchScript archive into plain PyTorch")
    examples.add_model_options(parser)
    parser.add_argument("out", metavar="OUT", help="the folder for model.py and weights.pt")
    examples.add_example_options(parser)
    parser.add_argument("--force", action="store_true", help="replace the model that is in OUT")
    parser.set_defaults(run=_decompile)
