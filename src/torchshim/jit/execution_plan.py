"""`torch::jit::Code` and `torch::jit::ExecutionPlan`."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchshim._common.argument_checks import instance, utf8
from torchshim._common.text import printable
from torchshim._native import _ffi
from torchshim._native.handle import DefaultConstructible, Handle
from torchshim._native.library import check, lib, take, take_typed
from torchshim.jit.ir import Graph
from torchshim.jit.source import source_from
from torchshim.tensor import Values, as_tensor

# These opcodes only move values or jump, so showing their node's operator would mislead.
_MOVES = frozenset({"LOAD", "MOVE", "LOADC", "STORE", "STOREN", "DROP", "DROPR", "JMP", "RET"})
_MAX_CONSTANT_LENGTH = 60


class Instruction(NamedTuple):
    """One step of the interpreter. `x` and `n` are libtorch's operands X and N."""

    opcode: str
    x: int
    n: int
    operator: str | None
    source: str | None


def _compile(graph: Graph, function_name: str | bytes, *, optimize: bool = False) -> _ffi.NewHandle:
    if isinstance(function_name, bytes):
        function_name = function_name.decode("utf-8", "surrogateescape")
    name = utf8("function_name", function_name)
    return lib.ts_code_new(instance("graph", graph, Graph)._ptr, *name, optimize)


class Code(Handle, struct="ts_code"):
    """Bytecode, compiled from a copy of a graph. `str(code)` is its disassembly."""

    _ptr: _ffi.ts_code

    def __init__(self, graph: Graph, function_name: str | bytes = "forward") -> None:
        self._own(_compile(graph, function_name))

    @property
    def function_name(self) -> str:
        return take_typed(lib.ts_code_name(self._ptr))

    @property
    def graph(self) -> Graph:
        """A copy of the graph that it was compiled from."""
        return take_typed(lib.ts_code_graph(self._ptr))

    @property
    def num_inputs(self) -> int:
        return check(lib.ts_code_num_inputs(self._ptr))

    @property
    def num_outputs(self) -> int:
        return check(lib.ts_code_num_outputs(self._ptr))

    @property
    def register_size(self) -> int:
        return check(lib.ts_code_register_size(self._ptr))

    @property
    def constants(self) -> list[Any]:
        """The table that LOADC reads."""
        return take_typed(lib.ts_code_constants(self._ptr), as_tensor)

    @property
    def instructions(self) -> list[Instruction]:
        found = []
        for opcode, x, n, operator, place in take(lib.ts_code_instructions(self._ptr)):
            if opcode in _MOVES:
                operator = place = None
            source = source_from(place)
            found.append(Instruction(opcode, x, n, operator, str(source) if source else None))
        return found

    def __str__(self) -> str:
        table = [repr(constant)[:_MAX_CONSTANT_LENGTH] for constant in self.constants]
        lines = [self._summary()]
        for index, (opcode, x, n, operator, source) in enumerate(self.instructions):
            operands = "" if opcode in ("RET", "DROP") else f"{x} {n}" if n else f"{x}"
            detail = table[x] if opcode == "LOADC" else operator or ""
            comment = f"# {source}" if source else ""
            lines.append(f"{index:5}  {opcode:<16}{operands:<8}{detail:<28} {comment}".rstrip())
        return "\n".join(map(printable, lines))

    def _summary(self) -> str:
        counts = f"{self.num_inputs} inputs, {self.num_outputs} outputs"
        return f"{self.function_name}: {counts}, {self.register_size} registers"


class ExecutionPlan(DefaultConstructible, struct="ts_plan"):
    """A graph and its code, ready to run. Without a graph it is empty, and false."""

    _ptr: _ffi.ts_plan

    def __init__(self, graph: Graph | None = None, function_name: str | bytes = "forward") -> None:
        code = None if graph is None else Code(graph, function_name)
        self._own(lib.ts_plan_new())
        self.code = code

    @classmethod
    def optimized(cls, graph: Graph, function_name: str | bytes = "forward") -> ExecutionPlan:
        """A plan optimized by the libtorch passes that are valid for any input. It needs no run."""
        code = Code._adopt(_compile(graph, function_name, optimize=True))
        plan = cls()
        plan.code = code
        return plan

    @property
    def code(self) -> Code | None:
        """The plan's bytecode. Setting it also sets the graph, and None empties the plan."""
        return take_typed(lib.ts_plan_code(self._ptr))

    @code.setter
    def code(self, code: Code | None) -> None:
        if code is None:
            check(lib.ts_plan_clear(self._ptr))
        else:
            check(lib.ts_plan_set_code(self._ptr, instance("code", code, Code)._ptr))

    @property
    def graph(self) -> Graph | None:
        """A copy of the graph. Setting it compiles a copy, and None empties the plan."""
        code = self.code
        return None if code is None else code.graph

    @graph.setter
    def graph(self, graph: Graph | None) -> None:
        old = self.code
        name = "forward" if old is None else old.function_name
        self.code = None if graph is None else Code(graph, name)

    def __bool__(self) -> bool:
        return check(lib.ts_plan_is_set(self._ptr)) == 1

    def __call__(self, *inputs: object) -> Any:
        """Returns None, one value or a tuple. Raises TypeError for a wrong count or type."""
        request = Values(inputs)
        return take(lib.ts_plan_run(self._ptr, request), request.wrap)

    def _summary(self) -> str:
        code = self.code
        return "empty" if code is None else code._summary()
