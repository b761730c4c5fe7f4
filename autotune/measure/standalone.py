"""Running an export where autotune cannot be imported, plainly or under compute-sanitizer."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from autotune.frontend.problem.loaded import LoadedProblem, shapes_of, tensors_in, with_batch
from autotune.frontend.problem.source import blaming
from autotune.measure.build.cache import private_folder
from autotune.measure.build.result import first_error
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.structure import Copies
from autotune.measure.results import Setup, StandaloneResult

SMALL_BYTES = 32 << 20
SANITIZER_TOOLS = ("memcheck", "racecheck")

_DRIVER = """
import sys
sys.modules["autotune"] = None
import torch
from torch.utils._pytree import tree_map_only
arguments, inputs, device, dtype = torch.load("case.pt", weights_only=False)
namespace = {}
exec(open("submission.py", encoding="utf-8").read(), namespace)
model = namespace["ModelNew"](*arguments).to(device, dtype)
with torch.no_grad():
    for _ in range(2):
        model(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs))
        model.train(not model.training)
if device != "cpu":
    torch.cuda.synchronize(device)
"""


class Standalone:
    def run(self, setup: Setup, text: str, sanitize: bool) -> StandaloneResult:
        with private_folder() as folder:
            (folder / "submission.py").write_text(text, encoding="utf-8")
            _save_small_case(setup, folder / "case.pt")
            plain = _drive(folder)
            if plain.returncode:
                return StandaloneResult(f"It does not run by itself: {_last_words(plain.stdout)}")
            if not sanitize:
                return StandaloneResult()
            sanitizer = _find_sanitizer()
            if sanitizer is None or setup.device == "cpu":
                return StandaloneResult(
                    skipped="it needs a GPU" if setup.device == "cpu" else "compute-sanitizer is not installed"
                )
            for tool in SANITIZER_TOOLS:
                checked = _drive(folder, sanitizer, "--tool", tool, "--error-exitcode", "1")
                if "Device not supported" in checked.stdout:
                    return StandaloneResult(skipped="compute-sanitizer does not support this device")
                if checked.returncode:
                    findings = [line.strip("= ") for line in checked.stdout.splitlines() if line.startswith("=" * 9)]
                    return StandaloneResult(f"{tool}: {' '.join(findings[1:3]) or _last_words(checked.stdout)}")
            return StandaloneResult(sanitized=SANITIZER_TOOLS)


def small_inputs(problem: LoadedProblem, seed: int) -> list[Any]:
    """The problem's inputs, with a smaller batch if they are large. The other sizes are compiled in."""
    inputs = problem.inputs(seed)
    size, batch = sum(tensor.nbytes for tensor in tensors_in(inputs)), (shapes_of(inputs)[0] or (1,))[0]
    if size > SMALL_BYTES:
        small, model = with_batch(inputs, min(batch, max(2, batch * SMALL_BYTES // size))), problem.model()
        with contextlib.suppress(Exception), torch.no_grad(), CheckedIndices():  # a model may be tied to its batch
            model(*Copies(small).arguments)
            return small
    return inputs


def _save_small_case(setup: Setup, path: Path) -> None:
    problem = LoadedProblem(setup.problem, torch.device(setup.device))
    on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, small_inputs(problem, setup.seed))
    with blaming(problem.path):
        torch.save((problem.init_inputs(setup.seed), on_host, setup.device, problem.dtype), path)


def _drive(folder: Path, *launcher: str) -> subprocess.CompletedProcess[str]:
    # Without torch's pool of memory, a stray access leaves its allocation and can be seen.
    environment = {**os.environ, "TORCH_EXTENSIONS_DIR": str(folder), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [*launcher, sys.executable, "-c", _DRIVER]
    return subprocess.run(command, cwd=folder, env=environment, stdout=PIPE, stderr=STDOUT, errors="replace")


def _find_sanitizer() -> str | None:
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=beside_nvcc)


def _last_words(output: str) -> str:
    return first_error(output) if "Error building extension" in output else output.strip().rpartition("\n")[2][:400]
