"""Scripts and traces both unroll `for layer in self.layers`. This rolls such loops up again."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from torchshim.migrate.decompile.ir import (
    ANY,
    INT,
    STRING,
    UNDEFINED,
    Block,
    Class,
    Iteration,
    Op,
    Program,
    Type,
    Var,
    constant,
)
from torchshim.migrate.decompile.ir_edits import (
    Matching,
    Readers,
    identity,
    reached,
    resolved,
    substitute,
    users,
)

Path = tuple[str, ...]
_SHORTEST_PARTIAL_RUN = 3


class _Container(NamedTuple):
    root: Var
    path: Path
    type: Type
    cls: Class

    @property
    def var(self) -> Var:
        return reached(self.root, self.path, self.type) if self.path else self.root


def _containers_on(var: Var) -> list[tuple[_Container, int]]:
    """Each container that an attribute's path leads through, with the position that it takes."""
    found, type = [], var.root.type if var.root else ANY
    for depth, name in enumerate(var.path):
        cls = type.cls
        if cls is None or var.root is None or name not in cls.members:
            break
        if name in cls.positions:
            found.append((_Container(var.root, var.path[:depth], type, cls), cls.positions[name]))
        type = cls.members[name].type
    return found


def _item_name(container: _Container) -> str:
    plural = container.path[-1] if container.path else ""
    singular = plural.strip("_").removesuffix("s")
    is_usable = plural.endswith("s") and singular.isidentifier() and len(singular) > 2
    return singular if is_usable and not singular.endswith(("s", "e")) else "layer"


class _Loop:
    """A candidate loop for two consecutive segments of operators, valid if they match."""

    def __init__(self, container: _Container, position: int, first: list[Op]) -> None:
        self.container, self.position = container, position
        self.made = {var for op in first for var in op.outputs}
        self.items: dict[_Container, Var] = {}
        self.counters: dict[str, Var] = {}
        # Keyed by the value that the first segment reads, and the value that it passes to the
        # second.
        self.carried: dict[tuple[Hashable, Var], tuple[Var, Var]] = {}
        self.matching = Matching(self.outside)

    def outside(self, ours: Var, theirs: Var) -> Var | None:
        positions, neighbours = self.container.cls.positions, (self.position, self.position + 1)
        if theirs in self.made:
            inner = Var(theirs.type, theirs.hint)
            return self.carried.setdefault((identity(ours), theirs), (ours, inner))[1]
        if identity(ours) == identity(theirs):
            return theirs
        if ours.equals(self.position) and theirs.equals(self.position + 1):
            return self.counters.setdefault("index", Var(INT, "i"))
        if ours.type == STRING and self.container.cls.base == "ModuleDict":
            are_keys = (positions.get(ours.constant), positions.get(theirs.constant)) == neighbours
            return self.counters.setdefault("name", Var(STRING, "name")) if are_keys else None
        pairs = zip(_containers_on(ours), _containers_on(theirs), strict=False)
        for (holder, at), (other, then) in pairs:
            if holder == other and (at, then) == neighbours:
                name, *rest = ours.path[len(holder.path) :]
                is_alike = holder.cls.base == self.container.cls.base
                is_alike &= len(holder.cls.positions) == len(positions)
                if not is_alike or tuple(rest) != theirs.path[len(holder.path) + 1 :]:
                    return None
                item = Var(holder.cls.members[name].type, _item_name(holder))
                return reached(self.items.setdefault(holder, item), tuple(rest), ours.type)
        return None

    def shape(self, first: list[Op]) -> list[Hashable]:
        """The role of each outer value, in a form that is comparable between pairs of segments."""
        places = {var: n for n, var in enumerate(var for op in first for var in op.outputs)}
        roles: dict[Var, Hashable] = {
            **{var: holder for holder, var in self.items.items()},
            **{var: role for role, var in self.counters.items()},
            **{inner: places[left] for (_, left), (_, inner) in self.carried.items()},
        }
        commons = (common for _, _, common in self.matching.edits)
        return [(roles.get(var.root or var, identity(var)), var.path) for var in commons]


class _Run(NamedTuple):
    """Consecutive matching segments, with the `_Loop` for each adjacent pair."""

    start: int
    segments: list[list[Op]]
    loops: list[_Loop]

    @property
    def span(self) -> range:
        return range(self.start, self.start + len(self.segments) * len(self.segments[0]))


def _stays_inside(first: list[Op], second: list[Op], readers: Readers) -> bool:
    """Whether the first segment's results are read only inside these two segments."""
    both = Block([], first + second, [])
    inside = {*both.walk(), *both.nested()}
    return all(inside.issuperset(readers[var]) for op in first for var in op.outputs)


def _longest_run(
    ops: list[Op], container: _Container, position: int, start: int, size: int, readers: Readers
) -> _Run:
    run, shape = _Run(start, [ops[start : start + size]], []), None
    for at in range(position, len(container.cls.positions) - 1):
        first, offset = run.segments[-1], start + size * len(run.segments)
        second, loop = ops[offset : offset + size], _Loop(container, at, first)
        if not loop.matching.ops(first, second) or container not in loop.items:
            break
        shape = shape or loop.shape(first)
        if shape != loop.shape(first) or not _stays_inside(first, second, readers):
            break
        run.segments.append(second)
        run.loops.append(loop)
    return run


def _head(run: _Run) -> tuple[Op, list[Var]]:
    """What the loop iterates over, and the variables for each step's items."""
    loop = run.loops[0]
    head = Iteration("py::iterate", [holder.var for holder in loop.items], [Var(ANY)])
    items, total = list(loop.items.values()), len(loop.container.cls.positions)
    head.span = slice(loop.position or None, loop.position + len(run.segments) - total or None)
    if loop.container.cls.base == "ModuleDict":
        head.views = ("values",) * len(items)
    if "name" in loop.counters:
        head.inputs, head.views = [loop.container.var, *head.inputs], ("keys", *head.views)
        items.insert(0, loop.counters["name"])
    if "index" in loop.counters:
        head.first_index = loop.position
        items.insert(0, loop.counters["index"])
    return head, items


def _roll(program: Program, run: _Run, readers: Readers) -> tuple[list[Op], dict[Var, Var]]:
    """The loop's operators, and the replacements for the last segment's results."""
    loop, body, last = run.loops[0], run.segments[1], run.segments[-1]
    columns = zip(*(Block([], segment, []).walk() for segment in run.segments), strict=True)
    for column in columns:
        if column[1].kind == "prim::CallMethod":
            column[1].callees = tuple(callee for op in column for callee in program.callees(op))
    loop.matching.apply()
    initial = [first for first, _ in loop.carried.values()]
    inner = [var for _, var in loop.carried.values()]
    onward = [loop.matching.twins[left] for _, left in loop.carried]
    finals = [Var(var.type, var.hint) for var in onward]
    inside = {*Block([], last, []).walk(), *Block([], last, []).nested()}
    replacements = {}
    for ours, theirs in zip(body, last, strict=True):
        for var, left in zip(ours.outputs, theirs.outputs, strict=True):
            if not set(readers[left]) <= inside:
                if var not in onward:
                    initial.append(constant(UNDEFINED, var.type))
                    inner.append(Var(var.type, var.hint))
                    onward.append(var)
                    finals.append(Var(var.type, var.hint))
                replacements[left] = finals[onward.index(var)]
    head, items = _head(run)
    block = Block([*items, *inner], [*body, Op("py::continue", [constant(True), *onward], [])], [])
    return [head, Op("py::loop", [*head.outputs, *initial], finals, [block])], replacements


def _first_uses(block: Block) -> dict[_Container, dict[int, int]]:
    """For each container, the operator that first uses each of its children."""
    found: dict[_Container, dict[int, int]] = {}
    for index, op in enumerate(block.ops):
        for var in (var for inner in Block([], [op], []).walk() for var in inner.inputs):
            for container, position in _containers_on(var):
                found.setdefault(container, {}).setdefault(position, index)
    return found


def _find_runs(block: Block, readers: Readers) -> dict[int, _Run]:
    """Runs that do not overlap, by their starts. Outer containers take priority."""
    found, taken = dict[int, _Run](), set[int]()
    for container, uses in sorted(_first_uses(block).items(), key=lambda item: len(item[0].path)):
        total = len(container.cls.positions)
        # Slicing a subclass would call its constructor with other arguments.
        can_slice = container.cls.name == "ModuleList" and container.path
        least = max(2, min(total, _SHORTEST_PARTIAL_RUN) if can_slice else total)
        for position in range(total - least + 1):
            use = uses.get(position, len(block.ops))
            size = 0 if use in taken else uses.get(position + 1, -1) - use
            starts = range(use, max(use - size, -1), -1)
            runs = (
                _longest_run(block.ops, container, position, at, size, readers) for at in starts
            )
            fitting = [r for r in runs if len(r.segments) >= least and taken.isdisjoint(r.span)]
            if fitting:
                run = min(fitting, key=lambda run: (-len(run.segments), len(run.loops[0].carried)))
                found[run.start] = run
                taken.update(run.span)
    return found


def _roll_all(program: Program, block: Block) -> bool:
    """Returns whether it found a loop."""
    runs = _find_runs(block, readers := users(block))
    ops, replacements, position = list[Op](), dict[Var, Var](), 0
    while runs and position < len(block.ops):
        run = runs.get(position)
        made, left = _roll(program, run, readers) if run else ([block.ops[position]], {})
        substitute(Block([], made, []), replacements)
        ops += made
        replacements |= left
        position = run.span.stop if run else position + 1
    if runs:
        block.ops, block.outputs = ops, [resolved(var, replacements) for var in block.outputs]
    return bool(runs)


def reroll(program: Program) -> None:
    pending = [function.body for function in program.functions]
    while pending:
        block = pending.pop()
        while _roll_all(program, block):
            pass
        pending += [inner for op in block.ops for inner in op.blocks]
