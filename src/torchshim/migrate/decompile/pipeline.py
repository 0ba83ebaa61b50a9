"""The decompiler's passes, in order. Export runs a part of the same table."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchshim.jit.module import Module
from torchshim.migrate.decompile import syntax
from torchshim.migrate.decompile.analyses.effects import is_custom
from torchshim.migrate.decompile.ir import Program
from torchshim.migrate.decompile.ir_reader import read_program
from torchshim.migrate.decompile.printer import printed
from torchshim.migrate.decompile.recursion import room_to_recurse
from torchshim.migrate.decompile.rewrites.boundary import convert_at_the_boundary
from torchshim.migrate.decompile.rewrites.conditions import share_conditions
from torchshim.migrate.decompile.rewrites.constants import hoist_constants
from torchshim.migrate.decompile.rewrites.containers import recognise_containers
from torchshim.migrate.decompile.rewrites.control_flow import restore_exits
from torchshim.migrate.decompile.rewrites.enumerations import name_enumerations
from torchshim.migrate.decompile.rewrites.hints import improve_hints
from torchshim.migrate.decompile.rewrites.indexing import merge_indexing
from torchshim.migrate.decompile.rewrites.library import call_torch_itself
from torchshim.migrate.decompile.rewrites.limits import follow_the_limits
from torchshim.migrate.decompile.rewrites.loops import restore_iteration, restore_loops
from torchshim.migrate.decompile.rewrites.normal_form import normalise
from torchshim.migrate.decompile.rewrites.optional_attributes import hold_optional_attributes
from torchshim.migrate.decompile.rewrites.overflow import wrap_overflow
from torchshim.migrate.decompile.rewrites.placement import follow_the_device
from torchshim.migrate.decompile.rewrites.plain_values import simplify_plain_values
from torchshim.migrate.decompile.rewrites.precision import (
    follow_the_dtype,
    keep_plain_tensors_precise,
)
from torchshim.migrate.decompile.rewrites.repeats import drop_repeats, merge_repeated_calls
from torchshim.migrate.decompile.rewrites.scalars import restore_numbers
from torchshim.migrate.decompile.rewrites.settings import lift_settings
from torchshim.migrate.decompile.rewrites.shared_members import restore_shared_members
from torchshim.migrate.decompile.rewrites.simplification import simplify_all
from torchshim.migrate.decompile.rewrites.sizes import unbox_sizes
from torchshim.migrate.decompile.rewrites.tensor_idioms import restore_tensor_idioms
from torchshim.migrate.decompile.rewrites.training import follow_the_mode
from torchshim.migrate.decompile.rewrites.unrolled_loops import reroll
from torchshim.migrate.decompile.rewrites.unused_code import drop_other_methods, drop_unused_code
from torchshim.migrate.decompile.stock.known_code import recognise_functions
from torchshim.migrate.decompile.stock.layers import recognise_layers
from torchshim.migrate.decompile.verifier import verify
from torchshim.migrate.decompile.writing.model_file import write_model

Rewrite = Callable[[Program], None]


class Pass(NamedTuple):
    """A pass that must run after each one in `after`, and before each one in `before`."""

    run: Rewrite
    after: tuple[Rewrite, ...] = ()
    before: tuple[Rewrite, ...] = ()
    in_export: bool = True


PASSES = (
    Pass(normalise),
    Pass(restore_loops, after=(normalise,)),
    Pass(share_conditions, after=(restore_loops,)),
    Pass(simplify_all, after=(restore_loops,)),
    Pass(restore_shared_members, after=(normalise,), before=(improve_hints, recognise_layers)),
    Pass(improve_hints, before=(unbox_sizes,)),
    Pass(unbox_sizes, after=(simplify_all,)),
    Pass(restore_numbers, after=(unbox_sizes,), before=(recognise_layers, name_enumerations)),
    Pass(simplify_all, after=(restore_numbers,)),
    Pass(recognise_layers, after=(normalise,), before=(call_torch_itself,)),
    Pass(drop_unused_code),
    Pass(recognise_functions),
    Pass(call_torch_itself, after=(simplify_all, recognise_functions)),
    Pass(drop_unused_code, after=(call_torch_itself,)),
    Pass(drop_repeats, after=(unbox_sizes,), before=(merge_repeated_calls,)),
    Pass(name_enumerations, after=(call_torch_itself,), before=(restore_exits,)),
    Pass(keep_plain_tensors_precise, before=(follow_the_device,), in_export=False),
    Pass(follow_the_limits, before=(follow_the_device,), in_export=False),
    Pass(follow_the_device, after=(drop_unused_code,)),
    # Must run before a module's methods are merged, while each call can still get its own casts.
    Pass(
        follow_the_dtype,
        after=(name_enumerations,),
        before=(merge_repeated_calls,),
        in_export=False,
    ),
    Pass(follow_the_mode, after=(drop_repeats,), in_export=False),
    Pass(merge_repeated_calls),
    Pass(recognise_containers, after=(merge_repeated_calls,)),
    Pass(lift_settings, after=(recognise_containers,)),
    Pass(convert_at_the_boundary, before=(restore_exits,)),
    Pass(drop_other_methods, after=(recognise_containers,)),
    # Export leaves out what only makes the code readable. `torch.cond` needs branches with outputs.
    Pass(reroll, after=(recognise_containers,), before=(restore_exits,), in_export=False),
    Pass(restore_exits, after=(restore_loops,), in_export=False),
    Pass(share_conditions, after=(restore_exits,), in_export=False),
    Pass(restore_iteration, after=(restore_exits,), in_export=False),
    Pass(simplify_all, after=(restore_iteration,), in_export=False),
    Pass(wrap_overflow, after=(restore_loops,)),
    Pass(merge_indexing, after=(restore_loops,), before=(hoist_constants,), in_export=False),
    Pass(restore_tensor_idioms, after=(merge_indexing,), in_export=False),
    Pass(hoist_constants),
    Pass(hold_optional_attributes, after=(restore_iteration,), in_export=False),
    # This finds the lists that are only read, so no later pass may add a reader to one.
    Pass(simplify_plain_values, after=(restore_tensor_idioms, hoist_constants), in_export=False),
)


def run_passes(program: Program, passes: Sequence[Pass]) -> None:
    """TORCHSHIM_VERIFY_IR checks the program after each pass, and TORCHSHIM_PRINT_IR prints it."""
    done, shown = set[Rewrite](), os.environ.get("TORCHSHIM_PRINT_IR", "").split(",")
    for step in passes:
        name = step.run.__name__
        if not done.issuperset(step.after) or not done.isdisjoint(step.before):
            raise AssertionError(f"the pass {name} is out of its declared order")
        step.run(program)
        done.add(step.run)
        if name in shown or "all" in shown:
            print(f"# after {name}\n{printed(program)}", file=sys.stderr)
        if os.environ.get("TORCHSHIM_VERIFY_IR"):
            verify(program, name)


class Translation(NamedTuple):
    """The code of `model.py`, the weights for its `build`, and notes for the user."""

    code: ast.Module
    weights: dict[str, Any]
    notes: list[str]


def _note_custom_operators(program: Program, imports: Sequence[str]) -> None:
    if not imports and (custom := sorted({op.kind for op in program.ops if is_custom(op)})):
        program.notes.append(
            f"model.py needs {', '.join(custom)}: import what registers them before it is used, "
            "or name that package with --import or imports="
        )


@room_to_recurse()
def translate(module: Module, imports: Sequence[str] = ()) -> Translation:
    """Decompiles the module. The returned weights share memory with it."""
    program = read_program(module)
    run_passes(program, PASSES)
    _note_custom_operators(program, imports)
    code, weights = write_model(program, imports)
    if syntax.comment_on(code):
        program.notes.append("each line of model.py that rests on a guess ends in `# guess`")
    return Translation(code, weights, program.notes)
