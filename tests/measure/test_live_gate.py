"""What the gate of a live graph does for a training step."""

import functools
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from autotune.backend import ready, tuning
from autotune.codegen.live_problem import problem_of
from autotune.frontend.live.plan import LiveGraph
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.measure.gate.indices import CheckedIndices
from autotune.measure.gate.live import LiveGate
from autotune.measure.gate.wide import run_wide, widen, widened
from autotune.measure.results import ACCURACY, RejectedError
from autotune.measure.stage_check import StageCheck

CPU = torch.device("cpu")


def live_gate(model, x, folder, scale=None):
    """The gate of a model's forward, or with a `scale` for its result that of its backward. It has no audit."""
    problems = []

    def note(live, arguments, budget, key):
        problems.append(problem_of(live, tuning._saved(arguments, folder)))
        return ready.Ready(None, {})

    torch.compiler.reset()
    with mock.patch.object(tuning, "tune", note):
        result = torch.compile(model, backend="autotune")(x)
        if scale:
            (result * scale).backward()
    return LiveGate(LoadedProblem(problems[-1], x.device), None, mock.Mock(gate=ACCURACY))


@torch.no_grad()
def test_a_weight_of_zeros_does_not_hide_its_branch(device, tmp_path):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 8, bias=False)).to(device)
    model[1].weight.zero_()
    gate = live_gate(model, torch.randn(4, 8, device=device), tmp_path)
    gate.run([gate.model])
    with pytest.raises(RejectedError, match="With other inputs"):
        gate.run([lambda *inputs: [2 * each for each in gate.model(*inputs)]])


def test_a_first_step_that_overflows_does_not_hide_a_wrong_gradient(device, tmp_path):
    x = torch.randn(4, 8, dtype=torch.float16, device=device, requires_grad=True)
    gate = live_gate(lambda x: x.sin().float().sum(), x, tmp_path, scale=2.0**20)
    assert not gate.model(*gate.inputs)[0].isfinite().any()
    with pytest.raises(RejectedError, match="With other inputs"):
        gate.run([lambda *inputs: [2 * each for each in gate.model(*inputs)]])
    gate.run([gate.model])


def test_the_wide_run_gives_each_result_as_it_is_made_and_then_what_is_written():
    def function(x, weight, cache):
        first = (x @ weight).tanh()
        second = first.float().sum(0)
        cache.copy_(first * cache)
        return [second, first, first]

    inputs, namespace = list(torch.randn(3, 8, 8).bfloat16().unbind()), {}
    module = make_fx(function, tracing_mode="fake")(*map(torch.clone, inputs))
    exec(problem_of(LiveGraph.of("function", module, CPU), Path()).text, namespace)
    before = inputs[2].clone()
    with widened(torch.float32):
        found = dict(namespace["results_as_made"](functools.partial(widen, dtype=torch.float32), *inputs))
    wanted = run_wide(lambda *given: [*function(*given), given[2]], inputs, torch.float32)
    assert list(found) == [1, 2, 0, 3] and torch.equal(inputs[2], before)
    torch.testing.assert_close(found, dict(enumerate(wanted)), atol=0, rtol=0)


def test_a_pools_saved_indices_are_refused_at_another_size():
    x, settings = torch.randn(1, 2, 7, 9), ([3, 3], [2, 2], [1, 1], [1, 1], False)
    pooled, indices = F.max_pool2d_with_indices(x, *settings)
    backward = torch.ops.aten.max_pool2d_with_indices_backward
    with CheckedIndices():
        backward(pooled, x, *settings, indices)
        with pytest.raises(IndexError):
            backward(pooled, torch.randn(1, 2, 7, 10), *settings, indices)


def test_under_deterministic_algorithms_two_runs_must_give_the_same_bits():
    check, calls = StageCheck(lambda x: [-x], [torch.randn(64)], (), CPU, ACCURACY), itertools.count()

    def unsteady(x):
        return -x * (1 + 2.0**-23 * (next(calls) % 2))

    check.run(unsteady)
    torch._C._set_deterministic_algorithms(True)
    try:
        check.run(torch.neg)
        with pytest.raises(RejectedError, match="two runs differ"):
            check.run(unsteady)
    finally:
        torch._C._set_deterministic_algorithms(False)
