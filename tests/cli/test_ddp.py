"""`torchshim ddp`."""

import collections
import itertools
import json
import re

import pytest
from ddp.diagnosing.simulation import simulate
from ddp.recording.jobs import run_ddp
from support import DDP_RUNS, FIXTURES, run_cli

from torchshim import ddp

FINISHED = FIXTURES / "format-2-recorder" / "finished"


def dumped(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_report_opens_with_the_verdict_and_the_figures():
    (summary,) = ddp.summarize(ddp.read(FINISHED))
    verdict, _, title, step, shares, *_ = run_cli("ddp", FINISHED).stdout.splitlines()
    assert verdict == summary.verdict and title.endswith("finished")
    assert f"mean {summary.step_ms['mean']:.1f} ms, median" in step and "95th percentile" in step
    assert all(f"{name} {share:.0%}" in shares for name, share in summary.shares.items())


def test_a_baseline_fails_the_check_only_beyond_the_tolerance(tmp_path):
    before = dumped(tmp_path / "before.jsonl", simulate(2, 40))
    after = dumped(tmp_path / "after.jsonl", simulate(2, 40, lambda rank, step: {"forward": 6}))
    text = run_ddp(after, "--baseline", before, "--check", status=1).stdout
    assert "slower than the baseline's, in the forward pass" in text.splitlines()[0]
    text = run_ddp(after, "--baseline", before, "--check", "--tolerance", "0.3").stdout
    assert "against the baseline's" in text and "regression" not in text
    for wrong in (
        ["--baseline", DDP_RUNS / "log_info_healthy"],
        ["--baseline", tmp_path / "absent"],
        ["--baseline", before, "--tolerance", "-1"],
        ["--tolerance", "0.2"],
    ):
        assert run_ddp(after, "--check", *wrong, status=2).stderr.count("\n") == 1


def test_the_trace_has_each_ranks_phases_in_step_with_the_others(tmp_path):
    run_ddp(FINISHED, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = collections.defaultdict(list)
    for event in events:
        slices[event["pid"]] += [event] * (event["ph"] == "X")
    assert list(slices) == [0, 1]
    for own in slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(own))
    saving, waiting = (
        max((s for s in own if s["args"]["step"] == 24), key=lambda s: s["dur"])
        for own in slices.values()
    )
    assert (saving["name"], waiting["name"]) == ("other", "wait")
    assert saving["dur"] == pytest.approx(150_000, rel=0.1)
    assert saving["ts"] < waiting["ts"] < saving["ts"] + 30_000


def test_a_long_file_of_format_1_gives_the_command_what_it_gives_the_functions(tmp_path):
    def delays(rank, step):
        return {"input": 400 * (rank == 1 and step % 20 == 0)}

    for model in ("Net", "Net#2"):
        for record in simulate(2, 150, delays, seed=len(model)):
            strs = {key: record.pop(key) for key in ("module_name", "backend_name")}
            record["unused_parameter_size"] = 80 * (record["iteration"] == 99)
            line = {
                "version": 1,
                "run": model,
                "model": "Net",
                "strs_map": strs,
                "ints_map": record,
            }
            with (tmp_path / f"rank{record['rank']}.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
    report, records = json.loads(run_ddp(tmp_path, "--json").stdout), ddp.read(tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == 2 * ["stall", "unused_parameters"]
    assert report["findings"] == [vars(finding) for finding in ddp.diagnose(records)]
    assert [job["sampled_steps"] for job in report["jobs"]] == [150, 150]

    path = tmp_path / "rank0.jsonl"
    path.write_text(path.read_text().replace('"iteration": 120,', '"iteration": 120,,'))
    assert "rank0.jsonl:120: " in run_ddp(tmp_path, status=2).stderr


def test_the_report_stays_short_at_1024_ranks(tmp_path):
    records = simulate(1024, 12, lambda rank, step: {"backward": 30 * (rank in (7, 900))})
    (path := tmp_path / "all.jsonl").write_text(
        "\n".join(json.dumps({**r, "module_name": "[b]$x^\x1b"}) for r in records)
    )
    text = run_ddp(path, "--check", "--plot", tmp_path / "plot.svg", status=1).stdout
    assert len(text.splitlines()) < 30 and "Ranks 7, 900" in text and "cannot show" in text
    assert "[b]$x^\\x1b" in text and "<svg" in (tmp_path / "plot.svg").read_text()


def test_json_and_check_serve_scripts(tmp_path):
    report = json.loads(run_ddp(DDP_RUNS / "slow_forward", "--json").stdout)
    assert (
        report["findings"][0]["ranks"] == [1] and report["jobs"][0]["ranks"][1]["forward_ms"] > 50
    )
    for name in ("healthy", "unused_found", "log_info_healthy"):
        run_ddp(DDP_RUNS / name, "--check")
    for arguments in (
        [tmp_path],
        [tmp_path / "absent"],
        [DDP_RUNS / "healthy", "--plot", tmp_path / "a.nope"],
    ):
        assert run_ddp(*arguments, status=2).stderr.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_the_plot_has_the_verdict_and_marks_each_spike(tmp_path):
    run_ddp(FIXTURES / "format-3-recorder" / "finished", "--plot", tmp_path / "plot.svg")
    texts = re.findall(r"<!-- (.*) -->", (tmp_path / "plot.svg").read_text())
    assert any(text.startswith("Rank 1 stalls every 8 steps") for text in texts)
    assert texts.count("rank 1") == 4
    assert any(re.fullmatch(r"rank 1: train.py:\d+ in save", text) for text in texts)


def test_a_copy_without_the_collectives_says_so(tmp_path):
    original = FIXTURES / "format-3-recorder" / "aborted"
    for file in original.glob("*.jsonl"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert "Copy the whole folder" in " ".join(run_ddp(tmp_path).stdout.split())
    assert ".collectives" not in run_ddp(original).stdout
