"""The syntax tree of a function, proved to be that of the code that runs."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import linecache
import re
import tokenize
import types
from collections.abc import Iterator

from torchshim.data.refusal import Line, NotNative

Function = ast.FunctionDef | ast.Lambda

_MAX_LINES = 200
_LAMBDA_LINES = 4
# Instructions to ignore when comparing bytecode. Some differ for the same source: how a method is
# called depends on whether the rest of the file imports its owner.
_CALLING_DETAILS = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def _constant(value: object) -> object:
    if isinstance(value, types.CodeType):
        return _meaning(value)
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return None if isinstance(value, str) and "<locals>" in value else repr(value)


def _meaning(code: types.CodeType) -> object:
    """Equal for two code objects only if they do the same."""
    kept, places = list[dis.Instruction](), {}
    for each in dis.get_instructions(code):
        places[each.offset] = len(kept)
        kept += [each] * (each.opname not in _CALLING_DETAILS)
    instructions = [
        (
            each.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            places[each.argval] if each.opcode in _JUMPS else _constant(each.argval),
        )
        for each in kept
    ]
    return inspect.getargs(code), code.co_argcount, instructions


def _is_source_of(tree: Function, code: types.CodeType) -> bool:
    outer = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    statement = tree if isinstance(tree, ast.stmt) else ast.copy_location(ast.Return(tree), tree)
    outer.body[0].body = [statement]  # type: ignore[attr-defined]
    compiled = compile(outer, code.co_filename, "exec", dont_inherit=True)
    for _ in range(2):
        compiled = [each for each in compiled.co_consts if isinstance(each, types.CodeType)][-1]
    return _meaning(compiled) == _meaning(code)


def _definitions(lines: list[str]) -> Iterator[Function]:
    block = inspect.getblock(lines)
    is_indented = block[0][:1].isspace()
    tree: ast.AST = ast.parse("if 1:\n" * is_indented + "".join(block)).body[0]
    tree = ast.increment_lineno(tree.body[0], -1) if isinstance(tree, ast.If) else tree
    if isinstance(tree, ast.FunctionDef) and len(block) < _MAX_LINES:
        tree.decorator_list, tree.returns = [], None
        yield tree


def _lambdas(lines: list[str]) -> Iterator[Function]:
    """Python does not note where a lambda ends, so each possible end is tried."""
    text = "".join(lines[:_LAMBDA_LINES]) + "\n"
    for start in re.finditer(r"\blambda\b", lines[0]):
        for end in re.finditer(r"[,)\]}\n]", text[start.start() :]):
            with contextlib.suppress(SyntaxError):
                candidate = text[start.start() :][: end.start()]
                if isinstance(tree := ast.parse(f"({candidate})", mode="eval").body, ast.Lambda):
                    yield tree


def _mangle(tree: Function, qualified_name: str) -> None:
    """Renames private attributes as the compiler does inside a class."""
    owner = qualified_name.rpartition(".")[0].rpartition(".")[2].lstrip("_")
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and owner and re.fullmatch(r"__.*(?<!__)", node.attr):
            node.attr = f"_{owner}{node.attr}"


@functools.lru_cache(maxsize=256)
def _verified(code: types.CodeType, qualified_name: str, text: tuple[str, ...]) -> Function | None:
    candidates = _lambdas if code.co_name == "<lambda>" else _definitions
    with contextlib.suppress(SyntaxError, IndexError, tokenize.TokenError):
        for tree in candidates(list(text)):
            _mangle(tree, qualified_name)
            if _is_source_of(tree, code):
                return tree
    return None


def syntax_of(function: types.FunctionType) -> Function:
    """The function's syntax tree, with line numbers that count its first line as 1."""
    code = function.__code__
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    where = Line(code.co_filename, code.co_firstlineno)
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise NotNative(f"{code.co_name} is a generator", "Return a tuple.", where)
    if not lines:
        cause = f"the source of {code.co_name} cannot be read"
        raise NotNative(cause, "Define it in a file or a notebook cell.", where)
    if (tree := _verified(code, function.__qualname__, tuple(lines[:_MAX_LINES]))) is None:
        raise NotNative(
            f"{code.co_name} is very long, or is not the code that its file now holds",
            "If the file has been edited, run the program again.",
            where,
        )
    for node in ast.walk(tree):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            line = Line(where.file, where.number + node.lineno - 1)
            raise NotNative("it may set a variable outside the function", "Do without it.", line)
    return tree
