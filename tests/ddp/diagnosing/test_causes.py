"""Causes that lie in how a script accumulates gradients or loads data, on two recorded ranks."""

import pytest
from ddp.stored_jobs import stored, stored_place

from torchshim import ddp


@pytest.fixture(scope="module")
def findings():
    records = ddp.read(stored("causes"))
    found = {summary.model: [] for summary in ddp.summarize(records)}
    for finding in ddp.diagnose(records):
        found[finding.model].append(finding)
    return found


@pytest.mark.parametrize("model", ["right", "local_sgd", "right_by_hand"])
def test_sound_accumulation_gives_no_finding(findings, model):
    assert findings[model] == []


@pytest.mark.parametrize(
    "model, kind, word, advice",
    [
        ("each", "redundant_sync", "backward", "no_sync"),
        ("first", "unsynced_step", "step", "no_sync"),
        ("bypassed", "unsynced_step", "step", ".module"),
        ("first_by_hand", "unsynced_step", "by_hand", "after the last"),
        ("late_by_hand", "unsynced_step", "by_hand", "only after the step"),
        ("never_by_hand", "unsynced_step", "by_hand", "model of its own"),
        ("workers", "stall", "loader", "persistent_workers"),
    ],
)
def test_the_cause_is_named_with_its_line(findings, model, kind, word, advice):
    assert [(f.kind, f.file, f.line) for f in findings[model]] == [
        (kind, *stored_place("causes", word))
    ]
    assert advice in findings[model][0].message


def test_a_gans_passes_are_no_micro_steps(findings):
    assert {f.kind for f in findings["critic"] + findings["generator"]} <= {"comm_bound"}


def test_the_evidence(findings):
    assert findings["each"][0].evidence["gain_ms"] > 10
    evidence = findings["workers"][0].evidence
    assert (evidence["cause"], evidence["period"]) == ("epoch_start", 10)
