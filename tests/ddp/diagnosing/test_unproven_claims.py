"""A report must not state as a fact what its records do not show."""

import json
import sys

import pytest
import torch
from support import run_cli

from torchshim import ddp
from torchshim.ddp.recording.sites import Sites, loop_code_of

TRAIN = """
import torch

def train():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
"""


def recorded(folder, ending):
    """Records a script that Python ends with status 1."""
    (script := folder / "train.py").write_text(TRAIN + ending)
    run_cli("record", "--out", folder / "run", "--", sys.executable, script, status=1)
    return ddp.read(folder / "run")


def test_a_job_whose_exit_status_was_not_seen_is_not_called_finished(tmp_path):
    (summary,) = ddp.summarize(recorded(tmp_path, "train()\nraise SystemExit('the loss is NaN')"))
    assert summary.status == "unknown"


def test_an_exception_after_the_last_recorded_model_is_reported(tmp_path):
    records = recorded(tmp_path, "for _ in range(102):\n    train()\nraise ValueError('diverged')")
    summaries = ddp.summarize(records)
    assert len(summaries) == 100 and summaries[-1].status == "stopped"
    (error,) = (finding for finding in ddp.diagnose(records) if finding.severity == "error")
    assert "ValueError: diverged" in error.message


class Net(torch.nn.Module):
    def forward(self, sample):
        return sample()

    def loss(self, sample):
        return sample()


def get_batch(sample):
    return sample()


def test_a_method_of_the_model_is_not_taken_for_input():
    definitions, loop_code = [], loop_code_of(sys._getframe())
    sites, model = Sites(definitions), Net()

    def sample():
        return sites.of(sys._getframe(), "other", loop_code)

    # The call of a module without parameters is not timed either, and may be a transform.
    results = [model.forward(sample), model.loss(sample), get_batch(sample), model(sample)]
    model.loss(sample)
    assert len(set(results)) == 4
    roles = [definition["role"] for definition in definitions]
    assert roles == ["training", "training", "value", "value", "effect"]


def written(folder, role, other_ms):
    """One process whose steps take 1 ms forward, 60 ms backward and `other_ms` at one line."""
    maps = {"strs_map": {}, "ints_map": {"rank": 0, "world_size": 1, "iteration": 0}}
    header = {"version": 3, "run": "run", "started_ns": 1, "at_ms": 0, **maps}
    lines = [
        {**header, "id": 1},
        {**header, "id": 2, "of": 1, "model": "Net", "plain": True},
        {"id": 1, "site": 1, "phase": "other", "where": [["/src/net.py", 7, "f"]], "role": role},
    ]
    now = 0
    for step in range(1, 41):
        lines.append({"id": 2, "lines": [now, 1, other_ms(step)]})
        now += other_ms(step) + 61
        times = [0, 1000 * other_ms(step), 0, 0, 0, 1000, 60_000, 0, 0]
        lines.append({"id": 2, "step": [step, step, now, 1, 1, *times, 0, 0, 1, 0, 0, 0]})
    lines.append({"id": 2, "at_ms": now, "end": True, "done": 40, "begun": 40})
    (folder / "rank0.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return ddp.read(folder)


@pytest.mark.parametrize(
    "role, other_ms, words, unproven",
    [
        ("training", lambda step: 30, "unless that is part of training", "outside the model"),
        ("training", lambda step: 600, "unless that is part of training", "computation takes only"),
        ("training", lambda step: 900 * (step % 5 == 0), "in training code", "outside the model"),
        (None, lambda step: 600, "on what may be input", "on input"),
    ],
)
def test_time_in_other_may_be_the_models(tmp_path, role, other_ms, words, unproven):
    (summary,) = ddp.summarize(written(tmp_path, role, other_ms))
    assert words in summary.verdict and "/src/net.py:7" in summary.verdict
    assert unproven not in summary.verdict
