"""Puts a class of `torch.nn` in the place of each module that is shown to do the same."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

from torchshim.migrate.decompile.ir import Class, Instance, Program
from torchshim.migrate.decompile.stock.attention import LOST_DROPOUT
from torchshim.migrate.decompile.stock.calls import StockCall, passing_on, redirect_calls
from torchshim.migrate.decompile.stock.constructors import is_library, stock_name
from torchshim.migrate.decompile.stock.layer_matching import Finding, find_stock_layers, forwards
from torchshim.migrate.decompile.stock.outlining import restore_calls
from torchshim.migrate.decompile.stock.uses import Use, has_attribute, uses_in

Findings = dict[Instance, Finding]


def _drop_idle_calls(program: Program) -> None:
    """A trace keeps the call of an Identity, and of a layer whose result nothing reads."""
    idle = [
        (cls, method.name)
        for cls in program.classes
        if is_library(cls) and stock_name(cls) and not cls.hooks and cls is not program.root.cls
        for method in forwards(cls)
        if method.is_traced and not method.body.ops and method.body.outputs[0].equals(None)
    ]
    redirect_calls(program, dict.fromkeys(idle))
    for cls, name in idle:
        del cls.methods[name]


def _is_agreed(cls: Class, findings: Findings) -> bool:
    """Whether all of its instances are recognised, and are called in the same way."""
    calls = [findings[each].calls for each in cls.instances if each in findings]
    return len(calls) == len(cls.instances) and all(each == calls[0] for each in calls)


def _allows(use: Use, instance: Instance, finding: Finding) -> bool:
    if use.action == "call":
        return use.name in finding.calls
    if use.action == "dispatch":
        is_unchanged = finding.calls.get(use.name) == passing_on(use.cls.methods[use.name])
        return use.name == "forward" and is_unchanged
    return use.action == "read" and has_attribute(finding.stock, instance, use.name)


def _has_stock_interface(root: Instance, finding: Finding) -> bool:
    """Whether the user can call the stock layer in every way that they called the archive."""
    names = list(inspect.signature(finding.stock.forward).parameters)
    for method in forwards(root.cls):
        given = [var.hint for var in method.body.inputs[1:]]
        if finding.calls[method.name] != passing_on(method) or given != names[: len(given)]:
            return False
    members = {*root.fields, *root.cls.methods} - set(finding.calls)
    return bool(finding.calls) and all(hasattr(finding.stock, name) for name in members)


def _misused(program: Program, findings: Findings, classes: set[Class]) -> Iterator[Class]:
    """The classes among `classes` that other code uses in a way that a stock layer cannot serve."""
    kept = [function for function in program.functions if function.owner not in classes]
    for use in set(uses_in(program, kept)):
        instances = use.cls.instances if use.cls in classes else ()
        if not all(_allows(use, each, findings[each]) for each in instances):
            yield use.cls
    for instance in findings:
        below = (child.cls for _, child in instance.named_modules() if child in findings)
        if instance.cls in classes and not classes.issuperset(below):
            yield instance.cls
    root = program.root
    if root.cls in classes and not _has_stock_interface(root, findings[root]):
        yield root.cls


def _listed(paths: list[str]) -> str:
    first, *others = [f"the layer {path!r}" if path else "the model" for path in paths]
    return f"{first} and {len(others)} more" if others else first


def _keep_traced_modes(program: Program, findings: Findings) -> None:
    modules = program.root.named_modules(into_layers=False)
    layers = {each: ".".join(path) for path, each in modules if each.layer}
    if fixed := [each for each in layers if each.training and findings[each].training is False]:
        for instance in fixed:
            instance.training = False
        program.notes.append(
            f"the trace fixed {_listed([layers[each] for each in fixed])} in evaluation mode, "
            "against the archive's flag: load() starts there too, until train() or eval()"
        )
    if unknown := [
        path for each, path in layers.items() if findings[each].layer.guess == LOST_DROPOUT
    ]:
        program.notes.append(
            f"the trace kept no dropout rate for {_listed(unknown)}: it is 0 until you set it"
        )


def recognise_layers(program: Program) -> None:
    """Sets the `layer` of each such module, and makes its callers call the stock `forward`."""
    _drop_idle_calls(program)
    restore_calls(program)
    findings = find_stock_layers(program)
    classes = {cls for cls in {each.cls for each in findings} if _is_agreed(cls, findings)}
    while misused := set(_misused(program, findings, classes)):
        classes -= misused
    calls: dict[tuple[Class, str], StockCall] = {}
    for instance, finding in findings.items():
        if instance.cls in classes:
            instance.layer = finding.layer
            calls |= {(instance.cls, name): call for name, call in finding.calls.items()}
    redirect_calls(program, calls)
    for cls in classes:
        cls.methods = {}
    _keep_traced_modes(program, findings)
