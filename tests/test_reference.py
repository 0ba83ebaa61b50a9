"""docs/api.md names everything that is public, and lists each member under its own class."""

import dataclasses
import inspect
import re

import pytest
from support import ROOT

import torchshim

REFERENCE = (ROOT / "docs" / "api.md").read_text()
MODULES = torchshim, torchshim.ddp, torchshim.compat
PUBLIC = [(name, getattr(module, name)) for module in MODULES for name in module.__all__]


def names_in_code(text):
    """The names that begin a code span or follow a dot in one, without those of arguments."""
    spans = (re.sub(r"\(.*?\)", "", span) for span in re.findall(r"`([^`]+)`", text))
    return {name for span in spans for name in re.findall(r"(?:^|\.)(\w+)", span)}


def entries(reference):
    """For each name in the first cell of a table's row, the text of all its rows."""
    found = {}
    for row in re.findall(r"^\| .*", reference, re.MULTILINE):
        for name in names_in_code(row.split(" | ")[0]):
            found[name] = found.get(name, "") + row
    # In the table of what all handles share, `h` is a handle and `T` is its class.
    found["Handle"] = found["DefaultConstructible"] = found["h"] + found["T"]
    found["Snapshot"] += (ROOT / "docs" / "ddp-keys.md").read_text()
    return found


def members(cls):
    """The public members that torchshim's classes add to those of any other base class."""
    ours, inherited = set(), set()
    for base in cls.__mro__:
        fields = dataclasses.fields(base) if dataclasses.is_dataclass(base) else ()
        if base.__module__.startswith("torchshim"):
            ours.update(vars(base), (field.name for field in fields))
        elif base.__module__.startswith("torch."):
            inherited.update(vars(base), inspect.get_annotations(base))
    return {name for name in ours - inherited if not name.startswith("_")}


def undocumented(reference):
    rows = entries(reference)
    missing = {name for name, value in PUBLIC if name not in rows and not inspect.ismodule(value)}
    for name, value in PUBLIC:
        if inspect.isclass(value):
            text = "".join(rows.get(base.__name__, "") for base in value.__mro__)
            missing |= {f"{name}.{member}" for member in members(value) - names_in_code(text)}
    return sorted(missing)


def test_the_reference_is_complete():
    assert undocumented(REFERENCE) == []


@pytest.mark.parametrize(
    ("old", "new", "missed"),
    [
        ("`Block` | `inputs`, `outputs`,", "`Block` | `inputs`,", "Block.outputs"),
        ("`path`, `format`, `methods`,", "`path`, `format`,", "AuditEntry.methods"),
        ("| `live_handles()` |", "| |", "live_handles"),
    ],
)
def test_a_name_that_stands_only_elsewhere_is_missed(old, new, missed):
    assert undocumented(REFERENCE.replace(old, new)) == [missed]
