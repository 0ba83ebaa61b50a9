"""What the audit says of a TorchScript archive, against what stock torch shows after loading it."""

import io
import re
import runpy
import warnings

import pytest
import torch
import zoo
from model_files import audited, on_cuda, rezipped, torchscript
from support import FIXTURES, archive_of, stock
from torch import Tensor, nn

import torchshim
from torchshim.cli import main

library = torch.library.Library("audited", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CPU")


def assert_agrees_with_stock(folder, data):
    entry, loaded = audited(folder, data), stock("load")(io.BytesIO(data), "cpu")
    graphs = "".join(
        str(module._c._get_method(name).inlined_graph)
        for module in loaded.modules()
        for name in module._c._method_names()
    )
    devices = re.findall(r': Device = prim::Constant\[value="(.*?)"', graphs)
    operators = re.findall(r"= ((?:audited|torchvision)::\w+)", graphs)
    assert (entry.format, entry.fails_check) == ("torchscript", True)
    assert entry.methods == loaded._c._method_names()
    assert entry.training is getattr(loaded, "training", False)
    assert entry.devices == sorted(set(devices))
    assert entry.custom_operators == sorted(set(operators))
    assert entry.quantized == ("= quantized::" in graphs)
    assert entry.advice.endswith(".") and not re.search(r"\. |\n", entry.advice)
    return entry


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo(tmp_path, name):
    entry = assert_agrees_with_stock(tmp_path, zoo.archive(name).getvalue())
    assert (".eval()" in entry.advice) == entry.training


class Misleading(nn.Module):
    def __init__(self):
        super().__init__()
        self.ops = nn.Linear(2, 2)

    def forward(self, x):
        ops = self.ops
        print('ops.fake.op(x) \\" torch.device("cuda:7")\\', "__torch__.torch.classes.a.B")
        return torch.ops.prims.neg(torch.ops.audited.twice(ops(x)))

    @torch.jit.export
    def moved(self, x):
        return x.to("cuda:1"), torch.ones(1, device="mps")


class Restored(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return not self.training, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[bool, bool]):
        self.training = state[1]


class Unpacked(Restored):
    @torch.jit.export
    def __setstate__(self, state: tuple[bool, bool]):
        first, _second = state
        self.training = first


class Computed(Restored):
    @torch.jit.export
    def __setstate__(self, state: tuple[bool, bool]):
        self.training = not state[0]


def shifted(module, inputs: tuple[Tensor], output: Tensor):
    return output + 1


def hooked():
    model = nn.Linear(2, 2)
    model.register_forward_hook(shifted)
    return model


def mixed_modes():
    model = nn.Sequential(nn.Dropout()).eval()
    model[0].train()
    return model


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [Misleading, Restored, Unpacked, hooked, nn.Module])
def test_unusual_modules(tmp_path, make, training):
    assert_agrees_with_stock(tmp_path, torchscript(make().train(training)))


def test_only_the_top_modules_flag_counts_and_a_computed_one_is_unknown(tmp_path):
    assert assert_agrees_with_stock(tmp_path, torchscript(mixed_modes())).training is False
    assert audited(tmp_path, torchscript(Computed())).training is None


def test_a_lite_archive_and_a_frozen_quantized_one(tmp_path):
    constants = stock("freeze")(stock("script")(nn.Linear(2, 2).eval()))
    assert_agrees_with_stock(tmp_path, constants._save_to_buffer_for_lite_interpreter())
    frozen = stock("freeze")(stock("load")(zoo.archive("quantized_dynamic")))
    assert assert_agrees_with_stock(tmp_path, archive_of(frozen).getvalue()).quantized


def test_torchvisions_operators(tmp_path):
    operators = pytest.importorskip("torchvision.ops")
    entry = assert_agrees_with_stock(tmp_path, torchscript(operators.RoIAlign(2, 1.0, 1)))
    assert "torchvision::roi_align" in entry.custom_operators
    assert "--import torchvision`" in entry.advice


def test_a_custom_class_counts_as_an_operator(tmp_path):
    data = rezipped(
        zoo.archive("quantized_dynamic").getvalue(),
        lambda _, old: old.replace(b"classes.quantized", b"classes.mine"),
    )
    assert audited(tmp_path, data).custom_operators == ["mine::LinearPackedParamsBase"]
    with pytest.raises(RuntimeError, match="mine"):
        stock("load")(io.BytesIO(data))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(2)])
def test_a_trace_in_training_mode_cannot_be_mended_by_eval(tmp_path, layer):
    for training in (True, False):
        trace = stock("trace")(layer.train(training), torch.randn(4, 2), check_trace=False)
        advice = audited(tmp_path, archive_of(trace.eval()).getvalue()).advice
        assert ("trace the model again" in advice) == training


def test_the_advice_for_gpu_tensors_works(tmp_path):
    entry = assert_agrees_with_stock(tmp_path, on_cuda(torchscript(nn.Linear(2, 2).eval())))
    assert entry.devices == [] and 'cuda:0, so elsewhere pass `map_location="cpu"`' in entry.advice
    assert torchshim.compat.load(entry.path, map_location="cpu")(torch.ones(2)).shape == (2,)


def test_the_advice_for_a_device_in_the_code_works(tmp_path):
    trace = stock("trace")(nn.Sequential(nn.Linear(4, 4), zoo.Positions()), torch.ones(2, 4))
    entry = assert_agrees_with_stock(tmp_path, on_cuda(archive_of(trace).getvalue()))
    assert entry.devices == ["cuda:0"] and "names cuda:0 itself" in entry.advice
    command = re.search(r"`torchshim (decompile .*?)`", entry.advice)[1].split()
    paths = {"FILE": entry.path, "OUT": str(tmp_path / "out")}
    with warnings.catch_warnings():  # the command sets filters
        assert main([paths.get(word, word) for word in command]) == 0
    model = runpy.run_path(str(tmp_path / "out" / "model.py"))["load"]()
    assert torch.allclose(model(torch.ones(2, 4)), trace(torch.ones(2, 4)))


SPECTRA = [
    "torch.stft(x, 8)",
    "torch.stft(x, 8, onesided=True)",
    "torch.stft(x, 8, return_complex=True)",
    "torch.stft(x, 8, return_complex=False)",
    "torch.ops.aten.stft(x, 8, 2, 8, None, False)",
    "torch.ops.aten.stft(x, 8, 2, 8, None, False, None, True)",
    "torch.ops.aten.stft(x, 8, 2, 8, None, True, 'reflect', True, True)",
    "torch.ops.aten.stft(x, 8, 2, 8, None, True, 'reflect', False, None, True)",
]


@pytest.mark.filterwarnings("ignore:stft with return_complex", "ignore:A window was not provided")
@pytest.mark.parametrize("call", SPECTRA)
def test_a_call_of_stft_that_torch_refuses_leads_to_decompile(tmp_path, call):
    source = tmp_path / "spectrum.py"
    source.write_text(f"import torch\ndef forward(x):\n    return {call}\n")
    function = stock("script")(runpy.run_path(str(source))["forward"])
    entry = audited(tmp_path, function.save_to_buffer())
    try:
        stock("load")(entry.path)(torch.ones(32))
    except RuntimeError as error:
        assert "return_complex" in str(error)
        assert "`stft`" in entry.advice and "install" not in entry.advice
    else:
        assert "stft" not in entry.advice
    assert "`torchshim decompile FILE OUT`" in entry.advice


@pytest.mark.parametrize(
    "calls", sorted((FIXTURES / "old-torch").glob("*.calls")), ids=lambda path: path.stem
)
def test_an_archive_that_only_an_older_torch_runs_leads_to_decompile(calls):
    [entry] = torchshim.audit(calls.with_suffix(""))
    assert "`torchshim decompile FILE OUT`" in entry.advice and "install" not in entry.advice
