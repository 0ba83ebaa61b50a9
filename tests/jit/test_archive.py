import io
import os
import pickle
import random
import resource
import signal

import pytest
import safetensors.torch
import torch
import zoo
from model_files import flatbuffer, package, rezipped, written
from models import Branching
from support import archive_of, reloaded, run_cli, scripted, stock
from torch import nn

import torchshim as ts

pytestmark = pytest.mark.isolated


def good_bytes():
    return archive_of(stock("script")(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))).getvalue()


def edited(old, new):
    return rezipped(good_bytes(), lambda _, data: data.replace(old, new))


def cuda_archive():
    return edited(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")


BAD_FILES = {
    "state dict.*torch.load": lambda: written(torch.save, {"w": torch.ones(1)}),
    "torch.save file": lambda: written(torch.save, {}, _use_new_zipfile_serialization=False),
    "torch.export.load": lambda: written(
        torch.export.save, torch.export.export(nn.ReLU(), (torch.ones(1),))
    ),
    "safetensors.torch.load_file": lambda: safetensors.torch.save({"w": torch.ones(1)}),
    "flatbuffer.*jit_module_from_flatbuffer": lambda: flatbuffer(nn.ReLU()),
    "torch.package.*PackageImporter": lambda: package(nn.ReLU()),
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n",
    "empty.*again": lambda: b"",
    "cut off.*again": lambda: good_bytes()[:-200],
    "damaged.*again": lambda: good_bytes().replace(b"training", b"trainin\xff", 1),
    "not a TorchScript archive": lambda: b"hello",
    "custom operator mine::relu.*load_library": lambda: edited(b"torch.relu(", b"ops.mine.relu("),
    "CUDA.*device='cpu'": cuda_archive,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line_with_cause_and_remedy(tmp_path, message):
    if message.startswith("CUDA") and torch.cuda.is_available():
        return
    path = tmp_path / "model file.pt"
    path.write_bytes(BAD_FILES[message]())
    with pytest.raises(ts.TorchError, match=f"^{path} .*{message}") as caught:
        ts.load(path)
    assert isinstance(caught.value, ValueError) and "\n" not in str(caught.value)
    assert run_cli("inspect", path, status=2).stderr == f"torchshim: {caught.value}\n"


def test_quantized_layers_are_not_moved_off_the_cpu():
    with pytest.raises(ts.TorchError, match="quantized layers run only on the CPU"):
        ts.load(zoo.archive("quantized_dynamic"), device="cuda")


def test_a_cuda_archive_loads_onto_the_cpu():
    assert ts.load(io.BytesIO(cuda_archive()), device="cpu")(torch.ones(2)).shape == (2,)


def test_random_damage_loads_or_raises():
    good, generator, refused = good_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(good)
        damaged[generator.randrange(len(good))] ^= 1 << generator.randrange(8)
        try:
            ts.load(io.BytesIO(damaged))
        except ValueError:
            refused += 1
    assert 0 < refused < 300


def test_damaged_weights_are_refused():
    layer = nn.Linear(600, 600)
    data = bytearray(archive_of(stock("script")(layer)).getvalue())
    data[data.index(layer.weight[-1].detach().numpy().tobytes()) + 3] ^= 64
    assert not torch.equal(stock("load")(io.BytesIO(data)).weight, layer.weight)
    with pytest.raises(ValueError, match="is damaged.*CRC"):
        ts.load(io.BytesIO(data))


def test_paths_and_file_objects(tmp_path):
    with pytest.raises(FileNotFoundError):
        ts.load(tmp_path / "absent.pt")
    for wrong in (good_bytes(), 3, io.StringIO()):
        with pytest.raises(TypeError):
            ts.load(wrong)
    module, path = scripted(Branching()), tmp_path / "modèle 1.pt"
    with pytest.raises(FileNotFoundError, match="absent/m.pt"):
        module.save(tmp_path / "absent" / "m.pt")
    with path.open("wb") as file:
        file.write(b"header")
        module.save(file)
    with path.open("rb") as file:
        file.seek(6)
        assert ts.load(file)(torch.ones(1)) == 2
    module.save(path)
    reader, writer = os.pipe()
    os.write(writer, path.read_bytes())
    os.close(writer)
    assert (
        ts.load(f"/dev/fd/{reader}")(torch.ones(1)) == stock("load")(str(path))(torch.ones(1)) == 2
    )


def test_extra_files_survive_saving():
    files = {"notes/a.txt": "é", "blob": b"\xff\0"}
    module = ts.load(archive_of(stock("script")(nn.ReLU()), _extra_files=files))
    module.extra_files["new"] = "text"
    assert reloaded(module).extra_files == {
        "notes/a.txt": "é".encode(),
        "blob": b"\xff\0",
        "new": b"text",
    }


def test_a_failed_save_leaves_the_good_file(tmp_path):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    path, link = tmp_path / "m.pt", tmp_path / "link.pt"
    path.touch(0o600)
    link.symlink_to(path)
    scripted(Branching()).save(link)
    good = path.read_bytes()
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ts.TorchError, match="Custom"):
        ts.trace(lambda x: Custom.apply(x), torch.ones(1)).save(path)
    large = scripted(nn.Linear(500, 500))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(OSError, match="too large.*m.pt"):
        large.save(path)
    assert path.read_bytes() == good and sorted(tmp_path.iterdir()) == [link, path]


def test_memory_needs_no_disk():
    module = scripted(nn.Linear(500, 500))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    for twin in (reloaded(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin["weight"].torch(), module["weight"].torch())


def test_a_read_only_file_is_not_replaced(tmp_path):
    path = tmp_path / "m.pt"
    path.write_bytes(b"precious")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only.*m.pt"):
        scripted(Branching()).save(path)
    assert path.read_bytes() == b"precious" and list(tmp_path.iterdir()) == [path]
