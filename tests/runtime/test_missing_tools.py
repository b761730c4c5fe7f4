"""An export that cannot build says which tool it lacks, and blames no input."""

import shutil
import sysconfig
import warnings

import pytest
import torch

from autotune.codegen.module import module_text
from autotune.errors import InputError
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
