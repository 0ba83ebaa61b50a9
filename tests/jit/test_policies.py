import pytest
import torch
from models import Versatile
from support import scripted, small_network, stock

import torchshim as ts

pytestmark = pytest.mark.isolated

POLICIES = [ts.ModulePolicy, ts.ParameterPolicy, ts.BufferPolicy, ts.AttributePolicy]


def names(slots):
    return [name for name, _ in slots]


def test_all_slots():
    assert [policy.all_slots for policy in POLICIES] == [False, False, False, True]
    assert ts.ModulePolicy().all_slots is False


def test_slot_lists_match_torch():
    model = torch.nn.Sequential(small_network(), torch.nn.Linear(2, 2, bias=False))
    module, oracle = scripted(model), stock("script")(model)
    for member in ("named_modules", "named_children", "named_parameters", "named_buffers"):
        assert names(getattr(module, member)()) == names(getattr(oracle, member)())
    for name, tensor in module.named_parameters() + module.named_buffers():
        assert torch.equal(tensor.torch(), model.state_dict()[name]) and module[name] == tensor
    assert module.named_modules()[0] == ("", module)
    assert module.slots(ts.ModulePolicy) == module.named_modules()[1:]
    assert module.slots(ts.ModulePolicy(), recurse=False) == module.named_children()
    assert dict(module.named_attributes())["1.bias"] is None
    with pytest.raises(TypeError):
        module.slots(int)


def test_valid_picks_what_the_lists_hold():
    for _, module in scripted(small_network()).named_modules():
        attributes = module.named_attributes(recurse=False)
        assert names(attributes) == [module.type.attribute_name(i) for i in range(len(module.type))]
        for policy in POLICIES:
            picked = [
                n for i, (n, value) in enumerate(attributes) if policy.valid(module.type, i, value)
            ]
            assert picked == names(module.slots(policy, recurse=False))


def test_valid_goes_by_the_declared_type():
    module = scripted(torch.nn.Sequential(torch.nn.ReLU()))
    slot = names(module.named_attributes(recurse=False)).index
    assert ts.ModulePolicy.valid(module.type, slot("0"), 5)
    assert not ts.ModulePolicy.valid(module.type, slot("training"), module)


def test_a_plain_object_has_only_attributes():
    box = scripted(Versatile()).method("pack")(torch.ones(1))
    picked = [policy for policy in POLICIES if policy.valid(box.type, 0, box["content"])]
    assert picked == [ts.AttributePolicy]


def test_a_submodule_that_is_none_is_not_listed():
    model = torch.nn.Linear(1, 1)
    model.add_module("absent", None)
    for module in (scripted(model), ts.trace(model, torch.ones(1))):
        assert names(module.named_modules()) == [""]


def test_valid_checks_its_arguments():
    module = scripted(torch.nn.Linear(1, 1))
    assert module.type.name.endswith(".Linear") and module.type.attribute_type(0) == "Tensor"
    for slot in (-1, len(module.type), 2**64):
        with pytest.raises(IndexError):
            ts.ModulePolicy.valid(module.type, slot, None)
        with pytest.raises(IndexError):
            module.type.attribute_name(slot)
    with pytest.raises(TypeError):
        ts.ModulePolicy.valid(None, 0, None)


def test_create():
    module, tensor = scripted(small_network()), torch.ones(1)
    assert ts.ModulePolicy.create([ts.SlotCursor(module, -1)], module) == module
    assert ts.ModulePolicy.create([], module["0"]) == module["0"]
    assert ts.ParameterPolicy.create([], tensor) is tensor
    assert ts.AttributePolicy.create([], [1, 2]) == [1, 2]
    for cursors, value in [([], 1), ([], None), ([], tensor), ([module], module)]:
        with pytest.raises(TypeError):
            ts.ModulePolicy.create(cursors, value)
    with pytest.raises(TypeError):
        ts.BufferPolicy.create([], module)
    with pytest.raises(TypeError, match="expected a Module, got .*Box"):
        ts.ModulePolicy.create([], scripted(Versatile()).method("pack")(tensor))


def test_cursors_are_settable_and_checked():
    module = scripted(small_network())
    cursor = ts.SlotCursor(module, 0)
    cursor.index, cursor.module = 1, module["0"]
    for index in (-2, 99):
        with pytest.raises(IndexError):
            cursor.index = index
    with pytest.raises(TypeError):
        cursor.module = None
    assert (cursor.module, cursor.index) == (module["0"], 1)


def test_shared_and_absent_submodules():
    layer = torch.nn.Linear(2, 2)
    model = torch.nn.Sequential(layer, layer)
    module = ts.trace(model, torch.ones(2))
    assert names(module.named_parameters()) == list(model.state_dict())
    assert module["0.weight"] == module["1.weight"]
    for wrong in (None, module):
        with pytest.raises(TypeError):
            module["0"] = wrong
    with pytest.raises(KeyError):
        module["2"] = module["0"]
    layer.parent = model
    with pytest.raises(ValueError, match="contains itself"):
        ts.trace(model, torch.ones(2))
