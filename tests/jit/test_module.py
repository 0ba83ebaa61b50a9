import copy
import pickle
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from models import Branching, Convolutional, Mode, Versatile
from support import archive_of, run_python, scripted, silero_path, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts

pytestmark = pytest.mark.isolated


def test_scripted_traced_and_frozen_archives_match_eager():
    model, image = Convolutional().eval(), torch.randn(2, 3, 8, 8)
    compiled = stock("script")(model)
    for variant in (compiled, stock("trace")(model, image[:1]), stock("freeze")(compiled)):
        module = ts.load(archive_of(variant)).eval()
        for run in (module, module, module, module.to_torch()):  # the executor optimizes as it goes
            assert_close(run(image), model(image))
        assert_close(module(image.numpy()), model(image).detach().numpy())


def test_keyword_and_default_arguments():
    model, x = Versatile().eval(), torch.randn(2, 3)
    module = scripted(model)
    for args, kwargs in [
        ((x,), {}),
        ((x, 3), {}),
        ((), {"x": x, "shift": x}),
        ((x,), {"shift": None}),
    ]:
        assert_close(module(*args, **kwargs), model(*args, **kwargs))
    assert isinstance(module(x.numpy(), shift=x), torch.Tensor)
    wrong = {
        "missing": ((), {}),
        "at most 3": ((x, 1, x, x), {}),
        "unexpected": ((x,), {"self": 1}),
    }
    wrong |= {"second value": ((x,), {"x": x}), "'scale': expected float, got str": ((x, "2"), {})}
    for message, (args, kwargs) in wrong.items():
        with pytest.raises(TypeError, match=message):
            module(*args, **kwargs)
    expected = "forward(x: Tensor, scale: float = 2.0, shift: Optional[Tensor] = None) -> Tensor"
    assert module.method("forward").signature == expected
    with pytest.raises(KeyError, match="forward"):
        module.method("backward")


def test_containers_classes_enums_and_named_tuples():
    module, x = scripted(Versatile()), torch.tensor([2.0, 4.0])
    table = {"default": [], "k": [(1, x), (2, None)]}
    assert module.method("nested")(table, "k") == ({"k!": [(2, x), (3, None)]}, 2)
    box = module.method("pack")(x)
    assert type(box) is ts.Object and box["weight"] == 0.5 and box["content"].torch() is x
    box["weight"] = 3
    assert box.method("weighted")().numpy().tolist() == [6, 12]
    fields = {"content": x, "weight": 3}
    for given in (box, fields, types.SimpleNamespace(**fields)):
        summary = module.method("summarize")(given, Mode.MEAN)
        assert (ts.Tensor(summary.total).numpy(), summary.label) == (9, "MEAN")
    for given in ({"content": x}, module, scripted(Versatile()).method("pack")(x)):
        with pytest.raises(TypeError):
            module.method("summarize")(given, Mode.SUM)
    with pytest.raises(TypeError):
        ts.ModulePolicy.create([], box)


def test_state_and_attributes():
    module = scripted(Versatile())
    assert [module.method("count")(step) for step in (2, 3)] == [2, 5] and module["history"] == [
        2,
        3,
    ]
    module["history"], module["threshold"], module["linear.bias"] = [], 1, np.zeros(3, "f")
    assert (module["history"], module["threshold"], module["limit"]) == ([], 1.0, 10)
    assert module["linear"]["bias"].numpy().tolist() == [0, 0, 0]
    for name in ("nothing", "linear.nothing", "threshold.real", ""):
        with pytest.raises(KeyError):
            module[name]
        with pytest.raises(KeyError):
            module[name] = 1
    for name, value in [("threshold", "high"), ("limit", 3), ("history", [0.5]), ("steps", None)]:
        with pytest.raises(TypeError):
            module[name] = value
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.method("count")(1) == 6 and twin["linear.weight"].torch().is_leaf
    assert module["steps"].numpy() == 5


def test_modes_dtypes_and_autograd():
    module, x = scripted(Versatile()), torch.ones(200, 3)
    assert module.training and (module(x) == 0).any()
    assert module.eval() is module and not module["dropout"].training and (module(x) != 0).all()
    with torch.no_grad():
        assert not module(x).requires_grad
    module(x).sum().backward()
    bias = module["linear.bias"].torch()
    assert bias.grad.tolist() == [400] * 3
    for args, kwargs, dtype in [
        ((torch.float64,), {}, "float64"),
        (("cpu", np.float16), {}, "float16"),
        ((x,), {}, "float32"),
        ((), {"device": torch.device("cpu"), "dtype": "bfloat16"}, "bfloat16"),
    ]:
        assert module.to(*args, **kwargs) is module and module["steps"].dtype == "int64"
        assert ts.Tensor(bias).dtype == ts.Tensor(bias.grad).dtype == dtype
    for target, error in [(torch.int32, TypeError), ("nowhere", ValueError), (1.5, TypeError)]:
        with pytest.raises(error):
            module.to(target)


def test_errors_show_the_source_line():
    module = scripted(Versatile())
    with pytest.raises(
        ts.TorchError, match=r'(?s)models\.py", line \d+.*raise ValueError\("too large"\)'
    ):
        module.method("check")(11)
    with pytest.raises(ts.TorchError, match=r"(?s)self\.linear\(x\).*cannot be multiplied"):
        module(torch.ones(1, 7))


class Warning_(nn.Module):
    def forward(self, x):
        warnings.warn("careful", stacklevel=1)
        return x


def double_output(module, inputs: tuple[torch.Tensor], output: torch.Tensor):
    return output * 2


def test_warnings_and_hooks_in_the_archive():
    with pytest.warns(UserWarning, match="careful"):
        scripted(Warning_())(torch.ones(1))
    model = Branching()
    model.register_forward_hook(double_output)
    module, x = scripted(model), torch.ones(1)
    assert module(x) == model(x) == 2 * module.method("forward")(x)


def test_threads_call_and_change_one_module():
    module, x = scripted(Versatile().eval()), torch.ones(2, 3)
    expected, count = module(x), module.method("count")

    def work(_):
        module["threshold"] = 1.0
        module["linear.weight"] = module["linear.weight"].torch().detach().clone()
        return torch.equal(module(x), expected), count(1)

    with ThreadPoolExecutor(4) as pool:
        equal, counts = zip(*pool.map(work, range(1000)), strict=True)
    assert all(equal) and sorted(counts) == list(range(1, 1001))


def test_the_disassembly_shows_opcodes_operators_constants_and_lines():
    text = str(scripted(Branching()).plan().code)
    for part in ("JF", "LOADC", "GET_ATTR", "prim::GetAttr[gain]", "aten::gt.Scalar", "models.py:"):
        assert part in text
    assert any("aten::sub" in line and "return x - 1" in line for line in text.splitlines())


def test_optimizing_a_plan_changes_no_state():
    module = scripted(Versatile())
    plan = module.plan("count", optimize=True)
    assert module["history"] == [] and plan(4) == 4 and module["history"] == [4]
    plan.graph = plan.graph
    assert plan(1) == 5


def test_silero_matches_torch_over_a_stream():
    ours, oracle = ts.compat.load(silero_path()), stock("load")(silero_path())
    wave = torch.sin(torch.arange(512 * 40) ** 1.2 / 50) * torch.rand(512 * 40)
    for rate, size in ((16000, 512), (8000, 256)):
        ours.reset_states(), oracle.reset_states()
        for chunk in wave.split(size):
            assert torch.equal(ours(chunk, rate), oracle(chunk, rate))
    assert torch.equal(ours.audio_forward(wave, 16000), oracle.audio_forward(wave, 16000))


def test_an_archive_runs_without_torch():
    code = """
        import sys, numpy as np, torchshim
        module = torchshim.load(sys.argv[1]).to("float32").eval()
        print(module(np.zeros(512, "f"), sr=16000).item(), "torch" in sys.modules)
    """
    probability, imported = run_python(code, silero_path()).stdout.split()
    expected = stock("load")(silero_path())(torch.zeros(512), 16000).item()
    assert float(probability) == pytest.approx(expected) and imported == "False"


def test_a_method_equals_only_that_of_the_same_module():
    module = scripted(Branching())
    assert module.method("forward") == ts.Module.cast(module).method("forward")
    assert module.method("forward") != copy.deepcopy(module).method("forward")


def test_a_copy_with_replaced_tensors():
    module, gain = scripted(Branching()), torch.tensor(5.0)
    twin = module.copy([(module["gain"], gain)])
    assert twin.read("gain", as_torch=True) is gain
    assert (twin(torch.ones(1)), module(torch.ones(1))) == (5, 2)


def test_what_tools_read_from_a_module():
    module = scripted(Versatile()).eval()
    attributes = {attribute.name: attribute for attribute in module.type.attributes}
    assert attributes["steps"] == ts.Attribute("steps", "Tensor", False, True, False)
    assert attributes["linear"].is_module and not module.has_forward_hooks
    assert module.method("forward").python_signature().parameters["scale"].default == 2
    x = np.ones(3, "f")
    assert_close(module.call("forward", (x,), {"scale": 0.0}, as_torch=True), torch.zeros(3))


def test_an_attribute_whose_own_name_has_dots():
    """`optimize_for_mobile` names an attribute after the path of what it packed."""
    source = nn.Sequential(nn.ReLU())
    vars(source)["0.packed.size"] = 3
    module = ts.load(archive_of(stock("script")(source)))
    assert module["0.packed.size"] == 3 and "0.packed" not in module
    module["0.packed.size"] = 4
    assert module["0.packed.size"] == 4 and module["0.training"] is True
