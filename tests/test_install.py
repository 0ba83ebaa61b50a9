"""The wheel, built from the sdist with build isolation, and used outside the checkout."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from stand_ins import USE, copying_compiler, links, other_torch, rebuild
from support import ROOT, run, run_python

pytestmark = pytest.mark.slow
NO_COMPILER = {"CXX": "", "PATH": ""}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The copying compiler gives the wheel the shim that all other tests use."""
    folder = tmp_path_factory.mktemp("wheel")
    skipped = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=skipped)
    # setuptools links C with CXX only if a source is C++, so the extensions are compiled for real.
    run(
        sys.executable,
        source / "tools/build_wheel.py",
        sys.executable,
        env=copying_compiler(folder),
    )
    (wheel,) = source.glob("dist/*-cp310-abi3-manylinux_2_*.whl")
    install = ("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder / "site")
    run(sys.executable, *install, wheel, env=NO_COMPILER)
    return folder / "site"


@pytest.fixture
def site(installed, tmp_path):
    return shutil.copytree(installed, tmp_path / "site")


def prebuilt_in(site):
    (shim,) = site.glob("torchshim/_native/prebuilt/*")
    return shim


def run_from(site, code, env, **options):
    """Without `site`, Python does not see the editable install of the checkout."""
    home = site.parent / "home"
    home.mkdir(mode=0o555, exist_ok=True)
    path = f"{site}:{sysconfig.get_path('purelib')}"
    usual = {"PYTHONPATH": path, "HOME": home, "XDG_CACHE_HOME": "", "TORCHSHIM_CACHE_DIR": ""}
    return run_python(code, env={**usual, **env}, flags=["-S"], cwd=site.parent, **options)


def test_the_wheel_is_small_typed_and_free_of_torch(installed):
    assert (installed / "torchshim/py.typed").exists()
    shim = prebuilt_in(installed).read_bytes()
    assert len(shim) < (1_300_000 if b"clang version" in shim else 1_100_000)
    extensions = list(installed.glob("torchshim/_native/*.abi3.so"))
    assert len(extensions) == 2
    assert not re.search(r"NEEDED.*(torch|c10)", run("objdump", "-p", *extensions).stdout)


def test_the_main_jobs_need_no_compiler_and_no_home(site):
    code = """
        import torch, torchshim
        from torchshim.cli import main

        model, x = torch.nn.Linear(4, 2), torch.randn(6, 4)
        torchshim.trace(model, x).save("model.pt")
        (batch,), = torchshim.DataLoader(torch.utils.data.TensorDataset(x), batch_size=6)
        assert torch.equal(torchshim.load("model.pt")(batch), model(x))
        main(["decompile", "model.pt", "plain", "--input", "1x4:float32"])
        main(["info"])
    """
    result = run_from(site, code, NO_COMPILER)
    assert f"prebuilt ({prebuilt_in(site)})" in result.stdout and result.stderr == ""
    assert "nn.Linear" in Path(site.parent, "plain/model.py").read_text()
    assert not list((site.parent / "home").iterdir())


def test_a_user_without_a_home(site):
    code = """
        import os, pwd
        from torchshim.cli import main

        del os.environ["HOME"]
        pwd.getpwuid = {}.__getitem__
        main(["info"])
        raise SystemExit(main(["build"]))
    """
    assert run_from(site, code, NO_COMPILER).stdout.endswith(f"\n{prebuilt_in(site)}\n")
    prebuilt_in(site).unlink()
    assert "TORCHSHIM_CACHE_DIR" in run_from(site, code, NO_COMPILER, status=2).stderr


def another_version(site):
    other_torch(site, "2.12.7")
    return f"prebuilt shims only for torch {torch.__version__}, and your torch is 2.12.7."


def another_revision(site):
    version = other_torch(site) / "version.py"
    version.write_text(version.read_text().replace(torch.version.git_version, "0" * 40))
    return f"your torch is another build of {torch.__version__}."


def another_binary(site):
    rebuild(other_torch(site))
    return f"your torch is another build of {torch.__version__}."


def a_cut_off_shim(site):
    prebuilt_in(site).write_bytes(prebuilt_in(site).read_bytes()[:50_000])
    return "is damaged: reinstall torchshim."


def ask_for(site, version, newer):
    shim = prebuilt_in(site)
    shim.write_bytes(shim.read_bytes().replace(f"{version}\0".encode(), f"{newer}\0".encode()))
    return f"it needs {newer}, and "


def an_old_cxx_library(site):
    return ask_for(site, "GLIBCXX_3.4.21", "GLIBCXX_3.4.99")


def an_old_c_library(site):
    return ask_for(site, "GLIBC_2.14", "GLIBC_2.99")


@pytest.mark.parametrize(
    "arrange",
    [
        another_version,
        another_revision,
        another_binary,
        a_cut_off_shim,
        an_old_cxx_library,
        an_old_c_library,
    ],
)
def test_where_the_prebuilt_shim_does_not_fit_one_is_compiled(site, tmp_path, arrange):
    reason = arrange(site)
    refusal = run_from(site, USE, NO_COMPILER, status=1).stderr
    assert "BuildError: no C++ compiler found" in refusal and reason in refusal
    build = "from torchshim.cli import main; main(['build'])"
    built = run_from(site, build, copying_compiler(tmp_path))
    assert reason in built.stderr and links(tmp_path) == 1
    assert built.stdout.startswith(str(tmp_path / "cache"))


def test_flags_are_not_ignored_for_a_prebuilt_shim(site):
    result = run_from(site, USE, {**NO_COMPILER, "TORCHSHIM_CXXFLAGS": "-g"}, status=1)
    assert "No prebuilt shim is used while TORCHSHIM_CXXFLAGS is set" in result.stderr
