"""Reading TorchScript code as libtorch prints it into an archive."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.pickles import Built, Pickled

_STOCK_NAMESPACE = re.compile(
    r"aten|prim|prims|_?quantized|quantization|sparse|rnn|cuda|mkl|mkldnn(_prepacked)?|onednn"
    r"|profiler|profiling|c10d|_?c10d_functional(_autograd)?|dist_rpc|symm_mem|_dtensor|onnx"
    r"|export|inductor(_prims)?|debugprims|debug_mode_ops|rngprims|static_runtime|backendutils"
    r"|_nnapi|_native|_test"
)

# Each pattern starts with plain text, which `re` finds several times faster than a choice.
_STRING = re.compile(r'"[^"\n]*"?')
_DEVICE = re.compile(r'torch\.device\("([\w:]+)"(?:, (\d+))?[,)]')
_OPERATOR = re.compile(r"ops\.(?<![\w.]ops\.)(\w+)\.(\w+)")
_CLASS = re.compile(r"__torch__\.torch\.classes\.(\w+)\.(\w+)")
_QUANTIZING = re.compile(r"torch\.quantized?_\w{1,40}\(")
_DROPPING = re.compile(r"dropout_?\((?:(?!dropout).){0,300}?, 0\.\d+, True\)")
_UPDATING_STATISTICS = re.compile(r"batch_norm\((?:(?!batch_norm).){0,300}?, True, \d")
_STFT_WRAPPER = r"__torch__\.torch\.functional\.(?:___torch_mangle_\d+\.)?stft"
_LONGEST_CALL = 2000
_QUANTIZED_STORAGE = re.compile(r"torch\.QU?Int")


def _without_strings(code: str) -> str:
    return _STRING.sub('""', code.replace("\\\\", "").replace('\\"', ""))


def devices_in(code: str) -> set[str]:
    """The pattern cannot match inside a string literal, where a quote follows a backslash."""
    return {":".join(filter(None, parts)) for parts in set(_DEVICE.findall(code))}


def _note_names(contents: Contents, names: Iterable[tuple[str, str]]) -> None:
    for namespace, name in names:
        contents.quantized |= namespace in ("quantized", "_quantized")
        if not _STOCK_NAMESPACE.fullmatch(namespace):
            contents.custom_operators.add(f"{namespace}::{name}")


def _lacks_return_complex(line: str, callees: set[str]) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(line.strip())))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    for call in nodes:
        if isinstance(call, ast.Call) and (callee := ast.unparse(call.func)) in callees:
            given = [ast.unparse(argument) for argument in call.args]
            # The wrapper and one overload also take `center` and `pad_mode`, which is a string.
            at = 9 if callee != "torch.stft" or given[6:7] == ["''"] or len(given) > 9 else 7
            named = any(word.arg == "return_complex" for word in call.keywords)
            if given[at : at + 1] in ([], ["None"]) and not named:
                return True
    return False


def _calls_old_stft(code: str) -> bool:
    """Scripted code calls the operator through a copy of torch's wrapper, often by an alias."""
    for function in re.split(r"\n *def ", code):
        if "stft" in function:
            callees = {"torch.stft", *re.findall(_STFT_WRAPPER, function)}
            callees.update(re.findall(rf"(\w+) = {_STFT_WRAPPER}$", function, re.MULTILINE))
            names = {f"{callee}(" for callee in callees}
            for line in function.split("\n"):
                is_call = len(line) < _LONGEST_CALL and any(name in line for name in names)
                if is_call and _lacks_return_complex(line, callees):
                    return True
    return False


def note_code(contents: Contents, sources: list[bytes]) -> None:
    text = b"\n".join(sources).decode("latin-1")
    contents.has_code = True
    contents.devices |= devices_in(text)
    code = _without_strings(text)
    _note_names(contents, {*_OPERATOR.findall(code), *_CLASS.findall(code)})
    contents.quantized |= _QUANTIZING.search(code) is not None
    contents.has_old_stft |= "torch.stft(" in code and _calls_old_stft(code)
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
    """Hooks are printed like methods."""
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
