"""How the ranks come to one id for their run."""

import json
import os
import textwrap

import pytest
import torch.distributed as dist
from ddp.recording.jobs import run_ddp, run_to_the_end

from torchshim.ddp.recording import identity


@pytest.mark.parametrize("keeps_store", [False, True])
def test_a_restart_has_one_new_id_whatever_the_nodes_count(monkeypatch, keeps_store):
    store, attempts = dist.HashStore(), []
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    for attempt, order in enumerate([(0, 1, 2), (2, 0, 1), (1, 2, 0)]):
        store, ids = store if keeps_store else dist.HashStore(), set()
        for rank in order:
            monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
            monkeypatch.setitem(os.environ, "TORCHELASTIC_RESTART_COUNT", str(attempt * rank))
            ids.add(identity._agreed_run_id(store))
        attempts += ids
    assert len(attempts) == len(set(attempts)) == 3


def test_ranks_without_a_store_are_matched_up(tmp_path):
    """With MPI, a process group's store is a placeholder whose methods raise."""
    script = """
        import os, torch, torch.distributed as dist

        dist.ProcessGroup.get_group_store = lambda self: dist.PrefixStore("", dist.Store())
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
        os._exit(0)
    """
    for _ in range(2):
        assert run_to_the_end(2, tmp_path, "-c", textwrap.dedent(script)) == [0, 0]
    jobs = json.loads(run_ddp(tmp_path, "--json").stdout)["jobs"]
    assert [[row["rank"] for row in job["ranks"]] for job in jobs] == [[0, 1], [0, 1]]
    assert jobs[0]["run"] != jobs[1]["run"]
