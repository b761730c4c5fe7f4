"""Kernels that are called from other threads than the one that loaded them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tests.helpers.harness import Export, problem_of


def test_four_threads_call_one_submission(device):
    export = Export(problem_of("x.softmax(1)", "torch.randn(64, 256)"), device)
    assert [stage.template for stage in export.plan.tuned.stages] == ["reduce"]
    export.agrees()
    inputs = torch.randn(100, 64, 256, device=device)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(export.ours, inputs))), inputs.softmax(2))


@pytest.mark.gpu
def test_a_tensor_map_is_made_in_a_thread_that_has_no_context():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no wgmma")
    problem = replace(problem_of("self.f(x)", "torch.rand(128, 256)", "self.f = nn.Linear(256, 128)"), dtype="bfloat16")
    export = Export(problem, "cuda", VARIANT="wgmma")
    assert [stage.template for stage in export.plan.tuned.stages] == ["matmul"]
    wanted = export.ours(*export.inputs).clone()  # which leaves memory in the cache: a cudaMalloc would bind a context
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(export.ours, *export.inputs).result(), wanted)
