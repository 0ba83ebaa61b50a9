import ctypes
import gc
import types
import weakref

import numpy as np
import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated

DOUBLE_IN_PLACE = """graph(%x : Tensor):
  %two : int = prim::Constant[value=2]()
  %y : Tensor = aten::mul_(%x, %two)
  return (%y)"""


def test_a_torch_tensor_keeps_identity_and_history():
    leaf = torch.nn.Parameter(torch.ones(2, 3))
    wrapped = ts.Tensor(leaf * 3)
    assert (wrapped.shape, wrapped.dtype, wrapped.device) == ((2, 3), "float32", "cpu")
    assert ts.Tensor(leaf).torch() is leaf and wrapped.torch() is wrapped.torch()
    assert ts.Tensor(leaf) == ts.Tensor(ts.Tensor(leaf)) != wrapped
    wrapped.torch().sum().backward()
    assert leaf.grad.tolist() == [[3, 3, 3]] * 2
    assert wrapped.numpy().tolist() == [[3, 3, 3]] * 2


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
)
def test_numpy_crosses_both_ways_without_a_copy(dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6)[1:, ::2]
    tensor = ts.Tensor(array)
    assert tensor.dtype == array.dtype.name and torch.equal(tensor.torch(), torch.from_numpy(array))
    for back in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        assert np.shares_memory(back, array) and np.array_equal(back, array)
    assert torch.from_dlpack(tensor).data_ptr() == array.ctypes.data
    assert not np.shares_memory(np.array(tensor), array)


def test_awkward_layouts_give_the_right_values():
    values = np.arange(6.0).reshape(2, 3)
    packed = np.zeros(3, [("flag", "u1"), ("value", "f8")])
    packed["value"] = [1, 2, 3]
    layouts = [values[::-1, ::-1], values.astype(">f8"), np.broadcast_to(values, (2, 2, 3))]
    for array in [*layouts, packed["value"], np.array(2.0), np.zeros((0, 3))]:
        tensor = ts.Tensor(array)
        assert tensor.shape == array.shape and np.array_equal(tensor.numpy(), array)


def test_read_only_data_is_never_written():
    double = ts.ExecutionPlan(ts.Graph.parse(DOUBLE_IN_PLACE))
    writable, frozen = np.ones(2), np.frombuffer(np.ones(2).tobytes())
    assert double(frozen).tolist() == double(writable).tolist() == [2, 2]
    assert frozen.tolist() == [1, 1] and writable.tolist() == [2, 2]


def test_memory_lives_exactly_as_long_as_its_views():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    view = ts.Tensor(array).numpy()[1:]
    capsule = ts.Tensor(array).__dlpack__()
    del array
    assert ts.live_handles() == {} and view.tolist() == [1, 2, 3]
    del view
    assert alive() is not None
    del capsule
    gc.collect()
    assert alive() is None


def test_an_unused_capsule_leaves_a_pending_exception_alone():
    with pytest.raises(ZeroDivisionError):
        print(ts.Tensor(np.ones(2)).__dlpack__(max_version=(1, 0)), 1 / 0)


def test_any_dlpack_producer_will_do():
    class Producer:
        def __dlpack__(self):
            return torch.arange(3).__dlpack__()

    assert ts.Tensor(Producer()).numpy().tolist() == [0, 1, 2]
    assert ts.trace(torch.neg, torch.ones(3))(Producer()).numpy().tolist() == [0, -1, -2]


@pytest.mark.parametrize(
    ("device", "current", "expected"),
    [
        ((1, 0), None, {}),  # the CPU has no streams
        ((2, 1), 0, {"stream": 1}),  # CUDA's legacy default stream
        ((2, 1), 0x5500, {"stream": 0x5500}),
        ((13, 1), 0, {"stream": 1}),  # CUDA's managed memory
        ((10, 1), 0, {"stream": 0}),  # ROCm's default stream
    ],
)
def test_a_producer_on_a_gpu_is_told_our_stream(monkeypatch, device, current, expected):
    class Unversioned:
        def __dlpack_device__(self):
            return device

        def __dlpack__(self, **request):
            if "max_version" in request:
                raise TypeError
            requests.append(request)
            return torch.arange(3).__dlpack__()

    class Versioned(Unversioned):
        def __dlpack__(self, *, max_version, **request):
            return super().__dlpack__(**request)

    requests, streams = [], {1: types.SimpleNamespace(cuda_stream=current)}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    for producer in (Versioned(), Unversioned()):
        assert ts.Tensor(producer).numpy().tolist() == [0, 1, 2]
    assert requests == [expected] * 2


def test_what_numpy_cannot_hold():
    for tensor in (
        torch.ones(2, dtype=torch.bfloat16),
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
    ):
        with pytest.raises(TypeError, match="NumPy cannot hold"):
            ts.Tensor(tensor).numpy()
    assert ts.Tensor(torch.tensor([1j]).conj()).numpy().tolist() == [-1j]


def test_what_torch_cannot_hold():
    masked = np.ma.array([1, 2], mask=[0, 1])
    for bad in ([1.0], None, np.array(["a"]), np.array([object()]), np.zeros(1, "M8[s]"), masked):
        with pytest.raises(TypeError):
            ts.Tensor(bad)


def test_storage_that_was_freed_is_refused_and_lent_storage_cannot_be():
    freed, lent = torch.ones(1000), torch.ones(1000)
    wrapped = ts.Tensor(freed)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="resized"):
        wrapped.numpy()
    with pytest.raises(ValueError, match="resized"):
        ts.ExecutionPlan(ts.Graph.parse(DOUBLE_IN_PLACE))(freed)
    view = ts.Tensor(lent).numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        lent.resize_(10**6)
    assert view.sum() == 1000


def versioned_flags(capsule):
    """Reads a DLManagedTensorVersioned: two version numbers, two pointers, then the flags."""
    get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
    get_pointer.restype, get_pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return ctypes.c_uint64.from_address(get_pointer(capsule, b"dltensor_versioned") + 24).value


def test_the_capsule_is_of_the_version_asked_for_and_tells_of_a_copy():
    plain, lazy = ts.Tensor(torch.ones(2)), ts.Tensor(torch.tensor([1j]).conj())
    assert '"dltensor"' in repr(plain.__dlpack__()) and '"dltensor"' in repr(
        plain.__dlpack__(max_version=(0, 8))
    )
    requests = (plain, None), (plain, False), (plain, True), (lazy, None)
    capsules = [tensor.__dlpack__(max_version=(1, 0), copy=copy) for tensor, copy in requests]
    assert list(map(versioned_flags, capsules)) == [0, 0, 2, 2]
    assert torch.from_dlpack(capsules[-1]).tolist() == [-1j]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_dlpack_cannot_serve_raises_buffer_error():
    for tensor, request in [
        (torch.ones(2).to_sparse(), {}),
        (torch.ones(2, device="meta"), {}),
        (torch.empty(2, dtype=torch.bits8), {}),
        (torch.nested.nested_tensor([torch.ones(2), torch.ones(1)]), {}),
        (torch.tensor([1j]).conj(), {"copy": False}),
        (torch.ones(2), {"dl_device": (2, 0)}),
    ]:
        with pytest.raises(BufferError):
            ts.Tensor(tensor).__dlpack__(**request)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="no versioned capsules")
def test_a_read_only_producer_is_copied_and_released():
    array = np.arange(3.0)
    array.flags.writeable = False
    watched = weakref.ref(array)
    tensor = ts.Tensor(types.SimpleNamespace(__dlpack__=array.__dlpack__))
    tensor.torch().add_(1)
    assert array.tolist() == [0, 1, 2] and tensor.numpy().tolist() == [1, 2, 3]
    del array
    assert watched() is None


def test_size_address_and_copy():
    source = torch.arange(6.0)[2:]
    tensor = ts.Tensor(source)
    assert (tensor.nbytes, tensor.data_address) == (source.nbytes, source.data_ptr())
    assert tensor.copy().data_address != source.data_ptr() and torch.equal(
        tensor.copy().torch(), source
    )
