"""torch's private names, apart from those of `nn.Module` and those that the DDP recorder wraps."""

from __future__ import annotations

import ctypes
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torchshim._checks import is_from, wrong_type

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


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())
