"""Writes an ONNX model with torch's exporter, and checks it in ONNX Runtime."""

from __future__ import annotations

import os
import pathlib
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass

from torchshim._common.trees import leaves
from torchshim.deploy.input_rules import InputRules
from torchshim.deploy.job import Job
from torchshim.deploy.onnx_forms import TRANSLATIONS
from torchshim.deploy.onnx_interface import Interface, Stateless
from torchshim.deploy.onnx_postprocessing import finish
from torchshim.deploy.program_state import accepts, observed_writes
from torchshim.migrate.export.refusal import NotExportable, refusal
from torchshim.tracing.arguments import Arguments

_SILENT = 4  # ONNX Runtime would print each error that it also raises.


def _array(tensor: torch.Tensor) -> Any:
    """ONNX has no complex numbers, and torch's exporter makes each a pair on a last axis."""
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy()


def _uses_a_gpu(program: torch.export.ExportedProgram) -> bool:
    values = leaves([node.meta.get("val") for node in program.graph.nodes])
    return any(isinstance(value, torch.Tensor) and not value.is_cpu for _, value in values)


def _on_cpu(arguments: Arguments) -> Arguments:
    return arguments.fresh().map_arrays(lambda tensor: tensor.detach().cpu())


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()[:300]}"


def _axis_names(job: Job, rules: InputRules) -> list[dict[int, str]]:
    """Names the free axes. Equal axes share a name: the user's, or `x_0` for axis 0 of x."""
    by_size: dict[Any, str] = {}
    for index, axis in sorted(rules.axes.values(), key=lambda x: x[1] not in job.axes.names[x[0]]):
        name = job.axes.names[index].get(axis, f"{rules.names[index]}_{axis}")
        by_size.setdefault(rules.shapes[index][axis], name)
    return [
        {axis: by_size[size] for axis, size in enumerate(shape) if size in by_size}
        for shape in rules.shapes
    ]


def _converted(
    job: Job, program: torch.export.ExportedProgram, rules: InputRules, interface: Interface
) -> torch.onnx.ONNXProgram:
    state = [each.tensor.detach().clone() for each in interface.writes.state]
    tensors = [*_on_cpu(job.axes.example).arrays(), *state]
    axes = [*_axis_names(job, rules), *[dict[int, str]()] * len(state)]
    try:
        converted = torch.onnx.export(
            Stateless(program, interface.writes, rules),
            (tensors,),
            dynamo=True,
            verbose=False,
            optimize=False,
            custom_translation_table=TRANSLATIONS,
            input_names=[*interface.inputs, *interface.state],
            output_names=interface.all_outputs,
            dynamic_shapes=(axes,) if any(axes) else None,
        )
        assert converted is not None and converted.exported_program is not None
        finish(converted.model, job.extra_texts("session.get_modelmeta().custom_metadata_map"))
    except Exception as error:
        if isinstance(error.__cause__, NotExportable):
            raise error.__cause__ from None
        raise refusal(f"torch's ONNX exporter fails on it with {_root_cause(error)}") from error
    if lost := converted.exported_program.graph_signature.buffers_to_mutate:
        raise refusal(f"ONNX would lose its changes to {', '.join(lost.values())}")
    return converted


class _Caller:
    """Calls the model as the original is called, and feeds its state back in."""

    def __init__(self, session: Any, interface: Interface, state: dict[str, Any]) -> None:
        self._session, self._interface, self._state = session, interface, state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interface, tensors = self._interface, Arguments(args, kwargs).arrays()
        inputs = dict(zip(interface.inputs, map(_array, tensors), strict=True))
        outputs = self._session.run(interface.all_outputs, inputs | self._state)
        found = dict(zip(interface.all_outputs, outputs, strict=True))
        self._state = {name: found[f"next_{name}"] for name in interface.state}
        for index, name in zip(interface.writes.arguments, interface.changed, strict=True):
            tensors[index].copy_(torch.from_numpy(found[name]))
        return interface.result([torch.from_numpy(found[name]) for name in interface.outputs])


def _usage(path: pathlib.Path, state_path: pathlib.Path, interface: Interface) -> list[str]:
    inputs = "".join(f"{name!r}: {name}, " for name in interface.inputs)
    results = ", ".join([*interface.outputs, "*next_state", *["_"] * len(interface.changed)])
    results = "next_state" if results == "*next_state" else results
    return [
        "import numpy, onnxruntime",
        f"session = onnxruntime.InferenceSession({str(path)!r})",
        f"carried = dict(numpy.load({str(state_path)!r}))",
        "# For each call, with NumPy arrays:",
        f"{results} = session.run(None, {{{inputs}**carried}})",
        "carried = dict(zip(carried, next_state))",
    ]


def _add_notes(job: Job, interface: Interface, state_path: pathlib.Path) -> None:
    job.note_fixed_arguments()
    for path, text in interface.texts.items():
        job.notes.append(f"only tensors are outputs, so {path}, always {text!r}, is left out")
    if interface.changed:
        outputs = ", ".join(interface.changed)
        job.notes.append(f"ONNX changes no input in place, so the new values are in {outputs}")
    if interface.state:
        job.notes.append(
            f"the model has state: give each call {', '.join(interface.state)} from the last "
            f"call's {', '.join(interface.next_state)}, and the first call those in {state_path}"
        )
        job.usage = _usage(job.destination, state_path, interface)


def write(job: Job) -> None:
    program = job.program()
    rules = job.rules(program)
    rules.require_only_free_axes("an ONNX model")
    if _uses_a_gpu(program):
        # ONNX has no devices, and on a GPU torch picks fused kernels that its exporter lacks.
        program = move_to_device_pass(program, "cpu")
    writes = observed_writes(program, _on_cpu(job.axes.example))
    interface = Interface(program, rules.names, writes)
    if not interface.all_outputs:
        raise refusal("it gives no tensor or number, and an ONNX model needs an output")

    job.report("converting it to ONNX")
    converted = _converted(job, program, rules, interface)
    converted.save(job.path, external_data=False)  # Torch moves weights out past ONNX's 2 GB.
    del converted
    first_values = (_array(each.tensor) for each in interface.writes.state)
    state = dict(zip(interface.state, first_values, strict=True))
    if state:
        np.savez(job.path.with_suffix(".state.npz"), **state)
        state = dict(np.load(job.path.with_suffix(".state.npz")))

    job.report("checking it in ONNX Runtime")
    # Otherwise importing ONNX Runtime stores an id for this machine, and uploads usage events.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    try:
        session = onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise refusal(f"ONNX Runtime cannot load the result: {str(error)[:300]}") from error
    job.matched = job.trials(rules).run(
        "the ONNX model",
        lambda: _Caller(session, interface, state),
        may_reject=lambda arguments: not accepts(program, _on_cpu(arguments)),
    )
    _add_notes(job, interface, job.destination.with_suffix(".state.npz"))
