"""Runs a decompiled model beside its archive, as torch's own interpreter runs that."""

import copy
import importlib.util
import inspect
import io
import re
import sys

import pytest
import torch
from support import stock
from torch.testing import assert_close

import torchshim as ts


def decompiled(archive):
    return ts.load(io.BytesIO(archive.getvalue())).to_python()


def source_of(archive):
    from torchshim.migrate.decompile.pipeline import translate
    from torchshim.migrate.decompile.source_text import formatted

    return own_code(formatted(translate(ts.load(io.BytesIO(archive.getvalue()))).code))


def own_code(source):
    """A `model.py` without the functions that end every one."""
    return source[: source.index("\ndef load(")]


def imported(folder):
    spec = importlib.util.spec_from_file_location(f"model_{folder.name}", folder / "model.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_same(actual, expected):
    """Stricter than assert_close, which takes a tuple for a list and an int for a float."""
    if isinstance(expected, torch.Tensor):
        assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
        assert actual.requires_grad == expected.requires_grad
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert isinstance(actual, list) == isinstance(expected, list)
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(actual), actual) == (type(expected), expected)


def _tensors(tree):
    if isinstance(tree, (dict, list, tuple)):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in _tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def _gradients(result, model):
    outputs = [tensor for tensor in _tensors(result) if tensor.requires_grad]
    parameters = [each for each in model.parameters() if each.requires_grad]
    if not outputs or not parameters:
        return []
    loss = sum(tensor.sin().sum() for tensor in outputs)
    return list(torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True))


def assert_same_calls(archive, calls, model=None):
    """Compares results, errors, changed arguments, gradients and state, call after call."""
    original = stock("load")(io.BytesIO(archive.getvalue()))
    model = decompiled(archive) if model is None else model
    assert model.training == getattr(original, "training", False)
    for method, args in calls:
        ours, theirs = (
            each if method == "forward" else getattr(each, method) for each in (model, original)
        )
        our_args, their_args = copy.deepcopy(args), copy.deepcopy(args)
        try:
            with torch.jit.optimized_execution(False):
                expected = theirs(*their_args)
        except Exception as error:
            with pytest.raises(Exception) as raised:
                ours(*our_args)
            named = f"{raised.type.__name__}: {raised.value}"
            assert str(error).strip().splitlines()[-1].strip().endswith(named.strip())
            continue
        actual = ours(*our_args)
        assert_same(actual, expected)
        assert_same(our_args, their_args)
        assert_same(_gradients(actual, model), _gradients(expected, original))
        assert_same(dict(model.state_dict()), dict(original.state_dict()))
    for method in {method for method, _ in calls}:
        declared = getattr(original, method).schema.arguments[1:]
        assert list(inspect.signature(getattr(model, method)).parameters) == [
            a.name for a in declared
        ]
    return model


def rescripted(folder):
    """The archive that is exported from a folder, as torch's own loader gives it."""
    from torchshim.deploy.folder import open_folder
    from torchshim.deploy.torchscript import write_torchscript

    assert write_torchscript(open_folder(folder), folder / "again.pt", None) == []
    return stock("load")(folder / "again.pt")


def round_trip(archive, directory):
    ts.decompile(ts.load(io.BytesIO(archive.getvalue())), directory / "round_trip")
    return rescripted(directory / "round_trip")


def _signature(method):
    """Without `self`, and without the packages of classes."""
    text = re.sub(r"__torch__[\w.]*\.", "", str(method.schema))
    return re.sub(r"\(\w+ \w+(, )?", "(", text, count=1)


def _outcome(model, method, args):
    try:
        with torch.jit.optimized_execution(False):
            return (model if method == "forward" else getattr(model, method))(*args)
    except torch.jit.Error as error:
        return re.sub(r"^\w+(\.\w+)*\.", "", str(error).strip().splitlines()[-1])


def assert_same_archive(archive, calls, again):
    """Compares the root's methods and attributes, and then results, errors and state by call."""
    original = stock("load")(io.BytesIO(archive.getvalue()))
    for name in original._c._method_names():
        assert _signature(again._c._get_method(name)) == _signature(original._c._get_method(name))
    assert again.training == getattr(original, "training", False)
    for method, args in calls:
        our_args, their_args = copy.deepcopy(args), copy.deepcopy(args)
        assert_same(_outcome(again, method, our_args), _outcome(original, method, their_args))
        assert_same(our_args, their_args)
        assert_same(dict(again.state_dict()), dict(original.state_dict()))
