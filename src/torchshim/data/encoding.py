"""Packs the details of a loader's state into one value, under a key that older states have too.

torch.distributed.checkpoint loads into the state of a new loader, and fails on a key that the
checkpoint lacks. So a state's keys may depend neither on how far the loader has come nor on the
format's version.
"""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any

from torchshim.data.variables import Frozen


def checksum(value: object) -> int:
    """A checksum that stays the same when the value is packed and unpacked."""
    return zlib.crc32(json.dumps(value, default=bytes.hex).encode())


def packed(details: dict[str, Any]) -> Any:
    """Returns text, or a tuple of the text and any states that the user's own objects gave."""
    objects: list[Any] = []

    def encode(value: bytes) -> dict[str, Any]:
        if not isinstance(value, Frozen):
            return {"bytes": base64.b64encode(value).decode()}
        objects.append(value.thawed())
        return {"object": len(objects)}

    text = json.dumps(details, default=encode)
    text = f"{zlib.crc32(text.encode()):08x}{text}"
    return (text, *objects) if objects else text


def unpacked(value: Any) -> dict[str, Any]:
    """Raises ValueError for anything but what `packed` gave."""
    parts = value if isinstance(value, (list, tuple)) and value else [value]
    text = parts[0]
    if not isinstance(text, str) or text[:8] != f"{zlib.crc32(text[8:].encode()):08x}":
        raise ValueError("the state is damaged: its details do not match their checksum")

    def decode(item: dict[str, Any]) -> Any:
        if item.keys() == {"bytes"}:
            return base64.b64decode(item["bytes"])
        if item.keys() != {"object"}:
            return item
        if item["object"] >= len(parts):
            raise ValueError("the state is incomplete: it lacks the dataset's own state")
        return Frozen.of(parts[item["object"]])

    details: dict[str, Any] = json.loads(text[8:], object_hook=decode)
    return details
