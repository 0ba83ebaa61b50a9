import json
import re

from support import ROOT, run, run_python
from warm import warm_python

DEMO = ROOT / "examples" / "digits"


def test_the_demo_runs_end_to_end(tmp_path):
    python, timeline = warm_python(), tmp_path / "trace.json"
    output = run(python, DEMO / "demo.py", "--trace", timeline, env={"PYTHON_EXEC": python}).stdout
    assert re.search(
        r"^Rank 1 takes [\d.]+ ms longer than the fast ranks .*train\.py:", output, re.MULTILINE
    )
    assert re.search(r"Classifier: 2 of 2 ranks, \d+ timed steps, finished", output)
    assert json.loads(timeline.read_text())["traceEvents"]
    assert "Native: whole batches are gathered from what the dataset's code reads" in output
    assert "verify found no fault" in output
    assert "nn.Conv2d(1, 16, 3, padding=1)" in output and "def forward(self, pixels" in output
    trained, decompiled = re.findall(r"(?:trained|decompiled) +([\d.]+)% correct", output)
    assert trained == decompiled and float(trained) > 93
    assert output.endswith("Their scores agree on every digit.\n")


def test_the_demo_fails_if_the_models_disagree():
    code = """
        from demo import Classifier, compare, held_out
        compare(Classifier(), Classifier(), *held_out())
    """
    result = run_python(code, python=warm_python(), cwd=DEMO, status=1)
    assert result.stderr.startswith("The decompiled model's scores differ from the trained one's.")
