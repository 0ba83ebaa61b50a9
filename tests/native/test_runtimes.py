"""The shim asks no more of the system than torch does."""

import re

import pytest
from stand_ins import TORCH
from support import run, run_python

from torchshim._native.library import ensure_built


def test_only_the_c_api_is_exported():
    listing = run("nm", "-D", "--defined-only", "--format=just-symbols", ensure_built())
    symbols = listing.stdout.split()
    assert symbols and all(symbol.startswith("ts_") for symbol in symbols)


@pytest.mark.skipif(not (TORCH / "include/torch").exists(), reason="conda has its own libstdc++")
def test_it_needs_no_newer_cxx_library_than_torch():
    def newest(family, library):
        numbers = re.findall(rf"{family}_([\d.]+)", run("objdump", "-p", library).stdout)
        return max(tuple(map(int, number.split("."))) for number in numbers)

    for family in ("GLIBCXX", "CXXABI"):
        assert newest(family, ensure_built()) <= newest(family, TORCH / "lib" / "libtorch_cpu.so")


def test_gathering_starts_no_threads_beside_torchs():
    assert not re.search(r"NEEDED +lib[gi]?omp", run("objdump", "-p", ensure_built()).stdout)
    code = """
        import os, torch, torchshim

        def threads():
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(1)
        rows = torch.arange(1 << 22).view(-1, 1024)
        loader = torchshim.make_data_loader(torchshim.TensorDataset(rows), batch_size=512)
        torch.set_num_threads(3)
        before = threads()
        batches = [batch for (batch,) in loader]
        gathering = threads()
        assert len(gathering - before) >= 2
        assert torch.equal(torch.cat(batches).sort(0).values, rows)
        assert threads() == gathering  # torch's operators ran on the same ones
    """
    run_python(code)
