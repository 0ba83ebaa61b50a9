import json
import re

from ddp.recording.jobs import job_python, run_ddp
from ddp.stored_jobs import DEMO, stored
from support import run_python


def test_the_demo_runs_end_to_end(tmp_path):
    code = """
        import os, runpy, sys
        sys.executable = os.environ["PYTHON_EXEC"]
        runpy.run_module("demo", run_name="__main__")
    """
    python, timeline = job_python(), tmp_path / "trace.json"
    options = {"python": python, "cwd": DEMO, "env": {"PYTHON_EXEC": python}}
    output = run_python(code, "--trace", timeline, **options).stdout
    assert re.search(r"Classifier: 2 of 2 ranks, \d+ timed steps, finished", output)
    # Rank 1 sleeps for 40 ms in each of the 22 steps of the last three epochs.
    events = json.loads(timeline.read_text())["traceEvents"]
    outside = [e["dur"] for e in events if (e["pid"], e["name"]) == (1, "other")]
    assert sum(microseconds >= 40_000 for microseconds in outside) >= 3 * 22
    assert "Native: whole batches are gathered from what the dataset's code reads" in output
    assert "verify found no fault" in output
    assert "nn.Conv2d(1, 16, 3, padding=1)" in output and "def forward(self, pixels" in output
    trained, decompiled = re.findall(r"(?:trained|decompiled) +([\d.]+)% correct", output)
    assert trained == decompiled and float(trained) > 93
    assert output.endswith("Their scores agree on every digit.\n")


def test_the_report_on_the_demos_job_names_the_slow_rank():
    """On a stored recording, because a loaded machine adds slowdowns of its own."""
    verdict = run_ddp(stored("demo")).stdout.splitlines()[0]
    assert re.match(r"Rank 1 takes [\d.]+ ms longer than the fast ranks .*train\.py:", verdict)


def test_the_demo_fails_if_the_models_disagree():
    code = """
        from demo import Classifier, compare, held_out
        compare(Classifier(), Classifier(), *held_out())
    """
    result = run_python(code, python=job_python(), cwd=DEMO, status=1)
    assert result.stderr.startswith("The decompiled model's scores differ from the trained one's.")
