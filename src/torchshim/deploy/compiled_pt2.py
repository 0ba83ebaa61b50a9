"""Compiles an exported program with AOTInductor, and checks the package by loading it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from torchshim.deploy import torch_internals
from torchshim.deploy.inductor_graph import module_to_compile
from torchshim.deploy.input_rules import InputRules
from torchshim.deploy.job import Job
from torchshim.deploy.program_state import accepts, observed_writes
from torchshim.migrate.export.refusal import refusal

# The callee owns the input handles, so `require` frees them before it throws.
_CHECK = """
static void check_inputs(AtenTensorHandle* inputs) {{
    auto require = [&](bool holds, const char* message) {{
        if (!holds) {{
            steal_from_raw_handles_to_raii_handles(inputs, {count});
            throw std::runtime_error(message);
        }}
    }};
    auto is_laid_out = [&](int index, int32_t dtype, int32_t device, int64_t rank) {{
        int32_t its_dtype, its_device;
        int64_t its_rank;
        aoti_torch_get_dtype(inputs[index], &its_dtype);
        aoti_torch_get_device_type(inputs[index], &its_device);
        aoti_torch_get_dim(inputs[index], &its_rank);
        return its_dtype == dtype && its_device == device && its_rank == rank;
    }};
    auto size = [&](int index, int64_t axis) {{
        int64_t found;
        aoti_torch_get_size(inputs[index], axis, &found);
        return found;
    }};
    auto is_contiguous = [&](int index) {{
        bool found;
        aoti_torch_is_contiguous(inputs[index], &found);
        return found;
    }};
{lines}
}}
"""


def _required(condition: str, message: str) -> str:
    escaped = "".join(f"\\{byte:03o}" for byte in message.encode())
    return f'    require({condition}, "{escaped}");'


def _checks(rules: InputRules) -> Iterator[str]:
    for index, (name, shape) in enumerate(zip(rules.names, rules.shapes, strict=True)):
        dtype, device = str(rules.dtypes[index]).removeprefix("torch."), rules.device_types[index]
        kind = f"aoti_torch_dtype_{dtype}(), aoti_torch_device_type_{device}(), {len(shape)}"
        fixed = [f"size({index}, {axis}) == {n}" for axis, n in enumerate(shape) if n.is_Integer]
        sizes = ", ".join(str(n) if n.is_Integer else "any" for n in shape)
        yield _required(
            " && ".join([f"is_laid_out({index}, {kind})", *fixed]),
            f"{name} must be {dtype}[{sizes}] on {device}",
        )
        yield _required(f"is_contiguous({index})", f"{name} must be contiguous")
    for symbol, (index, axis) in rules.axes.items():
        yield f"    [[maybe_unused]] const int64_t {symbol} = size({index}, {axis});"
    for condition in rules.conditions:
        yield _required(torch_internals.as_cpp(condition.expression), condition.message)


def _check_source(rules: InputRules) -> str:
    """The C++ that checks the inputs. Without it, compiled code would misread a wrong tensor."""
    return _CHECK.format(count=len(rules.names), lines="\n".join(_checks(rules)))


def _compiler_problem(error: Exception) -> str:
    lines: Sequence[str] = re.findall(r".*\berror: .*", str(error)) or [str(error).strip()]
    return f"{type(error).__name__}: {lines[0][:300]}"


def write(job: Job) -> None:
    program = job.program()
    rules = job.rules(program)
    rules.require_only_free_axes("a compiled package")
    state = observed_writes(program, job.axes.example).state
    texts = job.extra_texts("get_metadata() of the loaded package")

    job.report("compiling it with AOTInductor, which may take minutes")
    # The checks are generated during compilation, because Inductor may add conditions on sizes.
    source = functools.cache(lambda: _check_source(job.rules(program)))
    module, example = module_to_compile(program), job.axes.example.fresh()
    try:
        with torch_internals.checking_inputs_with(source):
            torch_internals.compile_package(
                module, example, str(job.path), texts, bool(program.range_constraints), bool(state)
            )
    except Exception as error:
        raise refusal(f"AOTInductor fails on it with {_compiler_problem(error)}") from error
    if not source.cache_info().currsize:
        raise refusal("this version of AOTInductor left out the checks of the inputs")

    final = job.rules(program)
    for label, (index, axis) in rules.distinct_axes().items():
        if (size := final.shapes[index][axis]).is_Integer:
            raise refusal(f"AOTInductor fixes {label} at {size}; ONNX or a plain .pt2 may not")

    job.report("checking the compiled package")
    start = functools.partial(torch_internals.load_package, str(job.path))
    job.matched = job.trials(final).run(
        "the compiled package",
        start if state else functools.cache(start),
        may_reject=lambda arguments: not accepts(program, arguments),
    )
    job.note_fixed_arguments()
    if state:
        names = ", ".join(each.attribute for each in state)
        job.notes.append(f"the package has state ({names}): load it again to start over")
    order = ", ".join(rules.names)
    job.notes.append(
        "load it with torch._inductor.aoti_load_package; it is compiled for this kind of "
        f"processor and this torch, and takes contiguous tensors in the order {order}, "
        "whatever the keys of a dict that holds them"
    )
