"""Exports a model through an archive and a file, and compares the program with the model."""

import copy
import io
import warnings

import torch
from support import scripted
from torch.testing import assert_close

DYNAMIC = torch.export.Dim.DYNAMIC


def saved_and_loaded(model, example, dynamic_shapes=None):
    """The program, and its notes."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program = scripted(model).export(example, dynamic_shapes=dynamic_shapes)
    torch.export.save(program, saved := io.BytesIO())
    saved.seek(0)
    return torch.export.load(saved), " ".join(str(each.message) for each in caught)


def assert_alike(exported, model, calls):
    for call in calls:
        expected = model(*copy.deepcopy(call))
        with torch.no_grad():
            assert_close(exported(*copy.deepcopy(call)), expected, rtol=1e-4, atol=1e-5)
