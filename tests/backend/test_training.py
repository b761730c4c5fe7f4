"""A compiled training step does what eager's does. These tests leave the search out."""

import copy
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from autotune import backend
from autotune.backend import backward
from autotune.codegen import peak
from autotune.frontend.live import joint
from autotune.frontend.live.segments import in_pytorch
from autotune.runtime.live import native
from tests.helpers.training import agreeing_step, planned_step

pytestmark = pytest.mark.usefixtures("plans")


@pytest.fixture
def no_cuda_graph(monkeypatch):
    """At a test's sizes one is recorded, and it copies and holds tensors."""
    monkeypatch.setattr("autotune.frontend.live.plan.copies_little", lambda *given: False)


def compiled(function, **keywords):
    return torch.compile(function, backend="autotune", **keywords)


def layers(device, count=2, between=nn.Tanh):
    made = (layer for _ in range(count) for layer in (nn.Linear(16, 16, bias=False), between()))
    return nn.Sequential(*made).to(device)


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters()}


def assert_same(got, wanted, tolerance=1e-4):
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=tolerance, check_stride=True)


@pytest.mark.slow
def test_gradients_accumulate_over_steps_on_another_thread_and_a_retained_graph(device, plans):
    model, inputs = layers(device), torch.randn(3, 8, 16, device=device)
    twin = copy.deepcopy(model)
    for call in (compiled(model), twin):
        (thread := threading.Thread(target=call(inputs[0]).square().sum().backward)).start()
        thread.join()
        (loss := call(inputs[1]).square().sum()).backward(retain_graph=True)
        with torch.autocast(device, torch.bfloat16, enabled=call is not twin):
            loss.backward()
    assert_same(gradients_of(model), gradients_of(twin))
    assert [plan.live.model for plan in plans] == ["Sequential", "Sequential.backward"] and plans[1].stages


@pytest.mark.slow
def test_a_gradient_becomes_the_parameters_without_a_copy(device):
    model, addresses = layers(device), {}
    for name, weight in model.named_parameters():
        weight.register_hook(lambda gradient, name=name: addresses.update({name: gradient.data_ptr()}))
    compiled(model)(torch.randn(8, 16, device=device)).square().sum().backward()
    assert addresses == {name: each.data_ptr() for name, each in gradients_of(model).items()}


@pytest.mark.usefixtures("no_cuda_graph")
def test_a_transposed_outputs_tangent_is_read_where_it_lies(device):
    x = torch.randn(2, 6, 4, 8, device=device, requires_grad=True)
    agreeing_step(lambda x: x.transpose(1, 2).sin(), x)
    y = compiled(lambda x: x.transpose(1, 2).cos())(x)
    y.backward(torch.ones_like(y), retain_graph=True)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(y, x, torch.ones_like(y))
    assert not {"aten::copy_", "aten::clone"} & {each.name for each in profile.events()}


@pytest.mark.parametrize("overlapping", [lambda y: y.expand(3, 4, 8), lambda y: y.unfold(1, 4, 2)])
def test_an_output_whose_elements_overlap_takes_any_tangent(device, overlapping):
    agreeing_step(lambda x: overlapping(x.sin()), torch.randn(4, 8, device=device, requires_grad=True))


def test_a_tangent_of_zeros_that_has_no_memory(device, launched):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    compiled(torch.sin)(x).sgn().sum().backward()
    assert not x.grad.any() and launched["pointwise"] >= 2


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its graph has no such zeros")
def test_the_zeros_of_a_forward_mode_derivative_get_memory():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    graph = planned_step(lambda x: torch.func.jvp(lambda x: layer(x).tanh(), (x,), (x * 2,))[1], x).backward.tuned.graph
    traced, planned = ({op.name for op in each.ops} for each in (graph.as_traced, graph))
    assert "efficientzerotensor" in traced - planned


def test_a_backward_is_given_a_size_that_depends_on_data(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert agreeing_step(lambda x: x.sin()[x > 0].square().sum(), x).backwards[-1].stages


def test_compiled_autograd(device, plans):
    x, y = torch.randn(2, 4, 8, device=device).unbind()
    loss = (x.requires_grad_().sin() * y).sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: loss.backward())()
    torch.testing.assert_close(x.grad, x.cos() * y)
    assert plans[-1].stages


@torch.library.custom_op("autotune_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda context, gradient: halved(gradient))


@pytest.mark.slow
@pytest.mark.usefixtures("no_cuda_graph")
@pytest.mark.parametrize("first", [torch.positive, halved], ids=["one segment", "two segments"])
def test_saved_tensors_go_during_the_backward(device, monkeypatch, first):
    model, saved, alive = layers(device, 6), [], []
    monkeypatch.setattr(peak, "FEW_BYTES", 0)

    def note(tensor):
        saved.extend([weakref.ref(tensor.untyped_storage())] * (tensor.shape == (40, 16)))
        return tensor.detach()

    def counted(self, *arguments, launch=native.Launches.__call__):
        alive.append(sum(each() is not None for each in saved))
        launch(self, *arguments)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = compiled(lambda x: first(model(x)).square().sum())(torch.randn(40, 16, device=device))
    monkeypatch.setattr(native.Launches, "__call__", counted)
    loss.backward()
    assert alive[0] >= 6 and alive[-1] <= alive[0] / 2 + 1 and alive[-1] < alive[0] - 1


@pytest.mark.slow
def test_unused_outputs_tied_weights_and_checkpoints(device):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.block, self.head = nn.Embedding(16, 16), layers("cpu"), nn.Linear(16, 16, bias=False)
            self.head.weight, self.unused = self.embedding.weight, nn.Parameter(torch.ones(3))

        def forward(self, ids):
            hidden = checkpoint(self.block, self.embedding(ids), use_reentrant=False)
            return F.cross_entropy(self.head(hidden), ids), hidden

    model, ids = Tied().to(device), torch.randint(16, (8,), device=device)
    twin = copy.deepcopy(model)
    for call in (compiled(model), twin):
        call(ids)[0].backward()
    assert_same(gradients_of(model), gradients_of(twin))


@pytest.mark.slow
def test_an_unused_output_gets_no_tangent(device, plans, monkeypatch):
    def function(x):
        return (y := x * x).sum(), y, x * 3

    monkeypatch.setattr(backward, "FEW_BYTES", 0)
    x = torch.randn(8, 16, device=device, requires_grad=True)
    assert_same(torch.autograd.grad(compiled(function)(x)[0], x)[0], 2 * x)
    assert len(plans[-1].live.gradients) == 1
    assert_same(torch.autograd.grad(sum(each.sum() for each in compiled(function)(x)), x)[0], 4 * x + 3)
    assert len(plans[-1].live.gradients) == 3


def test_a_checkpoint_saves_only_its_input():
    block, x = layers("meta", 4), torch.empty(40, 16, device="meta", requires_grad=True)

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    assert len(planned_step(Checkpointed(block), x).backward.live.saved) == 1


@pytest.mark.parametrize("is_checkpointed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dropout_has_one_mask_in_both_passes_which_follows_from_the_seed(device, is_checkpointed):
    def dropped(x):
        return F.dropout(x.exp(), 0.5) * 3

    fast = compiled((lambda x: checkpoint(dropped, x, use_reentrant=False)) if is_checkpointed else dropped)
    x, results = torch.randn(8, 16, device=device, requires_grad=True), []
    for call, seed in ((fast, 1), (fast, 2), (fast, 1), (dropped, 1)):
        torch.manual_seed(seed)
        results.append(y := call(x))
        assert_same(torch.autograd.grad(y.sum(), x)[0], y)
    assert_same(results[2:], results[:1] * 2)
    assert not torch.equal(results[0] == 0, results[1] == 0)


@pytest.mark.slow
def test_autocast_gives_float32_weights_their_gradients(device):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                return super().forward(x)

    step = agreeing_step(Mixed(*layers(device)), torch.randn(8, 16, device=device), tolerance=2e-2)
    assert {each.dtype for each in step.gradients} == {torch.float32}
    assert {stage.dtype for stage in step.backward.stages.values() if stage.template == "matmul"} == {"bfloat16"}


@pytest.mark.slow
def test_batch_norm_updates_its_buffers_once_a_step(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()).to(device)
    twin, inputs = copy.deepcopy(model), torch.randn(2, 2, 8, 5, 5, device=device)
    for call in (compiled(model), twin):
        for x in inputs:
            call(x).square().mean().backward()
    assert_same((model.state_dict(), gradients_of(model)), (twin.state_dict(), gradients_of(twin)))


@pytest.mark.slow
def test_a_float32_batch_norm_in_eval_takes_half_precision(device):
    x = torch.randn(2, 8, 4, 4, device=device, dtype=torch.bfloat16, requires_grad=True)
    assert agreeing_step(nn.BatchNorm2d(8).to(device).eval(), x, tolerance=2e-2).backwards


class MovingAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.average = nn.Parameter(torch.ones(16)), nn.Buffer(torch.ones(16))

    def forward(self, x):
        result = (x * self.gain * self.average.sqrt()).tanh()
        self.average.lerp_(x.square().mean(0), 0.5)
        return result


@pytest.mark.slow
def test_the_backward_reads_a_buffer_as_it_was_before_the_forward_changed_it(device):
    """The first call leaves the average as it is, so the gate of the rewrites would see nothing."""
    twin, x = copy.deepcopy(model := MovingAverage().to(device)), torch.ones(8, 16, device=device)
    for call in (compiled(model), twin):
        call(x).sum().backward()
        (call(x / 4) + call(x / 2)).sum().backward()
    assert_same((model.state_dict(), gradients_of(model)), (twin.state_dict(), gradients_of(twin)))


@pytest.mark.slow
def test_the_backward_reads_an_input_as_it_was_before_an_activation_in_place(device):
    def function(x):
        return F.silu(x, inplace=True) * 2

    x = torch.randn(8, 16, device=device, requires_grad=True)
    assert_same(*(torch.autograd.grad(call(x.clone()).sum(), x) for call in (compiled(function), function)))


@pytest.mark.slow
def test_one_backward_serves_all_sizes(device, plans):
    twin = copy.deepcopy(model := layers(device))
    for call in (compiled(model, dynamic=True), twin):
        for shape in ((3, 5), (2, 9), (4, 7)):
            call(torch.linspace(-1, 1, 16 * shape[0] * shape[1], device=device).view(*shape, 16)).mean().backward()
    assert_same(gradients_of(model), gradients_of(twin))
    assert len(plans) == 2 and plans[1].tuned.graph.sizes and plans[1].stages


def test_a_pass_that_fails_halfway_leaves_the_step_as_it_was_traced(monkeypatch):
    def broken(graph):
        graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)[0].target = torch.ops.aten.sin.default
        raise KeyError

    monkeypatch.setattr(joint, "JOINT_PASSES", [broken])
    with pytest.warns(UserWarning, match="as PyTorch traced it"):
        agreeing_step(torch.sin, torch.randn(8, 16, requires_grad=True))


def test_a_second_derivative_is_refused():
    x = torch.randn(8, 16, requires_grad=True)
    [gradient] = torch.autograd.grad(compiled(torch.sin)(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


COMPARED = {
    "amax": lambda x: F.gelu(x).amax(1),
    "cdist": lambda x: torch.cdist(checkpoint(F.gelu, x, use_reentrant=False), x[:2].detach() / 8, torch.inf),
    "a checkpoint": lambda x: checkpoint(lambda x: F.layer_norm(F.gelu(x), [64]), x, use_reentrant=False).amin(1),
}


@pytest.mark.parametrize("name", COMPARED)
def test_a_backward_in_pytorch_finds_the_extreme_that_a_kernel_found(device, monkeypatch, name):
    tuned = backend.Segment

    def segment(model, budget, module, device):
        return in_pytorch(module) if model.endswith(".backward") else tuned(model, budget, module, device)

    monkeypatch.setattr(backend, "Segment", segment)
    step = agreeing_step(COMPARED[name], torch.randn(32, 64, device=device, requires_grad=True))
    assert "gelu" not in step.forward.library_ops


def test_a_conjugates_imaginary_part_keeps_its_sign(device):
    z = torch.randn(4, 8, dtype=torch.complex64, device=device, requires_grad=True)
    step = agreeing_step(lambda z: z.conj().imag * 2 + 1, z)
    assert any(plan.stages for plan in step.forwards)


@pytest.mark.filterwarnings("error:autotune")
def test_as_strided_with_run_time_sizes_gives_no_warning(device):
    x = torch.randn(16, device=device, requires_grad=True)
    agreeing_step(lambda *given: torch.as_strided_copy(*given), x, (2, 2, 2, 2), (1, 1, 1, 1), 0, dynamic=True)
