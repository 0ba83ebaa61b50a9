"""An inventory as text for a terminal, and as a Graphviz drawing."""

from __future__ import annotations

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from torchshim._common.dot import digraph, label
from torchshim._common.text import byte_size, printable
from torchshim.jit.module import Module
from torchshim.migrate.inventory import Inventory, ModuleEntry, TensorEntry

_UNWRAPPED_WIDTH = 100_000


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


def _tree(entry: ModuleEntry) -> Tree:
    totals = _totals(entry)
    tree = Tree(_plain(_title(entry) + (f"  ({totals})" if totals else "")))
    for tensor in entry.tensors:
        tree.add(_plain(_tensor_line(tensor, entry)))
    if settings := [f"{name}={value}" for name, value in entry.attributes.items()]:
        tree.add(_plain(*_wrapped(settings, 80)))
    tree.children += map(_tree, entry.children)
    return tree


def _plain(*lines: str) -> Text:
    """Names come from the user's file, so rich must not read them as markup."""
    return Text("\n".join(map(printable, lines)))


def _drawn(tree: Tree) -> list[str]:
    console = Console(width=_UNWRAPPED_WIDTH)
    lines = console.render_lines(tree, pad=False)
    return ["".join(segment.text for segment in line) for line in lines]


def _operator_lines(inventory: Inventory, width: int) -> list[str]:
    return _wrapped([f"{kind} x{n}" for kind, n in inventory.operators.most_common()], width)


def _state_lines(inventory: Inventory) -> list[str]:
    devices = ", ".join(inventory.devices) or "none"
    return [f"training: {inventory.training}", f"devices baked into the code: {devices}"]


def as_text(inventory: Inventory, module: Module, notes: list[str]) -> str:
    sections = {
        "State": _state_lines(inventory),
        "Methods": inventory.root.methods,
        "Operators": _operator_lines(inventory, 96),
        "Extra files": [f"{n}  {byte_size(len(data))}" for n, data in module.extra_files.items()],
        "Notes": notes,
    }
    lines = _drawn(_tree(inventory.root))
    for heading, items in sections.items():
        lines += ["", heading, *(f"  {item}" for item in items)] if items else []
    return "\n".join(map(printable, lines))


def as_dot(inventory: Inventory) -> str:
    statements = ["rankdir=LR;"]

    def draw(entry: ModuleEntry) -> str:
        name = f"n{len(statements)}"
        tensors = [_tensor_line(tensor, entry) for tensor in entry.tensors]
        lines = filter(None, [_title(entry), _totals(entry) if entry.children else "", *tensors])
        colour = "lightblue" if entry.children else "white"
        statements.append(f"{name} [label={label(*lines)}, fillcolor={colour}];")
        for child in entry.children:
            statements.append(f"{name} -> {draw(child)};")
        return name

    draw(inventory.root)
    summary = label(
        *_state_lines(inventory), *inventory.root.methods, "", *_operator_lines(inventory, 100)
    )
    return digraph([*statements, f"label={summary};"])
