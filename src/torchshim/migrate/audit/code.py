"""Reading TorchScript code as libtorch prints it into an archive."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from torchshim.jit.old_archives import REMOVED_OPERATORS
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.pickles import Built, Pickled
from torchshim.migrate.revival.archive_code import arguments_at, call_pattern
from torchshim.migrate.revival.quantized_layers import DECLARATION

_STOCK_NAMESPACE = re.compile(
    r"aten|prim|prims|_?quantized|quantization|sparse|rnn|cuda|mkl|mkldnn(_prepacked)?|onednn"
    r"|profiler|profiling|c10d|_?c10d_functional(_autograd)?|dist_rpc|symm_mem|_dtensor|onnx"
    r"|export|inductor(_prims)?|debugprims|debug_mode_ops|rngprims|static_runtime|backendutils"
    r"|_nnapi|_native|_test"
)

# Each pattern starts with plain text, which `re` finds several times faster than an alternation.
_STRING = re.compile(r'"[^"\n]*"?')
_DEVICE = re.compile(r'torch\.device\("([\w:]+)"(?:, (\d+))?[,)]')
_OPERATOR = re.compile(r"ops\.(?<![\w.]ops\.)(\w+)\.(\w+)")
_CLASS = re.compile(r"__torch__\.torch\.classes\.(\w+)\.(\w+)")
_QUANTIZING = re.compile(r"torch\.quantized?_\w{1,40}\(")
_DROPPING = re.compile(r"dropout_?\((?:(?!dropout).){0,300}?, 0\.\d+, True\)")
_UPDATING_STATISTICS = re.compile(r"batch_norm\((?:(?!batch_norm).){0,300}?, True, \d")
_STFT_WRAPPER = r"__torch__\.torch\.functional\.(?:___torch_mangle_\d+\.)?stft"
_REMOVED_OPERATOR = re.compile(rf"torch\.({'|'.join(sorted(REMOVED_OPERATORS))})\(")
_LONGEST_CALL = 1000
_MOST_ALIASES = 100
_QUANTIZED_STORAGE = re.compile(r"torch\.QU?Int")


def _without_strings(code: str) -> str:
    return _STRING.sub('""', code.replace("\\\\", "").replace('\\"', ""))


def devices_in(code: str) -> set[str]:
    """The device constants. Nothing matches inside a string literal, whose quotes are escaped."""
    return {":".join(filter(None, parts)) for parts in set(_DEVICE.findall(code))}


def _note_names(contents: Contents, names: Iterable[tuple[str, str]]) -> None:
    for namespace, name in names:
        contents.quantized |= namespace in ("quantized", "_quantized")
        if not _STOCK_NAMESPACE.fullmatch(namespace):
            contents.custom_operators.add(f"{namespace}::{name}")


def _calls_old_stft(function: str) -> bool:
    """Scripted code calls the operator through a copy of torch's wrapper, often by an alias."""
    aliases = re.findall(rf" (\w+) = {_STFT_WRAPPER}$", function, re.MULTILINE)
    wrappers = "|".join([_STFT_WRAPPER, *aliases[:_MOST_ALIASES]])
    for call in call_pattern(rf"(?:torch\.stft|({wrappers}))").finditer(function):
        with contextlib.suppress(ValueError):
            given, _ = arguments_at(function[call.end() : call.end() + _LONGEST_CALL], 0)
            # The wrapper and one overload also take `center` and `pad_mode`, which is a string.
            pads = call[1] or len(given) > 9 or given[6:7] == ['""']
            if given[9 if pads else 7 :][:1] in ([], ["None"]):
                return True
    return False


def _old_calls(code: str) -> set[str]:
    calls = {f"`{name}`" for name in _REMOVED_OPERATOR.findall(code)}
    functions = code.split("def ") if "torch.stft(" in code else []
    if any(_calls_old_stft(function) for function in functions if "stft" in function):
        calls.add("`stft` without `return_complex`")
    return calls


def note_code(contents: Contents, sources: list[bytes]) -> None:
    text = b"\n".join(sources).decode("latin-1")
    contents.has_code = True
    contents.devices |= devices_in(text)
    code = _without_strings(text)
    _note_names(contents, {*_OPERATOR.findall(code), *_CLASS.findall(code)})
    contents.quantized |= _QUANTIZING.search(code) is not None
    contents.old_calls |= _old_calls(code)
    contents.has_old_quantization |= DECLARATION in code
    if "torch.cuda(" in code:
        contents.other_devices.add("cuda")
    if ".training" not in code:
        contents.traced_in_training = bool(
            _DROPPING.search(code) or _UPDATING_STATISTICS.search(code)
        )


def note_pickle(contents: Contents, pickled: Pickled) -> None:
    _note_names(contents, _CLASS.findall(" ".join(pickled.globals)))
    contents.quantized |= any(map(_QUANTIZED_STORAGE.match, pickled.globals))
    contents.tensor_devices.update(storage.device for storage in pickled.storages)


def class_body(code: str, name: str) -> str:
    heading = re.search(rf"^class {re.escape(name)}\(Module\):\r?$", code, re.MULTILINE)
    if heading is None:
        raise Damaged("the code of its top module is missing")
    return re.split(r"\n(?=\S)", code[heading.end() :], maxsplit=1)[0]


def methods_of(body: str) -> list[str]:
    """The names of a class's methods, without its hooks, which are printed like methods."""
    listed = re.findall(r"^  __forward_(?:pre_)?hooks__ = (.*)", body, re.MULTILINE)
    hooks = set(re.findall(r"\w+", " ".join(listed)))
    return [name for name in re.findall(r"^  def (\w+)\(", body, re.MULTILINE) if name not in hooks]


def _item(value: object, index: int) -> object:
    return value[index] if isinstance(value, tuple) and index < len(value) else None


def _restored_training(body: str, state: object) -> bool | None:
    """What `__setstate__` sets, if that is a constant or an item of the saved state."""
    method = body.partition("\n  def __setstate__(")[2].partition("\n  def ")[0]
    parameters = re.match(r"(\w+): [\w.]+,\s+(\w+):", method)
    if parameters is None:
        return None
    known: dict[str, object] = {"True": True, "False": False, parameters[2]: state}
    flag = f"{parameters[1]}.training"
    for indent, targets, source in re.findall(r"^( +)(\w[\w., ]*) = (.*)", method, re.MULTILINE):
        item = re.fullmatch(r"\((\w+)\)\[(\d{1,6})\]", source)
        value = known.get(item[1] if item else source)
        if item:
            value = _item(value, int(item[2]))
        is_conditional = len(indent) > 4
        for index, target in enumerate(re.findall(r"[\w.]+", targets)):
            unpacked = _item(value, index) if "," in targets else value
            known[target] = None if is_conditional else unpacked
    return training if isinstance(training := known.get(flag), bool) else None


def training_of(body: str, state: object) -> bool | None:
    """None if only running the module's `__setstate__` would tell."""
    if "\n  training : " not in body:
        return False  # freezing removes the flag
    if "\n  def __setstate__(" in body:
        return _restored_training(body, state)
    items = state.items if isinstance(state, Built) else []
    for key, value in zip(items[::2], items[1::2], strict=False):
        if key == "training":
            return value if isinstance(value, bool) else None
    raise Damaged("its top module lacks an attribute")
