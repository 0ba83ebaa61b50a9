"""torch's private names, apart from those of `nn.Module` and those that the DDP recorder wraps."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torchshim._checks import is_from, wrong_type
from torchshim._trees import map_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

# THPVariable_Wrap(const at::TensorBase&), which every C++ extension returns its tensors through.
_WRAP_SYMBOL = "_Z16THPVariable_WrapRKN2at10TensorBaseE"


def is_torch(value: object, class_name: str = "Tensor") -> bool:
    """Whether `value` is a `torch.<class_name>`. Never imports torch."""
    return is_from("torch", class_name, value)


def is_nn_module(value: object) -> bool:
    return is_from("torch.nn", "Module", value)


def is_script_object(value: object) -> bool:
    """Whether `value` is torch's Python wrapper of a TorchScript object."""
    return is_from("torch._C", "ScriptObject", value)


def script_object_of(script_module: Any) -> Any:
    """The `torch.ScriptObject` in a `ScriptModule`, or None if that runs as Python."""
    return getattr(script_module, "_c", None)


def script_object_address(script_object: Any) -> int:
    """The address of its `c10::ivalue::Object`, which torch uses as its hash."""
    address: int = sys.modules["torch._C"].ScriptObject.__hash__(script_object)
    return address


def keep_class_uncompiled(namespace: dict[str, Any]) -> None:
    """Stops the `ScriptModule` subclass with this body from compiling each of its instances."""
    namespace["_disable_script_meta"] = True


def _modifier(function: object) -> str:
    """The first word of the mark that a decorator of `torch.jit` left on a function."""
    mark = getattr(function, "_torchscript_modifier", "") if inspect.isfunction(function) else ""
    return str(mark).partition(" ")[0]


def is_exported(function: object) -> bool:
    """Whether a function was marked with `@torch.jit.export`."""
    return _modifier(function) == "export"


def is_unused(function: object) -> bool:
    """Whether compiled code raises an error in the place of calling it: `@torch.jit.unused`."""
    return _modifier(function) in ("unused", "_drop")


def is_ignored(function: object) -> bool:
    """Whether the compiler leaves it as Python: `@torch.jit.ignore`, or an unused function."""
    return _modifier(function) == "ignore" or is_unused(function)


def set_compiled_form(scripted: Any, function: object | None) -> None:
    """Has `torch.compile` follow `function` in the place of `scripted`, or with None, skip it."""
    scripted._torchdynamo_disable = function is None
    if function is not None:
        scripted._torchdynamo_inline = function


class _ClassTypeName(str):
    def kind(self) -> str:
        return "ClassType"


def script_type(text: str) -> Any:
    """Torch's object for a type as graphs print it, or the text itself if it names a class."""
    import torch

    try:
        return torch._C.parse_schema(f"f({text} x) -> ()").arguments[0].type
    except RuntimeError:
        return _ClassTypeName(text)


def is_tracing() -> bool:
    """Whether this thread records a trace, of ours or of torch's."""
    return bool(sys.modules["torch._C"]._is_tracing())


def script_error_class() -> type[Exception]:
    """What torch's Python JIT raises for a `raise` in TorchScript, if this torch has it."""
    return getattr(sys.modules.get("torch.jit"), "Error", Exception)


def tensor_impl(tensor: Any) -> int:
    """The address of a torch tensor's TensorImpl."""
    address: int = tensor._cdata
    return address


def generator_impl(generator: Any) -> int:
    """The address of a torch generator's GeneratorImpl."""
    address: int = generator._cdata
    return address


@functools.cache
def torch_wrapper() -> int:
    """The address of the function that gives a native tensor its one `torch.Tensor`."""
    import torch

    # The search goes on in the libraries that this one links, wherever they are installed.
    extension = ctypes.CDLL(torch._C.__file__)
    return ctypes.cast(getattr(extension, _WRAP_SYMBOL), ctypes.c_void_p).value or 0


def pinned(batch: Any) -> Any:
    """A batch of any structure in pinned memory, by the rules of torch's DataLoader."""
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)


def collates_tensors_as_usual() -> bool:
    """Whether `default_collate` stacks tensors, which a program can change for the process."""
    import torch
    from torch.utils.data._utils import collate

    return collate_functions().get(torch.Tensor) is collate.collate_tensor_fn


def collate_functions() -> dict[Any, Any]:
    """What `default_collate` calls for each type."""
    from torch.utils.data._utils import collate

    return collate.default_collate_fn_map


def hook_tables(module: Any) -> list[dict[int, Any]]:
    """The hooks that calling this `nn.Module` would run, its own and those for all modules."""
    shared = vars(sys.modules["torch.nn.modules.module"])
    kinds = "_forward_hooks", "_forward_pre_hooks"
    return [table for kind in kinds for table in (getattr(module, kind), shared[f"_global{kind}"])]


def submodules_of(module: Any) -> dict[str, Any]:
    submodules: dict[str, Any] = module._modules
    return submodules


def buffers_of(module: Any) -> dict[str, Any]:
    buffers: dict[str, Any] = module._buffers
    return buffers


def mode_counters() -> tuple[Callable[[], int], ...]:
    """Each counts the modes, such as a default device, that take over torch's calls here."""
    torch_c = sys.modules["torch._C"]
    return torch_c._len_torch_function_stack, torch_c._len_torch_dispatch_stack


def gpu_stream_in_use() -> tuple[int, int, int] | None:
    """This thread's CUDA stream as c10 packs it, or None if asking would start CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    stream = torch.cuda.current_stream()
    return stream.stream_id, stream.device_index, stream.device_type


def uncompiled(model: Any) -> Any:
    """What `torch.compile` wrapped in `model`, or else `model`."""
    return getattr(model, "_orig_mod", model)


def hidden_from_dynamo(function: Function) -> Function:
    """`torch.compile` starts no graph in it or its callees. This does not import the compiler."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unwrap_ddp(model: Any) -> Any:
    """The DistributedDataParallel that `model` is, compiled or not."""
    inner = uncompiled(model)
    if not hasattr(getattr(inner, "logger", None), "_get_ddp_logging_data"):
        raise wrong_type("the model", "a DistributedDataParallel", model)
    return inner


def logger_maps(logger: Any) -> tuple[dict[str, str], dict[str, int]]:
    """Copies of the two maps of a DistributedDataParallel's logger."""
    data = logger._get_ddp_logging_data()
    return data.strs_map, data.ints_map


def set_ddp_sample_rate(model: Any, steps: int) -> None:
    model._set_ddp_runtime_logging_sample_rate(steps)


def ddp_layout(model: Any, module: Any) -> dict[str, Any]:
    """The parameters' names in the order of the reducer's indices, and whether forward can wait.

    The names are those in `module`, as `replicate` gives DDP only a list of parameters.
    """
    known = {id(parameter): name for name, parameter in module.named_parameters()}
    names = [
        known.get(id(parameter), name)
        for name, parameter in model.module.named_parameters()
        if parameter.requires_grad and name not in model.parameters_to_ignore
    ]
    _, settings = logger_maps(model.logger)
    syncs = (model.modules_buffers and settings.get("broadcast_buffers")) or settings.get(
        "has_sync_bn"
    )
    return {"parameter_names": names, "syncs_buffers": bool(syncs)}


def uses_python_reducer(model: Any) -> bool:
    """Whether `optimize_ddp="python_reducer"` was in force when the DDP model was built."""
    return bool(model._use_python_reducer)


def dispatcher_schema(name: str, overload: str) -> Any:
    """An operator's `torch.FunctionSchema`, or None if only the interpreter has the operator."""
    import torch

    try:
        return torch._C._dispatch_find_schema_or_throw(name, overload).schema()
    except RuntimeError:
        return None


def operator_packet(kind: str) -> Any:
    """`torch.ops.aten.add` for "aten::add". None if Python has no such operator."""
    import torch

    namespace, _, name = kind.partition("::")
    return getattr(getattr(torch.ops, namespace), name, None)


def intercepting(handler: Any) -> Any:
    """A context in which `handler(schema, args, kwargs)` runs in the place of every operator."""
    return _interceptor()(handler)


@functools.cache
def _interceptor() -> Any:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Interceptor(TorchDispatchMode):
        def __init__(self, handler: Any) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Skipping it means importing it, which takes seconds.

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(func._schema, args, kwargs or {})

    return Interceptor


def call_watching_operators(watch: Any, function: Any) -> Any:
    """Calls `function`, and `watch(operator, schema, args, kwargs)` before each operator."""

    def handler(schema: Any, args: Any, kwargs: Any) -> Any:
        operator = getattr(operator_packet(schema.name), schema.overload_name or "default")
        watch(operator, schema, args, kwargs)
        return operator(*args, **kwargs)

    with intercepting(handler):
        return function()


def version_of(tensor: Any) -> int:
    """A number that grows whenever the tensor, or a view of it, is changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def memory_of(tensor: Any) -> int:
    """A number that a tensor has in common with its views only, for as long as it lives."""
    import torch

    return int((tensor.untyped_storage() if tensor.layout == torch.strided else tensor)._cdata)


def has_known_values(tensor: Any) -> bool:
    """Whether a tensor under `torch.export` is a constant, and no stand-in for any values."""
    return getattr(tensor, "constant", None) is not None


def forget_values(tensor: Any) -> None:
    """Makes a constant under `torch.export`, and each view of it, a stand-in for any values."""
    if has_known_values(tensor):
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def assert_when_run(flag: Any, message: str) -> None:
    """Puts a check into an exported program. On a GPU, a failed one would end the CUDA context."""
    import torch

    torch._assert_async(flag if flag.is_cpu else flag.cpu(), message)


def expect(condition: Any) -> None:
    """Lets torch reason from a condition on sizes, which the program checks when it runs."""
    import torch

    torch._check(condition)


def example_and_bound(size: Any) -> tuple[int, int | None]:
    """A symbolic size in the example, or 0 if values decide it, and its upper bound if any."""
    shapes, expression = size.node.shape_env, size.node.expr
    example, upper = expression.subs(example_values(shapes)), shapes.bound_sympy(expression).upper
    return int(example) if example.is_Integer else 0, int(upper) if upper < 2**31 else None


def example_values(shape_env: Any) -> dict[Any, int]:
    """The example's value of each symbol that stands for a dynamic size."""
    values = getattr(shape_env, "backed_var_to_val", None)  # `var_to_val` in older versions
    values = shape_env.var_to_val if values is None else values
    return {symbol: int(value) for symbol, value in values.items() if value.is_Integer}


def as_python(expression: Any, names: dict[Any, str]) -> str:
    """A sympy expression over sizes as text, with names in the place of some of its parts."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    named = {part: sympy.Symbol(name, integer=True) for part, name in names.items()}
    return str(PythonPrinter().doprint(expression.xreplace(named)))


def as_function(expression: Any, symbols: list[Any]) -> Callable[..., Any]:
    """An expression over these symbols as a function, which is far faster than sympy."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    names = {symbol: f"size{number}" for number, symbol in enumerate(symbols)}
    text = f"lambda {', '.join(names.values())}: {as_python(expression, names)}"
    function: Callable[..., Any] = eval(text, dict(SYMPY_INTERP))
    return function


def knowing_small_constants() -> Any:
    """A context in which export follows the values of a tensor such as `torch.tensor(x.shape)`.

    Torch does so only for a single value. This holds for the whole process meanwhile.
    """
    from unittest.mock import patch

    from torch._subclasses import fake_tensor

    return patch.object(fake_tensor, "CONSTANT_NUMEL_LIMIT", 8)


def ignoring_sizes_of_one(ignores: bool) -> Any:
    """A context in which export never asks whether a dynamic size is 1, but takes it not to be."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=ignores)  # type: ignore[attr-defined]


@contextlib.contextmanager
def new_fake_mode() -> Iterator[None]:
    """A context in which tensors have shapes but no values, and take no memory."""
    from unittest.mock import patch

    from torch._subclasses.fake_tensor import FakeTensorMode, log
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shapes = ShapeEnv()
    # Without a graph, nothing claims the symbols that stand for a tensor's values.
    with (
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes),
        shapes.ignore_fresh_unbacked_symbols(),
        patch.object(log, "disabled", True),  # It would print each error that it raises.
    ):
        yield


def symbols_so_far() -> dict[Any, Any]:
    """Its keys are the symbols of the export under way, in order, and it goes on growing."""
    import torch

    mode: Any = torch._guards.detect_fake_mode()
    return mode.shape_env.var_to_range if mode and mode.shape_env else {}


@contextlib.contextmanager
def assuming(decide: Callable[[Any, Any], bool | None]) -> Iterator[None]:
    """Asks `decide(expression, shape_env)` where torch would fail on what only values decide.

    The program checks each answer when it runs. With None, torch fails as before.
    """
    import sympy
    import torch
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes: Any = getattr(torch._guards.detect_fake_mode(), "shape_env", None)
    evaluate = type(shapes).evaluate_expr

    def evaluated(expression: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(shapes, expression, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not expression.is_Relational or (truth := decide(expression, shapes)) is None:
                raise
        shapes.guard_or_defer_runtime_assert(expression if truth else ~expression, "not empty")
        return sympy.true if truth else sympy.false

    shapes.evaluate_expr = evaluated
    try:
        yield
    finally:
        vars(shapes).pop("evaluate_expr", None)


def has_guards_on_sizes(program: Any) -> bool:
    """Whether it requires more of its inputs' sizes than ranges, and that some are equal."""
    from torch.export.exported_program import _get_shape_env

    shapes = _get_shape_env(program.graph_module)
    guards = shapes.guards if program._guards_code else []
    return any(shapes.replace(guard.expr).free_symbols for guard in guards)


def decomposition_of(operator: Any) -> Callable[..., Any]:
    """Torch's own Python form of an operator, in simpler ones."""
    from torch._decomp import decomposition_table

    function: Callable[..., Any] = decomposition_table[operator]
    return function


@contextlib.contextmanager
def recording_below_autograd() -> Iterator[None]:
    """Makes the export under way record operators as autograd hands them on, in the same graph."""
    from unittest.mock import patch

    from torch._decomp import core_aten_decompositions
    from torch.fx.experimental import proxy_tensor

    outer: Any = proxy_tensor.get_proxy_mode()
    if outer is None or not outer.pre_dispatch:
        yield
        return
    # Other runtimes lack the operators that only a backward pass uses.
    plain = {op: form for op, form in core_aten_decompositions().items() if "backward" in op.name()}
    inner = proxy_tensor.ProxyTorchDispatchMode(
        outer.tracer,
        outer.tracing_mode,
        _allow_fake_constant=outer._allow_fake_constant,
        _error_on_data_dependent_ops=outer._error_on_data_dependent_ops,
        decomposition_table=plain,
    )
    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
        patch.multiple(
            proxy_tensor._CURRENT_MAKE_FX_TRACER, pre_dispatch=False, decomposition_table=plain
        ),
        inner,
    ):
        yield


def not_recording() -> Any:
    """A context whose operators stay out of the export under way."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())


def traced_apart(function: Any, outside: list[Any]) -> Any:
    """A graph of `function()` over the values that it may read, apart from any export under way."""
    from torch._higher_order_ops.utils import reenter_make_fx
    from torch.fx.experimental import proxy_tensor

    make_fx: Any = reenter_make_fx if proxy_tensor.get_proxy_mode() else proxy_tensor.make_fx
    with proxy_tensor.disable_proxy_modes_tracing():
        return make_fx(lambda *_: function())(*outside)


def placeholder(graph: Any, name: str, value: Any) -> Any:
    """A new input of an fx graph, which knows the shape of the value that it stands for."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, extract_val

    node = graph.placeholder(name)
    with disable_proxy_modes_tracing():
        node.meta["val"] = extract_val(value)
    return node


def recorded_without_running(operator: Any, args: Any, results: Callable[[], Any]) -> Any:
    """Adds an operator to the export under way. `results` makes tensors of its results' shapes."""
    from torch.fx.experimental import proxy_tensor

    with proxy_tensor.disable_proxy_modes_tracing():
        made = results()
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is not None:
        given = map_leaves(mode.tracer.unwrap_proxy, args)
        proxy = mode.tracer.create_proxy("call_function", operator, given, {})
        proxy_tensor.track_tensor_tree(made, proxy, constant=None, tracer=mode.tracer)
    return made


def clone_node(node: Any) -> Any:
    """Adds a copy of a node's tensor to the end of its fx graph."""
    import torch
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    with disable_proxy_modes_tracing():
        copy.meta["val"] = node.meta["val"].clone()
    return copy


def cond_of_graphs(flag: Any, graphs: Any, outputs: Any, operands: list[Any]) -> list[Any]:
    """Records a `torch.cond` without running its graphs. `outputs` has the results of each."""
    import torch
    from torch._higher_order_ops.cond import _merge_output
    from torch._higher_order_ops.utils import unique_graph_id
    from torch.fx.experimental import proxy_tensor
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    cond = torch.ops.higher_order.cond
    # It has no kernel for the key of our private generator, under which a program is checked.
    cond.fallthrough(torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode"))
    fake_mode: Any = torch._guards.detect_fake_mode([flag, *outputs[0]])
    with proxy_tensor.disable_proxy_modes_tracing():
        merged: list[Any] = [_merge_output(a, b, fake_mode) for a, b in zip(*outputs, strict=True)]
    for tensor, first, second in zip(merged, *outputs, strict=True):
        for size, a, b in zip(tensor.shape, first.shape, second.shape, strict=True):
            # Torch would assert that a choice between two dynamic sizes is at least 2.
            if has_free_unbacked_symbols(size) and not (isinstance(a, int) and isinstance(b, int)):
                ranges, symbol = fake_mode.shape_env.var_to_range, size.node.expr
                ranges[symbol] = type(ranges[symbol])(0, ranges[symbol].upper)
    mode: Any = proxy_tensor.get_proxy_mode()
    if mode is not None:
        tracer = mode.tracer
        number, _ = unique_graph_id(mode, prefix="true_graph")
        for side, graph in zip(("true", "false"), graphs, strict=True):
            tracer.root.register_module(f"{side}_graph_{number}", graph)
        given = tracer.unwrap_proxy(flag), *graphs, tuple(map(tracer.unwrap_proxy, operands))
        proxy = tracer.create_proxy("call_function", cond, given, {})
        proxy_tensor.track_tensor_tree(tuple(merged), proxy, constant=None, tracer=tracer)
    return merged


@contextlib.contextmanager
def saving_without_copies() -> Iterator[None]:
    """Makes `torch.export.save` write each weight from its own memory, and not copy it twice.

    This holds for the whole process meanwhile.
    """
    from unittest.mock import patch

    from torch.export.pt2_archive import _package

    as_bytes, write_bytes = _package._get_raw_tensor_bytes, _package.PT2ArchiveWriter.write_bytes

    def as_storage(tensor: Any) -> Any:
        return tensor.untyped_storage() if tensor.is_cpu and tensor.numel() else as_bytes(tensor)

    def write(writer: Any, name: str, data: Any) -> None:
        if isinstance(data, bytes):
            write_bytes(writer, name, data)
        else:
            writer.archive_file.write_record(name, data, data.nbytes())

    with (
        patch.object(_package, "_get_raw_tensor_bytes", as_storage),
        patch.object(_package.PT2ArchiveWriter, "write_bytes", write),
    ):
        yield


def remove_empty_grad_blocks(program: Any) -> None:
    """Torch exports an empty block after a nested `no_grad`, and then cannot load the program."""
    import torch

    root, block = program.graph_module, torch.ops.higher_order.wrap_with_set_grad_enabled
    for node in root.graph.find_nodes(op="call_function", target=block):
        body = node.args[1]
        if all(inner.op == "output" for inner in getattr(root, body.target).graph.nodes):
            root.graph.erase_node(node)
            root.graph.erase_node(body)
            delattr(root, body.target)
    root.recompile()


def make_numbers_savable(program: Any) -> None:
    """Torch can save neither its own sum of sizes, nor an `item()` that it found to be constant."""
    import operator

    import torch

    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    for module in modules:
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
            total, *terms = node.args[0]
            for term in terms:
                values = [getattr(each, "meta", {"val": each})["val"] for each in (total, term)]
                with module.graph.inserting_before(node):
                    total = module.graph.call_function(operator.add, (total, term))
                total.meta = node.meta | {"val": values[0] + values[1]}
            node.replace_all_uses_with(total)
            module.graph.erase_node(node)
        aten = torch.ops.aten
        for target in (aten.item.default, aten._local_scalar_dense.default):
            for node in module.graph.find_nodes(op="call_function", target=target):
                if not node.users and node.meta.get("val") is None:
                    module.graph.erase_node(node)
        module.recompile()


def with_savable_named_tuples(value: Any) -> Any:
    """A result whose named tuples come out of an exported program with their fields.

    Torch saves no program that gives a named tuple unless its class is registered, and loads it
    only where it is registered again. These are saved as plain tuples.
    """
    if isinstance(value, dict):
        return {key: with_savable_named_tuples(item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)):
        return value
    items = [with_savable_named_tuples(item) for item in value]
    if hasattr(value, "_fields"):
        return _named_tuple_node()(items, type(value))
    return items if isinstance(value, list) else tuple(items)


@functools.cache
def _named_tuple_node() -> Any:
    from torch.utils import _pytree as pytree

    class NamedTupleNode:
        def __init__(self, items: list[Any], cls: type) -> None:
            self.items, self.cls = items, cls

    pytree._private_register_pytree_node(
        NamedTupleNode,
        lambda node: (node.items, node.cls),
        lambda items, cls: cls(*items),
        serialized_type_name="builtins.tuple",
        to_dumpable_context=lambda _: "null",
        from_dumpable_context=lambda _: None,
        flatten_with_keys_fn=lambda node: (
            [(pytree.SequenceKey(index), item) for index, item in enumerate(node.items)],
            node.cls,
        ),
    )
    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE["builtins.tuple"] = tuple
    return NamedTupleNode
