"""The rules in docs/architecture.md, and the manual's claim to be complete."""

import ast
import inspect
import re

from support import ROOT

import torchshim

SOURCE = ROOT / "src" / "torchshim"
LAYERS = [
    {"errors"},
    {"_native"},
    {"_files", "_text", "_torch", "_arrays"},
    {"tensor"},
    {"jit", "data", "ddp"},
    {"compat"},
    {"cli"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def test_imports_go_one_way():
    for path in SOURCE.rglob("*.py"):
        home = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        modules = [
            node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        ]
        parts = {module.split(".")[1] for module in modules if module.startswith("torchshim.")}
        if home in DEPTH:
            assert all(DEPTH[part] < DEPTH[home] for part in parts - {home}), path


def test_every_c_function_is_used():
    python = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    declared = re.findall(
        r"^ts_\w+ (ts_\w+)\(", (ROOT / "csrc" / "torchshim.h").read_text(), re.MULTILINE
    )
    assert len(declared) > 100 and [name for name in declared if f"lib.{name}" not in python] == []


def test_the_reference_names_everything_that_is_public():
    reference = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "ddp-keys.md"))
    names = set()
    for module in (torchshim, torchshim.ddp, torchshim.compat):
        for name in module.__all__:
            names.add(name)
            if inspect.isclass(public := getattr(module, name)):
                own = (base for base in public.__mro__ if base.__module__.startswith("torchshim"))
                names.update(member for base in own for member in vars(base) if member[0] != "_")
    assert [name for name in sorted(names) if not re.search(rf"\b{name}\b", reference)] == []
