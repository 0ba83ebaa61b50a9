import copy
import io
import pickle
import sys
import textwrap

import pytest
import torch
from models import Recurrent, Versatile
from support import archive_of, run, scripted, stock
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.isolated


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


WAYS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": saved_and_loaded,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_trains_with_its_optimizer_as_the_eager_model_does(way, order):
    eager, ids = Recurrent(), torch.randint(9, (2, 5))
    view = scripted(eager).to_torch()
    expected, twins = view(ids), []
    for model in (eager, view):
        pair = model, torch.optim.SGD(model.parameters(), lr=0.1)
        twin, optimizer = WAYS[way](pair[::order])[::order]
        assert twin.head.weight is twin.embed.weight is not model.embed.weight
        twin(ids).sum().backward()
        optimizer.step()
        twins.append(twin)
    assert_close(twins[1](ids), twins[0](ids))
    assert not torch.allclose(twins[1](ids), expected, atol=0.01)
    assert_close(view(ids), expected)
    assert view.embed.weight.grad is None


@pytest.mark.parametrize("order", [1, -1])
def test_a_deep_copy_keeps_a_second_reference_to_a_layer(order):
    view, x = scripted(nn.Sequential(nn.Sequential(nn.Linear(1, 1)))).to_torch(), torch.zeros(1)
    twin, layer = copy.deepcopy((view, view[0][0])[::order])[::order]
    layer.bias = nn.Parameter(torch.full((1,), 7.0))
    assert twin[0][0] is layer and twin(x).item() == 7 != view(x).item()


def add_offset(module, args, output):
    return output + module.offset


def add_entry(module, state, prefix, metadata):
    state[prefix + "entry"] = 1


@pytest.mark.parametrize("way", [*WAYS, "copy"])
def test_a_copy_keeps_hooks_and_attributes(way):
    view, x = scripted(Versatile()).to_torch().eval(), torch.ones(3)
    plain = view(x)
    view.offset = 10
    view.register_forward_hook(add_offset)
    view.linear.register_state_dict_post_hook(add_entry)
    twin = WAYS.get(way, copy.copy)(view)
    assert_close(twin(x), plain + 10)
    assert twin is not view and twin.state_dict()["linear.entry"] == 1 and not twin.training


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.gain

    @torch.jit.export
    def __getstate__(self):
        return self.gain, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]):
        self.gain, self.training = state


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = Packed()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + self.packed(x)
        return self.total


@pytest.mark.parametrize("way", WAYS)
def test_custom_state_and_a_buffer_with_history(way):
    view, x = scripted(Accumulating()).to_torch(), torch.ones(2)
    view(x)
    twin, (gain,) = WAYS[way]((view, list(view.parameters())))
    gain.data.fill_(5)
    assert (twin(x).tolist(), view(x).tolist()) == ([6, 6], [2, 2])


def test_a_pickle_holds_the_weights_once():
    assert len(pickle.dumps(scripted(nn.Linear(500, 500)).to_torch())) < 1.1 * 4 * 500 * 500


def test_a_spawned_child_trains_the_shared_parameters(tmp_path):
    (tmp_path / "m.pt").write_bytes(archive_of(stock("script")(nn.Linear(1, 1))).read())
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
            import torch, torchshim
            def train(rank, model):
                model(torch.ones(1)).backward()
                torch.optim.SGD(model.parameters(), lr=3).step()
            if __name__ == "__main__":
                model = torchshim.compat.load("m.pt").share_memory()
                before = model.bias.item()
                torch.multiprocessing.spawn(train, (model,))
                print(round(before - model.bias.item()))
        """)
    )
    assert run(sys.executable, "train.py", cwd=tmp_path).stdout == "3\n"
