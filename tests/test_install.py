"""Installing outside the checkout, with build isolation."""

import shutil
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, run, run_python

pytestmark = pytest.mark.slow


def test_the_sdist_gives_one_abi3_wheel_that_runs(tmp_path):
    source = tmp_path / "source"
    skipped = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    shutil.copytree(ROOT, source, ignore=skipped)
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*-cp310-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "torchshim/py.typed" in archive.namelist()
        archive.extractall(tmp_path / "site")
    for extension in (tmp_path / "site").rglob("*.so"):
        assert "torch" not in run("readelf", "-d", extension).stdout

    # Without a compiler, this passes only if the wheel's sources give the key of the cached shim.
    code = f"""
        import sys
        sys.path += [{str(tmp_path / "site")!r}, {sysconfig.get_path("purelib")!r}]
        import torchshim
        assert torchshim.__file__.startswith({str(tmp_path)!r})
        assert torchshim.ModulePolicy.all_slots is False
    """
    run_python(code, env={"CXX": "no-such-compiler"}, flags=["-S"], cwd=tmp_path)
