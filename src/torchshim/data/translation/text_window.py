"""Windows over a text that a dict turns into numbers, as in `[stoi[c] for c in chunk]`."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchshim._common.numpy_arrays import Array
from torchshim.data.refusal import NotNative
from torchshim.data.translation.indexing import span_of_key
from torchshim.data.translation.nodes import by_numpy, checked, in_range
from torchshim.data.translation.trace import Trace
from torchshim.data.translation.values import Varying

_MAX_CHARACTERS = 4096  # in the dict, which is compared with a copy at every batch


def _encoded(starts: Array, text: str, length: int, table: Array) -> Array:
    characters = "".join([text[start : start + length] for start in starts.tolist()])
    numbers: Array = table.take(np.frombuffer(characters.encode("utf-32-le"), np.uint32))
    if numbers.min() < 0:
        raise KeyError("the dict lacks a character")
    return numbers.reshape(len(starts), length)


class TextWindow(Varying):
    def __init__(self, trace: Trace, text: str, key: Any) -> None:
        self._trace, self._text, self._span = trace, text, (span := span_of_key(trace, key))
        if span.length is None or span.step != 1:
            raise NotNative("it picks single characters of a text")
        span.require_within(trace, len(text))
        super().__init__(text[span.as_slice()], None)

    def looked_up_in(self, codes: Any) -> Varying:
        if type(codes) is not dict or len(codes) > _MAX_CHARACTERS:
            raise NotNative("it looks characters up in something other than a small dict")
        codes = self._trace.guards.equal(dict.copy, codes)
        known = {ord(key): code for key, code in codes.items() if len(key) == 1}
        if any(type(code) is not int for code in known.values()):
            raise NotNative("it turns characters into something other than integers")
        table, length = np.full(max(known) + 1, -1), len(self.example)
        table[list(known)] = list(known.values())
        starts = in_range(self._span.start, 0, len(self._text) - length)
        node = checked(by_numpy(_encoded, starts, self._text, length, table))
        return Varying([codes[character] for character in self.example], node)
