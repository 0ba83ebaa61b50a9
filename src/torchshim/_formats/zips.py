"""The zip files that torch writes, all of whose records lie in one folder."""

from __future__ import annotations

import copy
import io
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO

from torchshim._formats.kinds import Kind

ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)
"""What `zipfile` raises for a damaged file."""

_PT2_RECORDS = {"archive_format", "serialized_exported_program.json"}
_TENSOR_DATA = re.compile(
    r"data/|constants/|tensors/|\.data/\w+\.storage$|serialized_(state_dict|constants|example)"
)
_END_RECORD = struct.Struct("<10xH10x")
_ZIP64_END_RECORDS = struct.Struct("<32xQ36x")
_LONGEST_ENDING = _ZIP64_END_RECORDS.size + _END_RECORD.size + 0xFFFF  # with a comment


def _stated_entry_count(file: IO[bytes]) -> int:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ENDING))
    ending = file.read()
    end = ending.rindex(b"PK\x05\x06", 0, len(ending) - _END_RECORD.size + 4)
    zip64 = ending[:end][-_ZIP64_END_RECORDS.size :]
    if len(zip64) == _ZIP64_END_RECORDS.size and zip64.startswith(b"PK\x06\x06"):
        return int(_ZIP64_END_RECORDS.unpack(zip64)[0])
    return int(_END_RECORD.unpack_from(ending, end)[0])


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Opens a zip file and checks its entry count: after a bad length, `zipfile` drops entries."""
    archive = zipfile.ZipFile(file)
    # Some writers let a count of 65,535 or more wrap around, so it may be too low.
    if len(archive.infolist()) < _stated_entry_count(file):
        raise zipfile.BadZipFile("its index lacks entries")
    return archive


def records_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The records, by their names inside the first entry's folder, where libtorch looks."""
    files = {entry.filename: entry for entry in archive.infolist() if entry.filename[-1:] != "/"}
    if _PT2_RECORDS & files.keys():  # early .pt2 files have no such folder
        return files
    folder = next(iter(archive.namelist()), "").partition("/")[0] + "/"
    return {name.removeprefix(folder): e for name, e in files.items() if name.startswith(folder)}


def open_record(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> IO[bytes]:
    """Reading it verifies the checksum, unless torch was told to write none."""
    if entry.CRC == 0:
        entry = copy.copy(entry)
        del entry.CRC
    return archive.open(entry)


def read_record(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with open_record(archive, entry) as file:
        return file.read()


def zip_of(records: Mapping[str, bytes]) -> bytes:
    """A zip file in which libtorch finds these records."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in records.items():
            archive.writestr(f"archive/{name}", data)
    return file.getvalue()


def is_tensor_data(record: str) -> bool:
    return _TENSOR_DATA.match(record) is not None


def kind_of_zip(archive: zipfile.ZipFile) -> Kind:
    records = records_of(archive)
    has_code = any(name.startswith("code/") and name.endswith(".py") for name in records)
    has_version = "version" in records or ".data/version" in records
    if _PT2_RECORDS & records.keys():
        return Kind.PT2
    if ".data/extern_modules" in records or ("extern_modules" in records and has_version):
        return Kind.PACKAGE
    if "data.pkl" in records and "constants.pkl" in records:
        return Kind.TORCHSCRIPT
    if {"data.pkl", "constants.pkl"} <= set(archive.namelist()):
        return Kind.REZIPPED
    if "model.json" in records and has_version:
        return Kind.OLD_TORCHSCRIPT
    if "data.pkl" in records and has_version and not has_code:
        return Kind.CHECKPOINT
    has_pickle = "data.pkl" in records or "constants.pkl" in records
    if ".data/serialization_id" in records or (has_pickle and has_version):
        return Kind.INCOMPLETE
    return Kind.ZIP
