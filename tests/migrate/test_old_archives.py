"""Archives that only an older torch runs, against the results that such a torch gave."""

import io
import json
import os
import re
import zipfile

import pytest
import torch
import torch.package
import zoo
from decompiling import assert_same_calls, imported
from model_files import package, rezipped, torchscript
from support import FIXTURES, archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim.cli import main
from torchshim.jit.old_archives import REMOVED_OPERATORS
from torchshim.migrate.revival import pickles
from torchshim.migrate.revival.loader import revive_file

OLD = FIXTURES / "old-torch"
ARCHIVES = sorted(path.stem for path in OLD.glob("*.calls"))
MOBILE = [name for name in ARCHIVES if "mobile" in name]
HAS_XNNPACK = hasattr(torch.ops.prepacked, "linear_clamp_run")


def calls_of(name):
    return torch.load(OLD / f"{name}.calls", weights_only=True)


def edited(name, old, new):
    def edit(record, data):
        return data.replace(old, new) if record.endswith(".py") else data

    return io.BytesIO(rezipped((OLD / name).read_bytes(), edit))


def with_signs_of(expected, values, vectors):
    """An eigenvector's sign is the choice of the LAPACK build. A complex one has two columns."""
    if not vectors.numel():
        return values, vectors
    signs = (vectors * expected).sum(-2, keepdim=True).sign()
    if values.shape == (len(vectors), 2):
        signs = torch.where(values[:, 1] < 0, signs.roll(1), signs)
    return values, vectors * signs


def assert_old_results(model, name):
    for method, args, expected in calls_of(name):
        actual = getattr(model, method)(*args)
        if method in ("symmetric", "general"):
            actual = with_signs_of(expected[1], *actual)
        assert_close(actual, expected, rtol=1e-4, atol=2e-5, msg=lambda m, at=method: f"{at}: {m}")


@pytest.fixture(scope="module")
def decompiled(tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(re.sub(r"\W", "_", name))
            ts.decompile(OLD / name, folders[name], example_inputs=calls_of(name)[0][1])
        return folders[name]

    return folder_of


@pytest.mark.parametrize("name", ARCHIVES)
def test_the_decompiled_model_gives_the_old_results(decompiled, name):
    assert_old_results(imported(decompiled(name)).load(), name)


@pytest.mark.parametrize("name", ARCHIVES)
def test_the_revived_module_is_an_archive_that_torch_runs(name):
    module, *_, notes = revive_file(OLD / name)
    assert notes
    assert_old_results(stock("load")(archive_of(module)), name)


def test_each_removed_operator_has_old_results():
    with zipfile.ZipFile(OLD / "removed-1.7.pt") as archive:
        code = b"".join(archive.read(n) for n in archive.namelist() if n.endswith(".py")).decode()
    assert set(re.findall(r"torch\.(\w+)\(", code)) >= REMOVED_OPERATORS


@pytest.mark.parametrize("name", MOBILE)
def test_packed_layers_can_be_fine_tuned(decompiled, name):
    model = imported(decompiled(name)).load().train()
    kinds = [type(layer) for layer in model.modules()]
    assert kinds.count(nn.Conv2d) >= 3 and nn.ConvTranspose2d in kinds
    model(*calls_of(name)[0][1]).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_layer_that_is_called_twice_stays_one_and_extra_files_are_kept(decompiled):
    folder = decompiled("scripted-mobile-1.13.pt")
    layers = imported(folder).load().children()
    assert [tuple(x.weight.shape) for x in layers if type(x) is nn.Linear] == [(5, 5), (2, 5)]
    assert (folder / "extra" / "labels.txt").read_text() == "cat\ndog\n"


@pytest.mark.parametrize("name", ARCHIVES)
def test_loading_or_calling_points_to_decompile(name):
    if name in MOBILE and HAS_XNNPACK:
        pytest.skip("this torch still runs it")
    with pytest.raises(ts.TorchError) as caught:
        ts.compat.load(OLD / name)(*calls_of(name)[0][1])
    assert "`torchshim decompile" in str(caught.value).splitlines()[-1]


@pytest.mark.skipif(HAS_XNNPACK, reason="this torch loads it")
def test_inspect_shows_what_it_cannot_load(capsys):
    assert main(["inspect", str(OLD / "traced-mobile-1.13.ptl"), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["operators"]["aten::conv_transpose2d"] == 1
    assert "`torchshim decompile" in shown["notes"][0] and "rewrites" in shown["notes"][1]
    assert main(["inspect", str(OLD / "traced-stft-1.7.pt")]) == 0
    assert re.search("stft without return_complex.*torchshim decompile", capsys.readouterr().out)


class Sometimes(nn.Module):
    def forward(self, x):
        return torch.stft(x, 8, center=False) if x.size(0) > 8 else x * 2


@pytest.mark.parametrize(("size", "reference"), [(4, "original"), (12, "rewritten archive")])
def test_the_command_says_what_it_compared_with(tmp_path, capsys, size, reference):
    (path := tmp_path / "m.pt").write_bytes(torchscript(Sometimes()))
    assert main(["decompile", str(path), str(tmp_path / "out"), "--input", str(size)]) == 0
    printed = capsys.readouterr().out
    assert f"matches the {reference} for" in printed
    assert ("cannot run the original" in printed) == (reference != "original")
    x = torch.randn(12)
    expected = torch.view_as_real(torch.stft(x, 8, center=False, return_complex=True))
    assert_close(imported(tmp_path / "out").load()(x), expected)


def test_a_loaded_module_is_revived_and_stays_as_it_is(tmp_path):
    module = ts.load(OLD / "traced-stft-1.7.pt")
    assert_old_results(module.to_python(), "traced-stft-1.7.pt")
    ts.decompile(module, tmp_path / "out", example_inputs=torch.ones(2, 12))
    with pytest.raises(ts.TorchError, match="return_complex"):
        module(torch.ones(2, 12))


class Modern(nn.Module):
    def forward(self, x):
        spectrum = torch.stft(x, 8, return_complex=True)
        print("torch.rfft(x) and ops.prepacked.linear_clamp_run(x)")
        return torch.istft(spectrum.masked_fill(spectrum.abs() > 1, 0) * x[0], 8)


def test_an_archive_of_today_is_left_alone():
    assert revive_file(io.BytesIO(torchscript(Modern()))).notes == []


def test_errors_keep_the_authors_line():
    module = revive_file(OLD / "scripted-mobile-1.13.pt").module
    [norm] = [n for n in module.method("forward").graph.all_nodes if n.kind == "aten::layer_norm"]
    assert "torch.layer_norm(" in norm.location.text
    module = revive_file(OLD / "removed-1.7.pt").module
    [transpose] = [n for n in module.method("factors").graph.nodes if n.kind == "aten::t"]
    assert "x.t() @ x" in transpose.location.text


REFUSED = {
    r"aten::_cumsum at code/\S+:\d+": lambda: OLD / "refused-1.7.pt",
    r"aten::eig with an out argument, at code/\S+:\d+": lambda: edited(
        "removed-1.7.pt", b"eig(x, vectors)", b"eig(x, vectors, e=x, v=x)"
    ),
    r"unknown way, at code/\S+:\d+: .*linear_clamp_run": lambda: edited(
        "traced-mobile-1.13.ptl", b"conv2d_clamp_run", b"linear_clamp_run"
    ),
    "GPU with Vulkan": lambda: edited("traced-rfft-1.7.pt", b"torch.rfft", b"ops.vulkan_prepack.f"),
    "GPU with Metal": lambda: edited("traced-rfft-1.7.pt", b"torch.rfft", b"ops.metal_prepack.f"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_brought_back_is_refused(tmp_path, message):
    with pytest.raises(ValueError, match=message):
        ts.decompile(REFUSED[message](), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["class_and_enum", "state_int_list", "quantized_static"])
def test_a_pickle_survives_reading_and_writing(name):
    def rewritten(record, data):
        return pickles.dumps(pickles.loads(data)) if record.endswith("pkl") else data

    again = io.BytesIO(rezipped(zoo.archive(name).getvalue(), rewritten))
    assert_same_calls(zoo.archive(name), zoo.calls(name), ts.load(again).to_python())


class Unpickled:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_the_one_module_of_a_package_loads_without_its_python(tmp_path):
    layer, x, trace = nn.Linear(2, 2), torch.ones(2), tmp_path / "ran"
    (path := tmp_path / "m.pt").write_bytes(package([Unpickled(trace), stock("script")(layer)]))
    assert torch.equal(ts.load(path)(x), layer(x))
    assert main(["inspect", str(path)]) == 0
    assert "without any Python code" in ts.decompile(path, tmp_path / "out", example_inputs=x)[0]
    assert not trace.exists()
    torch.package.PackageImporter(path).load_pickle("model", "model.pkl")
    assert trace.exists()


def test_each_module_of_a_package_has_a_path(tmp_path):
    layers, x = [nn.Linear(2, 2), nn.LayerNorm(2), nn.PReLU()], torch.tensor([1.0, -2.0])
    (path := tmp_path / "m.pt").write_bytes(package(list(map(stock("script"), layers[:2]))))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/files/third.jit", torchscript(layers[2]))
    with pytest.raises(ValueError, match=r"3 TorchScript.*load_pickle\('model', 'model.pkl'") as e:
        ts.load(path)
    choices = re.findall(r"(\S+) \((\w+)\)", str(e.value))
    for (member, name), layer in zip(choices, layers, strict=True):
        assert name == type(layer).__name__ and torch.equal(ts.load(member)(x), layer(x))
    with pytest.raises(ValueError, match="no module other: pass one of"):
        ts.load(path / "other")
