"""Torch's own compiler, from Python source to TorchScript."""

from __future__ import annotations

import importlib
import inspect
import io
import warnings
from typing import Any

import torch

from torchshim.jit.module import Module, load


class NoCompiler(Exception):
    pass


def compile_model(model: torch.nn.Module) -> Module:
    try:
        script: Any = importlib.import_module("torch.jit._script").script
    except (ImportError, AttributeError):
        raise NoCompiler from None
    for layer in model.modules():
        if not type(layer).__module__.startswith("torch."):
            for name, member in vars(type(layer)).items():
                if inspect.isfunction(member) and not hasattr(torch.nn.Module, name):
                    torch.jit.export(member)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load(io.BytesIO(script(model).save_to_buffer()))
