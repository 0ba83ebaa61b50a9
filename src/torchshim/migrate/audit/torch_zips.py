"""The zip files that torch writes: TorchScript, checkpoints, packages and exported programs."""

from __future__ import annotations

import io
import json
import sys
import zipfile
from collections.abc import Iterator
from typing import IO

from torchshim._formats.kinds import Kind
from torchshim._formats.zips import is_tensor_data, records_of
from torchshim.migrate.audit import code
from torchshim.migrate.audit.containers import Member, embedded_zips
from torchshim.migrate.audit.contents import Contents, Damaged
from torchshim.migrate.audit.limits import Allowance, Budget, open_member
from torchshim.migrate.audit.pickles import Built, Global, Pickled, read_pickle

_CODE_FOLDERS = ("code/", ".data/ts_code/code/")


def _is_code(record: str) -> bool:
    return record.startswith(_CODE_FOLDERS) and record.endswith(".py")


def _file_of_class(name: str) -> str:
    return f"code/{name.rpartition('.')[0].replace('.', '/')}.py"


def baked_devices(source: str | IO[bytes]) -> list[str]:
    """The devices that are constants in an archive's code. It has loaded, so no limits apply."""
    with zipfile.ZipFile(source) as archive:
        devices = set()
        for name, entry in records_of(archive).items():
            if _is_code(name):
                devices |= code.devices_in(open_member(archive, entry).read().decode("latin-1"))
            elif name == "constants.pkl":
                constants = io.BytesIO(open_member(archive, entry).read())
                devices |= read_pickle(constants, Allowance(sys.maxsize, "")).devices
    return sorted(devices)


class TorchZip:
    def __init__(self, archive: zipfile.ZipFile, contents: Contents, budget: Budget) -> None:
        self._archive, self._contents, self._budget = archive, contents, budget
        self._records = records_of(archive)
        self._unpacked: dict[str, io.BytesIO] = {}

    def read(self, file: IO[bytes]) -> Iterator[Member]:
        """Fills in the contents, and gives the files that are pickled inside."""
        self._unpack(file)
        sources = [data.getvalue() for name, data in self._unpacked.items() if _is_code(name)]
        if sources:
            code.note_code(self._contents, sources)
        if self._contents.kind is Kind.TORCHSCRIPT:
            self._contents.devices |= self._pickle("constants.pkl", "constants/").devices
            self._read_top_module(self._pickle("data.pkl", "data/"))
        elif self._contents.kind is Kind.OLD_TORCHSCRIPT:
            self._read_old_top_module()
        elif self._contents.kind is Kind.CHECKPOINT:
            pickled = self._pickle("data.pkl", "data/")
            yield from embedded_zips(self._unpacked["data.pkl"], pickled, self._budget)
        elif self._contents.kind is Kind.PACKAGE:
            for name, data in self._unpacked.items():
                if data.getvalue().startswith(b"PK\x03\x04"):
                    yield name, data

    def _unpack(self, file: IO[bytes]) -> None:
        """Reads all but the tensor data, which verifies the checksums."""
        file.seek(0)
        if file.read(2) != b"PK" or min(e.header_offset for e in self._archive.infolist()) != 0:
            raise Damaged("its records are not where its index says")
        wanted = {name: entry for name, entry in self._records.items() if not is_tensor_data(name)}
        self._budget.members.spend(len(wanted))
        self._budget.code.spend(sum(e.file_size for name, e in wanted.items() if _is_code(name)))
        self._budget.unpacked.require(sum(entry.file_size for entry in wanted.values()))
        for name, entry in wanted.items():
            self._unpacked[name] = self._budget.unzip(self._archive, entry)

    def _pickle(self, record: str, tensor_folder: str) -> Pickled:
        pickled = read_pickle(self._unpacked[record], self._budget.opcodes)
        for storage in pickled.storages:
            if tensor_folder + storage.key not in self._records and storage.device != "meta":
                raise Damaged("the data of a tensor is missing")
        code.note_pickle(self._contents, pickled)
        return pickled

    def _record(self, name: str) -> io.BytesIO:
        if name not in self._unpacked:
            raise Damaged(f"its record {name} is missing")
        return self._unpacked[name]

    def _text(self, record: str) -> str:
        return self._record(record).getvalue().decode("latin-1")

    def _read_top_module(self, pickled: Pickled) -> None:
        self._record(".data/version" if ".data/version" in self._records else "version")
        self._contents.other_devices |= pickled.devices
        for name in pickled.globals:
            if name.startswith("__torch__.") and not name.startswith("__torch__.torch.classes."):
                self._record(_file_of_class(name))
        match pickled.root:
            case Built(Global(name), _, state):
                body = code.class_body(self._text(_file_of_class(name)), name.rpartition(".")[2])
            case _:
                raise Damaged("it holds no module")
        self._contents.methods = code.methods_of(body)
        self._contents.training = code.training_of(body, state)

    def _read_old_top_module(self) -> None:
        match json.loads(self._text("model.json")):
            case {"mainModule": {"torchscriptArena": {"key": str(record)}}}:
                indented = self._text(record).replace("\ndef ", "\n  def ")
                self._contents.methods = code.methods_of(indented)
