"""`torchshim.decompile`, which imports torch only when it is called."""

from __future__ import annotations

import importlib
import io
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from torchshim._common.argument_checks import flag, instance, is_from, wrong_type
from torchshim._common.atomic_files import Path
from torchshim._common.out_of_memory import reporting_out_of_memory
from torchshim.jit.sharing import native_module
from torchshim.migrate.decompile.folder_swap import require_free
from torchshim.migrate.revival.loader import Revival, revive_file, revive_module
from torchshim.tracing.arguments import Arguments


def _revival_of(model: Any) -> Revival:
    if is_from("torch.jit", "ScriptModule", model) or is_from("torch.jit", "ScriptFunction", model):
        saved = io.BytesIO(model.save_to_buffer())
        saved.name = "the archive that torch writes for this module"
        return revive_file(saved)
    if (module := native_module(model)) is not None:
        return revive_module(module)
    if is_from("torch.nn", "Module", model):
        raise wrong_type("the model", "a TorchScript module or an archive's path", model)
    return revive_file(model)


def imported_packages(imports: Sequence[str]) -> list[str]:
    packages = [imports] if isinstance(imports, str) else list(dict.fromkeys(imports))
    for package in packages:
        if not all(
            part.isidentifier() for part in instance("each import", package, str).split(".")
        ):
            raise ValueError(f"{package!r} is not the name of a package")
        importlib.import_module(package)
    return packages


@reporting_out_of_memory("decompiling the model")
def decompile(
    module_or_path: object,
    out: Path,
    *,
    example_inputs: object = None,
    example_kwargs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
) -> list[str]:
    """Writes `model.py`, `weights.pt` and any extra files into the folder `out`.

    With an example, the result must agree with the original before anything is written. `imports`
    names the packages that register custom operators, which `model.py` then imports too. Returns
    notes on what the archive did not keep. If the model cannot be decompiled, the error is both
    a TorchError and a ValueError, and names the operator and its line.

    An archive that only an older torch runs is rewritten first. If the original cannot run the
    example, the result is compared with the rewritten archive, and a note says so.
    """
    from torchshim.migrate.decompile.folder_writer import publish

    folder = pathlib.Path(out)
    require_free(folder, flag("overwrite", overwrite), module_or_path)
    has_example = example_inputs is not None or example_kwargs is not None
    example = Arguments.of(example_inputs, example_kwargs) if has_example else None
    packages = imported_packages(imports)
    revival = _revival_of(module_or_path)
    is_ours = revival.module != native_module(module_or_path)
    return publish(
        revival, folder, example, packages, overwrite=overwrite, is_disposable=is_ours
    ).notes
