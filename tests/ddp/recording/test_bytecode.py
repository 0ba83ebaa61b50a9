"""What is read from bytecode, which differs between versions of Python."""

import sys

import pytest

from torchshim.ddp.recording.bytecode import discards_result, loops_around


def seen_from(source):
    """The code and the offset at which the source first calls `here`."""
    places = []

    def here(*_):
        places.append((sys._getframe(1).f_code, sys._getframe(1).f_lasti))

    exec(source, {"here": here})
    return places[0]


@pytest.mark.parametrize(
    "source, kinds",
    [
        ("here()", []),
        ("for _ in 'a':\n  pass\nhere()", []),
        ("for _ in 'a':\n  here()", ["for"]),
        ("for _ in 'a':\n  n = 1\n  while n:\n    here()\n    n -= 1", ["while", "for"]),
        ("try:\n  x = 1\nexcept OSError:\n  x = 2\nhere()\nif x:\n  x += 1\nx += 1", []),
        ("for x in 'ab':\n  try:\n    here()\n  except OSError:\n    continue\n  y = x", ["for"]),
    ],
)
def test_the_loops_around_a_call(source, kinds):
    assert ["for" if loop.is_for else "while" for loop in loops_around(*seen_from(source))] == kinds


@pytest.mark.parametrize(
    "source, is_discarded",
    [("here(1)", True), ("x = here(1)", False), ("here(*[1])", True), ("str(here())", False)],
)
def test_whether_a_result_is_used(source, is_discarded):
    assert discards_result(*seen_from(source)) == is_discarded
