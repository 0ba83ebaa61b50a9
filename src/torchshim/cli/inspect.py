"""`torchshim inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import io
import json
import os
from typing import Any

from torchshim._text import printable
from torchshim.cli.examples import add_model_options, import_packages
from torchshim.jit.module import Module, load
from torchshim.migrate.audit.torch_zips import baked_devices
from torchshim.migrate.inventory import Inventory


def _main_method(module: Module) -> str:
    """`forward`, or else the first method that was written by hand."""
    ranked = sorted(module.methods, key=lambda name: (name != "forward", name.startswith("_")))
    return ranked[0] if ranked else "forward"


def _rereadable(path: str) -> str | io.BytesIO:
    """A pipe gives its bytes only once."""
    if os.path.isfile(path):
        return path
    with open(path, "rb") as stream:
        copy = io.BytesIO(stream.read())
    copy.name = path
    return copy


def _show_method(module: Module, options: argparse.Namespace) -> str:
    path, _, name = (options.method or _main_method(module)).rpartition(".")
    owner = module[path] if path in dict(module.named_modules()) and path else module
    method = owner.method(options.method if path and owner is module else name)
    if options.dot:
        return method.inlined_graph.to_dot()
    if options.source:
        lines = method.source.splitlines()
        return (
            json.dumps({"signature": method.signature, "source": method.source})
            if options.json
            else "\n".join(map(printable, lines))
        )
    text = str(owner.plan(name).code if options.code else method.inlined_graph)
    if options.json:
        return json.dumps(
            {"signature": method.signature, "code" if options.code else "graph": text}
        )
    return "\n".join(map(printable, [method.signature, *text.splitlines()]))


def _inspect(options: argparse.Namespace) -> None:
    if (options.dot and (options.json or options.code)) or (options.graph and options.code):
        raise ValueError("choose one of --graph and --code; --dot takes neither --code nor --json")
    if options.source and (options.graph or options.code or options.dot):
        raise ValueError("--source takes none of --graph, --code and --dot")
    import_packages(options)
    module = load(source := _rereadable(options.model), options.device)
    if options.graph or options.code or options.source or options.method:
        print(_show_method(module, options))
        return
    inventory = Inventory(module, baked_devices(source))
    if options.json:
        extra_files = {name: len(data) for name, data in module.extra_files.items()}
        summary = {
            "training": inventory.training,
            "devices": inventory.devices,
            "operators": dict(inventory.operators.most_common()),
            "extra_files": extra_files,
        }
        print(json.dumps({**dataclasses.asdict(inventory.root), **summary}, indent=2))
    else:
        from torchshim.cli.inventory_views import as_dot, as_text

        print(as_dot(inventory) if options.dot else as_text(inventory, module))


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("inspect", help="show what a TorchScript archive holds")
    add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--graph", action="store_true", help="print a method's graph instead")
    parser.add_argument("--code", action="store_true", help="print a method's bytecode instead")
    parser.add_argument("--source", action="store_true", help="print a method's text instead")
    parser.add_argument("--dot", action="store_true", help="print the tree or graph for Graphviz")
    parser.add_argument("--method", metavar="NAME", help="such as forward, or encoder.forward")
    parser.set_defaults(run=_inspect)
