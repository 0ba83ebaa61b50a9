"""`torchshim export`."""

from __future__ import annotations

import argparse
import ast
import io
import logging
import math
import os
import re
import warnings
from typing import Any

from torchshim._files import replacing
from torchshim._text import printable
from torchshim.errors import TorchError
from torchshim.jit.module import load
from torchshim.tracing.example import Arguments

_MAX_ELEMENTS = 2**31
_HELP = "a tensor such as 1x3x224x224:float32, or a plain value such as =16000; once per argument"


def _example(spec: str, device: str | None, *, smallest_batch: int = 0) -> Any:
    import torch

    if spec.startswith("="):
        try:
            return ast.literal_eval(spec[1:])
        except (ValueError, SyntaxError):
            return spec[1:]
    parts = re.fullmatch(r"(\d+(?:[xX,]\d+)*|)(?::(\w+))?", spec.strip())
    dtype = getattr(torch, parts[2] or "float32", None) if parts else None
    if not parts or not isinstance(dtype, torch.dtype):
        raise ValueError(f"--input {spec}: expected {_HELP}")
    shape = [int(size) for size in re.findall(r"\d+", parts[1])]
    shape[:1] = [max(size, smallest_batch) for size in shape[:1]]
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"--input {spec}: more than {_MAX_ELEMENTS:,} elements")
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(device, dtype)
    # 0 and 1 are valid as token ids, labels and masks alike.
    return torch.randint(2, shape, generator=generator).to(device, dtype)


def _export(options: argparse.Namespace) -> None:
    if os.path.exists(options.out) and os.path.samefile(options.model, options.out):
        raise ValueError(f"{options.out} is the model itself: name another file to write")
    module = load(options.model, options.device)
    if options.eval:
        module.eval()
    import torch

    from torchshim.migrate.export import export

    def arguments(smallest_batch: int) -> Arguments:
        examples = (
            _example(s, options.device, smallest_batch=smallest_batch) for s in options.input
        )
        return Arguments(tuple(examples), {})

    stated, dynamic = arguments(0), None
    # torch.export takes a dimension of 1 to be fixed.
    example = arguments(2) if options.dynamic_batch else stated
    if options.dynamic_batch:
        batched = (isinstance(arg, torch.Tensor) and arg.dim() > 0 for arg in example.args)
        dynamic = tuple({0: torch.export.Dim.DYNAMIC} if has else None for has in batched)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    try:
        program = export(module, example.args, None, dynamic, also_check=[stated])
    except (TorchError, TypeError) as error:
        lines = str(error).splitlines()
        signature = (
            "" if isinstance(error, ValueError) else f"; it is {module.method('forward').signature}"
        )
        cause = lines[-1] if isinstance(error, ValueError) else f"rejects these inputs: {lines[-1]}"
        raise ValueError(f"{options.model}: {cause}{signature}") from None
    # torch's writer aborts the process if the disk fills up under it.
    torch.export.save(program, saved := io.BytesIO())
    with replacing(options.out) as file:
        file.write(saved.getbuffer())
    print(printable(f"wrote {options.out}, which matches the original for {stated.describe()}"))
    if module.training:
        print("note: the archive is in training mode, and so is the program; --eval changes that")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("export", help="convert a TorchScript archive to a .pt2 file")
    parser.add_argument(
        "model", metavar="MODEL", help="an archive that you trust: loading runs its code"
    )
    parser.add_argument("out", metavar="OUT", help="the .pt2 file to write")
    parser.add_argument(
        "--input", action="extend", nargs="+", default=[], metavar="SPEC", help=_HELP
    )
    parser.add_argument(
        "--dynamic-batch", action="store_true", help="let each first dimension vary"
    )
    parser.add_argument("--eval", action="store_true", help="switch to evaluation mode first")
    parser.add_argument("--device", help="load every tensor onto this device, such as cpu")
    parser.set_defaults(run=_export)
