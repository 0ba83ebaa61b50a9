"""A copy of a module's weights whose memory can be given up for a while."""

from __future__ import annotations

from typing import Any

import torch

from torchshim._common.trees import leaves
from torchshim.migrate.copies import deep_copy, return_freed_memory
from torchshim.migrate.torch_internals import memory_of


def _is_strided(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta


class OwnWeights:
    """Copies of the weights. Releasing them while the original runs saves one model's memory."""

    def __init__(self, originals: dict[str, Any]) -> None:
        self.values = deep_copy(originals)
        pairs = zip(leaves(self.values), leaves(originals), strict=True)
        self._storages = {
            memory_of(own): (own.untyped_storage(), original.untyped_storage())
            for (_, own), (_, original) in pairs
            if _is_strided(own)
            and own.untyped_storage().size() == original.untyped_storage().size()
        }

    def adopt_buffers(self, model: torch.nn.Module) -> None:
        """Makes `renew` also restore the buffers that were added after the model was built."""
        for buffer in filter(_is_strided, model.buffers()):
            if (memory := memory_of(buffer)) not in self._storages:
                self._storages[memory] = buffer.untyped_storage(), buffer.untyped_storage().clone()

    def release(self) -> None:
        """Nothing may read the tensors until `renew` is called."""
        for own, _ in self._storages.values():
            own.resize_(0)
        return_freed_memory()

    def renew(self) -> None:
        """Gives each tensor the values of its original."""
        for own, original in self._storages.values():
            if own.size() != original.size():
                own.resize_(original.size())
            own.copy_(original)


def keep_shared_buffers_together(model: torch.nn.Module) -> None:
    """Makes a buffer persistent if it shares memory with the `state_dict`.

    A `.pt2` file keeps the sharing within a `state_dict`, but not between that and other tensors.
    """
    stored = {memory_of(x) for x in model.state_dict().values() if _is_strided(x)}
    for layer in model.modules():
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if memory_of(buffer) in stored:
                layer.register_buffer(name, buffer, persistent=True)


def pad_single_bytes(program: torch.export.ExportedProgram) -> None:
    """Gives each tensor of one byte, such as a flag, a second byte of memory.

    Torch 2.9 loads a tensor as a view of a `bytes` object, and CPython shares those of length 1.
    A write to the loaded tensor would change that byte's value throughout the process.
    """
    for tensor in filter(_is_strided, [*program.state_dict.values(), *program.constants.values()]):
        storage = tensor.untyped_storage()
        if storage.size() == 1 and storage.resizable():
            storage.resize_(2)
            storage[1] = 0


def parted_by_saving(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """The tensors that share memory in the program, but would not once it is saved and loaded."""
    groups = [
        {name: x for name, x in group.items() if _is_strided(x)}
        for group in (program.state_dict, program.constants)
    ]
    stored, constant = ({*map(memory_of, group.values())} for group in groups)
    common, tensors = stored & constant, groups[0] | groups[1]
    return {name: x for name, x in tensors.items() if memory_of(x) in common}
