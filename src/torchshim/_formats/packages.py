"""The TorchScript inside a `torch.package` file. Nothing here unpickles or imports any of it."""

from __future__ import annotations

import io
import re
import zipfile

from torchshim._formats.detection import recognise
from torchshim._formats.kinds import Kind
from torchshim._formats.zips import open_record, read_record, records_of, zip_of

_CODE = ".data/ts_code/"
_MODULE = re.compile(r"(\.data/ts_code/\d+)/data\.pkl")
_STORAGE = re.compile(rb"X.\0\0\0(\d+\.storage)", re.DOTALL)
_QUALIFIED_NAME = re.compile(rb"__torch__(?:\.\w+)*")
_FIRST_CLASS = re.compile(rb"\x80\x02c[^\n]+\n([^\n]+)\n")


class Package:
    def __init__(self, index: zipfile.ZipFile) -> None:
        self._index, self._records = index, records_of(index)

    def _read(self, record: str, size: int = -1) -> bytes:
        if record not in self._records:
            raise zipfile.BadZipFile(f"its record {record} is missing")
        with open_record(self._index, self._records[record]) as file:
            return file.read(size)

    def _resources(self, start: bytes) -> list[str]:
        names = (name for name in self._records if not name.startswith(".data/"))
        return [name for name in names if self._read(name, len(start)) == start]

    def pickles(self) -> list[tuple[str, str]]:
        """The arguments that `load_pickle` takes for each pickled resource."""
        places = (name.rpartition("/") for name in self._resources(b"\x80"))
        return [(folder.replace("/", "."), resource) for folder, _, resource in places]

    def modules(self) -> dict[str, str]:
        """The class name of each TorchScript module, by the module's path inside the package.

        A module was either pickled as a ScriptModule, or saved whole as a binary resource.
        """
        pickles = {m[1]: self._read(m[0]) for m in map(_MODULE.fullmatch, self._records) if m}
        for name in self._resources(b"PK\x03\x04"):
            kind, index = recognise(io.BytesIO(self._read(name)))
            if kind is Kind.TORCHSCRIPT and index is not None:
                pickles[name] = read_record(index, records_of(index)["data.pkl"])
        classes = {path: _FIRST_CLASS.match(data) for path, data in pickles.items()}
        return {path: m[1].decode("latin-1") if m else "?" for path, m in classes.items()}

    def _code_for(self, pickled: bytes) -> dict[str, bytes]:
        """The code files that a pickle needs, out of the folder that all modules share."""
        code: dict[str, bytes] = {}
        pending = [pickled]
        while pending:
            for name in set(_QUALIFIED_NAME.findall(pending.pop())):
                path = name.decode().replace(".", "/")
                # A pickle names the file, and code names a class or function in it.
                for record in (f"code/{path}.py", f"code/{path.rpartition('/')[0]}.py"):
                    if record not in code and _CODE + record in self._records:
                        code[record] = self._read(_CODE + record)
                        pending.append(code[record])
                        if _CODE + (debug := f"{record}.debug_pkl") in self._records:
                            code[debug] = self._read(_CODE + debug)
        return code

    def archive_of(self, path: str) -> bytes:
        """One of `modules` as an ordinary archive."""
        if path in self._records:
            return self._read(path)
        version = "version" if "version" in self._records else ".data/version"
        records = {"version": self._read(version)}
        for part in ("data", "constants"):
            records[f"{part}.pkl"] = pickled = self._read(f"{path}/{part}.pkl")
            for key in map(bytes.decode, _STORAGE.findall(pickled)):
                if f".data/{key}" in self._records:  # a string attribute may look like a key
                    records[f"{part}/{key}"] = self._read(f".data/{key}")
        return zip_of(records | self._code_for(records["data.pkl"] + records["constants.pkl"]))
