import pytest
import torch
from exported import assert_alike, saved_and_loaded
from models import Branching, Convolutional, Recurrent
from support import archive_of, scripted, silero_path, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts


def compiled(how, model, example):
    if how == "our trace":
        return ts.trace(model, example)
    made = stock("trace")(model, example) if how == "trace" else stock("script")(model)
    return ts.load(archive_of(stock("freeze")(made) if how == "freeze" else made))


@pytest.mark.parametrize("how", ["script", "trace", "freeze", "our trace"])
def test_dynamic_shapes_and_named_parameters(how):
    model, example = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    batch = torch.export.Dim("batch", max=64)
    program = compiled(how, model, example).export(example, dynamic_shapes={"image": {0: batch}})
    image = torch.randn(5, 3, 8, 8)
    assert_close(program.module()(image), model(image))
    if how != "freeze":
        assert_close(dict(program.named_parameters()), dict(model.named_parameters()))


@pytest.mark.parametrize("how", ["script", "our trace"])
def test_tied_weights_lstm_and_plain_tensors(how):
    model, ids = Recurrent().eval(), torch.randint(9, (2, 5))
    program = compiled(how, model, ids).export((ids,))
    assert program.state_dict.keys() == model.state_dict().keys()
    assert_close(program.module()(ids.flip(1)), model(ids.flip(1)))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, inputs: dict[str, torch.Tensor], repeats: int = 1):
        x = inputs["x"]
        parts: list[torch.Tensor] = []
        for i in range(repeats):
            with torch.no_grad():
                offset = torch.tensor([float(i)])
            parts.append(self.attention(x, x, x, need_weights=False)[0] + offset)
        return {"all": torch.cat(parts, 1)[:, : x.size(1) // 2]}, [x.size(0) * x.sum()]


def test_loops_containers_and_keywords():
    model = Scripted().eval()
    shapes = {"inputs": {"x": {0: torch.export.Dim.DYNAMIC}}, "repeats": None}
    program = scripted(model).export(
        ({"x": torch.randn(2, 6, 4)},), {"repeats": 2}, dynamic_shapes=shapes
    )
    inputs = {"x": torch.randn(3, 6, 4)}
    assert_close(program.module()(inputs, repeats=2), model(inputs, repeats=2))


def test_a_view_exports_inside_another_model():
    eager = nn.Sequential(Convolutional(), nn.Linear(2, 1)).eval()
    image = torch.randn(2, 3, 8, 8)
    program = torch.export.export(nn.Sequential(scripted(eager[0]).to_torch(), eager[1]), (image,))
    assert_close(program.module()(-image), eager(-image))


def test_a_view_with_a_shared_layer_exports():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2)
    eager = nn.Sequential(layer, nn.ReLU(), layer)
    program = torch.export.export(nn.Sequential(ts.trace(eager, x).to_torch()), (x,))
    assert_close(program.module()(-x), eager(-x))


def test_a_program_goes_on_from_the_state_that_the_module_has():
    module, chunks = ts.load(silero_path()), torch.randn(4, 1, 512)
    module(chunks[0], 16000)
    exported = module.export((chunks[0], 16000)).module()
    for chunk in chunks:
        assert_close(exported(chunk, 16000), module(chunk, 16000))


class PerRow(nn.Module):
    def forward(self, x):
        for row in range(x.size(0)):
            x = x + row
        return x


class Halving(nn.Module):
    def forward(self, x):
        while x.abs().sum() > 1:
            x = x / 2
        return x


def test_what_cannot_be_exported_names_its_line():
    line = r"test_export\.py:\d+: while x\.abs.*tensor's values.*torchshim decompile"
    with pytest.raises(ts.TorchError, match=line) as caught:
        scripted(Halving()).export(torch.ones(2))
    assert isinstance(caught.value, ValueError)
    with pytest.raises(ts.TorchError, match=r"for row in range.*asked to be dynamic"):
        scripted(PerRow()).export(torch.ones(3), dynamic_shapes=[{0: torch.export.Dim("n")}])


def test_a_generator_is_refused_by_name():
    source, x = torch.Generator(), torch.ones(2)
    with pytest.raises(ts.TorchError, match=r"holds a torch\.Generator"):
        ts.trace(lambda x: torch.bernoulli(x, generator=source), x).export(x)


def test_a_wrong_conversion_is_caught(monkeypatch):

    monkeypatch.setattr("torchshim.migrate.export.run.known_truth", lambda condition: False)
    with pytest.raises(ts.TorchError, match="exported program is wrong"):
        scripted(Branching()).export(torch.ones(3))


class Resizes(nn.Module):
    def forward(self, x):
        scale = float(x.max())
        x = nn.functional.interpolate(x, [int(4 * scale)])
        return x.unbind(2)


def test_a_size_that_values_decide_is_blamed_on_the_line_that_made_it():
    with pytest.raises(ts.TorchError, match=r"scale = float\(x.max\(\)\): it makes a number"):
        scripted(Resizes()).export(torch.ones(1, 1, 3))


class Detects(nn.Module):
    def forward(self, x):
        side = int(torch.tensor(x.shape).min())
        kept = x[x[:, 0] > 0]
        if kept.size(0) > 0:
            kept = kept.reshape(kept.size(0), -1, side)
        return kept


def test_a_side_for_an_empty_selection_is_rejected_if_no_cond_can_hold_it():
    x = torch.linspace(-1, 1, 8).view(4, 2)
    program, notes = saved_and_loaded(Detects(), (x,))
    assert_alike(exported := program.module(), Detects(), [(x,), (x.abs(),)])
    with pytest.raises(RuntimeError):
        exported(-x.abs())
    assert "an empty selection" in notes and "if kept.size(0) > 0" in notes


class Texts(nn.Module):
    def forward(self, x: dict[str, torch.Tensor], text: str):
        return x[text] * len(text)


@pytest.mark.parametrize("text", ["it's", 'a"b', "a\\n", "{a}\n", "' or 1 / 0 or '"])
def test_a_string_stays_text(text):
    example = {text: torch.ones(2)}, text
    exported = saved_and_loaded(Texts(), example)[0].module()
    assert_alike(exported, Texts(), [example])
    with pytest.raises(RuntimeError, match="to be equal to"):
        exported(example[0], "other")
