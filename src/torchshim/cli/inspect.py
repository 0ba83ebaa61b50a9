"""`torchshim inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from torchshim._text import byte_size, printable
from torchshim.jit import drawing as dot
from torchshim.jit.archive import load
from torchshim.jit.module import Module
from torchshim.migrate.inventory import Inventory, ModuleEntry, TensorEntry


def _title(entry: ModuleEntry) -> str:
    class_name = entry.class_name.rpartition(".")[2]
    return f"{entry.name.rpartition('.')[2]}: {class_name}" if entry.name else class_name


def _totals(entry: ModuleEntry) -> str:
    counts = [f"{entry.parameters:,} parameters"] if entry.parameters else []
    return ", ".join([*counts, byte_size(entry.bytes)]) if entry.bytes else ""


def _tensor_line(tensor: TensorEntry, owner: ModuleEntry) -> str:
    name = tensor.name.removeprefix(f"{owner.name}.")
    device = "" if tensor.device == "cpu" else f" on {tensor.device}"
    size = f"tied to {tensor.tied_to}" if tensor.tied_to else byte_size(tensor.bytes)
    return f"{name}  {tensor.dtype}{tensor.shape}{device}  {tensor.kind}, {size}"


def _wrapped(items: list[str], width: int) -> list[str]:
    """Joins items with commas, and breaks lines only between them."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < width:
            lines[-1] += f", {item}"
        else:
            lines.append(item)
    return lines


def _tree(entry: ModuleEntry) -> Iterator[str]:
    yield _title(entry) + (f"  ({totals})" if (totals := _totals(entry)) else "")
    settings = [f"{name}={value}" for name, value in entry.attributes.items()]
    branches = [
        *([_tensor_line(tensor, entry)] for tensor in entry.tensors),
        *([_wrapped(settings, 80)] if settings else []),
        *(list(_tree(child)) for child in entry.children),
    ]
    for position, (first, *rest) in enumerate(branches, 1):
        joint, stem = ("`-- ", "    ") if position == len(branches) else ("|-- ", "|   ")
        yield joint + first
        yield from (stem + line for line in rest)


def _operator_lines(inventory: Inventory, width: int) -> list[str]:
    return _wrapped([f"{kind} x{n}" for kind, n in inventory.operators.most_common()], width)


def _text(inventory: Inventory, module: Module) -> str:
    sections = {
        "Methods": inventory.root.methods,
        "Operators": _operator_lines(inventory, 96),
        "Extra files": [f"{n}  {byte_size(len(data))}" for n, data in module.extra_files.items()],
    }
    lines = list(_tree(inventory.root))
    for heading, items in sections.items():
        lines += ["", heading, *(f"  {item}" for item in items)] if items else []
    return "\n".join(map(printable, lines))


def _drawing(inventory: Inventory) -> str:
    statements = ["rankdir=LR;"]

    def draw(entry: ModuleEntry) -> str:
        name = f"n{len(statements)}"
        tensors = [_tensor_line(tensor, entry) for tensor in entry.tensors]
        lines = filter(None, [_title(entry), _totals(entry) if entry.children else "", *tensors])
        colour = "lightblue" if entry.children else "white"
        statements.append(f"{name} [label={dot.label(*lines)}, fillcolor={colour}];")
        for child in entry.children:
            statements.append(f"{name} -> {draw(child)};")
        return name

    draw(inventory.root)
    summary = dot.label(*inventory.root.methods, "", *_operator_lines(inventory, 100))
    return dot.digraph([*statements, f"label={summary};"])


def _show_method(module: Module, options: argparse.Namespace) -> str:
    path, _, name = (options.method or "forward").rpartition(".")
    owner = module[path] if path in dict(module.named_modules()) and path else module
    method = owner.method(options.method if path and owner is module else name)
    if options.dot:
        return method.inlined_graph.to_dot()
    text = str(owner.plan(name).code if options.code else method.inlined_graph)
    if options.json:
        return json.dumps(
            {"signature": method.signature, "code" if options.code else "graph": text}
        )
    return "\n".join(map(printable, [method.signature, *text.splitlines()]))


def _inspect(options: argparse.Namespace) -> None:
    if (options.dot and (options.json or options.code)) or (options.graph and options.code):
        raise ValueError("choose one of --graph and --code; --dot takes neither --code nor --json")
    module = load(options.model, options.device)
    if options.graph or options.code or options.method:
        print(_show_method(module, options))
        return
    inventory = Inventory(module)
    if options.json:
        extra_files = {name: len(data) for name, data in module.extra_files.items()}
        summary = {"operators": dict(inventory.operators.most_common()), "extra_files": extra_files}
        print(json.dumps({**dataclasses.asdict(inventory.root), **summary}, indent=2))
    else:
        print(_drawing(inventory) if options.dot else _text(inventory, module))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="show what a TorchScript archive holds")
    parser.add_argument(
        "model", metavar="MODEL", help="an archive that you trust: loading runs its code"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--graph", action="store_true", help="print a method's graph instead")
    parser.add_argument("--code", action="store_true", help="print a method's bytecode instead")
    parser.add_argument("--dot", action="store_true", help="print the tree or graph for Graphviz")
    parser.add_argument("--method", metavar="NAME", help="such as forward, or encoder.forward")
    parser.add_argument("--device", help="load every tensor onto this device, such as cpu")
    parser.set_defaults(run=_inspect)
