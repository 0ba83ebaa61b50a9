"""The decompiler's steps, in order."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchshim.jit.module import Module
from torchshim.migrate.decompile.analyses.effects import is_custom
from torchshim.migrate.decompile.ir import NotDecompilable, Program
from torchshim.migrate.decompile.reading import read_program
from torchshim.migrate.decompile.rewrites.boundary import convert_at_the_boundary
from torchshim.migrate.decompile.rewrites.conditions import share_conditions
from torchshim.migrate.decompile.rewrites.constants import hoist_constants
from torchshim.migrate.decompile.rewrites.containers import recognise_containers
from torchshim.migrate.decompile.rewrites.control_flow import restore_exits
from torchshim.migrate.decompile.rewrites.enumerations import name_enumerations
from torchshim.migrate.decompile.rewrites.hints import improve_hints
from torchshim.migrate.decompile.rewrites.indexing import merge_indexing
from torchshim.migrate.decompile.rewrites.library import call_torch_itself
from torchshim.migrate.decompile.rewrites.loops import restore_iteration, restore_loops
from torchshim.migrate.decompile.rewrites.normal_form import normalise
from torchshim.migrate.decompile.rewrites.overflow import wrap_overflow
from torchshim.migrate.decompile.rewrites.placement import follow_the_model
from torchshim.migrate.decompile.rewrites.plain_values import simplify_plain_values
from torchshim.migrate.decompile.rewrites.repeats import drop_repeats, merge_repeated_calls
from torchshim.migrate.decompile.rewrites.scalars import restore_numbers
from torchshim.migrate.decompile.rewrites.settings import lift_settings
from torchshim.migrate.decompile.rewrites.simplification import simplify
from torchshim.migrate.decompile.rewrites.sizes import unbox_sizes
from torchshim.migrate.decompile.rewrites.tensor_idioms import restore_tensor_idioms
from torchshim.migrate.decompile.rewrites.training import note_fixed_modes
from torchshim.migrate.decompile.rewrites.unrolled_loops import reroll
from torchshim.migrate.decompile.rewrites.unused_code import (
    drop_stock_code,
    drop_uncalled_functions,
)
from torchshim.migrate.decompile.stock.layers import recognise_layers
from torchshim.migrate.decompile.writing.model_file import write_model


class Translation(NamedTuple):
    """The code of `model.py`, what its `build` takes, and what the user should know."""

    code: ast.Module
    weights: dict[str, Any]
    notes: list[str]


def _simplify_all(program: Program) -> None:
    for function in program.functions:
        simplify(function.body)


def recover_structure(program: Program, *, with_layers: bool = True) -> None:
    """Finds the layers and containers, and undoes what tracing and scripting did to values."""
    normalise(program)
    for function in program.functions:
        restore_loops(function)
        share_conditions(function)
    _simplify_all(program)
    improve_hints(program)
    unbox_sizes(program)
    restore_numbers(program)
    _simplify_all(program)
    if with_layers:
        recognise_layers(program)
    drop_stock_code(program)
    drop_uncalled_functions(program)
    call_torch_itself(program)
    drop_uncalled_functions(program)
    drop_repeats(program)
    merge_repeated_calls(program)
    recognise_containers(program)
    note_fixed_modes(program)
    name_enumerations(program)
    follow_the_model(program)
    lift_settings(program)
    convert_at_the_boundary(program)


def recover_statements(program: Program) -> None:
    """Finds the loops, exits and subscripts that the author wrote."""
    for function in program.functions:
        reroll(program, function)
        restore_exits(function)
        share_conditions(function)
    for function in program.functions:
        restore_iteration(program, function)
    _simplify_all(program)
    wrap_overflow(program)
    merge_indexing(program)
    restore_tensor_idioms(program)
    hoist_constants(program)
    simplify_plain_values(program)


def _note_custom_operators(program: Program, imports: Sequence[str]) -> None:
    ops = program.ops
    if not imports and (custom := sorted({op.kind for op in ops if is_custom(op)})):
        program.notes.append(
            f"model.py needs {', '.join(custom)}: import what registers them before it is used, "
            "or name that package with --import or imports="
        )


def translate(module: Module, imports: Sequence[str] = ()) -> Translation:
    """The weights share memory with the module."""
    try:
        program = read_program(module)
        recover_structure(program)
        recover_statements(program)
        _note_custom_operators(program, imports)
        return Translation(*write_model(program, imports), program.notes)
    except RecursionError:
        problem = "its modules or calls are nested too deeply for Python's recursion limit"
        raise NotDecompilable(f"cannot decompile the model: {problem}") from None
