"""`torchshim export`."""

from __future__ import annotations

import argparse
import contextlib
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torchshim._common.text import printable
from torchshim._common.trees import map_leaves
from torchshim.cli import examples
from torchshim.deploy.export import require_place
from torchshim.deploy.formats import Format, format_of
from torchshim.errors import TorchError
from torchshim.jit.module import Module
from torchshim.tracing.arguments import Arguments

if TYPE_CHECKING:
    from torchshim.deploy.pipeline import Written
    from torchshim.deploy.sources import Source


class _Axis(NamedTuple):
    tensor: int
    axis: int
    name: str | None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of calls, not {text!r}")
    return int(text)


def _axis(text: str) -> _Axis:
    parts = re.fullmatch(r"(\d+):(-?\d+)(?:=([^\W\d]\w*))?", text)
    if not parts:
        expected = "a tensor's number and an axis, such as 0:2 or 0:2=time"
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
    return _Axis(int(parts[1]), int(parts[2]), parts[3])


def _dynamic_shapes(options: argparse.Namespace, example: Arguments) -> Any:
    import torch

    tensors, unnamed = example.arrays(), torch.export.Dim.DYNAMIC
    axes: list[dict[int, Any]] = [
        {0: unnamed} if options.dynamic_batch and each.dim() else {} for each in tensors
    ]
    for number, axis, name in options.dynamic:
        if number >= len(tensors) or axis not in range(
            -tensors[number].dim(), tensors[number].dim()
        ):
            raise ValueError(
                f"--dynamic {number}:{axis} names no axis of {example.describe()}; "
                "tensors and axes are counted from 0"
            )
        axes[number][axis % tensors[number].dim()] = name or unnamed
    remaining = iter(axes)
    return map_leaves(lambda x: next(remaining) if torch.is_tensor(x) else None, example.args)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """Shows the stage and the elapsed time on a terminal, and elsewhere prints each new stage."""
    if not sys.stderr.isatty():
        yield lambda stage: print(f"{stage}...", flush=True)
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as progress:
        task = progress.add_task("exporting the model")
        yield lambda stage: progress.update(task, description=stage, refresh=True)


def _needs_grad(source: Source, method: str) -> bool:
    from torchshim.migrate.export.gradients import calls_autograd

    return isinstance(source.model, Module) and calls_autograd(source.model, method)


def _written(
    options: argparse.Namespace, source: Source, kind: Format, report: Callable[[str], None]
) -> Written:
    import torch

    from torchshim.deploy.pipeline import write_checked

    if options.eval:
        source.model.eval()
    example = examples.example_of(options, source.model)
    stated = example or Arguments((), {})
    is_called = example is not None or options.warm_up or kind is not Format.TORCHSCRIPT
    if is_called:
        source.signature(options.method)  # It raises if there is no such method.
    dynamic = None if kind is Format.TORCHSCRIPT else _dynamic_shapes(options, stated)
    try:
        for _ in range(options.warm_up):
            with torch.set_grad_enabled(_needs_grad(source, options.method)):
                stated.passed_to(source.bound(options.method))
        return write_checked(source, options.out, kind, example, options.method, dynamic, report)
    except (TorchError, TypeError) as error:
        called = options.method if is_called else None
        failure = examples.failure(options, error, source.model, called)
        if options.dynamic_batch and "fixes a size" in str(failure):
            failure = ValueError(f"{failure}. If a batch is on another axis, use --dynamic")
        raise failure from None


def _outcome(written: Written, source: Source, kind: Format) -> str:
    if written.example is None:
        return "libtorch loads it; --input also compares its results"
    outcome = f"the model matches {source.name} for {written.example.describe()} in {kind.value}"
    for axis, sizes in written.matched.items():
        outcome += f"; {axis} was tried at {', '.join(map(str, sizes))}"
    return outcome


def _export(options: argparse.Namespace) -> None:
    out = options.out
    kind = format_of(out, options.compile)
    require_place(out, options.model)
    if options.inputs and out.exists() and os.path.samefile(options.inputs, out):
        raise ValueError(f"{out} holds the inputs: name another file to write")
    examples.import_packages(options)
    with _progress() as report:
        from torchshim.deploy.pipeline import quietly
        from torchshim.deploy.sources import open_source

        with quietly():
            source = open_source(options.model, options.device)
            written = _written(options, source, kind, report)
    files, notes = " and ".join(map(str, written.files)), written.notes
    print(printable(f"wrote {files}; {_outcome(written, source, kind)}"))
    if options.imports and kind is not Format.ONNX:
        notes.append(f"import {', '.join(options.imports)} before loading it")
    for line in [*(f"note: {note}" for note in notes), *(f"    {x}" for x in written.usage)]:
        print(printable(line))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "export", help="write an archive or a decompiled folder as .pt2, ONNX or TorchScript"
    )
    examples.add_model_options(parser, "an archive or a decompiled folder")
    parser.add_argument(
        "out",
        metavar="OUT",
        type=pathlib.Path,
        help="the file to write: .pt2 for torch.export, .onnx, or .pt, .ts or .jit for TorchScript",
    )
    examples.add_example_options(parser)
    parser.add_argument(
        "--dynamic",
        type=_axis,
        action="extend",
        nargs="+",
        default=[],
        metavar="INPUT:AXIS[=NAME]",
        help="let an axis vary, as 0:2 does axis 2 of the first tensor; axes of one NAME are equal",
    )
    parser.add_argument(
        "--dynamic-batch", action="store_true", help="let each first dimension vary"
    )
    parser.add_argument("--compile", action="store_true", help="compile the .pt2 with AOTInductor")
    parser.add_argument(
        "--method", default="forward", metavar="NAME", help="the method to export (forward)"
    )
    parser.add_argument(
        "--warm-up",
        type=_count,
        default=0,
        metavar="N",
        help="call it N times first, to set up its state; the file goes on from that state",
    )
    parser.add_argument("--eval", action="store_true", help="switch to evaluation mode first")
    parser.set_defaults(run=_export)
