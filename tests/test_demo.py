import re
import sys

from support import ROOT, run


def test_the_demo_runs_end_to_end():
    output = run(sys.executable, ROOT / "examples/digits/demo.py").stdout
    for rank in (0, 1):
        assert re.search(rf"rank {rank} strs_map: .*'backend_name': 'gloo'", output)
        assert re.search(rf"rank {rank} ints_map: .*'rank': {rank}, .*'world_size': 2", output)
    assert re.search(r"straggler\s+Rank 1 takes [\d.]+ ms longer to get its input", output)
    assert re.search(r"features\.0 +__torch__\.Conv2d", output)
    eager, plan = re.findall(r"(?:eager torch|ExecutionPlan) +([\d.]+)%", output)
    assert eager == plan and float(plan) > 93
