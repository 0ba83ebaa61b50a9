"""Random scripted programs do the same once they are decompiled, scripted again or exported.

Set TORCHSHIM_RANDOM_PROGRAMS to the number of programs to try.
"""

import importlib.util
import io
import os
import random
import re
import sys
import warnings

import pytest
import torch
from decompiling import round_trip
from random_grammar import ERRORS, STATE
from random_programs import export_program, program
from support import archive_of, stock

import torchshim
from torchshim.migrate.export import chains

PROGRAMS = int(os.environ.get("TORCHSHIM_RANDOM_PROGRAMS", "12"))
EXPORTS = int(os.environ.get("TORCHSHIM_RANDOM_PROGRAMS", "3"))
CALLS = 5
RAISED = re.compile(rf"builtins\.({'|'.join(ERRORS)}): (.*)")
# TorchScript may narrow a declared Optional to int, and then reject a later assignment.
OWN_FAULTS = re.compile(r"INTERNAL ASSERT FAILED|'optional_\d+' previously had type int")


def arguments(seed):
    choose = random.Random(seed)
    first = torch.tensor([choose.randint(-4, 4) / 2 for _ in range(9)]).view(3, 3)
    second = choose.choice([first, first.t(), first + 1, torch.eye(3)])
    numbers = choose.randint(-3, 6), choose.choice([0.0, 0.3, -1.5, 2.0]), choose.random() < 0.5
    return first, second, *numbers, choose.choice(["a", "b", " é x"]), choose.choice([None, 0, 3])


def described(value):
    """Text that tells 1 from 1.0, a list from a tuple and takes all NaNs for one."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{value.tolist()}"
    if isinstance(value, (list, tuple)):
        return f"{type(value).__name__}({', '.join(map(described, value))})"
    return described([value.count, value.tensor]) if hasattr(value, "bump") else repr(value)


def state(model):
    modules = {"self": model, "left": model.left, "right": model.right}
    return {
        (name, kind): described(getattr(module, f"{kind}_state", "absent"))
        for name, module in modules.items()
        for kind in STATE
    }


def observe(model, seed):
    """What a call gives or raises, and what it leaves in its arguments and in the model."""
    given = arguments(seed)
    try:
        with torch.jit.optimized_execution(False):
            outcome = described(model(*given))
    except (ValueError, KeyError, ArithmeticError) as error:
        outcome = type(error).__name__, error.args[0]
    except torch.jit.Error as error:
        outcome = RAISED.search(str(error)).groups()
    return {"outcome": outcome, "arguments": described(given), **state(model)}


def archive_from(source, path, monkeypatch):
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    return archive_of(stock("script")(module.Model()))


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program_does_the_same(seed, tmp_path, monkeypatch):
    calls = range(seed * CALLS, (seed + 1) * CALLS)
    try:
        archive = archive_from(program(seed), tmp_path / f"program_{seed}.py", monkeypatch)
        original = stock("load")(archive)
        expected = [observe(original, call) for call in calls]
    except RuntimeError as error:
        if not OWN_FAULTS.search(str(error)):
            raise
        pytest.skip("TorchScript itself fails on the program")
    archive.seek(0)
    for model in (torchshim.load(archive).to_python(), round_trip(archive, tmp_path)):
        assert [observe(model, call) for call in calls] == expected


def rows(seed, size):
    """Halves, so that a sum is exact and falls on the same side of a threshold in any order."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-4, 5, (size, 3), generator=generator) / 2 for _ in range(2)]


def exported(archive, example):
    """The saved and loaded program, and export's notes."""
    batch = {0: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(record=True) as caught, torchshim.load(archive) as module:
        warnings.simplefilter("always")
        torch.export.save(module.export(example, dynamic_shapes=[batch] * 2), saved := io.BytesIO())
    saved.seek(0)
    return torch.export.load(saved).module(), [str(each.message) for each in caught]


@pytest.mark.parametrize("seed", range(EXPORTS))
def test_an_exported_random_program_is_right_at_each_size_it_accepts(seed, tmp_path, monkeypatch):
    if seed % 2:  # Short chains of branches are then cut as long ones are.
        monkeypatch.setattr(chains, "LONGEST", 2)
        monkeypatch.setattr(chains, "LINKS", 2)
    archive = archive_from(export_program(seed), tmp_path / f"exported_{seed}.py", monkeypatch)
    original = stock("load")(archive)
    archive.seek(0)
    try:
        program, notes = exported(archive, rows(seed, 4))
    except torchshim.TorchError as error:
        # The check that export makes is its last defence, and should find nothing.
        assert re.search(rf"exported_{seed}\.py(:|\", line )\d+", str(error)), error
        return
    for call, size in enumerate([4, 4, 1, 1, 1, 2, 2, 2, 0, 3, 6, 1, 2, 4]):
        given, expected_arguments = rows(seed + call, size), rows(seed + call, size)
        try:
            result = program(*given)
        except (AssertionError, RuntimeError) as error:
            if re.search("Guard failed|the program rejects", str(error)):
                assert size != 4 and any("the program rejects" in note for note in notes), error
                continue
            with pytest.raises(torch.jit.Error), torch.jit.optimized_execution(False):
                original(*expected_arguments)
            return  # A call that fails may leave the two in different states.
        try:
            with torch.jit.optimized_execution(False):
                expected = original(*expected_arguments)
        except RuntimeError as error:
            # The interpreter can lose a variable that nested loops carry under two names.
            if "Expected Tensor but got None" not in str(error):
                raise
            pytest.skip("TorchScript itself fails on the program")
        torch.testing.assert_close((result, given), (expected, expected_arguments))
