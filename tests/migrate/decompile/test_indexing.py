"""Subscripts come back as written, and keep TorchScript's meaning where Python's differs."""

import itertools
import random

import pytest
import torch
from tensor_cases import Compiled

AS_WRITTEN = [
    *("x[0]", "x[:, 0]", "x[1:]", "x[::2, 1:-1]", "x[:, None, None, :]", "cube[0, :, None, -1]"),
    *("x.unsqueeze(1)", "x.unsqueeze(0).unsqueeze(0)", "x[x > 0]", "x[:, 1:][:, ::2]"),
    *("x[0] = v; x", "x[:, 1] = 2.5; x", "x[ids, ids] = 1.5; x", "x[:, ids] = y[:, :3]; x"),
    *("x[0] += v; x", "x[ids] *= v; x", "x[1:, :2] -= 1; x", "x[1:] = y[:-1] * 2; x"),
    *("x[ids, ids]", "cube[0, 1:, ids]", "cube[ids.argsort(), 0]"),
]
SCRIPTED_AS_WRITTEN = [
    *("x[..., -n:]", "cube[..., 0, :]", "cube[1, ..., None, 1:n]", "x[:maybe]", "x[n, ::n]"),
    *("x[:, ids]", "x[mask]", "x[n] = n; x", "x[mask] = 0; x", "row = x[0]; row[1:]"),
]
# Python would read the one subscript another way for some tensors.
SCRIPTED_OTHERWISE = {
    "cube[mask, 0]": "cube[:, 0][mask]",
    "cube[ids, 0]": "cube[:, 0][ids]",
    "v[1:][..., :2]": "v[1:][..., :2]",
    "cube[:, :, :] * 2": "cube * 2",
    "x[:].t_(); x": "x[:].t_(); x",
    "cube[mask, :]": "cube[mask]",
    "row = x[one]; x.add_(1); row": "row = x[one].clone(); x += 1; row",
    "row = x[one]; row += 1; x + row": "row = x[one].clone(); row += 1; x + row",
    "row = x[x > 0]; x.add_(1); row": "row = x[x > 0]; x += 1; row",
    "x.add_(1); x[one] * 2": "x += 1; x[one] * 2",
}
WITH_SCALAR_INDICES = [
    *("cube[one, :, ids]", "cube[ids, :, one]", "cube[one, ids]", "cube[:, one, one] + 0"),
    "cube[one, :, ids] = x; cube",
    "x[one] += v; x",
    "x[ids] = x[one]; x",
    "rows = [x[one]]; x.zero_(); rows",
    "row = x[one].t(); row += 1; x",
    "row = x[one] if flag else y; x.zero_(); row",
    "row = x[one]; F.dropout(row, 0.5, False).zero_(); x",
    "row = v; for _ in range(2):\n    x += 1\n    y += row\n    row = x[one]; y",
    "x.index_put_([ids], v, accumulate=True); x",
    "x[0].copy_(v) + 1",
]


@pytest.mark.parametrize("traced", [False, True])
def test_subscripts_come_back(traced, tmp_path):
    compiled = Compiled(AS_WRITTEN, tmp_path, traced)
    assert compiled.differences() == {}
    assert compiled.rewritten() == {}


def test_subscripts_on_variables_come_back(tmp_path):
    compiled = Compiled(SCRIPTED_AS_WRITTEN, tmp_path)
    assert compiled.differences() == compiled.differences(maybe=1, n=1) == {}
    assert compiled.rewritten() == {}


def test_torchscripts_meaning_stands(tmp_path):
    compiled = Compiled(list(SCRIPTED_OTHERWISE), tmp_path)
    assert compiled.differences() == {}
    assert compiled.written == SCRIPTED_OTHERWISE


def test_tensors_without_dimensions_index_as_in_torchscript(tmp_path):
    assert Compiled(WITH_SCALAR_INDICES, tmp_path).differences() == {}


def random_chain(generator):
    """Views of `cube`, in an order that no subscript would give."""
    steps = (
        "select({dim}, {start})",
        "unsqueeze({dim})",
        "slice(?, {dim}, {start}, {stop}, {step})",
        "slice(?, {dim})",
        "index(?, [{before}ids.clamp(max=0)])",
        "index(?, [{before}torch.arange(1)])",
    )
    text = "cube"
    for _ in range(generator.randint(2, 4)):
        step = generator.choice(steps).format(
            dim=generator.randint(-3, 2),
            start=generator.choice([0, 1, -1]),
            stop=generator.choice([None, 3, 2**63 - 1]),
            step=generator.choice([1, 2]),
            before=generator.choice(["", "None, "]),
        )
        text = f"torch.ops.aten.{step.replace('?', text)}" if "?" in step else f"{text}.{step}"
    return text


def runs(chain):
    try:
        eval(chain, {"torch": torch, "cube": torch.zeros(3, 4, 4), "ids": torch.arange(3)})
    except (IndexError, RuntimeError):
        return False
    return True


def test_random_chains_of_views_agree(tmp_path):
    generator = random.Random(0)
    chains = filter(runs, iter(lambda: random_chain(generator), None))
    compiled = Compiled(list(itertools.islice(chains, 100)), tmp_path)
    assert compiled.differences() == {}
    assert not any("torch.ops" in text for text in compiled.written.values())
