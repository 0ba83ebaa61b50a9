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
from torchshim.migrate.decompile.entry import decompile


def _decompile(options: argparse.Namespace) -> None:
    from torchshim.migrate.decompile.publishing import require_free

    require_free(pathlib.Path(options.out), options.force, options.model)
    warnings.simplefilter("ignore")
    examples.import_packages(options)
    module = load(options.model, options.device)
    example = examples.example_of(options, module)
    try:
        notes = decompile(
            module,
            options.out,
            example_inputs=None if example is None else example.args,
            overwrite=options.force,
            imports=options.imports,
        )
    except (TorchError, TypeError) as error:
        called = None if example is None else "forward"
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
