"""`torchshim decompile`."""

from __future__ import annotations

import argparse
import os
import pathlib
import warnings
from typing import Any

from torchshim._text import printable
from torchshim.cli.examples import (
    add_example_options,
    add_import_option,
    example_of,
    import_packages,
)
from torchshim.errors import TorchError
from torchshim.jit.module import load
from torchshim.migrate.decompile.entry import decompile


def _decompile(options: argparse.Namespace) -> None:
    from torchshim.migrate.decompile.publishing import require_free

    require_free(pathlib.Path(options.out), options.force, options.model)
    warnings.simplefilter("ignore")
    import_packages(options)
    module = load(options.model, options.device)
    example = example_of(options, options.device)
    try:
        notes = decompile(
            module,
            options.out,
            example_inputs=None if example is None else example.args,
            overwrite=options.force,
            imports=options.imports,
        )
    except (TorchError, TypeError) as error:
        cause = str(error).strip().splitlines()[-1]
        if example is not None and not isinstance(error, ValueError):
            cause = f"rejects these inputs: {cause}; it is {module.method('forward').signature}"
        raise ValueError(f"{options.model}: {cause}") from None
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
    parser.add_argument(
        "model", metavar="MODEL", help="an archive that you trust: loading runs its code"
    )
    parser.add_argument("out", metavar="OUT", help="the folder for model.py and weights.pt")
    add_example_options(parser)
    add_import_option(parser)
    parser.add_argument("--force", action="store_true", help="replace the model that is in OUT")
    parser.add_argument("--device", help="load every tensor onto this device, such as cpu")
    parser.set_defaults(run=_decompile)
