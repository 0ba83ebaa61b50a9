"""Turns the syntax tree into text, which ruff then lays out."""

from __future__ import annotations

import ast
import subprocess
import tempfile
from pathlib import Path

from ruff.__main__ import find_ruff_bin  # type: ignore[import-untyped]

from torchshim._text import one_line
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.ir import NotDecompilable


def _ruff(path: Path, command: str, *options: str) -> None:
    arguments = [find_ruff_bin(), command, "--isolated", "--no-cache", *options, path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode:
        raise NotDecompilable(one_line(f"ruff cannot format the model: {result.stderr[:300]}"))


class _WithoutParentheses(ast.NodeTransformer):
    """`ast.unparse` adds some that nobody would write, and ruff keeps them."""

    def visit_Return(self, node: ast.Return | ast.Assign) -> ast.AST:
        self.generic_visit(node)
        is_bare = isinstance(node, ast.Return) or isinstance(node.targets[0], ast.Tuple)
        if is_bare and isinstance(node.value, ast.Tuple) and len(node.value.elts) > 1:
            node.value = ast.Name(", ".join(map(ast.unparse, node.value.elts)), ast.Load())
        return node

    visit_Assign = visit_Return

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if len(node.args) == 1 and isinstance(node.args[0], ast.GeneratorExp) and not node.keywords:
            node.args = [ast.Name(ast.unparse(node.args[0])[1:-1], ast.Load())]
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        for index, value in enumerate(node.values):
            if isinstance(value, (ast.UnaryOp, ast.Compare)):
                node.values[index] = ast.Name(ast.unparse(value), ast.Load())
        return node


def formatted(code: ast.Module) -> str:
    text = ast.unparse(_WithoutParentheses().visit(syntax.clone(code)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.py")
        path.write_text(text, encoding="utf-8")
        _ruff(path, "check", "--select=I001", "--fix-only")
        _ruff(path, "format")
        # What is left to object to is the archive's own, such as `raise Exception`.
        _ruff(path, "check", "--add-noqa", "--ignore=F821")
        _ruff(path, "format")
        return path.read_text(encoding="utf-8")
