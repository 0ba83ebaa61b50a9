"""Turns the syntax tree into text, which ruff then lays out."""

from __future__ import annotations

import ast
import subprocess
import tempfile
from pathlib import Path

from ruff.__main__ import find_ruff_bin  # type: ignore[import-untyped]

from torchshim._common.text import one_line
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import NotDecompilable
from torchshim.migrate.decompile.recursion import room_to_recurse

_LINE_LENGTH = 88


def _ruff(path: Path, command: str, *options: str) -> None:
    arguments = [find_ruff_bin(), command, "--isolated", "--no-cache", *options, path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode:
        raise NotDecompilable(one_line(f"ruff cannot format the model: {result.stderr[:300]}"))


def _as_text(node: ast.expr, text: str) -> ast.expr:
    """Replaces a node by literal text, unless it carries a guess that must become a comment."""
    return node if syntax.comment_on(node) else ast.Name(text, ast.Load())


def _bare(node: ast.expr) -> ast.expr:
    if isinstance(node, ast.Tuple) and len(node.elts) > 1:
        return _as_text(node, ", ".join(map(ast.unparse, node.elts)))
    return node


class _WithoutParentheses(ast.NodeTransformer):
    """Removes the needless parentheses that `ast.unparse` adds and ruff would keep."""

    def visit_Return(self, node: ast.Return | ast.Assign) -> ast.AST:
        self.generic_visit(node)
        is_bare = isinstance(node, ast.Return) or isinstance(node.targets[0], ast.Tuple)
        if is_bare and node.value is not None:
            node.value = _bare(node.value)
        if isinstance(node, ast.Assign):  # Python 3.10 puts a target in parentheses too.
            node.targets[0] = _bare(node.targets[0])
        return node

    visit_Assign = visit_Return

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.target = _bare(node.target)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp) and not node.keywords:
            node.args = [_as_text(node.args[0], ast.unparse(node.args[0])[1:-1])]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        for index, value in enumerate(node.values):
            if isinstance(value, (ast.UnaryOp, ast.Compare)):
                node.values[index] = _as_text(value, ast.unparse(value))
        return node


def _comment_on_arguments(statement: ast.stmt) -> None:
    """Puts each guess beside its own argument or item, which ruff then gives a line to itself."""

    def commented(node: ast.expr) -> ast.expr:
        if not (guess := syntax.guess_of(node)):
            return node
        return ast.Name(f"{ast.unparse(node)}  # guess: {guess}\n", ast.Load())

    for node in reversed(list(ast.walk(statement))):
        if isinstance(node, ast.keyword):
            node.value = commented(node.value)
        elif isinstance(node, (ast.Call, ast.List)):
            items = node.args if isinstance(node, ast.Call) else node.elts
            items[:] = map(commented, items)


def _add_comments(statements: list[ast.stmt], indent: int = 0) -> None:
    """`ast` has no comments, so a statement with a guess becomes a `Name` that holds its text."""
    for index, statement in enumerate(statements):
        if not syntax.comment_on(statement):
            continue
        bodies = [vars(statement)[key] for key in ("body", "orelse") if key in vars(statement)]
        for body in bodies:
            _add_comments(body, indent + 4)
        if comment := syntax.comment_on(statement):
            if bodies or indent + len(ast.unparse(statement) + comment) > _LINE_LENGTH:
                _comment_on_arguments(statement)
            text = ast.unparse(statement) + syntax.comment_on(statement)
            statements[index] = statement if bodies else ast.Expr(ast.Name(text, ast.Load()))


@room_to_recurse()
def formatted(code: ast.Module) -> str:
    code = _WithoutParentheses().visit(syntax.clone(code))
    _add_comments(code.body)
    text = ast.unparse(code)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.py")
        path.write_text(text, encoding="utf-8")
        _ruff(path, "check", "--select=I001", "--fix-only")
        _ruff(path, "format")
        # Any remaining lint comes from the archive's own code, such as `raise Exception`.
        _ruff(path, "check", "--add-noqa", "--ignore=F821")
        _ruff(path, "format")
        return path.read_text(encoding="utf-8")
