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

from torchshim._common.trees import map_leaves
from torchshim.jit.module import Module
from torchshim.tracing.arguments import Arguments

if TYPE_CHECKING:
    import torch

_MAX_ELEMENTS = 2**31
_HELP = (
    "a tensor such as 1x3x224x224:float32, a plain value such as =16000, or a tuple or list of "
    "them such as '(2x8, 2x8)'; once per argument"
)


def add_example_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--input", action="extend", nargs="+", default=[], metavar="SPEC", help=_HELP
    )
    group.add_argument(
        "--inputs", metavar="FILE", help="a tuple of arguments, written by torch.save"
    )


def _random_tensor(spec: str, device: str, generator: torch.Generator) -> torch.Tensor:
    import torch

    parts = re.fullmatch(r"(\d+(?:[xX,]\d+)*|)(?::(\w+))?", spec.strip())
    dtype = getattr(torch, parts[2] or "float32", None) if parts else None
    if not parts or not isinstance(dtype, torch.dtype):
        raise ValueError(f"--input {spec}: expected {_HELP}")
    shape = [int(size) for size in re.findall(r"\d+", parts[1])]
    if math.prod(shape) > _MAX_ELEMENTS:
        raise ValueError(f"--input {spec}: more than {_MAX_ELEMENTS:,} elements")
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, generator=generator).to(device, dtype)
    # 0 and 1 are valid as token ids, labels and masks alike.
    return torch.randint(2, shape, generator=generator).to(device, dtype)


def _described(spec: str, device: str, generator: torch.Generator) -> Any:
    if spec.startswith("="):
        try:
            return ast.literal_eval(spec[1:])
        except (ValueError, SyntaxError):
            return spec[1:]
    if not spec.startswith(("(", "[")):
        return _random_tensor(spec, device, generator)
    # Quote each tensor spec, so that Python can parse the brackets. `(2x3)` is a tuple too.
    quoted = re.sub(r"[^\s,()[\]]+", lambda each: repr(each[0]), spec)
    try:
        nested = ast.literal_eval(re.sub(r"(?<=[')\]])\s*\)", ",)", quoted))
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"--input {spec}: expected {_HELP}") from None
    return map_leaves(lambda each: _described(each, device, generator), nested)


def _saved(path: str, device: str | None) -> Arguments:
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
    return Arguments(tuple(args), {})


def _weights_device(model: Module | torch.nn.Module) -> str:
    """The device of the first parameter, or else of any other tensor that is not on the CPU.

    Parameters come first, because a model on a GPU often keeps other tensors on the CPU.
    """
    from torchshim.migrate.copies import constant_tensors, held_tensors

    for _, parameter in model.named_parameters():
        return str(parameter.device)
    if isinstance(model, Module):
        others = [*held_tensors(model).values(), *constant_tensors(model)]
    else:
        others = list(model.buffers())
    return next((str(tensor.device) for tensor in others if not tensor.is_cpu), "cpu")


def example_of(options: argparse.Namespace, model: Module | torch.nn.Module) -> Arguments | None:
    """None if no example was given."""
    import torch

    if options.inputs is not None:
        return _saved(options.inputs, options.device)
    if not options.input:
        return None
    device, generator = options.device or _weights_device(model), torch.Generator().manual_seed(0)
    return Arguments(tuple(_described(spec, device, generator) for spec in options.input), {})


def failure(
    options: argparse.Namespace, error: Exception, model: object, called: str | None
) -> ValueError:
    """The error to show. Except for a ValueError, it blames the inputs of method `called`."""
    cause = str(error).strip().splitlines()[-1]
    if called is not None and not isinstance(error, ValueError):
        cause = f"rejects these inputs: {cause}"
        cause += f"; it is {model.method(called).signature}" if isinstance(model, Module) else ""
    return ValueError(f"{options.model}: {cause}")


def add_model_options(parser: argparse.ArgumentParser, kinds: str = "an archive") -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"{kinds} that you trust: loading runs its code"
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
