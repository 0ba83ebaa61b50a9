import io
import itertools
import os
import signal
import threading

import numpy as np
import pytest
import torch
from loading import is_loop_waiting
from support import needs_gpu, resident_mib, wait_until
from torch.utils._python_dispatch import TorchDispatchMode
from tqdm import tqdm

import torchshim as ts

pytestmark = pytest.mark.isolated


def assert_right_rows(*columns, equal=np.array_equal, **options):
    dataset = ts.TensorDataset(np.arange(len(columns[0])), *columns)
    batches = list(ts.make_data_loader(dataset, 4, **options))
    assert sum(len(rows) for rows, *_ in batches) == len(dataset)
    for rows, *batch in batches:
        assert all(equal(part, column[rows]) for part, column in zip(batch, columns, strict=True))
    return batches


def test_every_torch_dtype():
    names = {
        str(v).removeprefix("torch.") for v in vars(torch).values() if isinstance(v, torch.dtype)
    }
    raw = torch.randint(2, (10, 48), dtype=torch.uint8)
    for name in sorted(name for name in names if not name.startswith("q")):
        loader = ts.make_data_loader(ts.TensorDataset(raw, raw.view(getattr(torch, name))), 4)
        for expected, batch in loader:
            assert batch.dtype == getattr(torch, name) and torch.equal(
                batch.view(torch.uint8), expected
            )


def test_strided_and_byte_swapped_columns():
    cube = np.arange(11 * 6 * 5).reshape(11, 6, 5)
    packed = np.zeros(11, [("flag", "u1"), ("value", ">f8", (2,))])
    packed["value"] = cube[:, :2, 0]
    layouts = [
        cube[::-1],
        cube[:, ::2, ::-1],
        cube[:, 1:4],
        np.asfortranarray(cube),
        packed["value"],
    ]
    swapped = [
        (cube * (1 + 2j if "c" in kind else 1)).astype(kind)
        for kind in (">i2", ">f4", ">c8", ">c16")
    ]
    assert_right_rows(*layouts, *swapped, np.broadcast_to(cube[0], cube.shape), cube[:, :0])
    tensor = torch.from_numpy(cube)
    lazy = (tensor * 1j).conj()
    assert_right_rows(
        tensor.permute(0, 2, 1), tensor[:, 2], tensor[:1].expand(11, 6, 5), lazy, equal=torch.equal
    )


def test_a_read_only_memmap_larger_than_memory(tmp_path):
    rows = 2**40 // 4096
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(rows * 4096)
        file.seek(ts.ElasticSampler(rows).next(3)[2] * 4096)
        file.write(b"\7")
    column = np.memmap(tmp_path / "sparse", np.uint8, "r", shape=(rows, 4096))
    (batch,) = next(iter(ts.make_data_loader(ts.TensorDataset(column), 4)))
    assert batch[:, 0].tolist() == [0, 0, 7, 0] and batch.flags.writeable


def test_the_dataset_is_not_copied_and_survives_the_users_changes():
    tensor, array = torch.zeros(8, 1000), np.zeros((8, 1000))
    loader = ts.make_data_loader(ts.TensorDataset(tensor, array), 8)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1)
    tensor.share_memory_().add_(1).resize_(2)
    array += 1
    del tensor, array
    assert [part.sum() for part in next(iter(loader))] == [8000, 8000]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_is_never_overwritten_while_any_view_of_it_lives(workers):
    loader = ts.make_data_loader(ts.TensorDataset(torch.arange(40_000.0)), 10, workers=workers)
    views = [lambda x: x[2:], torch.Tensor.numpy, torch.Tensor.detach, np.from_dlpack]
    views.append(lambda x: torch.empty(0).set_(x.untyped_storage()))
    held = [(view(x), view(x).tolist()) for (x,), view in zip(loader, views * 9, strict=False)]
    for _ in range(2):
        for (x,) in loader:
            x.zero_()
    loader.close()
    assert all(view.tolist() == values for view, values in held)
    assert x.resize_(1000).shape == (1000,)


@pytest.mark.memory
def test_spare_buffers_are_bounded():
    dataset = ts.TensorDataset(torch.zeros(1, 2**22, dtype=torch.uint8).expand(200, -1))
    loader = ts.make_data_loader(dataset, 10)
    before = resident_mib()
    held = list(loader)
    assert resident_mib() > before + 700
    del held
    assert resident_mib() < before + 150


@pytest.mark.parametrize("replicas", [1, 3, 7, 30])
def test_a_masked_metric_equals_the_single_process_one(replicas):
    values = torch.arange(1, 24)
    for dataset in (ts.TensorDataset(values), torch.utils.data.TensorDataset(values)):
        ranks = [
            ts.make_data_loader(dataset, 4, with_mask=True, num_replicas=replicas, rank=r)
            for r in range(replicas)
        ]
        batches = list(itertools.chain(*ranks))
        assert len({len(loader) for loader in ranks}) == 1 and batches[0][1].dtype == torch.bool
        assert sum(x[mask].sum() for x, mask in batches) == values.sum()


def test_map_style_datasets_work_as_they_are():
    class Batched(torch.utils.data.Dataset):
        def __len__(self):
            return 6

        def __getitems__(self, rows):
            return [{"row": row} for row in rows]

    subset = torch.utils.data.Subset(Batched(), [5, 3, 1])
    ((batch, mask),) = ts.make_data_loader(subset, 3, shuffle=False, workers=1, with_mask=True)
    assert batch["row"].tolist() == [5, 3, 1] and mask.all()


def test_workers_follow_the_grad_mode():
    weight = torch.ones(1, requires_grad=True)
    loader = ts.make_data_loader(range(2), 2, workers=1, collate_fn=lambda rows: weight * 2)
    with torch.no_grad():
        assert not next(iter(loader)).requires_grad
    assert next(iter(loader)).requires_grad
    with torch.inference_mode():
        batches = iter(ts.make_data_loader(ts.TensorDataset(torch.ones(4)), 1))
        next(batches)
    assert not next(batches)[0].is_inference()


def test_a_worker_starts_no_threads_that_would_slow_the_training_step():
    torch.set_num_threads(4)
    loader = ts.make_data_loader([0], 1, workers=1, collate_fn=lambda _: torch.get_num_threads())
    assert list(loader) == [1]
    assert torch.get_num_threads() == 4


def test_the_rank_comes_from_the_environment():
    os.environ.update(RANK="2", WORLD_SIZE="3")
    assert list(ts.make_data_loader(range(6), 9, shuffle=False, collate_fn=list)) == [[2, 5]]
    assert len(ts.make_data_loader(range(6), 1, num_replicas=1)) == 6
    os.environ["RANK"] = "two"
    with pytest.raises(ValueError, match="RANK"):
        ts.make_data_loader(range(6), 1)


def test_ctrl_c_interrupts_a_waiting_loop():
    gate = threading.Event()
    loader = ts.make_data_loader(range(4), 1, workers=1, collate_fn=lambda rows: gate.wait(60))
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        wait_until(is_loop_waiting)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert loader.state_dict()["position"] == 0
    gate.set()
    assert list(loader) == [True] * 4


def test_tqdm():
    loader = ts.make_data_loader(ts.TensorDataset(torch.ones(10)), 3)
    assert len(list(tqdm(loader, file=(shown := io.StringIO())))) == 4 and "4/4" in shown.getvalue()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without a GPU")
def test_pinning_without_an_accelerator_warns():
    with pytest.warns(UserWarning, match="no accelerator"):
        assert_right_rows(torch.arange(9), pin_memory=True)


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_and_gpu_columns(workers):
    x = torch.randn(30, 5)
    batches = assert_right_rows(x, x.cuda(), equal=torch.equal, pin_memory=True, workers=workers)
    assert all(pinned.is_pinned() and on_gpu.is_cuda for _, pinned, on_gpu in batches)
    python_rows = ts.make_data_loader(list(x), 4, pin_memory=True, workers=workers)
    assert all(batch.is_pinned() for batch in python_rows)


@needs_gpu
@pytest.mark.parametrize("collate_fn", [None, torch.stack], ids=["native", "python"])
def test_workers_queue_behind_the_callers_stream_on_its_device(collate_fn):
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    x = torch.zeros(500, 64, device="cuda")
    loader = ts.make_data_loader(x, 64, workers=2, collate_fn=collate_fn)
    list(loader)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        x.fill_(1)
        assert sum(batch.sum() for batch in loader).item() == x.numel()
    devices = ts.make_data_loader(
        [0], 1, workers=1, collate_fn=lambda _: torch.cuda.current_device()
    )
    assert list(devices) == [x.device.index]


def test_operators_of_a_column_run_on_the_loops_thread():
    """Which is what puts those of a GPU column on the caller's stream."""
    threads = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.index_select.default:
                threads.add(threading.get_ident())
            return operator(*args, **kwargs or {})

    loader = ts.make_data_loader(ts.TensorDataset(torch.eye(9).to_sparse()), 2, workers=2)
    with Watching():
        assert len(list(loader)) == 5
    assert threads == {threading.get_ident()}
