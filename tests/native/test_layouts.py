"""Finding the headers and libraries of a torch that pip did not install from a plain wheel."""

from pathlib import Path

import pytest
from stand_ins import USE, compiler_words, copying_compiler, other_torch
from support import run_cli, run_python
from warm import warm_python

from torchshim._native.torch_install import find_torch


@pytest.fixture
def env(tmp_path):
    return {**copying_compiler(tmp_path), "PYTHONPATH": tmp_path / "site"}


def folders_given_to_the_compiler(tmp_path):
    words = compiler_words(tmp_path)
    includes = {Path(words[i + 1]) for i, word in enumerate(words) if word == "-isystem"}
    return includes, {Path(word[2:]) for word in words if word.startswith("-L")}


def test_the_folders_are_those_of_torchs_own_extensions():
    from torch.utils import cpp_extension

    torch = find_torch()
    assert set(torch.include_folders()) == set(
        filter(Path.is_dir, map(Path, cpp_extension.include_paths()))
    )
    assert [str(torch.library("c10").parent)] == cpp_extension.library_paths()


def test_conda_has_the_headers_in_its_prefix(env, tmp_path):
    package, prefix = other_torch(tmp_path / "site"), tmp_path / "prefix"
    (prefix / "lib").mkdir(parents=True)
    (prefix / "lib" / "libtorch_cpu.so").write_text("a stand-in, which is never loaded")
    (package / "lib" / "libtorch_cpu.so").unlink()
    (package / "lib" / "libtorch_cpu.so").symlink_to(prefix / "lib" / "libtorch_cpu.so")
    (package / "include").unlink()
    (package / "include").mkdir()
    assert "has no C++ headers" in run_cli("build", env=env, status=2).stderr

    api = prefix / "include/torch/csrc/api/include"
    api.mkdir(parents=True)
    run_cli("build", env=env)
    includes = {prefix / "include", api, package / "include"}
    assert folders_given_to_the_compiler(tmp_path) == (includes, {package / "lib"})


def test_an_editable_build_has_them_beside_its_extension_module(env, tmp_path):
    """As scikit-build-core lays it out. The checkout still holds the files of an older build."""
    installed, checkout = other_torch(tmp_path / "site"), other_torch(tmp_path / "checkout")
    (installed / "__init__.py").unlink()
    (checkout / "version.py").unlink()
    (checkout / "_C").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(f"""
import sys
from importlib.util import spec_from_file_location

class Redirect:
    def find_spec(self, name, path=None, target=None):
        files = {{
            "torch": "{checkout}/__init__.py",
            "torch._C": "{installed}/_C.so",
            "torch.version": "{installed}/version.py",
        }}
        return spec_from_file_location(name, files[name]) if name in files else None

sys.meta_path.insert(0, Redirect())
""")
    run_python(USE, env=env)
    includes, libraries = folders_given_to_the_compiler(tmp_path)
    assert libraries == {installed / "lib"}
    assert includes and all(folder.is_relative_to(installed) for folder in includes)


def test_a_plain_torch_is_not_imported():
    run_python(f"{USE}; import sys; assert 'torch' not in sys.modules")


@pytest.mark.parametrize("reason", ["rocm", "missing library"])
def test_torch_is_imported_where_it_must_load_its_own_libraries(env, tmp_path, reason):
    package = other_torch(tmp_path / "site")
    if reason == "rocm":
        (package / "_rocm_init.py").touch()
    else:
        (package / "lib" / "libtorch_global_deps.so").unlink()
    run_python(f"{USE}; import sys; assert 'torch' in sys.modules", env=env)


def test_a_torch_that_does_not_load_is_named(env, tmp_path):
    package = other_torch(tmp_path / "site")
    (package / "lib" / "libtorch_global_deps.so").unlink()
    (package / "__init__.py").write_text("raise ImportError('libcudnn.so.9: no such file')")
    assert "`import torch` fails: libcudnn.so.9" in run_python(USE, env=env, status=1).stderr
    (package / "lib" / "libc10.so").unlink()
    assert "torch is not whole" in run_cli("build", env=env, status=2).stderr


def test_tensors_pass_when_torchs_python_files_are_elsewhere():
    code = """
        import torch, torchshim
        torch.__file__ = "/checkout/torch/__init__.py"
        x = torch.ones(2)
        assert torch.equal(torchshim.trace(torch.neg, x)(x), -x)
    """
    run_python(code, python=warm_python())
