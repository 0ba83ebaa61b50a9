"""Scripts sample layers with the torch of this Python, which may be as old as 3.6.

    python script_samples.py FOLDER < CASES

CASES maps each class of `torch.nn` to a list of constructor calls. For each class this writes
NAME.pt, which holds the layers that could be scripted, and NAME.json with their calls. Each
function that a script may call goes into functions/, under its qualified name and a number.
"""

import contextlib
import inspect
import itertools
import json
import pathlib
import sys
import warnings

import torch
from torch import nn

compiler = getattr(torch.jit, "_script", torch.jit)


def build(call):
    """Builds the layer, after deleting from `call` the arguments that this release lacks."""
    cls, arguments = getattr(nn, call["name"]), call["arguments"]
    declared = inspect.signature(cls.__init__).parameters
    if "kwargs" not in declared:
        for key in set(arguments) - set(declared):
            del arguments[key]
    values = {}
    for key, value in arguments.items():
        if isinstance(value, dict):
            value = build(value)
        values[key] = tuple(value) if isinstance(value, list) else value
    if issubclass(cls, nn.RNNBase):
        return cls(values.pop("input_size"), values.pop("hidden_size"), **values)
    return cls(**values)


def script_layers(folder, cases):
    for name, calls in cases.items():
        holder, kept = nn.Module(), []
        for call in calls:
            # A release may lack the class or a setting, or be unable to script it.
            with contextlib.suppress(Exception):
                layer = compiler.script(build(call))
                layer.save_to_buffer()
                holder.add_module(f"sample{len(kept)}", layer)
                kept.append(call)
        compiler.script(holder).save(str(folder / f"{name}.pt"))
        (folder / f"{name}.json").write_text(json.dumps(kept))


def script_functions(folder):
    folder.mkdir()
    count = itertools.count()
    for module in (nn.functional, torch.functional, nn.utils.rnn):
        for function in list(vars(module).values()):
            if not inspect.isfunction(function) or function.__module__ != module.__name__:
                continue
            with contextlib.suppress(Exception):
                for each in compiler._get_overloads(function) or [compiler.script(function)]:
                    content = each.save_to_buffer()
                    (folder / f"{each.qualified_name}-{next(count)}").write_bytes(content)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    out = pathlib.Path(sys.argv[1])
    script_layers(out, json.load(sys.stdin))
    if not (out / "functions").exists():
        script_functions(out / "functions")
