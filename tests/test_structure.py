"""The rules in docs/architecture.md."""

import ast
import functools
import graphlib
import re
import runpy

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "torchshim"

# Each may import from itself and from the rows before it. The longest matching name counts.
WRAPPER_LAYERS = [
    {"errors"},
    {"_common"},
    {"_native", "_formats"},
    # These three helpers call the shim or the bridge.
    {"_common.numpy_arrays", "_common.sole_thread", "_common.uninterrupted_exit"},
    {"tensor", "_workarounds", "ddp.torch_internals"},
    {"jit", "data", "ddp.logging_data"},
    {"ddp.snapshot", "ddp.usage_records"},
]
TOOL_LAYERS = [
    {"ddp.recording", "tracing"},
    {"ddp.reading", "migrate"},
    {"ddp.diagnosing", "compat"},
    {"ddp", "ddp.reporting", "deploy"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
DEPTH = {part: i for i, layer in enumerate(WRAPPER_LAYERS + TOOL_LAYERS) for part in layer}
DOORS = {
    ("jit.module", "export", "migrate.export.export"),
    ("jit.module", "to_python", "migrate.decompile.in_memory"),
    ("jit.module", "to_torch", "migrate.view.torch_view"),
}


def sources():
    """Each module's text, by its name below `torchshim`."""
    paths = {".".join(p.relative_to(SOURCE).with_suffix("").parts): p for p in SOURCE.rglob("*.py")}
    return {name.removesuffix(".__init__"): path.read_text() for name, path in paths.items()}


@functools.cache
def nodes_of(text):
    return list(ast.walk(ast.parse(text)))


@functools.cache
def imports_of(text):
    return list(imported_names(ast.parse(text)))


def part_of(module):
    return max((part for part in DEPTH if f"{module}.".startswith(f"{part}.")), key=len)


def is_tool(module):
    return DEPTH[part_of(module)] >= len(WRAPPER_LAYERS)


def imported_names(node, function=None):
    """Each (dotted name, function around the import), wherever the import stands."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, function) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        yield from ((f"{node.module}.{alias.name}", function) for alias in node.names)
    for child in ast.iter_child_nodes(node):
        inner = node.name if isinstance(node, ast.FunctionDef) else function
        yield from imported_names(child, inner)


def imports(modules):
    """Each (importer, imported module) of ours, apart from the doors."""
    for importer, text in modules.items():
        for name, function in imports_of(text):
            package, *path = name.split(".")
            prefixes = (".".join(path[:n]) for n in range(len(path), 0, -1))
            target = next((prefix for prefix in prefixes if prefix in modules), "__init__")
            if package == "torchshim" and (importer, function, target) not in DOORS:
                yield importer, target


def upward_imports(modules):
    return [
        (importer, target)
        for importer, target in imports(modules)
        if part_of(importer) != part_of(target)
        and DEPTH[part_of(target)] >= DEPTH[part_of(importer)]
    ]


def circle(modules):
    order = graphlib.TopologicalSorter()
    for importer, target in imports(modules):
        order.add(importer, target)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def private_reaches(modules):
    """Where a tool uses the shim itself, or a private name of the wrappers."""
    names = {
        name
        for module, text in modules.items()
        if not is_tool(module)
        for groups in re.findall(r"def (_[a-z]\w*)|self\.(_[a-z]\w*)|^ +(_[a-z]\w*):", text, re.M)
        for name in groups
    } - {"_replace"}  # a public method of named tuples
    found = [
        (importer, target)
        for importer, target in imports(modules)
        # The package lists the handles' public names, and `torchshim build` builds the shim.
        if is_tool(importer)
        and part_of(target) == "_native"
        and importer not in ("__init__", "cli.setup")
    ]
    for module in filter(is_tool, modules):
        found += [
            (module, node.attr)
            for node in nodes_of(modules[module])
            if isinstance(node, ast.Attribute)
            and node.attr in names
            and ast.unparse(node.value) not in ("self", "os")
        ]
    return found


def python_jit_uses(modules):
    """Where the code reaches into torch's Python JIT, which only `compat` may hand over to."""
    return [
        (module, node.attr)
        for module, text in modules.items()
        if part_of(module) != "compat"
        for node in nodes_of(text)
        if isinstance(node, ast.Attribute)
        and (node.attr.startswith("_jit_") or ast.unparse(node) == "torch.jit")
    ]


@pytest.mark.parametrize("rule", [upward_imports, circle, private_reaches, python_jit_uses])
def test_the_source_keeps_the_rule(rule):
    assert not rule(sources())


@pytest.mark.parametrize(
    ("rule", "module", "addition"),
    [
        (upward_imports, "jit.ir", "def f():\n    from torchshim.tracing.trace import trace"),
        (upward_imports, "jit.module", "def f():\n    import torchshim.migrate.export.export"),
        (upward_imports, "data.loader", "from torchshim.jit import ir"),
        (upward_imports, "tensor", "from torchshim import load"),
        (circle, "jit.graph_drawing", "if TYPE_CHECKING:\n    from torchshim.jit.ir import Graph"),
        (circle, "jit.objects", "def f():\n    from torchshim.jit import policies"),
        (private_reaches, "migrate.view.torch_view", "node._ptr"),
        (private_reaches, "tracing.tracing_session", "from torchshim._native.library import lib"),
        (python_jit_uses, "_common.dispatcher", "torch._C._jit_get_all_schemas()"),
        (python_jit_uses, "migrate.view.torch_view", "torch.jit.script(model)"),
    ],
)
def test_a_broken_rule_is_caught(rule, module, addition):
    modules = sources()
    modules[module] += addition
    assert rule(modules)


def test_the_stub_matches_the_header():
    generator = runpy.run_path(str(ROOT / "tools" / "generate_stub.py"))
    assert generator["STUB"].read_text() == generator["stub_text"](), "run `make format`"


def test_every_workaround_is_listed():
    folders = ROOT / "csrc" / "workarounds", SOURCE / "_workarounds"
    names = {path.stem for folder in folders for path in folder.glob("[a-z]*.*")}
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert names and [name for name in names if f"`{name}" not in page] == []


def test_every_c_function_is_used():
    python = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    declared = re.findall(
        r"^ts_\w+ (ts_\w+)\(", (ROOT / "csrc" / "torchshim.h").read_text(), re.MULTILINE
    )
    assert len(declared) > 100 and [name for name in declared if f"lib.{name}" not in python] == []
