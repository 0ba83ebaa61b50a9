"""`torchshim decompile`."""

from __future__ import annotations

import argparse
import os
import pathlib
import warnings
from typing import Any

from torchshim._common.text import printable
from torchshim.cli import examples
from torchshim.errors import TorchError
from torchshim.migrate.decompile.decompile import imported_packages
from torchshim.migrate.decompile.folder_swap import require_free
from torchshim.migrate.revival.loader import revive_file


def _decompile(options: argparse.Namespace) -> None:
    require_free(out := pathlib.Path(options.out), options.force, options.model)
    warnings.simplefilter("ignore")
    from torchshim.migrate.decompile.folder_writer import publish

    examples.import_packages(options)
    packages = imported_packages(options.imports)
    revival = revive_file(options.model, options.device)
    module = revival.module
    example = examples.example_of(options, module)
    try:
        notes, matches_original = publish(
            revival, out, example, packages, overwrite=options.force, is_disposable=True
        )
    except (TorchError, TypeError) as error:
        # The module is closed after the example has run on it, so a later error is not the
        # example's fault.
        called = None if example is None or module.closed else "forward"
        raise examples.failure(options, error, module, called) from None
    written = os.path.join(options.out, "model.py")
    reference = "the rewritten archive" if revival.replaced else "the original"
    if example is None:
        outcome = f"was not run: --input compares it with {reference}"
    else:
        reference = "the original" if matches_original else reference
        outcome = f"matches {reference} for {example.describe()}"
    print(printable(f"wrote {written}, which {outcome}"))
    for note in notes:
        print(printable(f"note: {note}"))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("decompile", help="turn a TorchScript archive into plain PyTorch")
    examples.add_model_options(parser)
    parser.add_argument("out", metavar="OUT", help="the folder for model.py and weights.pt")
    examples.add_example_options(parser)
    parser.add_argument("--force", action="store_true", help="replace the model that is in OUT")
    parser.set_defaults(run=_decompile)
