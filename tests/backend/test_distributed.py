"""DistributedDataParallel in two processes on the host, with the search, the gate and one study behind both."""

import os
import subprocess
import sys

import pytest

import autotune

pytestmark = pytest.mark.slow

SCRIPT = """
import copy, sys, torch, warnings
from torch import distributed, nn

warnings.filterwarnings("error", "autotune")
rank, folder = int(sys.argv[1]), sys.argv[2]
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
torch.manual_seed(0)

class Model(nn.Sequential):
    def forward(self, x):  # under DistributedDataParallel, Dynamo skips PyTorch's own
        return super().forward(x)

model = Model(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
twin, inputs = copy.deepcopy(model), torch.randn(2, 2, 16, 16, requires_grad=True)
distributed._DEFAULT_FIRST_BUCKET_BYTES = 1000  # so that Dynamo gives each layer a graph, as in a large model
parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3)
options = {"trials": 1, "library": False, "study": f"{folder}/study.db"}
fast = torch.compile(parallel, backend="autotune", options=options)

random_state = torch.get_rng_state()
with parallel.no_sync():
    fast(inputs[0, rank].clone()).square().sum().backward()
fast(inputs[1, rank].clone()).square().sum().backward()
assert torch.equal(torch.get_rng_state(), random_state)
(twin(inputs).square().sum() / 2).backward()
for ours, wanted in zip(model.parameters(), twin.parameters()):
    torch.testing.assert_close(ours.grad, wanted.grad, atol=1e-3, rtol=1e-3)
distributed.destroy_process_group()
"""


def test_two_ranks_tune_once_and_average_their_accumulated_gradients(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = ([sys.executable, script, str(rank), tmp_path] for rank in range(2))
    ranks = [subprocess.Popen(each, env=environment, stderr=subprocess.PIPE, text=True) for each in commands]
    try:
        logs = [rank.communicate(timeout=600)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], logs
    runs = autotune.show(study=tmp_path / "study.db")["models"]
    assert all(run["submission"] for run in runs) and any(".backward" in run["problem"] for run in runs)
    assert sum(log.count("autotune: tuning") for log in logs) == len(runs)
