"""Whatever cannot build says which tool it lacks, and blames no input and no kernel."""

import shutil
import sysconfig
import warnings

import pytest
import torch

from autotune.codegen.cuda import prelude
from autotune.codegen.module import module_text
from autotune.errors import InputError
from autotune.measure.build.builder import Builder
from autotune.measure.failures import blaming_candidate
from autotune.runtime import building
from tests.helpers.harness import Export, problem_of


def without_compiler(folder, monkeypatch):
    monkeypatch.setenv("CXX", str(folder / "g++"))


def without_ninja(folder, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("c++"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(folder))


def without_cache(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "file"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without_compiler, "there is no C.. compiler .* CXX"),
        (without_ninja, "there is no ninja.*pip install ninja"),
        (without_cache, "cannot be written.*TORCH_EXTENSIONS_DIR"),
    ],
)
@pytest.mark.parametrize("forward", ["x.tanh()", "x.tanh().cumsum(1).sum(0).exp()"])  # one build, and several at once
def test_a_submission_raises_and_a_module_falls_back(tmp_path, monkeypatch, forward, spoil, message):
    export = Export(problem_of(forward, "torch.randn(4, 8)"), "cpu")
    exec(module_text(export.program), module := {})
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    spoil(tmp_path, monkeypatch)
    with pytest.raises(RuntimeError, match=f"^ModelNew cannot build its kernels: .*{message}"):
        export.ours(*export.inputs)
    with pytest.raises(InputError, match=message), blaming_candidate():  # the gate gives no verdict
        export.ours(*export.inputs)
    with warnings.catch_warnings(action="ignore"), pytest.warns(UserWarning, match=f"need to be built, .*{message}"):
        torch.testing.assert_close(module["ModelNew"]()(*export.inputs), export.model(*export.inputs))


@pytest.mark.parametrize(
    ("arch", "variable"), [("host", "CXX"), pytest.param("90", "CC", marks=[pytest.mark.nvcc, pytest.mark.slow])]
)
def test_a_compiler_that_can_build_nothing_is_told_from_a_bad_kernel(tmp_path, monkeypatch, arch, variable):
    source = prelude("cpu" if arch == "host" else "cuda") + "int bad = undeclared_name;"
    monkeypatch.setenv("CXX", "c++")  # the tests' own links no CUDA
    assert "undeclared_name" in Builder.build(None, source, arch, "a compiler").error
    (broken := tmp_path / "gcc").write_text("#!/bin/sh\necho 'gcc: fatal error: cannot execute cc1plus' >&2; exit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv(variable, str(broken))
    with pytest.raises(InputError, match="No kernel can be built here: .*cc1plus.* in CXX and CC"):
        Builder.build(None, source, arch, "another compiler")


@pytest.mark.slow
def test_the_backend_blames_the_cache_and_not_the_study_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.backend.tuning._fork_server", lambda: None)  # it would outlive this environment
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="Cannot write to the build cache .* in AUTOTUNE_CACHE"):
        torch.compile(lambda x: x.exp() + 1, backend="autotune")(torch.rand(4))


def test_a_missing_nvcc_is_told_from_an_old_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVCC", str(nvcc := tmp_path / "nvcc"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(building, "architecture", lambda device: "120")
    with pytest.raises(building.ToolchainError, match=f"no nvcc at {nvcc}.*CUDA_HOME"):
        building.library_for("", torch.device("cuda"))
    nvcc.write_text("#!/bin/sh\necho sm_80 sm_90\n")
    nvcc.chmod(0o755)
    with pytest.raises(building.ToolchainError, match="does not know this GPU, sm_120"):
        building.library_for("", torch.device("cuda"))


def test_a_torch_for_the_cpu_finds_the_nvcc_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    monkeypatch.setattr(building, "_USUAL_NVCC", str(tmp_path / "nothing/bin/nvcc"))
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert building.cuda_home() == str(tmp_path)
