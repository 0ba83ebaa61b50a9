"""An `input_bound` finding names our loader only for a dataset that it would read natively."""

import pytest
from support import run_cli
from warm import warm_python

from torchshim import ddp

SCRIPT = """
import sys, time, torch

class Rows(torch.utils.data.Dataset):
    x = torch.zeros(12 * 20_000, 2)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        return self.x[i] * 2 + 1

class Waits(Rows):
    def __getitem__(self, i):
        if i % 20_000 == 0:
            time.sleep(0.05)
        return self.x[i]

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(globals()[sys.argv[1]](), 20_000):
    model(batch).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("dataset", "would_help"), [("Rows", True), ("Waits", False)])
def test_the_advice_follows_the_dataset(tmp_path, dataset, would_help):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    run_cli("record", "--out", tmp_path / "run", "--", warm_python(), script, dataset)
    (finding,) = (f for f in ddp.diagnose(ddp.read(tmp_path / "run")) if f.kind == "input_bound")
    assert ("torchshim.DataLoader would make the same batches" in finding.message) == would_help
