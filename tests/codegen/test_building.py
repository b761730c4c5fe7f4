"""How the runtime builds its libraries, and where it finds them."""

import subprocess
from pathlib import Path

import pytest
import torch

from autotune.codegen.cuda import prelude
from autotune.measure.build.builder import Builder, _fingerprint
from autotune.measure.build.toolchain import nvcc
from autotune.runtime import Kernel, building, load_all
from autotune.runtime.building import compiler_flags, library_for
from tests.kernels.test_nvcc import candidate_of


def kernel_writing(value, device):
    body = f"""__global__ void put(int* out) {{ *out = {value}; }}
    EXPORTED Error run(int** out, Stream stream) {{ return launch(put, dim3(1), dim3(1), 0, stream, *out); }}"""
    return Kernel({device.type: prelude(device.type)}, body)


def written_by(kernel, device):
    out = torch.zeros((), dtype=torch.int32, device=device)
    kernel.launch(device, out.data_ptr())
    return out.item()


@pytest.fixture
def place(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    return torch.empty((), device=device).device


def test_kernels_are_built_side_by_side_and_once(place, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.load_inline", None)
    kernels = [kernel_writing(value, place) for value in (1, 2, 1)]
    load_all(kernels, place)
    assert [written_by(kernel, place) for kernel in kernels] == [1, 2, 1]
    assert len(list((tmp_path / "autotune").iterdir())) == 2
    monkeypatch.setattr(building, "prepare_build", None)
    load_all([kernel_writing(value, place) for value in (1, 2)], place)


def test_one_that_does_not_build_gives_the_compilers_error(place, tmp_path):
    with pytest.raises(RuntimeError, match="undeclared_name"):
        load_all([kernel_writing(value, place) for value in (1, "undeclared_name")], place)
    assert len(list((tmp_path / "autotune").iterdir())) == 1


def test_an_export_finds_what_a_search_has_built_unless_torch_is_given_a_folder(place, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "cache"))
    source = kernel_writing(3, place).source_for(place)
    built = Builder.build(None, source, building.architecture(place), "a compiler").library
    assert Path(library_for(source, place)).parent == tmp_path / "autotune"
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR")
    assert library_for(source, place) == built


@pytest.mark.nvcc
def test_a_source_that_asks_for_cudas_header_gets_all_of_it(tmp_path):
    def has_textures(source):
        (tmp_path / "k.cu").write_text(source)
        command = ["nvcc", *compiler_flags(source, "90"), "-E", "k.cu"]
        return "tex2D" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    assert not has_textures(prelude("cuda")) and has_textures(prelude("cuda") + "#include <cuda_runtime.h>\n")


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.parametrize("variant", ["matmul-half-windows", "conv-direct-73-mma"])
def test_the_lean_headers_give_the_same_program_as_cudas_own(tmp_path, variant):
    if "release 12." in nvcc().found:
        pytest.skip("there the host's code differs in its registers")
    source, programs = candidate_of(variant).source("cuda"), []
    for name, text in (("lean", source), ("whole", f"{source}#include <cuda_runtime.h>\n")):
        (folder := tmp_path / name).mkdir()
        building.prepare_build(text, "90", folder)
        subprocess.run(["sh", "build.sh"], cwd=folder, check=True)
        programs.append(_fingerprint(folder / "kernel.so"))
    assert programs[0] == programs[1]


def test_kernels_that_differ_only_in_a_launch_knob_are_compiled_once(place, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("os.nice", lambda increment: None)
    builder, builds = Builder(), []
    for value in (4, 9):
        body = f"""static LaunchKnob WAVES{{{value}}};
        __global__ void put(int* out, int value) {{ *out = value; }}
        EXPORTED Error run(int** out, Stream s) {{ return launch(put, 1, 1, 0, s, *out, int(WAVES.value)); }}"""
        kernel = Kernel({place.type: prelude(place.type)}, body)
        builds.append(builder.build(kernel.source_for(place), building.architecture(place), "a compiler"))
        monkeypatch.setattr(building, "prepare_build", None)
        kernel.load(place, builds[-1].library)
        assert written_by(kernel, place) == value
    assert builds[0].binary != builds[1].binary
