"""A view beside the `ScriptModule` that torch loads from the same archive."""

import copy
import functools
import io
import pickle
import re
import sys

import pytest
import torch
from models import Convolutional, Recurrent
from support import archive_of, stock
from torch import nn
from torch.testing import assert_close

import torchshim as ts
from torchshim import compat


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2)])

    def forward(self, x, scale: float = 2.0, sizes: list[int] | None = None):
        if x.dim() != 2:
            raise ValueError("not a matrix")
        return self.layers[0](x) * scale

    @torch.jit.export
    def shifted(self, x):
        return x + 3


def both(compiled):
    return compat.load(archive_of(compiled)), stock("load")(archive_of(compiled))


def unnumbered(node):
    return re.sub(r"%\d+", "%", repr(node))


def outline(graph):
    def values(each):
        return [(value.debugName().strip(".0123456789"), str(value.type())) for value in each]

    return [
        (node.kind(), node.attributeNames(), values(node.inputs()), values(node.outputs()))
        for node in graph.nodes()
    ]


def test_code_graphs_and_schemas():
    ours, theirs = both(stock("script")(Checked()))
    assert ours.code == ours.forward.code == theirs.code
    assert ours.shifted.code == theirs.shifted.code
    assert outline(ours.forward.graph) == outline(ours.graph) == outline(theirs.graph)
    assert [row[0] for row in outline(ours.inlined_graph)] == [
        row[0] for row in outline(theirs.inlined_graph)
    ]
    for kind in ("prim::Constant", "prim::RaiseException", "aten::nothing"):
        for recurse in (True, False):
            found, wanted = (m.graph.findAllNodes(kind, recurse) for m in (ours, theirs))
            assert list(map(unnumbered, found)) == list(map(unnumbered, wanted))
    constants, wanted = (m.graph.findAllNodes("prim::Constant") for m in (ours, theirs))
    assert [(n.kindOf("value"), n.output().toIValue()) for n in constants] == [
        (n.kindOf("value"), n.output().toIValue()) for n in wanted
    ]
    assert str(ours.forward.schema) == str(theirs.forward.schema)
    described, wanted = (
        [(a.name, a.type, a.has_default_value(), a.default_value) for a in schema.arguments[1:]]
        + [schema.returns[0].type]
        for schema in (ours.forward.schema, theirs.forward.schema)
    )
    assert described == wanted
    for module in (ours, theirs):
        with pytest.raises(RuntimeError):
            _ = module.layers.graph


def test_a_views_graph_is_still_a_graph():
    graph = ts.trace(torch.neg, torch.ones(1)).to_torch().graph
    assert isinstance(graph, ts.Graph) and [node.kind for node in graph.nodes] == ["aten::neg"]
    assert graph.outputs[0].node == graph.nodes[0] and graph.inputs[1].type == "Tensor"


def test_an_attribute_named_code_wins():
    model = nn.Sequential()
    model.code = nn.Tanh()
    assert compat.trace(model, torch.ones(1)).code.original_name == "Tanh"


def test_a_constant_can_be_edited_in_place_also_after_a_call():
    class Cast(nn.Module):
        def forward(self, x):
            return x.to(torch.float16)

    x = torch.ones(2)
    holder = compat.trace(lambda: torch.ones([]).float(), [])
    wanted = list(holder.graph.findNode("aten::to").inputs())[1].node()
    view = compat.trace(nn.Sequential(Cast()), x)
    assert view(x).dtype == torch.float16
    cast = view[0].graph.findNode("aten::to")
    (dtype,) = (value.node() for value in cast.inputs() if value.toIValue() == 5)
    dtype.copyAttributes(wanted)
    assert dtype["value"] == 6 and view(x).dtype == torch.float32
    assert stock("load")(io.BytesIO(view.save_to_buffer()))(x).dtype == torch.float32
    with pytest.raises(TypeError, match="int"):
        dtype.s_("value", "cpu")
    with pytest.raises(ValueError, match="only a constant"):
        cast.i_("value", 1)
    with pytest.raises(TypeError, match="must be a node"):
        dtype.copyAttributes(view)


@pytest.mark.isolated
def test_a_constant_can_be_edited_after_freezing():
    view, x = compat.trace(nn.Sequential(nn.Softmax(0)).eval(), torch.ones(1, 2)), torch.ones(1, 2)
    frozen = compat.freeze(view)
    for edited, layer in ((view, view[0]), (frozen, frozen)):
        assert edited(x).tolist() == [[1, 1]]
        layer.graph.findNode("aten::softmax").inputsAt(1).node().i_("value", 1)
        assert edited(x).tolist() == [[0.5, 0.5]]


@pytest.mark.isolated
@pytest.mark.parametrize("freeze", [compat.freeze, compat.optimize_for_inference])
def test_a_frozen_module_can_fail_inside_a_method_that_was_inlined(freeze):
    frozen = freeze(stock("script")(nn.Conv1d(2, 2, 1).eval()))  # its work is in _conv_forward
    reusing_memory = [b"\xff" * size for size in range(2000) for _ in range(20)]
    with pytest.raises(ts.TorchError, match="conv1d"):
        frozen(torch.ones(len(reusing_memory)))
    with pytest.raises(ts.TorchError, match="conv1d"):
        compat.load(io.BytesIO(frozen.save_to_buffer()))(torch.ones(2))


@pytest.mark.isolated
@pytest.mark.parametrize(
    ("name", "zero"), [("groups", 0), ("stride", (0, 0)), ("dilation", (0, 0))]
)
def test_an_impossible_convolution_is_not_tuned(name, zero):
    setattr(layer := nn.Conv2d(2, 2, 1), name, zero)
    with pytest.raises(ValueError, match=f"{name} of aten::conv2d must be positive"):
        compat.optimize_for_inference(stock("script")(layer))


@pytest.mark.isolated
@pytest.mark.parametrize(("name", "other"), [("bias", "weight"), ("weight", "bias")])
def test_a_convolution_with_one_tensor_in_both_roles_is_not_tuned(name, other):
    setattr(layer := nn.Conv2d(2, 2, 1), name, getattr(layer, other))
    with pytest.raises(ValueError, match="wrong rank"):
        compat.optimize_for_inference(stock("script")(layer))


@pytest.mark.isolated
@pytest.mark.parametrize("number", [-1, 200])
def test_a_dtype_cannot_become_a_number_that_names_none(number):
    view = compat.trace(lambda x: x.to(torch.float16), torch.ones(2))
    dtype = view.graph.findNode("aten::to").inputsAt(1)
    with pytest.raises(ValueError, match="not a dtype"):
        dtype.node().i_("value", number)
    assert view(torch.ones(2)).dtype == torch.float16
    text = f"""graph(%x : Tensor):
      %dtype : int = prim::Constant[value={number}]()
      %y : Tensor = aten::sum(%x, %dtype)
      return (%y)"""
    with pytest.raises(ValueError, match="not a dtype"):
        ts.ExecutionPlan(ts.Graph.parse(text))


def test_only_a_raise_is_a_torch_jit_error():
    for module in both(stock("script")(Checked())):
        with pytest.raises(torch.jit.Error, match="not a matrix"):
            module(torch.ones(2))
        with pytest.raises(RuntimeError) as failure:
            module(torch.ones(2, 3))
        assert not isinstance(failure.value, torch.jit.Error)
    with pytest.raises(ts.TorchError) as failure:
        both(stock("script")(Checked()))[0](torch.ones(2))
    assert isinstance(pickle.loads(pickle.dumps(failure.value)), torch.jit.Error)


def test_extra_files_through_a_buffer():
    view, _ = both(stock("script")(Checked()))
    archive = view.save_to_buffer(_extra_files={"a.txt": "hello"})
    ours, theirs = ({"a.txt": "", "absent": "default"} for _ in range(2))
    compat.load(io.BytesIO(archive), _extra_files=ours)
    stock("load")(io.BytesIO(archive), _extra_files=theirs)
    assert ours == theirs == {"a.txt": b"hello", "absent": b""}


@pytest.mark.parametrize(
    "register",
    [
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_backward_hook",
        "register_full_backward_hook",
        "register_full_backward_pre_hook",
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_runs_or_raises(register):
    view, calls = compat.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2)), []
    getattr(view, register)(lambda *_: calls.append("root"))
    for inner in (view[0], copy.deepcopy(view)[0]):
        with pytest.raises(ts.TorchShimError, match="Linear would never run.*decompile"):
            getattr(inner, register)(print)
    getattr(hooked := copy.deepcopy(view[0]), register)(print)
    with pytest.raises(ts.TorchShimError, match="decompile"):
        setattr(view, "0", hooked)
    view(torch.ones(2, requires_grad=True)).sum().backward()
    assert calls == ["root"]


def test_a_layer_that_is_put_inside_takes_no_hook_and_no_new_forward():
    view = compat.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(2))
    setattr(view, "0", layer := copy.deepcopy(view[0]))
    with pytest.raises(ts.TorchShimError, match="a hook.*decompile"):
        layer.register_forward_hook(print)
    with pytest.raises(ts.TorchShimError, match="a new forward.*decompile"):
        layer.forward = torch.neg


TABLE = torch.ones(4)


def on_first_gpu(x):
    return x + torch.ones(4, device="cuda:0")


@pytest.mark.parametrize(
    ("make", "function", "device", "fixed"),
    [
        (compat.trace, lambda x: x + torch.arange(4, device=x.device), "meta", "cpu"),
        (compat.trace, lambda x: x + TABLE, "meta", "cpu"),
        (lambda function, _: stock("script")(function), on_first_gpu, "cpu", "cuda:0"),
    ],
)
def test_a_call_that_fails_on_a_fixed_device_points_to_decompile(make, function, device, fixed):
    archive = io.BytesIO(make(function, torch.ones(4)).save_to_buffer())
    for module in (ts.load(io.BytesIO(archive.getvalue())), compat.load(archive).to(device)):
        with pytest.raises(ts.TorchError, match=f"on {device}, but the device {fixed} .*decompile"):
            module(torch.ones(4, device=device))


@pytest.mark.parametrize(
    ("function", "device"),
    [
        (lambda x: x + torch.arange(4, device=x.device), "cpu"),
        (lambda x: x.view(4) * 2, "meta"),
        (lambda x: x.view(4) + torch.arange(4, device=x.device), "meta"),
    ],
)
def test_another_failure_blames_no_device(function, device):
    with pytest.raises(ts.TorchError) as failure:
        compat.trace(function, torch.ones(4))(torch.ones(3, device=device))
    assert "decompile" not in str(failure.value)


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.sin()).cos() + self.inner.shifted(x)


@pytest.mark.isolated
def test_torch_compile():
    def in_place(model):
        model.compile(backend="aot_eager")
        return model

    compiled = functools.partial(torch.compile, backend="aot_eager")
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    for ours, theirs in [
        (compiled, lambda model: model),
        (in_place, lambda model: model),
        (lambda view: compiled(view.forward), lambda model: model),
        (lambda view: compiled(view.shifted), lambda model: model.shifted),
        (lambda view: compiled(Around(view)), Around),
    ]:
        torch.compiler.reset()
        model, results = Checked(), []
        view = compat.load(archive_of(stock("script")(model)))
        for owner, function in ((view, ours(view)), (model, theirs(model))):
            x = torch.ones(3, 2, requires_grad=True)
            (total := sum(function(x * i) for i in range(10))).sum().backward()
            results.append((total, x.grad, [each.grad for each in owner.parameters()]))
        assert_close(*results)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (Convolutional, lambda: torch.randn(4, 3, 8, 8)),
        (Recurrent, lambda: torch.randint(9, (4, 5))),
    ],
)
def test_replicas_for_data_parallel_leave_the_original_alone(make, draw, monkeypatch):
    """Torch's own `replicate`, with copies on the CPU in the place of those on two GPUs."""
    replicating = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicating, "_get_device_index", lambda device, _: device)
    monkeypatch.setattr(
        replicating,
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach=False: [[t * (1 + d) for t in tensors] for d in devices],
    )
    model, x = make().eval(), draw()
    view, _ = both(stock("script")(model))
    parameters, results = list(view.parameters()), []
    for module in (view, model):
        outputs = [replica(x) for replica in replicating.replicate(module, [0, 1])]
        sum(outputs).sum().backward()
        results.append((outputs, module(x), [each.grad for each in module.parameters()]))
    assert_close(*results)
    assert list(map(id, view.parameters())) == list(map(id, parameters))
