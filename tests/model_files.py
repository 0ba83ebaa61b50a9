"""Model files of each format as bytes, and ways to edit and wrap them."""

import io
import tarfile
import zipfile
from unittest import mock

import torch
from support import archive_of, stock

import torchshim


def written(save, value, **options):
    save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def torchscript(model):
    return archive_of(stock("script")(model)).getvalue()


def flatbuffer(model):
    return written(torch.jit.save_jit_module_to_flatbuffer, stock("script")(model))


def package(model):
    file = io.BytesIO()
    with mock.patch("torch.package.package_exporter._gate_torchscript_serialization", False):
        with torch.package.PackageExporter(file) as exporter:
            exporter.extern("**")
            exporter.save_pickle("model", "model.pkl", model)
    return file.getvalue()


def zipped(files, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def rezipped(data, edit, compression=zipfile.ZIP_STORED):
    """`edit(name, content)` gives each record's new content, or None to drop it."""
    with zipfile.ZipFile(io.BytesIO(data)) as source:
        files = {name: edit(name, source.read(name)) for name in source.namelist()}
    return zipped({name: new for name, new in files.items() if new is not None}, compression)


def tarred(files, compression=""):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


def on_cuda(data):
    """A TorchScript archive as if it had been made on a GPU."""
    location = b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"
    return rezipped(data, lambda _, old: old.replace(*location).replace(b'"cpu"', b'"cuda:0"'))


def audited(folder, data, name="file"):
    (folder / name).write_bytes(data)
    [entry] = torchshim.audit(folder / name)
    return entry
