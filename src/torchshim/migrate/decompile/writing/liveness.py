"""Finds the locals that are needed at the same time, and so cannot share a name."""

from __future__ import annotations

import ast
import collections

from torchshim.migrate.decompile.writing.draft import local_names, parts

# With more locals alive than this, a new one shares no name, which keeps the work linear.
_MOST_COMPARED = 200


class Liveness:
    def __init__(self, statements: list[ast.stmt], parameters: list[str]) -> None:
        self.of: dict[str, set[str]] = collections.defaultdict(set)
        self.alone: set[str] = set()
        self._loops: list[tuple[set[str], set[str]]] = []
        self._needed: dict[ast.stmt, set[str]] = {}
        self._is_surveying = False
        self._parts: dict[ast.stmt, tuple[set[str], set[str]]] = {}
        self._define(set(parameters), self._block(statements, set()))

    def _define(self, names: set[str], live: set[str], source: str | None = None) -> None:
        if len(live) > _MOST_COMPARED:
            self.alone |= names
            return
        for name in names:
            for other in (live | names) - {name, source}:
                self.of[name].add(other)
                self.of[other].add(name)

    def _names(self, statement: ast.stmt) -> tuple[set[str], set[str]]:
        if statement not in self._parts:
            written, read = ({name.id for name in names} for names in parts(statement))
            has_body = isinstance(statement, (ast.If, ast.For, ast.While, ast.With))
            heads = [
                part
                for part in ast.iter_child_nodes(statement)
                if not (has_body and isinstance(part, ast.stmt))
            ]
            for node in (node for head in heads for node in ast.walk(head)):
                if isinstance(node, ast.comprehension):
                    own = {name.id for name in local_names(node.target)}
                    self._define(own, read)
                    read -= own
            self._parts[statement] = written, read
        return self._parts[statement]

    def _block(self, statements: list[ast.stmt], after: set[str]) -> set[str]:
        """The locals that are alive before the statements."""
        live = set(after)
        for statement in reversed(statements):
            written, read = self._names(statement)
            match statement:
                case ast.If(_, body, orelse):
                    live = self._block(body, live) | self._block(orelse, live)
                case ast.For() | ast.While():
                    live = self._loop(statement, live)
                case ast.Break() | ast.Continue():
                    live = set(self._loops[-1][isinstance(statement, ast.Continue)])
                case ast.Return() | ast.Raise():
                    live = set()
                case _:
                    live = (
                        self._block(statement.body, live)
                        if isinstance(statement, ast.With)
                        else live
                    )
                    source = getattr(getattr(statement, "value", None), "id", None)
                    is_copy = isinstance(statement, ast.Assign) and isinstance(
                        statement.targets[0], ast.Name
                    )
                    self._define(written, live, source if is_copy else None)
                    live -= written
            live |= read
        return live

    def _loop(self, loop: ast.For | ast.While, after: set[str]) -> set[str]:
        """Goes through the body twice at most: to learn what it needs, and to find conflicts."""
        written, read = self._names(loop)
        if loop not in self._needed:
            was_surveying, self._is_surveying = self._is_surveying, True
            self._needed[loop] = self._body(loop, set(), set()) - written
            self._is_surveying = was_surveying
        head = after | self._needed[loop] | (read if isinstance(loop, ast.While) else set())
        if not self._is_surveying:
            self._define(written, self._body(loop, after, head))
        return head

    def _body(self, loop: ast.For | ast.While, after: set[str], head: set[str]) -> set[str]:
        self._loops.append((after, head))
        inside = self._block(loop.body, head)
        self._loops.pop()
        return inside
