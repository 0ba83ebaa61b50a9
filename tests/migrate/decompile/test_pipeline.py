"""The table of passes, and the checks that run between them."""

import pytest
import zoo

import torchshim as ts
from torchshim.migrate.decompile.ir import TENSOR, Var
from torchshim.migrate.decompile.ir_reader import read_program
from torchshim.migrate.decompile.pipeline import PASSES, Pass, run_passes
from torchshim.migrate.decompile.rewrites.loops import restore_loops


def program():
    return read_program(ts.load(zoo.archive("loop_break_continue")))


def first(program, kind):
    return next(op for op in program.ops if op.kind == kind)


def read_an_undefined_value(program):
    first(program, "aten::mul").inputs[0] = Var(TENSOR)


def read_outside_the_block(program):
    program.functions[0].body.outputs = first(program, "aten::mul").outputs


def define_twice(program):
    first(program, "aten::mul").outputs = first(program, "aten::add").outputs


def drop_a_carried_value(program):
    first(program, "py::continue").inputs.pop()


def drop_a_result_of_a_branch(program):
    first(program, "prim::If").blocks[0].outputs.pop()


@pytest.mark.parametrize(
    "damage",
    [
        read_an_undefined_value,
        read_outside_the_block,
        define_twice,
        drop_a_carried_value,
        drop_a_result_of_a_branch,
    ],
)
def test_the_verifier_names_the_pass_that_broke_the_program(damage):
    with pytest.raises(AssertionError, match=f"^{damage.__name__} broke .*forward"):
        run_passes(program(), [*PASSES[:2], Pass(damage), *PASSES[2:]])


def test_a_pass_out_of_its_declared_order_is_named():
    with pytest.raises(AssertionError, match="restore_loops is out of"):
        run_passes(program(), PASSES[1:])
    with pytest.raises(AssertionError, match="print is out of"):
        run_passes(program(), [*PASSES[:2], Pass(print, before=(restore_loops,))])


def test_the_program_can_be_printed_after_a_pass(monkeypatch, capsys):
    monkeypatch.setenv("TORCHSHIM_PRINT_IR", "normalise,restore_exits")
    run_passes(program(), PASSES)
    _, early, late = capsys.readouterr().err.split("# after ")
    assert "prim::Loop(" in early and "py::break(" in late and "prim::Loop(" not in late
