"""The options that several commands share: an archive to load, and example arguments."""

from __future__ import annotations

import argparse
import ast
import importlib
import math
import os
import pickle
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any

from torchshim.jit.module import Module
from torchshim.tracing.example import Arguments

if TYPE_CHECKING:
    import torch

_MAX_ELEMENTS = 2**31
_HELP = "a tensor such as 1x3x224x224:float32, or a plain value such as =16000; once per argument"


def add_example_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--input", action="extend", nargs="+", default=[], metavar="SPEC", help=_HELP
    )
    group.add_argument(
        "--inputs", metavar="FILE", help="a tuple of arguments, written by torch.save"
    )


def _described(spec: str, device: str, smallest_batch: int) -> Any:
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


def _saved(path: str, device: str | None, smallest_batch: int) -> Arguments:
    import torch

    advice = "write it with torch.save((first, second), FILE)"
    with open(path, "rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            args = torch.load(file, map_location=device, weights_only=True)
        except Exception as error:  # what a damaged file raises depends on where the damage is
            if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
                problem = "holds more than tensors, numbers, strings, lists, tuples and dicts"
            elif "CUDA" in str(error):
                problem, advice = "holds tensors of a GPU", "pass --device cpu, or save them there"
            else:
                problem = "is not a file of arguments"
            raise ValueError(f"--inputs {path} {problem}: {advice}") from None
    if not isinstance(args, tuple):
        raise ValueError(
            f"--inputs {path} holds a {type(args).__name__}, not a tuple of arguments: "
            "write a single one with torch.save((argument,), FILE)"
        )

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() == 0 or not 0 < len(tensor) < smallest_batch:
            return tensor
        return tensor[torch.arange(smallest_batch) % len(tensor)]

    return Arguments(tuple(args), {}).map_arrays(filled)


def _weights_device(model: Module | torch.nn.Module) -> str:
    """That of the first parameter. Other tensors are often on the CPU beside weights on a GPU."""
    from torchshim.migrate.copies import constant_tensors, held_tensors

    for _, parameter in model.named_parameters():
        return str(parameter.device)
    if isinstance(model, Module):
        others = [*held_tensors(model).values(), *constant_tensors(model)]
    else:
        others = list(model.buffers())
    return next((str(tensor.device) for tensor in others if not tensor.is_cpu), "cpu")


def example_of(
    options: argparse.Namespace, model: Module | torch.nn.Module, *, smallest_batch: int = 0
) -> Arguments | None:
    """None if no example was given. Each tensor's first dimension is at least `smallest_batch`."""
    if options.inputs is not None:
        return _saved(options.inputs, options.device, smallest_batch)
    if not options.input:
        return None
    device = options.device or _weights_device(model)
    return Arguments(tuple(_described(spec, device, smallest_batch) for spec in options.input), {})


def failure(
    options: argparse.Namespace, error: Exception, module: Module, called: str | None
) -> ValueError:
    """Blames the example that the method `called` was given, unless the error is a refusal."""
    cause = str(error).strip().splitlines()[-1]
    if called is not None and not isinstance(error, ValueError):
        cause = f"rejects these inputs: {cause}; it is {module.method(called).signature}"
    return ValueError(f"{options.model}: {cause}")


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an archive that you trust: loading runs its code"
    )
    parser.add_argument("--device", help="load every tensor onto this device, such as cpu")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="import this first, for the custom operators that it registers; may be repeated",
    )


def import_packages(options: argparse.Namespace) -> None:
    """Looks in the current directory too, but last, so that it hides no installed package."""
    if options.imports and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for package in options.imports:
        try:
            importlib.import_module(package)
        except Exception as error:
            raise ValueError(f"--import {package}: {type(error).__name__}: {error}") from None
