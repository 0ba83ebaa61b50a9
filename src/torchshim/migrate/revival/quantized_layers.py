"""Declares the packed weights of torch 1.3 to 1.5's quantized layers with today's types.

They were tensors then. libtorch corrects that only in a few classes that it knows by name. That
leaves out subclasses, and the previews of 1.3, in which torch's own classes had other names.
"""

from __future__ import annotations

import re

from torchshim.migrate.revival import archive_code as code
from torchshim.migrate.revival.archive_code import Records

DECLARATION = "  _packed_params : Tensor"

_PACKING = re.compile(r"ops\.quantized\.(linear|conv|conv2d|conv3d)_prepack\(")
_TYPES = {"linear": "Linear", "conv": "Conv2d", "conv2d": "Conv2d", "conv3d": "Conv3d"}


def retype_packed_weights(records: Records) -> None:
    """The operator with which a class packs its weight shows the type."""
    for record in list(filter(code.is_code, records)):
        lines, declared_at = code.lines_of(records, record), None
        for number, line in enumerate(lines):
            if line == DECLARATION or line.startswith(("class ", "def ")):
                declared_at = number if line == DECLARATION else None
            elif declared_at is not None and (packing := _PACKING.search(line)):
                packed = f"__torch__.torch.classes.quantized.{_TYPES[packing[1]]}PackedParamsBase"
                lines[declared_at] = DECLARATION.replace("Tensor", packed)
        code.replace_lines(records, record, lines)
