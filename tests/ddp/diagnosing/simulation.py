"""The maps that a synchronous job would log, for jobs too large to run here."""

import numpy as np

MS = 10**6
LAUNCH_MS = 1


def simulate(
    ranks,
    steps,
    delays=lambda rank, step: {},
    *,
    buffers=False,
    noise=0.3,
    every=1,
    seed=0,
    cuda=False,
):
    """Yields flat dicts. `delays` gives extra ms by phase. Every host's clock is off by minutes.

    With `cuda` the host only launches work, and waits for the device when it reads a sample. The
    timestamps are then the host's, and the durations the device's.
    """
    generator = np.random.default_rng(seed)
    clocks = 1_798_195_137 * 10**9 + generator.integers(-(10**11), 10**11, ranks)
    host, device = np.zeros(ranks), np.zeros(ranks)
    for step in range(1, steps + 1):
        extra = [delays(rank, step) for rank in range(ranks)]
        spent = {
            phase: base + generator.exponential(noise, ranks) + [e.get(phase, 0) for e in extra]
            for phase, base in (("input", 2), ("forward", 8), ("backward", 15), ("wait", 3))
        }
        host = host + spent["input"]
        start = np.maximum(host, device)
        if (step - 1) % every == 0:
            host = start
        forward_end = (start.max() if buffers else start) + spent["forward"]
        backward_end = forward_end + spent["backward"]
        device = backward_end.max() + spent["wait"]
        began, host = host, (host + LAUNCH_MS if cuda else device)
        for rank in range(ranks if step % every == 0 else 0):
            t0, t1, t2, t3, host_start, host_end = (
                int(clocks[rank]) + int(t[rank] * MS)
                for t in (start, forward_end, backward_end, device, began, host)
            )
            yield {
                "rank": rank,
                "world_size": ranks,
                "iteration": step,
                "module_name": "Net",
                "backend_name": "nccl" if cuda else "gloo",
                "broadcast_buffers": 1,
                "forward_compute_time": t1 - t0,
                "backward_compute_time": t2 - t1,
                "backward_comm_time": t3 - t2 + MS,
                "backward_compute_comm_overlap_time": MS,
                "forward_compute_time_start": host_start,
                "backward_comm_time_end": host_end,
            }
