"""Checking that model files without a zip index are whole."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO

from torchshim._formats import onnx
from torchshim.migrate.audit.code import note_pickle
from torchshim.migrate.audit.containers import Member, embedded_zips
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.limits import Budget, size_of
from torchshim.migrate.audit.pickles import read_pickle

_ELEMENT_BYTES = {
    "ComplexDouble": 16,
    **dict.fromkeys(["Double", "Long", "ComplexFloat"], 8),
    **dict.fromkeys(["Float", "Int", "QInt32"], 4),
    **dict.fromkeys(["Half", "BFloat16", "Short"], 2),
}
_COUNT_BYTES = 8


def _require_size(file: IO[bytes], needed: int) -> None:
    if (size := size_of(file)) < needed:
        raise Damaged(f"it is cut off at {size:,} of {needed:,} bytes")


def check_safetensors(file: IO[bytes]) -> None:
    file.seek(0)
    header_size = int.from_bytes(file.read(_COUNT_BYTES), "little")
    _require_size(file, _COUNT_BYTES + header_size)
    file.seek(_COUNT_BYTES)
    data_size = 0
    for name, tensor in json.loads(file.read(header_size)).items():
        match tensor:
            case {"data_offsets": [int(), int(end)]}:
                data_size = max(data_size, end)
            case _ if name != "__metadata__":
                raise Damaged("its header does not say where a tensor lies")
    _require_size(file, total := _COUNT_BYTES + header_size + data_size)
    if size_of(file) > total:
        raise Damaged("it is longer than its header says")


def check_onnx(file: IO[bytes]) -> None:
    ends = dict(onnx.model_fields(file))
    _require_size(file, end := max(ends.values()))
    file.seek(1)
    needs_operator_sets = file.read(1) >= b"\x03"  # the version of the format
    if size_of(file) > end or (needs_operator_sets and onnx.OPERATOR_SETS not in ends):
        raise Damaged("its last fields are cut off or garbled")


def read_legacy_checkpoint(file: IO[bytes], contents: Contents, budget: Budget) -> Iterator[Member]:
    """Five pickles, of which the fourth is the saved object, and then each storage."""
    file.seek(0)
    pickled = [read_pickle(file, budget.opcodes) for _ in range(5)][3]
    sizes = {
        storage.key: storage.elements
        * _ELEMENT_BYTES.get(re.sub(r".*\.|Storage", "", storage.type), 1)
        for storage in pickled.storages
    }
    _require_size(file, file.tell() + _COUNT_BYTES * len(sizes) + sum(sizes.values()))
    note_pickle(contents, pickled)
    yield from embedded_zips(file, pickled, budget)
