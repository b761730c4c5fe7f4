"""The accuracy and the speed of matrix products, beside eager PyTorch with TF32 off and on.

    python benchmarks/products.py

Kernels are in their default configuration. An error is the largest against float64, in units of the evaluator's
tolerance. The times of a line are interleaved. `--device cpu --shrink 32` only tries the script out.
"""

import argparse
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from autotune.codegen.cuda import Candidate
from autotune.codegen.python import launch_code
from autotune.frontend.planner import Planner
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.bench import define
from autotune.measure.machine import describe_device
from autotune.measure.timing import Timer
from autotune.runtime import building

PROBLEM = """import torch

class Model(torch.nn.Module):
    def forward(self, x, weight):
        return x @ weight.T

def get_inputs():
    return [torch.rand({m}, {k}), torch.rand({n}, {k})]

def get_init_inputs():
    return []
"""
# m, k, n, and whether the weights are positive, or else drawn as nn.Linear draws them.
CASES = ((1024, 8192, 8192, False), (128, 32768, 8192, False), (4096, 4096, 4096, True), (256, 524288, 256, True))
ARITHMETICS = ("split_bf16", "float32", "tf32_even")
COLUMNS = ("eager", "eager, TF32", "split", "plain FMA", "ours, TF32")

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def candidates(m: int, k: int, n: int, capability: int, shared_bytes: int) -> list[Candidate]:
    plan = Planner().plan(Problem(Path("product.py"), PROBLEM.format(m=m, k=k, n=n)), for_host=False)
    [stage] = plan.stages.values()
    defaults = [
        config
        for reference in ("float32", "tf32_even")
        for config in space_of(stage, Target(shared_bytes, capability, reference_arithmetic=reference)).defaults()
    ]
    return [Candidate("product", stage, next(c for c in defaults if c["ARITHMETIC"] == name)) for name in ARITHMETICS]


def built(candidate: Candidate, device: torch.device) -> Product:
    namespace = define(launch_code(candidate))
    namespace["PRODUCT"].load(device, building.library_for(candidate.source(device.type), device))

    def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        operands = {"left": x, "right": weight}
        sizes = {str(candidate.stage.inputs[side].shape[0]): len(tensor) for side, tensor in operands.items()}
        return namespace["run_product"](device, x, weight, *(sizes[name] for name in candidate.stage.symbols))

    return product


def eager(x: torch.Tensor, weight: torch.Tensor, *, tf32: bool) -> torch.Tensor:
    torch.backends.cuda.matmul.allow_tf32 = tf32
    return x @ weight.T


def error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float(((found - wanted).abs() / (1e-4 + 1e-4 * wanted.abs())).max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides every size")
    options = parser.parse_args()
    machine = describe_device(options.device)
    device, capability = torch.device(machine.spec), int(machine.arch) if machine.is_gpu else Target.capability
    cases = [(*(size // options.shrink for size in sizes), positive) for *sizes, positive in CASES]
    with ThreadPoolExecutor() as pool:
        builds = [
            [pool.submit(built, each, device) for each in candidates(m, k, n, capability, machine.shared_bytes)]
            for m, k, n, _ in cases
        ]

    timer = Timer(device)
    print(f"{machine.name}: ms (error)\n\n| m x k x n | Weights | {' | '.join(COLUMNS)} | Under `--tf32` |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    for (m, k, n, positive), ours in zip(cases, builds, strict=True):
        torch.manual_seed(0)
        x, weight = torch.rand(m, k, device=device), torch.rand(n, k, device=device)
        weight = weight if positive else (2 * weight - 1) / k**0.5
        products = [functools.partial(eager, tf32=tf32) for tf32 in (False, True)] + [each.result() for each in ours]
        calls = [functools.partial(product, x, weight) for product in products]
        exact, results, times = x.double() @ weight.double().T, [call() for call in calls], timer.interleaved(calls)
        cells = [f"{ms:.3f} ({error(result, exact):.2g})" for ms, result in zip(times, results, strict=True)]
        against_cublas = f"{times[1] / times[-1]:.2f}x cuBLAS, {error(results[-1], results[1]):.2g} from it"
        print(f"| {m} x {k} x {n} | {'positive' if positive else 'signed'} | {' | '.join(cells)} | {against_cublas} |")


if __name__ == "__main__":
    main()
