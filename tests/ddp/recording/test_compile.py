"""Recording beside `torch.compile`, whose own counters are the oracle."""

import contextlib
import textwrap

import pytest
import torch
import torch.distributed as dist
from ddp.recording.jobs import report_on, run_to_the_end, single_rank_model

from torchshim import ddp


def compilations(what, folder):
    """Trains before, under and after a recorder, and gives all that the compiler did."""
    from torch._dynamo.utils import counters

    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target).split(" at ")[0] for node in graph.graph.nodes])
        return graph

    def compiled(name, function):
        return torch.compile(function, backend=backend) if name == what else function

    torch.compiler.reset()
    counters.clear()
    layers = type("Net", (torch.nn.Sequential,), {"forward": lambda self, x: self[0](x).relu()})
    model = single_rank_model(compiled("module", layers(torch.nn.Linear(2, 2))))
    call, optimizer = compiled("ddp", model), torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        loss = call(x).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()
        with torch.no_grad():
            model.module(x)

    step = compiled("step", step)
    for is_recorded in (False, folder is not None, False):
        with ddp.Recorder(model, folder) if is_recorded else contextlib.nullcontext():
            for x in torch.utils.data.DataLoader(torch.ones(6, 2)):
                step(x)
    return graphs, dict(counters["frames"]), sum(counters["graph_break"].values())


@pytest.mark.isolated
def test_recording_changes_nothing_that_is_compiled(tmp_path):
    compilations("step", None)  # the first run also compiles what torch imports on the way
    for what in ("module", "ddp", "step"):
        plain = compilations(what, None)
        assert plain[0] and compilations(what, tmp_path / what) == plain
        (summary,) = ddp.summarize(ddp.read(tmp_path / what))
        assert all(summary.shares[share] for share in ("data", "forward", "backward", "wait"))

    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        assert compilations("ddp", tmp_path / "python") == compilations("ddp", None)
    (summary,) = ddp.summarize(ddp.read(tmp_path / "python"))
    assert summary.step_ms is None and "Python reducer" in summary.verdict


def test_a_split_model_compiles_whole_and_its_collectives_are_seen(tmp_path):
    script = """
        import os, time, torch, torch.distributed as dist
        from torch.distributed.tensor import parallel

        dist.init_process_group("gloo")
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, dist.init_device_mesh("cpu", (2,)), plan)
        torch._dynamo.config.error_on_recompile = True
        model = torch.compile(net, fullgraph=True, backend="aot_eager")
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for _ in range(7):
            time.sleep(0.2 * dist.get_rank())
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        os._exit(0)
    """
    assert run_to_the_end(2, tmp_path, "-c", textwrap.dedent(script)) == [0, 0]
    (job,) = report_on(tmp_path).values()
    early, late = job["ranks"]
    assert early["wait_ms"] > 50 and late["other_ms"] >= 200
