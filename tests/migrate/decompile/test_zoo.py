"""Whole archives: their results, and the code that is written for them."""

import re
import sys

import pytest
import zoo
from decompiling import assert_same_archive, assert_same_calls, imported, own_code, rescripted
from support import run, run_python, stock
from warm import warm_python

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    for name in zoo.ZOO:
        ts.decompile(zoo.archive(name), root / name)
    return root


@pytest.mark.parametrize("name", zoo.ZOO)
def test_results_gradients_and_state_call_after_call(folders, name):
    assert_same_calls(zoo.archive(name), zoo.calls(name), imported(folders / name).load())


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_folder_becomes_the_same_archive_again(folders, name):
    assert_same_archive(zoo.archive(name), zoo.calls(name), rescripted(folders / name))


@pytest.mark.parametrize("name", ["several_methods", "state_int_list", "class_and_enum"])
def test_torch_scripts_the_code_as_it_is(folders, name):
    by_hand = stock("script")(imported(folders / name).load())
    assert_same_archive(zoo.archive(name), zoo.calls(name), by_hand)


def test_the_files_pass_ruff_unexcused(folders):
    run(sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--ignore-noqa", folders)
    run(sys.executable, "-m", "ruff", "format", "--isolated", "--no-cache", "--check", folders)


def test_they_load_without_torchshim_or_torchscript(folders):
    code = """
        import pathlib, runpy, sys, torch
        sys.modules["torchshim"] = torch.jit.load = torch.jit.script = torch.jit.fork = None
        state = torch.get_rng_state()
        for file in pathlib.Path(sys.argv[1]).glob("*/model.py"):
            assert isinstance(runpy.run_path(str(file))["load"](), torch.nn.Module)
            print(file)
        assert torch.equal(state, torch.get_rng_state())
    """
    assert run_python(code, folders, python=warm_python()).stdout.count("\n") == len(zoo.ZOO)


def test_torch_ops_appears_only_for_packed_weights(folders):
    sources = "".join(path.read_text() for path in folders.glob("*/model.py"))
    assert set(re.findall(r"torch\.ops\.(\w+)", sources)) == {"quantized"}


@pytest.mark.parametrize(
    "name, most_lines, lines",
    [
        ("cnn_scripted", 90, ["nn.Conv2d(8, 8, 3, padding=1)", "nn.Sequential(Block(), Block())"]),
        ("cnn_traced", 90, ["nn.BatchNorm2d(8)", "nn.Dropout(0.2)", "x + self.bn(self.conv(x))"]),
        ("loop_break_continue", 90, ["for i in range(10):", "continue", "x = x * 0.5 + i"]),
        ("greedy_decoder", 90, ["while len(tokens) < 8 and tokens[-1] != 0:", "nn.GRUCell(8, 8)"]),
        ("module_list_dict", 90, ["for layer in self.layers:", "in self.heads.items():"]),
        ("class_and_enum", 90, ["class Mode(Enum):", "self.mode == Mode.SUM", "class Scaler:"]),
        ("lstm_packed", 90, ["nn.LSTM(4, 6, num_layers=2,", "pack_padded_sequence("]),
        ("transformer_scripted", 90, ["nn.TransformerEncoderLayer(8, 2,"]),
        ("state_buffer", 90, ["self.total += x.sum(0)"]),
        ("tied_extra_files", 90, ["self.out.weight = self.embed.weight"]),
        ("hf_bert_traced", 400, ["for layer in self.layer:", "seq_length = input_ids.shape[1]"]),
        ("silero_vad", 500, ["x[:, ::step]", "def reset_states(self) -> None:"]),
    ],
)
def test_the_code_reads_as_its_author_wrote_it(folders, name, most_lines, lines):
    source = (folders / name / "model.py").read_text()
    assert [line for line in lines if line not in source] == []
    assert own_code(source).count("\n") <= most_lines
    classes = [each.rstrip("0123456789") for each in re.findall(r"^class (\w+)", source, re.M)]
    assert len(classes) == len(set(classes))


def test_extra_files_are_kept(folders):
    extra = folders / "tied_extra_files" / "extra"
    contents = {path.name: path.read_bytes() for path in extra.iterdir()}
    assert contents == {"config.json": b'{"vocab": 10}', "blob.bin": b"\x00\xff"}
    assert not (folders / "cnn_scripted" / "extra").exists()
