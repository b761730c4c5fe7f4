"""The products and the pipeline of templates/include take shapes as parameters, so one kernel can have several."""

import subprocess
from pathlib import Path

import pytest
import torch

from autotune.codegen.cuda import environment, prelude
from autotune.measure.build.result import first_error
from autotune.runtime import Kernel
from autotune.runtime.building import CUDA_FLAGS

DEPTH = 160  # more tiles than the ring holds
ENGINES = pytest.mark.parametrize("engine", ["wgmma", "mma"])


def body(engine):
    text = Path(__file__).with_name("several_products.cu.j2").read_text()
    return environment().from_string(text).render(ENGINE=engine, DEPTH=DEPTH)


@ENGINES
def test_one_kernel_computes_products_of_several_shapes(device, engine):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs sm_90")
    # Every arithmetic holds these, and their sums, exactly.
    a, b = (torch.randint(-15, 16, (rows, DEPTH)).float() for rows in (128, 64))
    wanted = torch.zeros(4, 128, 64)
    for plane, (m, n, k) in zip(wanted, [(64, 32, DEPTH), (128, 16, DEPTH), (64, 64, 64), (128, 48, 64)], strict=True):
        plane[:m, :n] = a[:m, :k] @ b[:n, :k].T
    a, b, out = a.to(device), b.to(device), torch.zeros_like(wanted, device=device)
    Kernel({device: prelude(device)}, body(engine)).launch(out.device, a.data_ptr(), b.data_ptr(), out.data_ptr())
    torch.testing.assert_close(out.cpu(), wanted, atol=0, rtol=0)


@pytest.mark.nvcc
@ENGINES
def test_it_compiles_without_spills_and_its_wgmmas_overlap(tmp_path, engine):
    (tmp_path / "kernel.cu").write_text(prelude("cuda") + body(engine))
    command = ["nvcc", "-std=c++17", *CUDA_FLAGS, "-gencode=arch=compute_90a,code=sm_90a", "-cubin", "kernel.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, first_error(done.stderr)
    assert "instructions are serialized" not in done.stderr
    assert done.stderr.count(" 0 bytes spill stores") == done.stderr.count("spill stores") > 0
