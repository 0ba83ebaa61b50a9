"""Writing Graphviz's DOT language."""

from torchshim._common.text import printable

_HEADER = [
    "fontname=Helvetica;",
    'node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica];',
]


def label(*lines: str) -> str:
    """A quoted DOT string that shows each line as it is."""
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'


def digraph(statements: list[str]) -> str:
    return "digraph {\n" + "".join(f"  {line}\n" for line in _HEADER + statements) + "}\n"
