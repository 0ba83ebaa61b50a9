"""Writes the type stub of the cffi extension from torchshim.h, so that mypy checks each call."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
HEADER = ROOT / "csrc" / "torchshim.h"
STUB = ROOT / "src" / "torchshim" / "_native" / "_ffi.pyi"

RESULTS = {"ts_status": "Status", "ts_new": "NewHandle", "ts_reply": "Reply"}
ARGUMENTS = {"char *": "bytes", "void *": "Pointer", "ts_request": "list[int]"}
INTEGERS = ["int", "int64_t", "size_t", "uint64_t", "uintptr_t"]
PREAMBLE = """\
# Generated from csrc/torchshim.h by tools/generate_stub.py. Run `make format` to update it.
# fmt: off
# ruff: noqa: E501
from typing import Any, NewType

Status = NewType("Status", int)
NewHandle = NewType("NewHandle", int)
Reply = NewType("Reply", int)

ffi: Any
lib: Shim

class Pointer: ..."""


def parameter(declaration, python_types):
    c_type, name = re.fullmatch(r"\s*(?:const )?(.*?) ?(\w+)", declaration).groups()
    name += "_" if name in ("pass", "self") else ""
    return f"{name}: {python_types[c_type]}"


def stub_text():
    header = re.sub(r"//.*", "", HEADER.read_text(encoding="utf-8"))
    structs = re.findall(r"typedef struct (\w+)", header)
    integers = INTEGERS + re.findall(r"typedef enum (\w+)", header)
    python_types = {
        **ARGUMENTS,
        **dict.fromkeys(integers, "int"),
        **{f"{struct} *": struct for struct in structs},
    }
    lines = [PREAMBLE, *(f"class {struct}(Pointer): ..." for struct in structs), "", "class Shim:"]
    lines += [f"    {name}: int" for name in dict.fromkeys(re.findall(r"\bTS_\w+", header))]
    lines.append("    def open_shim(self, path: bytes, /) -> Any: ...")
    for result, name, arguments in re.findall(r"^(ts_\w+) (\w+)\((.*?)\);", header, re.M | re.S):
        declared = [] if arguments == "void" else arguments.split(",")
        parameters = ", ".join(["self", *(parameter(each, python_types) for each in declared), "/"])
        lines.append(f"    def {name}({parameters}) -> {RESULTS[result]}: ...")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    STUB.write_text(stub_text(), encoding="utf-8")
