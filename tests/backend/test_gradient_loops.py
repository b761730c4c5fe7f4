"""The memory-bound operations of a training step: what is fused, and that outputs and gradients are eager's."""

import pytest
import torch
from torch import nn
from torch._decomp import decompositions
from torch.nn import functional as F

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.layers import Layers
from tests.helpers.training import agreeing_step, compiled_step, eager_step, planned_step

slow = pytest.mark.slow


class WrittenOutNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def drawn(device, *shape, dtype=torch.float32, last=False):
    x = torch.randn(shape, device=device).to(dtype)
    return (x.contiguous(memory_format=torch.channels_last) if last else x).requires_grad_()


def families(plan):
    """Those of the stages, and then the operations that stay in PyTorch."""
    return " ".join([*(stage.template for stage in plan.tuned.stages), *plan.library_ops])


def with_knobs(family, **knobs):
    return lambda stage: stage.template == family and next(space_of(stage, Target()).variants[0].nearest(knobs))


def as_accurate_as_eager(model, *inputs, choose=None):
    wide, eager = eager_step(model, *inputs, dtype=torch.float32), eager_step(model, *inputs)
    step = compiled_step(model, *inputs, choose=choose)
    for ours, theirs, exact in zip(*(each.outputs + each.gradients for each in (step, eager, wide)), strict=True):
        if exact is not None:
            assert ours.dtype == theirs.dtype
            assert (ours - exact).norm() <= max(1.5 * (theirs - exact).norm(), 2**-8 * exact.norm())
    return step


def biased_residual(x, residual, norm, before):
    total = x + before.weight + residual
    return norm(total), total


@pytest.mark.parametrize(
    ("norm", "shape", "knobs"),
    [
        (nn.LayerNorm, (3, 7, 328), {"THREADS": 256}),
        pytest.param(WrittenOutNorm, (48, 48), {"THREADS": 128}, marks=slow),
        pytest.param(nn.RMSNorm, (7, 1001), {"PACKS": 3}, marks=slow),
    ],
)
def test_a_norms_gradients_and_the_bias_before_it_take_one_pass(device, norm, shape, knobs):
    model = Layers(biased_residual, norm(shape[-1]), WrittenOutNorm(shape[-1])).to(device)
    step = agreeing_step(
        model, drawn(device, *shape), drawn(device, *shape), choose=with_knobs("reduce_columns", **knobs)
    )
    assert (families(step.forward), families(step.backward)) == ("reduce", "reduce_columns")


@slow
@pytest.mark.parametrize("norm", [nn.LayerNorm, WrittenOutNorm])
def test_norms_in_bfloat16(device, norm):
    model = Layers(biased_residual, norm(768), WrittenOutNorm(768)).to(device, torch.bfloat16)
    step = as_accurate_as_eager(model, *(drawn(device, 2, 19, 768, dtype=torch.bfloat16) for _ in range(2)))
    assert families(step.backward) == "reduce_columns"


@slow
def test_a_norm_with_float32_weights_and_an_input_without_a_gradient(device):
    norm = Layers(lambda x, norm: norm(x), nn.LayerNorm(40)).to(device)
    with torch.autocast(device, torch.bfloat16):
        step = agreeing_step(norm, drawn(device, 9, 40, dtype=torch.bfloat16).detach(), tolerance=2e-2)
    assert families(step.backward) == "reduce_columns"


@slow
def test_a_norm_over_a_batch_that_varies(device):
    model, x = Layers(lambda x, norm: norm(x), nn.LayerNorm(64)).to(device), drawn(device, 5, 3, 64)
    assert families(agreeing_step(model, x, dynamic=True).backward) == "reduce_columns"


def test_derivatives_of_activations(device):
    def activations(x, y):
        smooth = F.gelu(x) + F.gelu(y, approximate="tanh") + F.silu(x) * y.tanh() + x.sigmoid() + F.mish(y)
        return smooth + x.relu() + F.elu(y) + F.hardswish(x) + F.leaky_relu(y) + F.softplus(x) + F.relu6(4 * y)

    step = agreeing_step(activations, *((3 * drawn(device, 5, 33)).detach().requires_grad_() for _ in range(2)))
    assert families(step.backward) == "pointwise"


def test_a_nan_reaches_the_gradient_of_a_smooth_l1_loss(device):
    target = torch.tensor([0.0, 3, -3, torch.nan], device=device)
    step = agreeing_step(lambda x: F.smooth_l1_loss(x, target, beta=2.0), drawn(device, 4))
    assert step.gradients[0].isnan().tolist() == [False, False, False, True]
    assert not step.backward.library_ops


def test_the_gradient_of_a_logit_has_nan_where_eagers_has(device):
    x = torch.tensor([-1, 0, 0.25, 0.5, 0.75, 1, 2, torch.nan], device=device, requires_grad=True)
    step = agreeing_step(lambda x, y: (x.logit(0.25), y.logit()), x, x.detach().clone().requires_grad_())
    assert step.gradients[0][-1].isnan() or torch.__version__ >= "2.16"  # which takes a NaN for a clamped value
    assert step.gradients[1][-1].isnan()
    assert not step.backward.library_ops


@slow
def test_softmax_slices_and_other_losses(device):
    def forward(x, y):
        half = x.softmax(1)[:, 1:9:2] * x[0, :4]
        return (
            F.mse_loss(half, y)
            + F.smooth_l1_loss(half, -y)
            + F.binary_cross_entropy(half.sigmoid(), y.sigmoid().detach())
        )

    assert not agreeing_step(forward, drawn(device, 6, 10), drawn(device, 6, 4)).backward.library_ops


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((9, 2051), {}),
        pytest.param((9, 2050), {"label_smoothing": 0.2, "reduction": "sum"}, marks=slow),
        pytest.param((3, 7, 4, 5), {"weight": torch.rand(7), "reduction": "none"}, marks=slow),
        pytest.param((9, 7), {"weight": torch.rand(7)}, marks=slow),
    ],
)
def test_cross_entropy(device, shape, settings):
    labels = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    labels[0], labels[1], labels[2] = 5, 0, shape[1] - 1
    settings = {name: each.to(device) if torch.is_tensor(each) else each for name, each in settings.items()}
    step = agreeing_step(
        lambda x: F.cross_entropy(x, labels, ignore_index=5, **settings), drawn(device, *shape), tolerance=1e-5
    )
    assert not step.forward.library_ops + step.backward.library_ops


@slow
def test_cross_entropy_of_an_odd_vocabulary_in_bfloat16(device):
    labels, x = torch.randint(2053, (11,), device=device), drawn(device, 11, 2053, dtype=torch.bfloat16)
    step = as_accurate_as_eager(lambda x: F.cross_entropy(x.float(), labels), x)
    assert space_of(step.backward.tuned.stages[0], Target()).defaults()[0]["VEC"] == 8


def test_cross_entropy_saves_its_scores_before_their_cast():
    labels = torch.zeros(64, dtype=torch.long)
    step = planned_step(lambda x: F.cross_entropy(x.float(), labels), drawn("cpu", 64, 50257, dtype=torch.bfloat16))
    made = [value for stage in step.forward.tuned.stages for value in stage.outputs.values()]
    [backward] = step.backward.tuned.stages
    assert not any(50257 in value.shape for value in made)
    assert [value.dtype for value in backward.inputs.values() if 50257 in value.shape] == ["bfloat16"]


@pytest.mark.parametrize("width", [264, pytest.param(7, marks=slow)])
def test_an_embeddings_gradient_adds_to_that_of_a_tied_weight(device, width):
    model = Layers(lambda ids, table: (table(ids), table.weight.sin()), nn.Embedding(40, width, padding_idx=2))
    ids = (torch.rand(3, 200, device=device) ** 4 * 30).long()
    ids[1, 7] = 39
    step = agreeing_step(model.to(device), ids, choose=with_knobs("embedding_gradient", THREADS=64))
    assert step.backward.tuned.stages[-1].op_names == ["embedding_dense_backward", "add"]


@slow
def test_an_indexed_tables_gradient_is_an_embeddings(device):
    rows = torch.randint(-9, 9, (5, 7), device=device)
    step = agreeing_step(lambda table: table[rows], drawn(device, 9, 3))
    assert families(step.backward) == "pointwise embedding_gradient"


def test_a_large_indexed_tables_gradient_stays_in_pytorch():
    rows = torch.zeros(5000, dtype=torch.long)
    assert planned_step(lambda table: table[rows], drawn("cpu", 5000, 3)).backward.library_ops == ["index_put"]


@slow
def test_an_embeddings_gradient_in_bfloat16(device):
    model, ids = nn.Embedding(300, 16).to(device, torch.bfloat16), torch.randint(100, (2, 90), device=device).int()
    assert families(as_accurate_as_eager(model, ids).backward) == "embedding_gradient"


@slow
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_group_norm_with_silu(device, last, affine):
    model = Layers(lambda x, norm: F.silu(norm(x)), nn.GroupNorm(3, 12, affine=affine)).to(device)
    step = agreeing_step(model, drawn(device, 2, 12, 4, 6, last=last))
    assert not step.forward.library_ops + step.backward.library_ops


@slow
@pytest.mark.parametrize(
    ("dtype", "knobs"), [(torch.bfloat16, {}), (torch.float32, {"KEEP": 0, "TEAM": 32, "SPLIT": 1})]
)
def test_a_group_norms_backward_reads_large_planes_once(device, dtype, knobs):
    model = Layers(lambda x, norm: F.silu(norm(x)), nn.GroupNorm(3, 6)).to(device, dtype)
    x, check = drawn(device, 3, 6, 16, 24, dtype=dtype), agreeing_step if knobs else as_accurate_as_eager
    choose = with_knobs("reduce", **knobs)
    step = check(model, x, choose=lambda stage: stage.parameters["run"] and choose(stage))
    assert [bool(stage.parameters["run"]) for stage in step.backward.tuned.stages] == [True, False]


@slow
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_pools(device, last, training):
    def stem(x, norm):
        pooled = F.max_pool2d(norm(x).relu(), 3, 2, 1)
        return (
            F.avg_pool2d(pooled, 3, 2, int(not last)),  # PyTorch's CUDA backward in channels_last leaves padding out
            F.interpolate(pooled, scale_factor=2),
            F.adaptive_avg_pool2d(pooled, 1).flatten(1),
        )

    model, x = Layers(stem, nn.BatchNorm2d(8)).to(device).train(training), drawn(device, 3, 8, 9, 10, last=last)
    wanted = nn.BatchNorm2d(8).to(device).train(training)
    wanted.load_state_dict(model.layers[0].state_dict())
    wanted(x)
    step = agreeing_step(model, x)
    torch.testing.assert_close(model.layers[0].state_dict(), wanted.state_dict())
    assert not step.forward.library_ops + step.backward.library_ops


@slow
@torch._dynamo.config.patch(fake_tensor_cache_enabled=False)
def test_a_batch_norm_in_eval_is_fused_where_it_returns_statistics_as_on_a_gpu(monkeypatch):
    on_host = decompositions.native_batch_norm_helper

    def on_gpu(x, weight, bias, mean, variance, *options):
        result, _, _, *running = on_host(x, weight, bias, mean, variance, *options)
        return result, mean.clone(), variance.rsqrt(), *running

    monkeypatch.setattr(decompositions, "native_batch_norm_helper", on_gpu)
    norm = nn.BatchNorm2d(8).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    step = agreeing_step(nn.Sequential(norm, nn.ReLU()), drawn("cpu", 3, 8, 9, 10))
    assert not step.forward.library_ops + step.backward.library_ops


def test_a_pools_backward_reads_channels_last_as_it_lies():
    [stage] = planned_step(nn.MaxPool2d(3, 2, 1), drawn("cpu", 2, 8, 6, 6, last=True)).backward.tuned.stages
    assert all(value.is_contiguous for value in (*stage.inputs.values(), *stage.outputs.values()))


@slow
def test_a_maximum_pool_sends_its_gradient_where_pytorchs_does(device):
    x = torch.randint(3, (2, 3, 8, 7), device=device).float()
    x[0, 0], x[1, 1, 2:4, 3] = -torch.inf, torch.nan
    step = agreeing_step(lambda x: F.max_pool2d(x, (2, 3), (3, 2), 1, ceil_mode=True), x.requires_grad_())
    assert (families(step.forward), families(step.backward)) == ("pointwise", "pointwise")
