"""From a file's bytes to its kind."""

from __future__ import annotations

import pickle
import re
import zipfile
from typing import IO

from torchshim._formats import onnx
from torchshim._formats.kinds import Kind
from torchshim._formats.zips import ZIP_ERRORS, kind_of_zip, open_zip

HEAD_SIZE = 512

_LEGACY_MAGIC = b"|".join(
    re.escape(pickle.dumps(0x1950A86A20F9469CFC6C, protocol)[:-1]) for protocol in range(6)
)
_SIGNATURES = [
    (re.compile(pattern, re.DOTALL), kind)
    for pattern, kind in [
        (rb"\Z", Kind.EMPTY),
        (rb"(\xef\xbb\xbf)?\s*version https://(git-lfs|hawser)", Kind.LFS_POINTER),
        (rb".{4}\0\0\0\0\{\s*[\"}]", Kind.SAFETENSORS),
        (rb"P(K(\x03\x04|\x05\x06|\x03?\Z)|\Z)", Kind.ZIP),
        (rb".{3}\0PTMF", Kind.FLATBUFFER),
        (_LEGACY_MAGIC, Kind.CHECKPOINT),
        (rb".{257}ustar(\x0000|  \0)", Kind.TAR),
        (rb"\x80[\x02-\x05]", Kind.PICKLE),
        (rb"\x1f\x8b\x08", Kind.GZIP),
        (rb"BZh[1-9]1AY&SY", Kind.BZIP2),
        (rb"\xfd7zXZ\0", Kind.XZ),
        (rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)", Kind.WEB_PAGE),
        (rb"\x08[\x01-\x20][\x12\x1a\"(2:B]", Kind.ONNX),
    ]
]


def kind_of_head(head: bytes) -> Kind:
    """What the first `HEAD_SIZE` bytes suggest. All zip files look alike there."""
    return next((kind for pattern, kind in _SIGNATURES if pattern.match(head)), Kind.UNKNOWN)


def recognise(file: IO[bytes]) -> tuple[Kind, zipfile.ZipFile | None]:
    """The kind of a file that can seek and, if it is a zip file, its index."""
    file.seek(0)
    kind = kind_of_head(file.read(HEAD_SIZE))
    if kind is Kind.ONNX and all(number != onnx.GRAPH for number, _ in onnx.model_fields(file)):
        kind = Kind.UNKNOWN
    if kind not in (Kind.ZIP, Kind.UNKNOWN):
        return kind, None
    # The index is at the end, so it also reveals an archive whose start is damaged.
    try:
        archive = open_zip(file)
    except ZIP_ERRORS:
        return Kind.CUT_ZIP if kind is Kind.ZIP else kind, None
    return kind_of_zip(archive), archive
