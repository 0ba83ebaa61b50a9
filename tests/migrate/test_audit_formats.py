"""Telling formats apart, finding damage, and refusing what is past a limit."""

import functools
import gzip
import io
import json
import os
import pickle
import random
import re
import zipfile

import pytest
import safetensors.torch
import torch
from model_files import audited, flatbuffer, package, rezipped, tarred, torchscript, written, zipped
from support import stock
from torch import nn

import torchshim

WEIGHTS = {"weight": torch.ones(40), "steps": torch.ones(3, dtype=torch.int64)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
# The version, the producer, a graph named "g", and one operator set.
ONNX = b"\x08\x09\x12\x07pytorch" + b":\x03\x12\x01g" + b"B\x02\x10\x14"
# Torch numbers a class that it has compiled before.
LINEAR_CODE = r"linear(/___torch_mangle_\d+)?\.py"
OLD_MODEL = {"mainModule": {"torchscriptArena": {"key": "code/m.py"}}}


@functools.cache
def archive():
    return torchscript(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))


def legacy(value, **options):
    return written(torch.save, value, _use_new_zipfile_serialization=False, **options)


MODELS = {
    "torchscript": archive,
    "flatbuffer": lambda: flatbuffer(nn.Linear(2, 2)),
    "checkpoint": lambda: written(torch.save, WEIGHTS),
    "checkpoint of a module": lambda: written(torch.save, nn.Linear(2, 2), pickle_protocol=5),
    "checkpoint legacy": lambda: legacy(WEIGHTS),
    "checkpoint legacy module": lambda: legacy(nn.Linear(2, 2), pickle_protocol=4),
    "package": lambda: package(nn.Linear(2, 2)),
    "pt2": lambda: written(torch.export.save, torch.export.export(nn.ReLU(), (torch.ones(1),))),
    "pt2 old": lambda: zipped({"serialized_exported_program.json": "{}", "version": "8.2"}),
    "pt2 compiled": lambda: zipped({"data/aotinductor/m/m.so": "", "archive_format": "pt2"}),
    "onnx": lambda: ONNX,
    "safetensors": lambda: safetensors.torch.save(WEIGHTS, {"format": "pt"}),
}
OTHERS = {
    "text": lambda: b"weights\n",
    "pickle": lambda: pickle.dumps({"a": 1}),
    "another protocol buffer": lambda: b"\x08\x01\x12\x03abc",
    "another model.json": lambda: zipped({"web/model.json": "{}"}),
    "another data.pkl": lambda: zipped({"set/data.pkl": pickle.dumps(1)}),
    "compressed text": lambda: gzip.compress(b"a,b\n"),
    "wrapped checkpoint": lambda: tarred({"m.pt": written(torch.save, WEIGHTS)}, "gz"),
}
WRAPPERS = {
    "zip": lambda data: zipped({"MANIFEST": "", "m/a.pt": data}),
    "deflated zip": lambda data: zipped({"m/a.pt": data}, zipfile.ZIP_DEFLATED),
    "tar": lambda data: tarred({"m/a.pt": data}),
    "tar.gz": lambda data: tarred({"m/a.pt": data}, "gz"),
    "tar.bz2": lambda data: tarred({"m/a.pt": data}, "bz2"),
    "zip in tar.xz": lambda data: tarred({"m": zipped({"a.pt": data})}, "xz"),
    "gzip": gzip.compress,
    "checkpoint": lambda data: written(torch.save, {"model": data}),
    "legacy checkpoint": lambda data: legacy({"model": data}, pickle_protocol=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_known_by_its_content_and_damaged_when_cut(tmp_path, name):
    data, expected = MODELS[name](), name.split()[0]
    entry = audited(tmp_path, data, "notes.txt")
    assert (entry.format, entry.fails_check) == (expected, expected == "torchscript")
    assert bool(entry.advice) == (expected in ("torchscript", "flatbuffer"))
    for size in (0, len(data) * 3 // 4, len(data) - 4, len(data) - 1):
        entry = audited(tmp_path, data[:size])
        assert (entry.format, entry.fails_check) == ("damaged", True), size


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*(quantiz|TypedStorage)")
def test_a_quantized_model_is_never_reported_as_unquantized(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    codes = {"weight": model[0].weight().int_repr()}
    assert audited(tmp_path, written(torch.save, model.state_dict())).quantized is True
    assert audited(tmp_path, written(torch.save, WEIGHTS)).quantized is False
    assert audited(tmp_path, safetensors.torch.save(codes)).quantized is None


@pytest.mark.parametrize("name", OTHERS)
def test_other_files_need_nothing(tmp_path, name):
    entry = audited(tmp_path, OTHERS[name](), "model.pt")
    assert (entry.format, entry.advice, entry.fails_check) == ("other", "", False)


def test_stand_ins_for_a_model(tmp_path):
    pointer = audited(tmp_path, LFS_POINTER)
    assert pointer.format == "lfs_pointer" and "git lfs pull" in pointer.advice
    unchecked = ["m.pt", "M.PT", "m.pth.tar", "m.ts", "m.onnx", "__0_0.distcp", "a.ipynb", "a.py"]
    unchecked += ["final.zip", "m.pkl", "m.tar.gz", "m.tgz", "m.nemo", "m.pt.1", "model", "png.pt"]
    others = ["a.png", "A.JPG", "a.wav", "a.csv.gz", "a.parquet", "liba.so.1", "m.pt.json"]
    for name in unchecked + others:
        pointer = audited(tmp_path, LFS_POINTER, name)
        assert (pointer.format, pointer.fails_check) == ("lfs_pointer", name in unchecked)
    for name in ("m.pt", "M.PT"):
        assert "web page" in audited(tmp_path, b"<!DOCTYPE html>", name).advice
    assert audited(tmp_path, b"<!DOCTYPE html>", "index.html").advice == ""
    assert audited(tmp_path, b"", "__init__.py").format == "other"


def test_the_oldest_formats(tmp_path):
    source = "def forward(self, x):\n  return ops.mine.op(x)\n"
    files = {"m/version": "1", "m/model.json": json.dumps(OLD_MODEL), "m/code/m.py": f"\n{source}"}
    entry = audited(tmp_path, zipped(files))
    assert (entry.format, entry.methods) == ("torchscript", ["forward"])
    assert entry.custom_operators == ["mine::op"] and "torch 1.x" in entry.advice
    parts = dict.fromkeys(["sys_info", "pickle", "tensors", "storages"], b"")
    assert audited(tmp_path, tarred(parts)).format == "checkpoint"


def test_a_file_without_checksums_is_whole(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert audited(tmp_path, written(torch.save, WEIGHTS)).format == "checkpoint"
    finally:
        torch.serialization.set_crc32_options(True)


def test_the_advice_for_a_flatbuffer_and_a_package_works(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(2)
    entry = audited(tmp_path, flatbuffer(model))
    names = {"torch": torch, "torchshim": torchshim, "FILE": entry.path}
    eval(entry.advice.split("`")[1], {**names, "NEW_FILE": tmp_path / "new.pt"})
    assert torch.equal(torchshim.load(tmp_path / "new.pt")(x), model(x))
    entry = audited(tmp_path, package(stock("script")(model)))
    assert "`torchshim decompile FILE OUT`" in entry.advice
    torchshim.decompile(entry.path, tmp_path / "out", example_inputs=(x,))


@pytest.mark.parametrize("name", WRAPPERS)
def test_torchscript_inside_another_file(tmp_path, name):
    custom = rezipped(archive(), lambda _, old: old.replace(b"torch.relu(", b"ops.mine.relu("))
    entry = audited(tmp_path, WRAPPERS[name](custom))
    assert entry.format == ("checkpoint" if "checkpoint" in name else "other")
    assert entry.fails_check and entry.custom_operators == ["mine::relu"]
    assert entry.advice.startswith("It holds TorchScript")
    assert ("m/a.pt" in entry.advice) == ("zip" in name.split() or "tar" in name)
    entry = audited(tmp_path, WRAPPERS[name](custom[:-50]))
    assert entry.fails_check and "damaged" in entry.advice


def with_record(ending, content):
    def edit(name, old):
        return content if re.search(f"{ending}$", name) else old

    return rezipped(archive(), edit, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize(
    "make",
    [
        *(
            functools.partial(with_record, ending, None)
            for ending in ("data.pkl", "constants.pkl", "data/1", LINEAR_CODE, "/version")
        ),
        lambda: b"\xef\xbb\xbf" + archive(),
        lambda: archive()[:900] + archive()[1000:],
        lambda: rezipped(archive(), lambda n, old: old[:-9] if n.endswith("data.pkl") else old),
    ],
)
def test_what_stock_torch_cannot_load_is_damaged(tmp_path, make):
    data = make()
    assert audited(tmp_path, data).format == "damaged"
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        stock("load")(io.BytesIO(data))


def test_checksums_cover_code_and_pickles_but_tensor_data_is_not_read(tmp_path):
    model = nn.Linear(2, 2)
    data, weight = torchscript(model), model.weight.detach().numpy().tobytes()
    assert weight in data
    assert audited(tmp_path, data.replace(weight, bytes(16))).format == "torchscript"
    assert "CRC" in audited(tmp_path, data.replace(b"weight", b"height")).advice
    stored = rezipped(data, lambda _, old: old)
    assert "CRC" in audited(tmp_path, stored.replace(b"torch.linear", b"torch.lineaR")).advice


def test_a_pickle_is_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    payload = pickle.dumps(MakesFolder(), 2)
    swapped = rezipped(archive(), lambda name, old: payload if name.endswith(".pkl") else old)
    files = written(torch.save, MakesFolder()), legacy(MakesFolder()), payload, swapped
    formats = [audited(tmp_path, data).format for data in files]
    assert formats == ["checkpoint", "checkpoint", "other", "damaged"]
    assert not (tmp_path / "made").exists()


PAST_LIMITS = {
    "32 MiB of code": lambda: with_record(LINEAR_CODE, bytes(33 << 20)),
    "256 MiB to unpack": lambda: gzip.compress(archive()) + gzip.compress(bytes(1 << 20)) * 300,
    "4,000,000 pickle instructions": lambda: with_record("data.pkl", b"N" * 4_000_001),
    "50,000 members": lambda: zipped(dict.fromkeys(map(str, range(50_001)), b"")),
    "4 levels": lambda: functools.reduce(lambda x, _: zipped({"a": x}), range(5), archive()),
    "another method": lambda: zipped({"a.pt": archive()}, zipfile.ZIP_BZIP2),
    "32 MiB": lambda: (33 << 20).to_bytes(8, "little") + b"{}".ljust(33 << 20),
}


@pytest.mark.parametrize("limit", PAST_LIMITS)
def test_a_file_past_a_limit_fails_the_check_and_names_it(tmp_path, limit):
    entry = audited(tmp_path, PAST_LIMITS[limit]())
    assert entry.fails_check and limit in entry.advice and entry.format != "torchscript"


def test_a_deeply_nested_pickle_needs_no_recursion(tmp_path):
    nested = b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."
    assert audited(tmp_path, with_record("data.pkl", nested)).format == "damaged"


@pytest.mark.parametrize("garbage", [b"\xff\xff", b"\0\0"])
def test_damage_anywhere_in_the_zip_index_hides_no_archive(tmp_path, garbage):
    for data in (archive(), zipped({"notes.txt": "first", "model.pt": archive()})):
        start = zipfile.ZipFile(io.BytesIO(data)).start_dir
        for at in range(start, len(data) - 1):
            assert audited(tmp_path, data[:at] + garbage + data[at + 2 :]).fails_check, at - start


def test_random_damage_never_raises_or_changes_what_an_archive_needs(tmp_path):
    generator, refused = random.Random(0), 0

    def mutated(data):
        start = generator.randrange(len(data))
        return data[:start] + generator.randbytes(generator.randrange(4)) + data[start + 2 :]

    good = audited(tmp_path, archive())
    for _ in range(300):
        entry = audited(tmp_path, mutated(archive()))
        assert entry == good or entry.format == "damaged"
        refused += entry != good
    assert 0 < refused < 300
    for data in [make() for make in MODELS.values()] + [w(archive()) for w in WRAPPERS.values()]:
        for _ in range(40):
            assert audited(tmp_path, mutated(data)).advice.isprintable()
    for _ in range(200):  # with checksums that fit
        data = rezipped(archive(), lambda n, old: mutated(old) if "data.pkl" in n else old)
        assert audited(tmp_path, data).format in ("torchscript", "damaged")


def test_an_empty_file_is_damaged_unless_such_files_are_often_empty(tmp_path):
    for name in ("model.pt", "weights", "__init__.py", "requirements.txt", "NOTES.md"):
        (tmp_path / name).touch()
    damaged = [entry.path for entry in torchshim.audit(tmp_path) if entry.format == "damaged"]
    assert damaged == [str(tmp_path / "model.pt"), str(tmp_path / "weights")]
