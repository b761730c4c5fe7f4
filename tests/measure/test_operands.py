"""One pass of the reference supplies the operands of every stage."""

import contextlib
import math
import weakref
from collections import Counter

import pytest
import torch

from autotune.frontend.problem.loaded import LoadedProblem, tensors_in
from autotune.measure.build.result import Build
from autotune.measure.client import WorkerClient
from autotune.measure.interception import Interception, name_of
from autotune.measure.operands import OperandStore
from autotune.measure.results import Setup
from autotune.measure.stage_reference import reference_pass
from autotune.runtime import building
from autotune.workers.calls import WORKER
from autotune.workers.remote import ForkServer, Remote
from tests.helpers.harness import candidates_of, plan_of, problem_of

# A sort is no stage, and parts one from the next.
CHAIN = "for scale in {scales}:\n    x = (x * scale).sin().sort().values\nreturn x"


def chain(scales, inputs="torch.rand(3, 40)"):
    return problem_of(CHAIN.format(scales=list(scales)), inputs)


@torch.no_grad()
def gathered(problem, device="cpu", room=math.inf):
    """A store that is filled, and the keys of its stages."""
    loaded, source = LoadedProblem(problem, torch.device(device)), reference_pass(plan_of(problem).tuned)
    inputs = loaded.inputs()
    store = OperandStore(source, tensors_in(inputs)[0].device, room)
    store.gather(loaded.model(), inputs, "", {})
    return store, list(source.stages)


def operands_of(store, key):
    [bench] = store.bench(key)._benches.values()
    return tensors_in(bench._operands)


@pytest.mark.parametrize("room", [math.inf, 1000, 0])
def test_each_stage_gets_the_references_own_values_from_one_pass(room, device):
    scales, calls = [2, 3, 2, *range(4, 14)], Counter()
    plan_of(problem := chain(scales))

    def counted(operation, *args, **kwargs):
        calls[name_of(operation)] += 1
        return operation(*args, **kwargs)

    with Interception(counted):
        store, keys = gathered(problem, device, room)
        found = [operands_of(store, key) for key in reversed(keys)]
    assert (len(keys), calls["sort"], calls["sin"]) == (12, 12, 12 + 12)  # in the pass, and once on each bench
    [x], wanted = LoadedProblem(problem, torch.device(device)).inputs(), {}
    for scale in scales:
        wanted.setdefault(scale, [x])
        x = (x * scale).sin().sort().values
    torch.testing.assert_close(found[::-1], [*wanted.values()], rtol=0, atol=0)


@pytest.mark.parametrize("room", [math.inf, 0])
def test_operands_keep_their_layout_and_their_values_at_that_time(room, device):
    forward = (
        "y = x.sort().values\nz = (y * w).sin().sort().values\ny.add_(1)\nw.zero_()\nreturn (z * 3).cos().sort(), y"
    )
    problem = problem_of(forward, "torch.rand(6, 8), torch.rand(9, 6)[1:].T", parameters="x, w")
    store, keys = gathered(problem, device, room)
    x, w = LoadedProblem(problem, torch.device(device)).inputs()
    by_strides = {tensor.stride(): tensor for tensor in operands_of(store, keys[0])}
    torch.testing.assert_close(by_strides, {(8, 1): x.sort().values, (1, 6): w}, rtol=0, atol=0)
    assert by_strides[1, 6].storage_offset() == 6


def test_running_statistics_are_those_before_the_stage():
    problem = problem_of("self.bn(x).sort().values.sin()", "torch.rand(4, 3, 9) + 5", "self.bn = nn.BatchNorm1d(3)")
    store, keys = gathered(problem)
    assert {
        value for tensor in operands_of(store, keys[0]) if tensor.dim() < 2 for value in tensor.flatten().tolist()
    } == {0, 1}


def test_a_single_stage_takes_the_inputs_themselves():
    source, x = reference_pass(plan_of(chain([2])).tuned), torch.rand(3, 40)
    store = OperandStore(source, x.device, room=0)
    store.gather(torch.nn.Module(), [x], "", {})
    assert [tensor.data_ptr() for tensor in operands_of(store, *source.stages)] == [x.data_ptr()]


def test_a_wild_write_into_waiting_operands_is_noticed():
    store, (first, second) = gathered(chain([2, 3]))
    tensors_in(store._operands[second][""]._values)[0][1, 7] = 0
    assert store.bench(first) and store.bench(second) is None


def test_a_bench_frees_its_tensors_as_soon_as_it_is_dropped():
    store, keys = gathered(chain([2, 3]), room=0)
    operand = weakref.ref(*operands_of(store, keys[0]))
    assert operand() is not None
    store._benches.clear()
    assert operand() is None


@pytest.mark.gpu
def test_what_waits_on_a_gpu_stays_within_the_room():
    problem, size = chain(range(2, 14), "torch.rand(1024, 1024)"), 4 << 20
    store, keys = gathered(problem, "cuda")
    store.bench(keys[0])  # cuBLAS takes its workspace
    del store
    before = torch.cuda.memory_allocated()
    store, keys = gathered(problem, "cuda", room=3 * size)
    for key in keys:
        store.bench(key)
        assert torch.cuda.memory_allocated() - before < 6 * size  # the room, and one operand with its output


@pytest.mark.slow
def test_a_worker_runs_the_model_once_and_its_successor_once_more(tmp_path, device):
    log = tmp_path / "draws"
    inputs = f"(x := torch.rand(3, 40), x.is_meta or open({str(log)!r}, 'a').write('.'))[0]"
    plan, spec = plan_of(chain([2, 3, 4], inputs)), device.replace("cuda", "cuda:0")
    builds = [
        (each, Build(building.library_for(each.source(device), torch.device(spec)))) for each in candidates_of(plan)
    ]
    log.write_text("")
    with ForkServer() as fork_server, contextlib.closing(Remote(fork_server, WORKER)) as worker:
        client = WorkerClient(worker, Setup(plan.problem, spec, 0), timeout=60)
        for life in (".", ".."):
            assert [client.measure(plan, *each, None).passed for each in [*builds[::-1], *builds]] == [True] * 6
            assert len(client.retime(plan, builds[1:2])) == 2 and log.read_text() == life
            worker.close()
        (first, _), (_, another) = builds[:2]
        assert client.measure(plan, first, another, None).cause == "wrong"
