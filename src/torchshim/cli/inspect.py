"""`torchshim inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import Any

from torchshim._common.text import printable
from torchshim.cli.examples import add_model_options, import_packages
from torchshim.jit.archive import OpenArchive, open_archive
from torchshim.jit.bad_archives import BadArchive
from torchshim.jit.module import Module
from torchshim.jit.old_archives import DECOMPILE
from torchshim.migrate.audit.torch_zips import baked_devices
from torchshim.migrate.inventory import Inventory
from torchshim.migrate.revival.loader import member_note, revive


def _main_method(module: Module) -> str:
    """`forward`, or else the first method without a leading underscore, or else the first."""
    ranked = sorted(module.methods, key=lambda name: (name != "forward", name.startswith("_")))
    return ranked[0] if ranked else "forward"


def _load(archive: OpenArchive, device: str | None) -> tuple[Module, list[str]]:
    """The module to show, and notes on it. It is rewritten only if this torch cannot load it."""
    try:
        revival = revive(archive, device)
    except BadArchive as refusal:
        return archive.load(device), [str(refusal)]
    notes = [member_note(archive)] if archive.member else []
    if replaced := ", ".join(revival.replaced):
        notes.append(f"it needs an older torch for {replaced}: {DECOMPILE}")
    if revival.original is None:
        notes.append("this torch cannot load it, so it is shown as decompile rewrites it")
    return revival.module if revival.original is None else revival.original, notes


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
    shows_method = options.graph or options.code or options.source or options.method
    with open_archive(options.model) as archive:
        module, notes = _load(archive, options.device)
        devices = [] if shows_method else baked_devices(archive.file)
    if shows_method or options.dot:  # another program may read what these print
        for note in notes:
            print(printable(f"note: {note}"), file=sys.stderr)
    if shows_method:
        print(_show_method(module, options))
        return
    inventory = Inventory(module, devices)
    if options.json:
        extra_files = {name: len(data) for name, data in module.extra_files.items()}
        summary = {
            "training": inventory.training,
            "devices": inventory.devices,
            "operators": dict(inventory.operators.most_common()),
            "extra_files": extra_files,
            "notes": notes,
        }
        print(json.dumps({**dataclasses.asdict(inventory.root), **summary}, indent=2))
    else:
        from torchshim.cli.inventory_views import as_dot, as_text

        print(as_dot(inventory) if options.dot else as_text(inventory, module, notes))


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
