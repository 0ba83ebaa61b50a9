import copy

import pytest
import torch
from models import Convolutional, Recurrent, Versatile
from support import scripted
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.isolated


def test_parameters_are_shared_under_their_own_names():
    model = Convolutional()
    module = scripted(model)
    view = module.to_torch()
    assert isinstance(view, nn.Module) and "Conv2d" in repr(view) and len(view.features) == 4
    assert_close(dict(view.state_dict()), dict(model.state_dict()))
    assert list(view.state_dict()) == list(model.state_dict())
    assert isinstance(view.head.weight, nn.Parameter)
    assert view.features[0].weight is module["features.0.weight"].torch()
    assert not view.eval().training and not module["features.1"].training


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(assign):
    for make, x in [
        (Recurrent, torch.randint(9, (2, 5))),
        (Convolutional, torch.randn(2, 3, 8, 8)),
    ]:
        view, other = scripted(make()).to_torch(), make()
        other(x)
        view.load_state_dict(other.state_dict(), assign=assign)
        assert_close(view.eval()(x), other.eval()(x))


def test_training_nested_in_another_module_matches_eager():
    eager = nn.Sequential(Convolutional(), nn.Linear(2, 1))
    ours = nn.Sequential(scripted(eager[0]).to_torch(), copy.deepcopy(eager[1]))
    x = torch.randn(4, 3, 8, 8, dtype=torch.float64)
    for model in (eager.double(), ours.double()):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert_close(ours.state_dict(), eager.state_dict())


def test_methods_and_attributes_are_live():
    module = scripted(Versatile())
    view = module.to_torch()
    assert view.count(3) == 3 and view.history == [3] and view.state_dict()["steps"] == 3
    view.threshold, view.steps, view.note = 2, torch.tensor(10), "plain"
    assert module["threshold"] == 2.0 and module.method("count")(1) == 11 and "count" in dir(view)
    module.close()
    assert view.steps == 11 and not hasattr(view, "nothing")
    with pytest.raises(TypeError, match="submodules are fixed"):
        view.linear = nn.Identity()
