import itertools
import sys
from pathlib import Path

import pytest
import torch

import torchshim as ts

pytestmark = pytest.mark.isolated

NODES = 2_500


def guarded_stacks():
    """The writable regions of a large stack's size that lie right above an inaccessible one."""
    regions = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        regions.append((*(int(address, 16) for address in span.split("-")), access))
    return {
        start
        for (_, guard_end, guard_access), (start, end, access) in itertools.pairwise(regions)
        if (guard_access, access, guard_end) == ("---p", "rw-p", start)
        and end - start > 2**23 + NODES * 4096
    }


@pytest.mark.skipif(sys.version_info[:3] == (3, 14, 0), reason="it aborts on a switched stack")
def test_it_has_a_guard_below_it():
    seen = []

    class Look(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(guarded_stacks())
            return x * 1

    def chain(x):
        for _ in range(NODES):
            x = x.neg()
        return Look.apply(x)

    ts.trace(chain, torch.ones(1))(torch.ones(1))
    assert len(seen[-1] - guarded_stacks()) == 1
