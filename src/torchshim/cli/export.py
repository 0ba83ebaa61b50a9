"""`torchshim export`."""

from __future__ import annotations

import argparse
import base64
import logging
import os
import warnings
from typing import TYPE_CHECKING, Any

from torchshim._files import replacing
from torchshim._text import printable
from torchshim._trees import map_leaves
from torchshim.cli import examples
from torchshim.errors import TorchError
from torchshim.jit.module import Module, load
from torchshim.tracing.example import Arguments

if TYPE_CHECKING:
    from torchshim.migrate.export.entry import Export


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of calls, not {text!r}")
    return int(text)


def _first_dimension(argument: object) -> Any:
    import torch

    is_batched = isinstance(argument, torch.Tensor) and argument.dim() > 0
    return {0: torch.export.Dim.DYNAMIC} if is_batched else None


def _converted(module: Module, options: argparse.Namespace, stated: Arguments) -> Export:
    import torch

    from torchshim.migrate.export.entry import checked_export, require_method

    example, dynamic = stated, None
    if options.dynamic_batch:
        # torch.export takes a dimension of 1 to be fixed.
        example = examples.example_of(options, module, smallest_batch=2) or stated
        dynamic = map_leaves(_first_dimension, example.args)
    try:
        require_method(module, options.method)
        with torch.no_grad():
            for _ in range(options.warm_up):
                module.call(options.method, example.fresh().args, hooks=True)
        return checked_export(module, options.method, example, dynamic, also_check=[stated])
    except (TorchError, TypeError) as error:
        raise examples.failure(options, error, module, options.method) from None


def _as_text(extra_files: dict[str, bytes], notes: list[str]) -> dict[str, str]:
    """`torch.export.load` fails on an extra file that is not UTF-8."""
    texts = {}
    for name, content in extra_files.items():
        try:
            texts[name] = content.decode()
        except UnicodeDecodeError:
            encoded = f"{name}.base64"
            while encoded in extra_files:
                encoded += "_"
            texts[encoded] = base64.b64encode(content).decode()
            notes.append(f"a .pt2 file holds only text, so the extra file {name} is {encoded}")
    if texts:
        notes.append(f"torch.export.load(extra_files=...) reads {', '.join(texts)}")
    return texts


def _export(options: argparse.Namespace) -> None:
    if os.path.exists(options.out) and os.path.samefile(options.model, options.out):
        raise ValueError(f"{options.out} is the model itself: name another file to write")
    examples.import_packages(options)
    module = load(options.model, options.device)
    if options.eval:
        module.eval()
    from torchshim.migrate.export.program_file import save

    stated = examples.example_of(options, module) or Arguments((), {})
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    program, notes = _converted(module, options, stated)
    if module.training:
        notes.append("the archive is in training mode, and so is the program; --eval changes that")
    if options.imports:
        notes.append(f"import {', '.join(options.imports)} before loading it")
    extra_files = _as_text(module.extra_files, notes)
    with replacing(options.out) as file:
        save(program, file, extra_files)
    print(printable(f"wrote {options.out}, which matches the original for {stated.describe()}"))
    for note in notes:
        print(printable(f"note: {note}"))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("export", help="convert a TorchScript archive to a .pt2 file")
    examples.add_model_options(parser)
    parser.add_argument("out", metavar="OUT", help="the .pt2 file to write")
    examples.add_example_options(parser)
    parser.add_argument(
        "--method", default="forward", metavar="NAME", help="the method to export (forward)"
    )
    parser.add_argument(
        "--warm-up",
        type=_count,
        default=0,
        metavar="N",
        help="call it N times first, to set up its state; the program goes on from that state",
    )
    parser.add_argument(
        "--dynamic-batch", action="store_true", help="let each first dimension vary"
    )
    parser.add_argument("--eval", action="store_true", help="switch to evaluation mode first")
    parser.set_defaults(run=_export)
