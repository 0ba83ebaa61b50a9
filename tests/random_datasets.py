"""Writes random `__getitem__` methods and transform chains, some of which are unsafe to batch."""

import importlib.util
import random
import re
import warnings

import numpy as np
import pandas as pd
import torch

ROWS = 41
HEADER = """
import random
import numpy as np
import torch
SCALE = 3
def halved(value, by=2):
    return value / by
class Written(torch.utils.data.Dataset):
    def __len__(self):
        return self.rows
    def __getitem__(self, i):
"""
DTYPES = ["float32", "float64", "int64", "int32", "uint8", "int16", "bool", "float16", "uint16"]
SHAPES = [(), (), (1,), (5,), (3, 4), (3, 9, 10), (9, 10, 3), (300,)]
ODD_VALUES = [np.nan, np.inf, -0.0, 1e30, -1.5, 2**24 + 1, 2**53 + 2**29 + 1, 255, -1]
READS = [
    *["A[i]"] * 6,
    *["A[i + 1]", "A[2 * i]", "A[i // 2]", "A[i % 7]", "A[i - 1]", "A[-i]", "A[i + 60]"],
    *["A[self.order[i]]", "A[self.listed[i]]", "A[int(i)]", "A[self.rows - 1 - i]"],
    *["A[i : i + 3]", "A[i : i + 6 : 2]", "A[2 * i : 2 * i + 4]", "A[i : i + 60]", "A[i : i + 1]"],
    *["A[self.order[i] : self.order[i] + 3]", "A[max(i - 2, 0) : i + 1]", "A[min(i, 30)]"],
    *["A[i, ...]", "A[i, 0]", "A[i, :-1]", "A[i, [0, 0]]", "A[i, None]", "A[i, i % 3]"],
    *[
        "A[i : i + 3, -1]",
        "A.T[..., i]",
        "A[:, 0][i]",
        "A[i][i % 3]",
        "A[self.pairs[i]]",
        "A[[i]]",
        "i",
    ],
]
READS += ["A[-i - 1]", "A[np.arange(i, i + 3)]", "A[self.listed[i] - 20]", "[1] + A[i]"]
FRAME_READS = [
    *["A.iloc[i, :3].tolist()", "list(A.iloc[i])", "np.array([A.iloc[i, 1:3]], dtype=float)"],
    *["(A.iloc[i, :3] / 255).values", "(2 - A.iloc[i]).to_numpy()", "A.loc[i : i + 2, 'a'].values"],
    *["A.iloc[i : i + 4].iloc[:-1].values", "A.iloc[i : i + 4]['b'].iloc[-1]", "A.index[i]"],
    *["A.iloc[i].astype(int)['b']", "A.iloc[i, A.columns.get_loc('c')]", "A.iloc[i].tolist()[1]"],
    *["A.iloc[i].values", "A.iloc[i, :-1].values", "A.iloc[i, 1]", "A.iloc[i]['b']", "A.a[i]"],
    *["A.loc[i, 'c']", "A.loc[i, ['c', 'a']].to_numpy()", "A['b'].iloc[i]", "A.values[i]"],
    *["A.iloc[i : i + 3].values", "A[['b', 'a']].iloc[i].values", "A.iloc[i].c", "A.iat[i, 2]"],
    *["A.iloc[i].drop('b').values.astype('float32')", "A.iloc[i, 1:].astype(float).values"],
    *["A['c'][i : i + 4].values", "A.iloc[i].to_numpy(dtype=np.float32)", "A['a'].values[i]"],
    *["np.array(A.iloc[i, :3], dtype='int64')", "A.iloc[i : i + 2, [2, 0]].values", "A.at[i, 'b']"],
    *["A.iloc[i].values[1]", "A.drop(columns='a').iloc[i].values", "A.iloc[i].iloc[-1]"],
]
TORCH_DTYPES = ["torch.float32", "torch.float64", "torch.long", "torch.uint8", "torch.bool"]
CONSTANTS = ["2", "255", "255.0", "0.1", "-3", "SCALE", "self.factor", "np.float32(0.3)", "True"]
CONSTANTS += ["np.float64(1.7)", "torch.tensor(2.5)", "torch.tensor(3)", "self.means", "self.mean"]
CONSTANTS += ["self.mean[0]", "self.shifts", "self.shifts[:, None, None]", "i", "W", "0", "2**40"]
EXPRESSIONS = [
    *["torch.tensor(V)", "torch.as_tensor(V)", "torch.from_numpy(V)", "np.array(V)"] * 2,
    *["torch.tensor(V, dtype=D)", "torch.as_tensor(V, dtype=D)", "V.to(D)", "V.type(D)"] * 2,
    *["np.array(V, dtype='N')", "np.asarray(V, 'N')", "V.astype('N')", "V.astype(np.float32)"],
    *["V.float()", "V.long()", "V.double()", "V.half()", "V.bool()", "V.int()", "V.numpy()"],
    *["int(V)", "float(V)", "bool(V)", "V.item()", "V.tolist()", "np.float32(V)", "np.int64(V)"],
    *["torch.FloatTensor(V * np.ones(1))", "torch.LongTensor([V])", "torch.Tensor([V, 1])"],
    *["torch.tensor([V, W])", "np.array([V, W])", "torch.tensor([V], dtype=D)", "[V, W]"],
    *["V + C", "V - C", "V * C", "V / C", "C - V", "C / V", "C * V", "V // 3", "V % 5"] * 3,
    *["V // 0.3", "V % 2.5", "V.type_as(W)", "np.array([V], dtype='N')", "torch.tensor(data=V)"],
    *["V > C", "V == C", "-V", "abs(V)", "~V", "V.div(C)", "V.mul(C)", "halved(V)", "V & 1"],
    *["V.copy()", "V.clone()", "V.detach()", "V.contiguous()", "np.ascontiguousarray(V)"],
    *["V.reshape(-1)", "V.view(-1)", "V.flatten()", "V.reshape(1, -1)", "V.reshape(2, -1)", "V.T"],
    *["V.unsqueeze(0)", "V.squeeze()", "V[None]", "V[..., None]", "np.expand_dims(V, 0)", "V[0]"],
    *["V.permute(2, 0, 1)", "V.transpose(2, 0, 1)", "V.transpose(0, 1)", "V[1:]", "V[:-1]"],
    *["V[::-1]", "V[::2]", "V[..., -1]", "V[[0, 0]]", "V.flip(0)", "np.roll(V, 1)", "V.repeat(2)"],
    *["torch.cat([V, V])", "torch.stack([V, W], -1)", "np.concatenate([V, W])", "np.append(V, W)"],
    *[
        "np.stack([V, V], -1)",
        "np.hstack([V, self.mean])",
        "V.expand(2, -1)",
        "V[:, 1:3]",
        "len(V)",
    ],
    *["torch.zeros(4)", "np.ones_like(V)", "V.shape[0]", "torch.eye(50)[i]", "V.chunk(2)[1]"],
    *["torch.nn.functional.one_hot(V, 120)", "V if self.is_on else W", "V.view(torch.int32)"],
    *[
        "V ** 2",
        "V ** 3",
        "V.argmax()",
        "min(V)",
        "V - V.min()",
        "divmod(i, 7)[1]",
        "V.sum()",
        "V.mean()",
        "np.log(V)",
        "V.exp()",
        "V.clamp(0, 1)",
        "V / V.max()",
    ],
]
STATEMENTS = [
    *["V += C", "V /= C", "V *= C", "V.div_(C)", "V[0] = 1", "V[1:] = W[:-1]", "V[i % 3] = 7"],
    *["V[0] += 1", "V, W = W, V", "W = V", "assert 0 <= i < len(self)", "V = {'a': V}['a']"],
    "if torch.is_tensor(i): i = i.tolist()",
    "if isinstance(V, float): V = V + 1",
    "if i >= len(self): raise IndexError(i)",
    "if self.transform is not None: V = self.transform(V)",
    "for _ in range(2): V = V * 2",
    "unused = self.short[self.order[i]]",
    "unused = 1 / self.listed[i]",
]
STATEMENTS += ["V[0] = W"]
UNSAFE = [
    "if i == 29: V = V * 2",
    "if i % 13 == 12: raise KeyError(i)",
    "if self.listed[i] > 38: V = W",
    "V = V * (2 if self.order[i] == 5 else 1)",
    "self.reads += 1",
    "self.log.append(int(i))",
    "self.order[i] = 0",
    "V = V + torch.rand(()).item()",
    "V = V + np.random.rand()",
    "V = V + random.random()",
]
RESULTS = ["V", "V, W", "V, W, i", "{'x': V, 'y': W}", "[V, (W, 1.5)]", "V, V", "V, 'text', W"]


def values(rng, dtype, shape):
    numbers = np.random.default_rng(rng.randrange(2**32))
    array = numbers.uniform(0, 2 if dtype == "bool" else 100, (2 * ROWS + 4, *shape))
    array = array.astype(int if dtype == "bool" else dtype).astype(dtype)
    if rng.random() < 0.3 and dtype != "bool":  # in a row that no trial is likely to read
        with np.errstate(all="ignore"):
            array[rng.choice([4, 9, 19])] = np.array(rng.choice(ODD_VALUES)).astype(dtype)
    return rng.choice([array, array, np.asfortranarray(array), array[::-1]])


def source(rng):
    """Something that a dataset holds, and the ways to read it."""
    kind, array = rng.random(), values(rng, rng.choice(DTYPES), rng.choice(SHAPES))
    if kind < 0.3:
        return array, READS
    if kind < 0.6:
        return torch.from_numpy(array.copy("K")), READS
    if kind < 0.75:
        listed = values(rng, rng.choice(DTYPES[:3]), rng.choice(SHAPES[:5])).tolist()
        if rng.random() < 0.3:
            listed[9] = rng.choice([None, 1, 2.5, True, listed[9] * 2, [1] * 5, 2**70])
        return listed, READS
    if kind < 0.82:
        return list(rng.choice([array, torch.from_numpy(array.copy())])), READS
    frame = pd.DataFrame({name: values(rng, rng.choice(DTYPES[:7]), ()) for name in "abcd"})
    frame = rng.choice(
        [frame, frame.copy(), frame.astype("float64").copy(), frame.assign(d="text")]
    )
    frame.index = rng.choice([frame.index, frame.index, frame.index[::-1].tolist()])
    return frame, FRAME_READS


def attributes(seed):
    rng = random.Random(seed)
    (first, first_reads), (second, second_reads) = source(rng), source(rng)
    order = np.array(rng.sample(range(ROWS), ROWS))
    held = {
        "a": first,
        "b": second,
        "rows": ROWS,
        "order": order,
        "listed": order.tolist(),
        "pairs": np.stack([order, order[::-1]], 1),
        "short": np.arange(ROWS - 1),
        "factor": 1.5,
        "mean": np.linspace(1, 2, 5),
        "means": torch.linspace(1, 2, 4),
        "shifts": torch.tensor([0.5, 1, 2]),
        "is_on": True,
        "reads": 0,
        "log": [],
        "transform": rng.choice([None, torch.as_tensor, abs]),
    }
    return held, (first_reads, second_reads)


def _filled(rng, template):
    """V and W are the two variables, C is a constant, and D and N are dtypes."""
    names = dict(zip("VW", rng.sample("vw", 2), strict=True))
    names |= {"D": rng.choice(TORCH_DTYPES), "N": rng.choice(DTYPES)}
    template = re.sub(r"\bC\b", rng.choice(CONSTANTS), template)
    return re.sub(r"\b[VWDN]\b", lambda found: names[found[0]], template)


def _runs(lines, seed):
    """Whether the first row can be read and collated."""
    namespace = {}
    exec(HEADER + "".join(f"        {line}\n" for line in [*lines, "return v, w"]), namespace)
    dataset = namespace["Written"]()
    vars(dataset).update(attributes(seed)[0])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(torch.utils.data.default_collate([dataset[0]]))
    except Exception:
        return False


def body(seed):
    """The lines of a `__getitem__`, and whether one of them is unsafe."""
    rng, lines = random.Random(seed), ["v = w = 0"]

    def add(make):
        for _ in range(20):
            if _runs([*lines, line := make()], seed):
                return lines.append(line)

    for name, held, reads in zip("vw", "ab", attributes(seed)[1], strict=True):
        add(lambda: f"{name} = " + rng.choice(reads).replace("A", f"self.{held}"))  # noqa: B023
    for _ in range(rng.randint(0, 5)):
        is_expression = rng.random() < 0.8
        templates = [f"V = {each}" for each in EXPRESSIONS] if is_expression else STATEMENTS
        add(lambda: _filled(rng, rng.choice(templates)))  # noqa: B023
    if is_unsafe := rng.random() < 0.12:
        lines.append(_filled(rng, rng.choice(UNSAFE)))
    return [*lines, "return " + _filled(rng, rng.choice(RESULTS))], is_unsafe


def written_class(path, lines):
    path.write_text(HEADER + "".join(f"        {line}\n" for line in lines))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Written


def made(cls, seed):
    dataset = cls()
    vars(dataset).update(attributes(seed)[0])
    return dataset


def transform_chain(rng, channels, is_pil=True):
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    api = rng.choice([v1, v2])

    def geometry():
        mode = rng.choice(["constant", "constant", "edge", "reflect", "symmetric"])
        padding = rng.choice([None, 0, 2, 4, (1, 3), (1, 0, 2, 3)])
        fill = rng.choice([0, 0, 7, (1, 2, 3)[:channels] if is_pil else 1])
        size = rng.choice([12, 16, (16, 9), (7, 19), (16, 19)])
        return rng.choice(
            [
                *[api.RandomCrop(size, padding, rng.random() < 0.1, fill, mode)] * 3,
                api.RandomHorizontalFlip(rng.choice([0.5, 0.5, 0.3, 0, 1])),
                api.RandomHorizontalFlip(),
                api.RandomVerticalFlip(0.7),
                api.Pad(padding or 1, fill, mode),
                api.CenterCrop(size),
            ]
        )

    steps = [geometry() for _ in range(rng.randint(0, 3))]
    dtype = rng.choice([torch.float32] * 4 + [torch.float64, torch.float16])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ways = [[api.ToTensor()], [api.PILToTensor(), api.ConvertImageDtype(dtype)]]
    ways += [[api.ToImage(), api.ToDtype(dtype, rng.random() < 0.8)]] * 2 if api is v2 else ways[:1]
    steps += rng.choice(ways) if is_pil else []
    is_pil = False
    steps += [geometry() for _ in range(rng.random() < 0.3)]
    if rng.random() < 0.7:
        numbers = [[rng.uniform(0.1, 0.9) for _ in range(channels)] for _ in range(2)]
        steps.append(api.Normalize(*numbers, inplace=rng.random() < 0.2))
    steps += [geometry() for _ in range(rng.random() < 0.2)]
    if rng.random() < 0.2:
        steps.append(rng.choice([api.Lambda(lambda x: x.reshape(-1)), lambda x: x * 2 - 1]))
    if is_unsafe := rng.random() < 0.15:
        unsafe = api.RandomRotation(20), api.RandomApply([geometry()]), api.ColorJitter(0.3)
        steps.insert(rng.randint(0, len(steps)), rng.choice(unsafe))
    return api.Compose(steps or [geometry()]), is_unsafe
