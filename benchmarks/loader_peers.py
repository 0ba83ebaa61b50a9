"""Ways to go through one shuffled epoch of (x, y) in batches of torch tensors."""

import numpy as np
import torch

import torchshim


def workload(rows, shape, dtype):
    x = torch.empty(rows, *shape, dtype=dtype)
    x.view(torch.uint8).random_(64)
    return x, torch.randint(10, (rows,))


def drain(batches):
    for _x, _y in batches:
        pass


def ours(x, y, batch_size, workers=0):
    loader = torchshim.make_data_loader(torchshim.TensorDataset(x, y), batch_size, workers=workers)
    return lambda: drain(loader)


def index_select(x, y, batch_size):
    def epoch():
        for rows in torch.randperm(len(x)).split(batch_size):
            yield x.index_select(0, rows), y.index_select(0, rows)

    return lambda: drain(epoch())


def numpy_take(x, y, batch_size):
    x, y, generator = x.numpy(), y.numpy(), np.random.default_rng(0)

    def epoch():
        order = generator.permutation(len(x))
        for first in range(0, len(x), batch_size):
            rows = order[first : first + batch_size]
            yield torch.from_numpy(x.take(rows, 0)), torch.from_numpy(y.take(rows, 0))

    return lambda: drain(epoch())


def unshuffled_copy(x, y, batch_size):
    """A lower bound on the time: copies the same bytes, in order, into one reused buffer."""
    parts = list(zip(x.split(batch_size), y.split(batch_size), strict=True))[: len(x) // batch_size]
    x_out, y_out = (part.clone() for part in parts[0])
    return lambda: drain((x_out.copy_(x_part), y_out.copy_(y_part)) for x_part, y_part in parts)


def data_loader(x, y, batch_size):
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(x, y), batch_size, shuffle=True
    )
    return lambda: drain(loader)


def tensordict(x, y, batch_size):
    from tensordict import TensorDict

    table = TensorDict({"x": x, "y": y}, batch_size=[len(x)])

    def epoch():
        for rows in torch.randperm(len(x)).split(batch_size):
            batch = table[rows]
            yield batch["x"], batch["y"]

    return lambda: drain(epoch())


def spdl(x, y, batch_size):
    from spdl.dataloader import DataLoader

    def fetch(rows):
        return x.index_select(0, rows), y.index_select(0, rows)

    return lambda: drain(
        DataLoader(torch.randperm(len(x)).split(batch_size), preprocessor=fetch, num_threads=2)
    )
