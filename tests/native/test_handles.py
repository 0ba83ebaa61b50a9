import copy
import gc
import pickle

import numpy as np
import pytest
from support import run_python, scripted, small_network

import torchshim as ts

ARRAY_CLASSES = [ts.DDPLoggingData, ts.TracingState, ts.ExecutionPlan, ts.ModulePolicy]
GRAPH = """graph(%x : Tensor, %c : bool):
  %y : Tensor = prim::If(%c)
    block0():
      -> (%x)
    block1():
      -> (%x)
  return (%y)"""


def one_of_each():
    graph = ts.Graph.parse(GRAPH)
    module = scripted(small_network())
    dataset, sampler = ts.TensorDataset(np.zeros(3)), ts.DistributedRandomSampler(3)
    return [
        *(cls() for cls in ARRAY_CLASSES),
        *(graph, graph.nodes[0], graph.inputs[0], graph.nodes[0].blocks[0], ts.Code(graph)),
        *(module, module.type, module.method("forward"), ts.SlotCursor(module, 0)),
        *(ts.Tensor(np.zeros(2)), dataset, sampler, ts.DataLoaderOptions()),
        ts.DistributedRandomTensorDataLoader(dataset, sampler),
    ]


@pytest.mark.isolated
def test_closing_leaves_aliases_valid_and_later_use_raises():
    for handle in one_of_each():
        alias = type(handle).cast(handle)
        assert alias is not handle and alias == handle and alias.address == handle.address
        description = repr(handle)
        with handle as entered:
            assert entered is handle and not handle.closed
        handle.close()
        assert handle.closed and repr(handle) == f"<{type(handle).__name__} closed>"
        assert repr(alias) == description
        properties = [
            name
            for name in dir(type(handle))
            if isinstance(getattr(type(handle), name), property) and not name.startswith("_")
        ]
        for name in set(properties) - {"closed"}:
            with pytest.raises(ts.ClosedError):
                getattr(handle, name)
        with pytest.raises(ts.ClosedError):
            type(handle).cast(handle)


def test_equality_and_hash_go_by_address():
    state, other = ts.TracingState(), ts.TracingState()
    assert state.graph == state.graph and state.graph != other.graph
    assert len({state, ts.TracingState.cast(state), other}) == 2
    members = {state}
    state.close()
    assert state in members and state != other


def test_cast_refuses_another_class():
    for wrong in (ts.Graph(), None, 5):
        with pytest.raises(TypeError, match="TracingState"):
            ts.TracingState.cast(wrong)


@pytest.mark.parametrize("cls", ARRAY_CLASSES)
def test_arrays(cls):
    array = cls.array(3)
    assert len(array) == 3 and len({element.address for element in array}) == 3
    array.position = 2
    assert array.current.address == array[2].address == array[-1].address
    for bad in (3, -1):
        with pytest.raises(IndexError):
            array.position = bad
    with pytest.raises(IndexError):
        array[3]
    assert array.position == 2
    array[0].close()
    element, address = array[0], array[0].address
    array.close()
    assert element.address == address and ts.live_handles()[cls.__name__] == 1
    with pytest.raises(ts.ClosedError):
        len(array)


@pytest.mark.parametrize(
    "length, error", [(-1, ValueError), (10**12, ValueError), (1.5, TypeError)]
)
def test_bad_array_lengths(length, error):
    with pytest.raises(error):
        ts.TracingState.array(length)


def test_live_handles_counts_by_class_without_the_collector():
    gc.disable()
    try:
        graphs = [ts.Graph(), ts.Graph()]
        assert ts.live_handles() == {"Graph": 2}
        with pytest.raises(ValueError):
            graphs[0].add_input("7")
        graphs.pop()
        assert ts.live_handles() == {"Graph": 1}
    finally:
        gc.enable()


def test_handles_that_cannot_be_made_or_copied_say_so():
    for cls in (ts.Node, ts.Value, ts.Block, ts.Module, ts.ClassType):
        with pytest.raises(TypeError, match="not constructed directly"):
            cls()
    for duplicate in (pickle.dumps, copy.copy):
        with pytest.raises(TypeError, match="native memory"):
            duplicate(ts.TracingState())


def test_error_tree():
    for error in (ts.TorchError, ts.ClosedError, ts.TraceError, ts.BuildError):
        assert issubclass(error, ts.TorchShimError)
    assert issubclass(ts.TorchShimError, RuntimeError)


def test_import_loads_nothing(tmp_path):
    run_python(
        """
        import sys, torchshim
        assert torchshim.live_handles() == {}
        assert not {"torch", "numpy", "rich"} & set(sys.modules)
        assert "libtorch" not in open("/proc/self/maps").read()
        """,
        env={"TORCHSHIM_CACHE_DIR": tmp_path},
    )
    assert list(tmp_path.iterdir()) == []


def test_works_without_torch_and_with_torch_imported_afterwards():
    run_python("""
        import sys, numpy as np, torchshim as ts
        plan = ts.ExecutionPlan(ts.Graph.parse(
            "graph(%x : Tensor):\\n  %y : Tensor = aten::relu(%x)\\n  return (%y)"))
        assert plan(np.array([-1.0, 2.0])).tolist() == [0, 2]
        early = plan(ts.Tensor(np.array([3.0])))
        rows = ts.TensorDataset(np.arange(4))
        loader = ts.DistributedRandomTensorDataLoader(rows, ts.DistributedRandomSampler(4))
        assert len(list(loader)) == 4
        assert "torch" not in sys.modules
        import torch
        assert early.torch().item() == 3
        assert ts.trace(lambda x: x * 2, torch.ones(1))(torch.tensor([4.0])).item() == 8
    """)
