"""Compiles one-line programs on tensors, and compares what they do before and after decompiling.

A case is statements joined by "; ", the last of which is its result. It reads the names in
`arguments()`.
"""

import ast
import importlib.util
import re
import sys
import warnings

import torch
from support import archive_of, stock

import torchshim


def arguments():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "x": (3, 4),
        "y": (3, 4),
        "w": (4, 4),
        "v": (4,),
        "cube": (3, 4, 4),
        "image": (2, 4, 6, 6),
        "kernel": (4, 4, 3, 3),
        "volume": (1, 4, 4, 4, 4),
        "grid": (2, 3, 3, 2),
    }
    floats = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return floats | {
        "mask": floats["x"] > 0,
        "ids": torch.tensor([2, 0, 1]),
        "one": torch.tensor(1),
        "n": 2,
        "flag": True,
        "maybe": None,
    }


_TYPES = {"n": "int", "flag": "bool", "maybe": "Optional[int]"}
_NAME = re.compile(rf"(?<![\w.'])({'|'.join(arguments())})(?![\w'=])")


def _names(case):
    return sorted(set(_NAME.findall(case)))


def _method(index, case):
    *steps, result = case.split("; ")
    parameters = "".join(f", {name}: {_TYPES.get(name, 'Tensor')}" for name in _names(case))
    lines = "\n".join([*steps, f"return {result}"]).replace("\n", "\n        ")
    return f"    @torch.jit.export\n    def case_{index}(self{parameters}):\n        {lines}\n"


def _imported(path):
    spec = importlib.util.spec_from_file_location(f"cases_{abs(hash(path))}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Compiled:
    """The cases as methods of one module, scripted or traced, and as `decompile` writes them."""

    def __init__(self, cases, directory, traced=False):
        self.cases = cases
        header = "from typing import *\nimport torch\nimport torch.nn.functional as F\n"
        header += "from torch import Tensor, nn\nclass Cases(nn.Module):\n"
        methods = [_method(index, case) for index, case in enumerate(cases)]
        source = header + "".join(methods)
        if traced:
            source = source.replace("    @torch.jit.export\n", "")
        (directory / "cases.py").write_text(source)
        eager = _imported(directory / "cases.py").Cases()
        examples = {f"case_{i}": tuple(self._values(case)) for i, case in enumerate(cases)}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trace = importlib.import_module("torch.jit._trace").trace_module
            made = trace(eager, examples, check_trace=False) if traced else stock("script")(eager)
        self.original = stock("load")(archive_of(made))
        torchshim.decompile(torchshim.load(archive_of(made)), directory / "out")
        self.decompiled = _imported(directory / "out" / "model.py").load()
        tree = ast.parse((directory / "out" / "model.py").read_text())
        found = {node.name: node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
        self.written = {
            case: "; ".join(map(ast.unparse, found[f"case_{index}"].body)).replace("return ", "")
            for index, case in enumerate(cases)
        }

    @staticmethod
    def _values(case, **changed):
        available = arguments() | changed
        return [available[name] for name in _names(case)]

    def differences(self, **changed):
        found = {}
        for index, case in enumerate(self.cases):
            expected, actual = (
                _observed(getattr(module, f"case_{index}"), self._values(case, **changed))
                for module in (self.original, self.decompiled)
            )
            if expected != actual:
                aspects = [key for key in expected if expected[key] != actual[key]]
                found[case] = self.written[case], aspects
        return found

    def rewritten(self):
        # Versions of Python differ in the parentheses that `ast.unparse` writes.
        unparsed = {c: "; ".join(map(ast.unparse, ast.parse(c).body)) for c in self.written}
        return {case: text for case, text in self.written.items() if text != unparsed[case]}


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _described(value):
    if isinstance(value, (list, tuple)):
        return type(value), [_described(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.requires_grad, repr(value.tolist())
    return repr(value)


def _observed(method, values):
    leaves = [v.clone().requires_grad_(v.is_floating_point()) for v in _tensors(values)]
    tensors = [leaf.clone() for leaf in leaves]
    remaining = iter(tensors)
    given = [next(remaining) if isinstance(value, torch.Tensor) else value for value in values]
    with torch.random.fork_rng([]), warnings.catch_warnings(), torch.jit.optimized_execution(False):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        result = method(*given)
    results = _tensors(result)
    losses = [each.abs().square().sum() for each in results if each.requires_grad]
    if losses:
        sum(losses).backward()
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return {
        "result": _described(result),
        "arguments": _described(tensors),
        "gradients": _described([leaf.grad for leaf in leaves]),
        "views": [[each.untyped_storage().data_ptr() == s for s in storages] for each in results],
    }
