"""What people do with an `nn.Module`, done with a decompiled one."""

import copy
import pickle

import pytest
import torch
import zoo
from decompiling import assert_same_calls, decompiled, imported, source_of
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8)


@pytest.mark.parametrize("name", ["cnn_scripted", "cnn_traced"])
def test_hooks_fire_and_a_new_head_trains(name):
    model, fired = decompiled(zoo.archive(name)), []
    model.blocks[1].conv.register_forward_hook(lambda *_: fired.append("forward"))
    model.blocks[0].register_full_backward_hook(lambda *_: fired.append("backward"))
    model.head = nn.Linear(8, 2)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(10):
        losses.append(nn.functional.cross_entropy(model(IMAGES), torch.tensor([0, 1])))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert fired == ["forward", "backward"] * 10
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("name", ["cnn_scripted", "cnn_traced"])
def test_training_mode_is_that_of_the_source(name):
    model, source = decompiled(zoo.archive(name)).train(), zoo.CNN()
    source.load_state_dict(model.state_dict())
    results = []
    for each in (model, source):
        torch.manual_seed(1)
        results.append((each(IMAGES), each.state_dict()))
    assert_close(*results)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        start = torch.zeros(x.size(0), 4, dtype=x.dtype, device=x.device)
        scores = nn.functional.dropout(self.linear(start) + x, 0.5, self.training)
        return scores.softmax(-1).to(x.dtype) @ self.linear.weight + torch.tensor([1.0, 2, 3, 4])


def test_the_notes_say_where_training_mode_was_lost(tmp_path):
    traced = stock("trace")(Attending().eval(), torch.ones(2, 4))
    assert "`# guess`" in " ".join(ts.decompile(traced, tmp_path / "traced"))
    assert "freezing" in " ".join(ts.decompile(zoo.archive("cnn_frozen"), tmp_path / "frozen"))
    assert ts.decompile(zoo.archive("cnn_scripted"), tmp_path / "scripted") == []


@pytest.mark.parametrize("name", ["cnn_frozen", "traced_device_dtype", "hf_bert_traced", "trace"])
def test_everything_moves(name):
    if name == "trace":
        args = (torch.ones(2, 4),)
        model = decompiled(archive_of(stock("trace")(Attending().eval(), args)))
    else:
        model, (_, args) = decompiled(zoo.archive(name)), zoo.calls(name)[0]
    expected = model(*args)
    doubled = (arg.double() if arg.is_floating_point() else arg for arg in args)
    assert_close(model.double()(*doubled), expected.double(), rtol=1e-4, atol=1e-4)
    assert model.float().to("meta")(*(arg.to("meta") for arg in args)).is_meta


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.linear = nn.Dropout(), nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.drop(x))


def test_a_note_warns_where_a_trace_confuses_dropout_with_its_input(tmp_path):
    traced = stock("trace")(Residual().eval(), torch.ones(2, 4))
    assert "result of Residual.drop" in " ".join(ts.decompile(traced, tmp_path / "residual"))
    assert "result of" not in " ".join(ts.decompile(zoo.archive("cnn_traced"), tmp_path / "cnn"))


def test_the_device_follows_tensors_that_come_in_a_list():
    def shifted(pair):
        return pair[0] + torch.arange(4, device=pair[1].device)

    model = decompiled(archive_of(stock("trace")(shifted, ([torch.ones(4), torch.ones(4)],))))
    assert model([torch.ones(4, device="meta")] * 2).is_meta


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gru = nn.Linear(4, 4), nn.GRU(4, 4)

    def forward(self, x, lengths):
        wide = x.float()
        x = (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        packed = nn.utils.rnn.pack_padded_sequence(self.head(x), lengths.cpu())
        return self.gru(packed)[1]


def test_a_traces_upcast_and_its_lengths_stay_and_its_layers_can_be_swapped():
    eager, args = Normalised(), (torch.full((3, 2, 4), 300.0), torch.tensor([3, 2]))
    model = decompiled(archive_of(stock("trace")(eager, args)))
    model.head = nn.Sequential(model.head)
    assert_close(model.half()(args[0].half(), args[1]), eager.half()(args[0].half(), args[1]))
    assert "lengths.to(device" not in source_of(archive_of(stock("trace")(eager.float(), args)))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x, padding):
        return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0]


def test_attention_to_nothing_stays_what_the_trace_gives():
    args = torch.randn(2, 3, 4), torch.tensor([[False, False, True], [True, True, True]])
    traced = stock("trace")(Padded().eval(), args, check_trace=False)
    with torch.no_grad():
        assert_close(decompiled(archive_of(traced))(*args), traced(*args))


class KeepsToTheCpu(nn.Module):
    def forward(self, x):
        return torch.zeros(x.shape, device="cpu")


def test_a_device_that_the_author_wrote_stays():
    model = decompiled(archive_of(stock("script")(KeepsToTheCpu())))
    assert model(torch.ones(2, device="meta")).device.type == "cpu"


def test_load_takes_a_device_and_ties_weights(tmp_path):
    ts.decompile(zoo.archive("tied_extra_files"), tmp_path / "tied")
    model = imported(tmp_path / "tied").load("meta")
    assert model.out.weight is model.embed.weight and model.out.weight.is_meta


def test_to_python_has_tensors_of_its_own_and_pickles():
    module = ts.load(zoo.archive("state_buffer"))
    model = module.to_python()
    model(torch.ones(2, 4))
    assert module["total"].torch().sum() == 0
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin.total, torch.full((4,), 2.0))


@pytest.mark.parametrize("name", ["cnn_traced", "module_list_dict", "hf_bert_traced"])
def test_compile_and_export_take_it_whole(name):
    model, (_, args) = decompiled(zoo.archive(name)), zoo.calls(name)[0]
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(*args), model(*args))
    assert_close(torch.export.export(model, args).module()(*args), model(*args))


class Wrapper(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.layers, self.width = nn.Sequential(*layers), width

    def forward(self, x):
        return self.layers(x).view(-1, self.width) * self.width


class Pair(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.left, self.right = (
            Wrapper([nn.Linear(4, 4) for _ in range(depth)], width) for _ in range(2)
        )

    def forward(self, x):
        return (self.left(x) - self.right(x)).view(-1, 4)


def test_modules_that_differ_in_settings_share_a_class_but_no_layer():
    model = nn.Sequential(Pair(2, 1), Pair(4, 2), Pair(8, 1))
    archive = archive_of(stock("trace")(model, torch.ones(2, 4)))
    assert_same_calls(archive, [("forward", (torch.randn(4, 4),))])
    assert source_of(archive).count("\nclass ") == 2
