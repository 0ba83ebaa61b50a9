"""The private parts of torch that the loaders use to read, collate and pin batches."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def generator_impl(generator: Any) -> int:
    """The address of a torch generator's GeneratorImpl."""
    address: int = generator._cdata
    return address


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


def mode_counters() -> tuple[Callable[[], int], ...]:
    """Each counts the modes, such as a default device, that take over torch's calls here."""
    torch_c = sys.modules["torch._C"]
    return torch_c._len_torch_function_stack, torch_c._len_torch_dispatch_stack


def start_cuda() -> None:
    """Makes CUDA's generators exist, if this process can have them. It takes no GPU memory."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available() and not torch.cuda._is_in_bad_fork():
        torch.cuda.init()


def gpu_stream_in_use() -> tuple[int, int, int] | None:
    """This thread's CUDA stream as c10 packs it, or None if asking would start CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    stream = torch.cuda.current_stream()
    return stream.stream_id, stream.device_index, stream.device_type
