"""ONNX models in ONNX Runtime, beside eager torch."""

import copy
import sys
from typing import Optional

import numpy as np
import onnx
import pytest
import torch
from serving import Served, tensors_of
from support import run_python, scripted
from torch import Tensor, nn
from torch.export import Dim
from torch.testing import assert_close
from warm import warm_python

import torchshim as ts
from torchshim.cli import main

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served(model, *example, **options):
    notes = ts.export(scripted(model.eval()), "m.onnx", example, **options)
    return Served("m.onnx"), notes


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.LSTM(3, 4), nn.Linear(4, 2)
        self.register_buffer("hidden", torch.zeros(1, 1, 4))
        self.cell = torch.ones(1, 1, 4)

    def forward(self, x):
        out, (hidden, cell) = self.memory(x.unsqueeze(0), (self.hidden, self.cell))
        self.hidden[:] = hidden
        self.cell = cell
        return self.actor(out.squeeze(0))


def test_the_printed_lines_carry_the_state_over_100_calls(capsys):
    model = Policy().eval()
    scripted(model).save("m.pt")
    assert main(["export", "m.pt", "m.onnx", "--input", "1x3"]) == 0
    lines = [line[4:] for line in capsys.readouterr().out.splitlines() if line.startswith("    ")]
    set_up, _, each_call = "\n".join(lines).partition("# For each call")
    exec(set_up, scope := {})
    for x in torch.randn(100, 1, 3):
        exec(f"# {each_call}", scope.update(x=x.numpy()) or scope)
        assert_close(torch.from_numpy(scope["output"]), model(x), rtol=1e-4, atol=1e-5)
    onnx_model = Served("m.onnx")
    assert onnx_model.inputs == ["x", "state.hidden", "state.cell"]
    assert onnx_model.outputs == ["output", "next_state.hidden", "next_state.cell"]
    assert np.array_equal(onnx_model.state["state.cell"], np.ones((1, 1, 4)))

    # The old state file stays beside a new model without state, which rejects it.
    served(nn.ReLU(), torch.ones(1, 3))
    with pytest.raises(Exception, match=r"state\.(hidden|cell)"):
        Served("m.onnx").session.run(None, {"input": x.numpy(), **np.load("m.state.npz")})


class Actuator(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, 2, batch_first=True)

    def forward(self, x, state: tuple[Tensor, Tensor]):
        return self.lstm(x, state)


def test_a_batch_may_be_axis_1_of_a_nested_argument(capsys):
    model = Actuator().eval()
    scripted(model).save("m.pt")
    command = ["export", "m.pt", "m.onnx", "--input", "1x1x2", "(2x1x4, 2x1x4)", "--dynamic"]
    assert main([*command, "0:0"]) == 2
    assert "free all the axes that must be equal" in capsys.readouterr().err
    assert main([*command, "0:0=legs", "1:1=legs", "--dynamic", "2:-2=legs"]) == 0
    assert "x.size(0) was tried at 1, 2, 5" in capsys.readouterr().out
    onnx_model = Served("m.onnx")
    assert [(each.name, each.shape) for each in onnx_model.session.get_inputs()] == [
        ("x", ["legs", 1, 2]),
        ("state_0", [2, "legs", 4]),
        ("state_1", [2, "legs", 4]),
    ]
    for n in (1, 12):
        args = torch.randn(n, 1, 2), (torch.randn(2, n, 4), torch.randn(2, n, 4))
        assert_close(onnx_model(*args), tensors_of(model(*args)))


class Picky(nn.Module):
    def forward(self, x, y):
        if x.sum() > 0:
            if bool(torch.isnan(y).any()):
                raise ValueError("y has a NaN")
            x = x * 2
        if x.size(0) % 4 == 3:
            return x[:1]
        return (x + y) / y.size(0)


def test_what_the_program_rejects_is_an_error_in_onnx_too():
    model, ones, free = Picky(), torch.ones, [{0: "n"}, {0: "n"}]
    onnx_model, _ = served(model, ones(2), ones(2), dynamic_shapes=free)
    for args in [(ones(6), ones(6)), (-ones(5), ones(5) * torch.nan), (ones(1), ones(1))]:
        assert_close(onnx_model(*args), [model(*args)], equal_nan=True)
    with pytest.raises(Exception, match="y has a NaN"):
        onnx_model(ones(2), ones(2) * torch.nan)
    with pytest.raises(Exception, match=r"takes only inputs where .*% 4"):
        onnx_model(ones(7), ones(7))
    with pytest.raises(Exception, match=r"takes only inputs where .*y\.size\(0\)"):
        onnx_model(ones(6), ones(1))


class Squeezed(nn.Module):
    def forward(self, x):
        return x * x.squeeze().dim()


def test_a_size_at_which_the_program_would_be_wrong_is_an_error():
    free = [Dim("rows", max=8), 2 * Dim("half")]
    onnx_model, _ = served(Squeezed(), torch.ones(5, 4), dynamic_shapes=[free])
    assert_close(onnx_model(torch.ones(7, 2)), [torch.full((7, 2), 2.0)])
    for shape, axis in [((1, 4), 0), ((9, 4), 0), ((5, 3), 1)]:
        with pytest.raises(Exception, match=rf"x\.size\({axis}\)"):
            onnx_model(torch.ones(shape))


class Mixed(nn.Module):
    def forward(self, output, parts: dict[str, Tensor], rate: int, mask: Optional[Tensor] = None):  # noqa: UP045
        parts["cache"].add_(output.sum())
        y = output * rate
        return {"same": output, "y": y, "again": y}, output.size(0), 0.5, "label", mask


def test_plain_values_repeated_outputs_and_changed_arguments():
    model, args = Mixed(), (torch.randn(3), {"cache": torch.randn(2)}, 7)
    module = scripted(model.eval())
    module.extra_files = {"labels.txt": b"cat"}
    notes = " ".join(ts.export(module, "m.onnx", args, dynamic_shapes={"output": ["n"]}))
    assert "rate is always 7" in notes and "'label'" in notes and "changed.parts_cache" in notes
    onnx_model, args = Served("m.onnx"), (torch.randn(5), *args[1:])
    changed = copy.deepcopy(args)
    assert_close(onnx_model(*args), [*tensors_of(model(*changed)), changed[1]["cache"]])
    assert onnx_model.session.get_modelmeta().custom_metadata_map == {"labels.txt": "cat"}
    onnx.checker.check_model("m.onnx", full_check=True)
    with open("m.onnx", "rb") as file:
        assert sys.prefix.encode() not in file.read()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("whole", torch.zeros(4))
        self.register_buffer("part", self.whole[1:3])

    def forward(self, x):
        self.part.add_(x)
        return self.whole * 1


class Special(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x[None] * x[:, None])


@pytest.mark.parametrize(
    "model, message",
    [
        (Noisy().eval(), "the ONNX model is wrong .* make those numbers an argument"),
        (nn.Dropout(), "the ONNX model is wrong .* training mode"),
        (Window(), "'part' and 'whole' share"),
        (Special(), "ONNX exporter fails .*eigh"),
    ],
)
def test_a_refusal_keeps_the_old_file(tmp_path, model, message):
    (tmp_path / "m.onnx").write_text("old")
    with pytest.raises(ts.TorchError, match=message):
        ts.export(scripted(model), "m.onnx", torch.ones(2))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.onnx": "old"}


def test_a_model_that_is_wrong_only_at_size_1_is_refused(monkeypatch):
    convert = torch.onnx.export

    class Faulty(nn.Module):
        def forward(self, tensors):
            return tensors[0].relu() * (torch.ones_like(tensors[0]).sum() - 1).clamp(max=1)

    monkeypatch.setattr(torch.onnx, "export", lambda _, *args, **kw: convert(Faulty(), *args, **kw))
    with pytest.raises(ts.TorchError, match=r"wrong for float32\[1\]"):
        served(nn.ReLU(), torch.ones(3), dynamic_shapes=[{0: "n"}])


def test_the_error_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "absent.pt", "m.onnx"]) == 2
    assert "onnxscript" in (said := capsys.readouterr().err) and "torchshim[onnx]" in said


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, bidirectional=True)
        self.gru = nn.GRU(8, 5, batch_first=True)
        self.rnn = nn.RNN(5, 2, bias=False, nonlinearity="relu")

    def forward(self, x):
        x, state = self.lstm(x)
        x, hidden = self.gru(x)
        return self.rnn(x), state, hidden


def test_recurrent_layers_take_any_batch_and_length():
    model = Layers()
    onnx_model, _ = served(model, torch.randn(4, 2, 3), dynamic_shapes=[["time", "batch", None]])
    for x in torch.randn(1, 1, 3), torch.randn(9, 6, 3):
        assert_close(onnx_model(x), tensors_of(model(x)))


class Spectra(nn.Module):
    def forward(self, x):
        window = torch.hann_window(300)
        power = torch.stft(x, 400, 160, 300, window, return_complex=True).abs().pow(2)
        pairs = torch.stft(
            x[0], 30, None, 21, center=False, normalized=True, onesided=False, return_complex=True
        )
        return power, torch.view_as_real(pairs)


def test_a_spectrogram_keeps_its_precision_at_any_length():
    model, x = Spectra(), torch.randn(3, 2345)
    onnx_model, _ = served(model, torch.randn(1, 1600), dynamic_shapes=[["batch", "time"]])
    assert_close(onnx_model(x), tensors_of(model(x)), rtol=1e-5, atol=2e-4)


class Best(nn.Module):
    def forward(self, scores):
        kept = scores[scores > 0]
        if kept.numel() == 0:
            return [scores - 1]
        return [kept.sum(), kept * 2]


def test_what_the_program_assumes_of_a_selection_is_checked():
    onnx_model, notes = served(Best(), x := torch.tensor([1.0, -1, 2]))
    assert_close(onnx_model(x * 3), Best()(x * 3))
    assert "an empty selection" in " ".join(notes)
    with pytest.raises(Exception, match="assertion"):
        onnx_model(-x.abs())


class Extremes(nn.Module):
    def forward(self, x, y, z):
        rows, guarded, unguarded = x[x[:, 0] > 0], y[y > 0], z[z > 0]
        largest = guarded.max() if guarded.numel() > 0 else y.sum()
        return rows.amax(1), torch.max(rows, -rows), largest, unguarded.min(0)[0], unguarded.max()


def test_the_extreme_of_an_empty_selection_raises_as_in_torch():
    x, y = torch.rand(3, 2) + 1, torch.rand(4) + 1
    model, _ = served(Extremes(), x, y, y.clone())
    for args in [(x, y, y), (-x, -y, y)]:
        assert_close(model(*args), tensors_of(Extremes()(*args)))
    with pytest.raises(IndexError):
        Extremes()(x, y, -y)
    with pytest.raises(Exception, match="of an empty selection"):
        model(x, y, -y)


@pytest.mark.parametrize("name", ['a"b', "a\\n"])
def test_a_name_that_torch_would_run_as_code_is_refused(name):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(2, 2))
    with pytest.raises(ValueError, match="whose name has a double quote, a backslash"):
        ts.export(ts.trace(model.eval(), torch.ones(2)), "m.onnx", torch.ones(2))


def test_onnx_runtime_is_imported_with_its_telemetry_off():
    code = """
        import os, sys, torch, torchshim

        def stop_before_the_import(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)

        del os.environ["ORT_DISABLE_TELEMETRY"]
        sys.addaudithook(stop_before_the_import)
        module = torchshim.trace(torch.nn.Linear(2, 2).eval(), torch.ones(2))
        torchshim.export(module, "m.onnx", torch.ones(2))
    """
    assert run_python(code, python=warm_python()).stdout == "1\n"
