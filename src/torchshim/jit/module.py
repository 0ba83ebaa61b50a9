"""`torch::jit::Module`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING, Any, ClassVar

from torchshim._common.argument_checks import flag, wrong_type
from torchshim._common.atomic_files import Path
from torchshim._native import _ffi
from torchshim._native.handle import DefaultConstructible
from torchshim._native.library import check, constants, lib, take_typed
from torchshim._native.request import Request
from torchshim.jit import archive
from torchshim.jit.conversion import conversion_target
from torchshim.jit.execution_plan import ExecutionPlan
from torchshim.jit.objects import Object
from torchshim.tensor import Tensor, Values, as_tensor

if TYPE_CHECKING:
    import torch

TRANSIENT_BUFFERS = "_non_persistent_buffers"
"""The attribute that lists which tensor attributes were buffers outside the `state_dict`."""


class SlotPolicy(DefaultConstructible):
    """The base of the four policies. `_slots` tells `Module.slots` which slots to list."""

    _slots: ClassVar[int]


class Module(Object, struct="ts_object"):
    """A TorchScript module, from `load` or a trace. Several threads may call it at once."""

    _extra_files: dict[str, Any]
    _tuned: Module | None = None
    """A faster copy of a frozen module, which its torch view calls but never saves or shows."""

    def _own(self, status: _ffi.NewHandle) -> None:
        super()._own(status)
        self._extra_files = {}

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Runs `forward`, with the hooks that were compiled into the module."""
        return self._method("forward", True)._call(args, kwargs, None)

    @property
    def extra_files(self) -> dict[str, Any]:
        """The archive's extra files, as bytes by name. `save` writes them, and takes str too."""
        self._require_open()
        return self._extra_files

    @extra_files.setter
    def extra_files(self, files: dict[str, Any]) -> None:
        self._require_open()
        self._extra_files = dict(files)

    def _list(self, slots: int, recurse: bool, with_root: bool = False) -> list[Any]:
        reply = lib.ts_policy_list(slots, self._ptr, flag("recurse", recurse), with_root)
        return take_typed(reply, as_tensor)

    def slots(
        self, policy: SlotPolicy | type[SlotPolicy], recurse: bool = True
    ) -> list[tuple[str, Any]]:
        """The (dotted name, value) of each slot that a policy picks, once for each name."""
        kind = policy if isinstance(policy, type) else type(policy)
        if not issubclass(kind, SlotPolicy):
            raise wrong_type("policy", "a policy such as ModulePolicy", policy)
        return self._list(kind._slots, recurse)

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and all below it."""
        return self._list(constants.TS_MODULES, True, with_root=True)

    def named_children(self) -> list[tuple[str, Module]]:
        return self._list(constants.TS_MODULES, False)

    def named_parameters(self, recurse: bool = True) -> list[tuple[str, Tensor]]:
        return self._list(constants.TS_PARAMETERS, recurse)

    def named_buffers(self, recurse: bool = True) -> list[tuple[str, Tensor]]:
        return self._list(constants.TS_BUFFERS, recurse)

    def named_attributes(self, recurse: bool = True) -> list[tuple[str, Any]]:
        """Every slot, submodules and parameters included."""
        return self._list(constants.TS_ATTRIBUTES, recurse)

    @property
    def has_forward_hooks(self) -> bool:
        """Whether forward hooks or pre-hooks were compiled into it."""
        return check(lib.ts_method_runs_hooks(self._method("forward", True)._ptr)) == 1

    @property
    def non_persistent_buffers(self) -> list[str]:
        """The names of the attributes that were buffers outside the `state_dict` when traced."""
        return self[TRANSIENT_BUFFERS] if TRANSIENT_BUFFERS in self else []  # noqa: SIM401

    def plan(self, name: str = "forward", optimize: bool = False) -> ExecutionPlan:
        """A plan of a method's inlined graph, with this module bound as `self`."""
        make = ExecutionPlan.optimized if flag("optimize", optimize) else ExecutionPlan
        plan = make(self.method(name).inlined_graph, name)
        check(lib.ts_plan_bind(plan._ptr, self._ptr))
        return plan

    @property
    def training(self) -> bool:
        """False for a frozen module, which has no such flag."""
        return "training" in self and bool(self["training"])

    def train(self, mode: bool = True) -> Module:
        """Sets the flag on every submodule. A trace keeps the mode that it was made in."""
        check(lib.ts_module_train(self._ptr, flag("mode", mode)))
        return self

    def eval(self) -> Module:
        return self.train(False)

    def to(
        self, *args: object, device: object = None, dtype: object = None, non_blocking: bool = False
    ) -> Module:
        """Moves parameters and buffers in place, and casts the floating-point ones.

        It takes a device, a dtype, both or a tensor. Names such as "float64" need no torch.
        """
        device, dtype = conversion_target(args, device, dtype)
        tensors = [tensor for _, tensor in self.named_parameters() + self.named_buffers()]
        for _, module in self.named_modules():
            tensors += [module[name] for name in module.non_persistent_buffers]
        asynchronous = flag("non_blocking", non_blocking)
        target = Request(device), Values(dtype)
        check(lib.ts_module_convert(self._ptr, Values(tensors), *target, asynchronous))
        return self

    def save(
        self,
        path_or_file: Path | IO[bytes],
        *,
        extra_files: Mapping[str, str | bytes] | None = None,
        _extra_files: Mapping[str, str | bytes] | None = None,
    ) -> None:
        """Writes an archive, with `extra_files` in addition to the module's own.

        An existing file is replaced only by a complete one. A read-only one raises PermissionError.
        `_extra_files` is the name under which `torch.jit.save` passes them.
        """
        files = {**self.extra_files, **(extra_files or {}), **(_extra_files or {})}
        archive.save(self, path_or_file, files)

    def save_to_buffer(self, _extra_files: Mapping[str, str | bytes] | None = None) -> bytes:
        """The bytes that `save` would write."""
        saved = io.BytesIO()
        self.save(saved, extra_files=_extra_files)
        return saved.getvalue()

    def to_torch(self) -> torch.nn.Module:
        """An `nn.Module` over the same parameters, with the methods and attributes as its own."""
        from torchshim.migrate.view.torch_view import view_of

        return view_of(self)

    def to_python(self) -> torch.nn.Module:
        """The plain `nn.Module` that `decompile` would write, over a copy of the tensors."""
        from torchshim.migrate.decompile.in_memory import to_python

        return to_python(self)

    def export(
        self,
        example_inputs: object,
        example_kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        method: str = "forward",
    ) -> torch.export.ExportedProgram:
        """A program of one method, over a copy of the parameters, checked against this module.

        `dynamic_shapes` is as in `torch.export.export`. If the module cannot be exported, the
        error is both a TorchError and a ValueError, and names the line if there is one.
        """
        from torchshim.migrate.export.export import export

        return export(self, example_inputs, example_kwargs, dynamic_shapes, method)

    def copy(self, replace: Iterable[tuple[object, object]] = ()) -> Module:
        copy: Module = super().copy(replace)
        copy.extra_files = self.extra_files
        return copy

    def __reduce__(self) -> Any:
        saved = io.BytesIO()
        self.save(saved)
        saved.seek(0)
        return archive.load, (saved,)


def load(path_or_file: Path | IO[bytes], device: object = None) -> Module:
    """Loads a TorchScript archive, which runs its code: load only files that you trust.

    `device` moves every tensor there. A file that cannot be loaded raises an error that is both a
    TorchError and a ValueError, and that says why.
    """
    module: Module = archive.load(path_or_file, device)
    return module
