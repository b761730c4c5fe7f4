import math

import pytest
import torch

from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from tests.helpers.harness import Export, problem_of, stage_of

pytestmark = pytest.mark.slow

NORMS = (
    "self.layer, self.group, self.rms = nn.LayerNorm((5, 12)), nn.GroupNorm(2, 6), nn.RMSNorm(12); "
    "self.batch, self.instance = nn.BatchNorm2d(6), nn.InstanceNorm2d(6, affine=True); "
    "[nn.init.normal_(parameter) for parameter in self.parameters()]"
)
INPUTS = "torch.randn(3, 6, 5, 12), torch.randn(3, 6, 5, 12), torch.randint(0, 6, (3, 5, 12))"


def fused(forward, inputs, device, launches=1, layers="", parameters="x", **knobs):
    export = Export(problem_of(forward, inputs, layers, parameters), device, family="reduce", **knobs)
    assert sum(stage.launches for stage in export.plan.tuned.stages) == launches
    export.agrees()
    return export


@pytest.mark.parametrize(
    "forward",
    [
        "x.softmax(1), F.log_softmax(x, 1), x.logsumexp(1), F.normalize(x), F.cosine_similarity(x, y)",
        "x.max(1), x.argmin(1), x.aminmax(dim=1), x.prod(1) * x.norm(p=3, dim=1), torch.std_mean(x, 1)",
        "(x > 0).sum(-1) + (x > 2).any(-1) + (x > -2).all(-1) + F.pairwise_distance(x, y, p=math.inf)",
        "x.var((0, 2)) + x.amin((0, 2))",
        "x / x.norm(), x.argmax(), x.max()",
        "self.layer(x)",
        "F.silu(self.group(x))",
        "self.instance(x) * F.adaptive_avg_pool2d(x, 1).sigmoid()",
        "self.rms(x) + x @ self.rms.weight[:, None] + F.linear(x, self.layer.weight[:1], self.layer.bias[0, :1])",
        "self.layer.weight[:, 0] @ x + torch.einsum('bchw,bhw->bcw', y, F.one_hot(labels, 6)[..., 2].float())",
        "F.layer_norm(x.permute(0, 2, 3, 1), (6,), self.group.weight).permute(0, 3, 1, 2)",
        "x.view(-1, 3, 40).softmax(-1).softmax(-1).view_as(x) + y",
        "x = x + y\nreturn x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6) * self.rms.weight, x",
        "(x * 0.3).masked_fill(torch.ones(5, 12, device=x.device).triu(1).bool(), -math.inf).softmax(-1)",
        "F.mse_loss(x, y) + F.l1_loss(x, y) + F.huber_loss(x, y, delta=0.5) + F.smooth_l1_loss(x, y, beta=0.3)"
        "+ F.kl_div(x, y.relu(), reduction='batchmean') / 99 + F.kl_div(x, y, reduction='sum', log_target=True) / 999"
        "+ F.binary_cross_entropy(x.sigmoid(), y.sigmoid()) + F.soft_margin_loss(x, y.sign())"
        "+ F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=x.abs()) + F.hinge_embedding_loss(x, y.sign())"
        "+ F.margin_ranking_loss(x, y, y.sign(), 0.2) + F.poisson_nll_loss(x, 3 * y.abs(), full=True)",
        "F.cross_entropy(x.flatten(2)[..., 0], labels[:, 0, 0], reduction='none')",
    ],
)
def test_these_are_one_launch(device, forward):
    export = fused(forward, INPUTS, device, layers=NORMS, parameters="x, y, labels")
    export.agrees(*(tensor[:2] for tensor in export.inputs))


@pytest.mark.parametrize(
    "forward",
    [
        "F.cross_entropy(x, labels, self.group.weight.detach().abs(), ignore_index=2, label_smoothing=0.1)",
        "F.cross_entropy(x, y.softmax(1), label_smoothing=0.2) + F.nll_loss(x, labels, ignore_index=1)",
        "F.kl_div(x.flatten(2).log_softmax(-1), y.flatten(2).softmax(-1), reduction='batchmean')",
        "F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), x.abs())",
        "F.triplet_margin_loss(x, y, x * y, swap=True, reduction='sum')",
        "F.cosine_embedding_loss(x.flatten(1), y.flatten(1), y[:, 0, 0, 0].sign(), 0.01)",
    ],
)
def test_these_losses_leave_nothing_to_pytorch(device, forward):
    Export(problem_of(forward, INPUTS, NORMS, "x, y, labels"), device, family="reduce").agrees()


def test_a_norm_by_hand_makes_as_few_passes_as_the_named_one():
    def passes(forward):
        stage = stage_of(problem_of(forward, "torch.rand(8, 4096)"), "reduce")
        return [[reducer[0] for reducer in each.reducers] for each in stage.parameters["streaming"]]

    by_hand = "x = x - x.mean(1, True)\nreturn x / ((x * x).mean(1, True) + 1e-5).sqrt()"
    assert passes(by_hand) == passes("F.layer_norm(x, (4096,))") == [["Moments"], []]
    by_hand = "x = (x - x.max(1, True).values).exp()\nreturn x / x.sum(1, True)"
    assert passes(by_hand) == passes("x.softmax(1)") == [["Exponentials"], []]


@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ("300, 3", {"TEAM": 1, "KEEP": 1}),
        ("9, 100", {"TEAM": 8, "THREADS": 64, "KEEP": 0}),
        ("5, 1023", {"TEAM": 64, "THREADS": 128, "KEEP": 1}),
        ("3, 2052", {"TEAM": 64, "THREADS": 64, "CLUSTER": 2, "KEEP": 1}),
        ("3, 4099", {"TEAM": 32, "THREADS": 64, "SPLIT": 4, "KEEP": 0}),
        ("2, 70, 12", {"TEAM": 16, "THREADS": 64, "KEEP": 1}),
        ("2, 300, 7", {"TEAM": 2, "THREADS": 128, "CLUSTER": 4, "KEEP": 0}),
        ("2, 300, 8", {"TEAM": 4, "THREADS": 64, "SPLIT": 16, "KEEP": 0}),
    ],
    ids=str,
)
def test_every_way_to_share_a_row(device, shape, knobs):
    forward = "y = x.log_softmax(1)\nreturn y - y.mean(1, True), x.argmax(1)"
    export = fused(forward, f"torch.randn({shape})", device, **knobs)
    for batch in (0, 1):
        export.agrees(export.inputs[0][:batch])


def test_a_row_longer_than_the_registers_were_laid_out_for(device):
    export = fused("x.softmax(0)", "torch.randn(40, 8)", device, KEEP=1)
    export.agrees(torch.randn(1001, 8, device=device))


def test_special_values_come_out_as_in_pytorch(device):
    forward = "x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.max(1), x.argmin(1), x / x.amax(1, True)"
    export = fused(forward, "torch.randn(8, 70)", device)
    [x] = export.inputs
    x[0], x[1, :-1], x[2, 5::9], x[3, 7::9] = -math.inf, -math.inf, math.inf, math.nan
    x[4], x[5], x[6], x[7] = torch.finfo().min, 0.0, x[6] * 1e-41, x[7] * 5e37
    export.agrees()


@pytest.mark.parametrize("knobs", [{"TEAM": 1, "KEEP": 0}, {"TEAM": 32, "SPLIT": 4, "KEEP": 0}], ids=str)
def test_neither_a_large_mean_nor_an_outlier_spoils_a_variance(device, knobs):
    export = fused("x.var(1)", "torch.randn(2, 20000)", device, **knobs)
    [x] = export.inputs
    x[0] += 1e4
    x[1, 0] = 1e5
    torch.testing.assert_close(export.run(x), x.double().var(1).float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("shape", "knobs"), [("9, 6", {}), ("5, 6, 700", {"TEAM": 32, "SPLIT": 4, "KEEP": 0})], ids=str
)
def test_batch_norm_keeps_its_running_statistics(device, shape, knobs):
    export = fused("self.norm(x).relu()", f"torch.randn({shape})", device, 1, "self.norm = nn.BatchNorm1d(6)", **knobs)
    export.agrees(export.inputs[0][:3] + 5)
    assert export.ours.norm.num_batches_tracked == 2
    assert [stage.template for stage in export.plan.other.stages] == ["pointwise"]


def test_a_norm_that_is_called_twice_stays_in_pytorch_and_updates_in_order(device):
    forward = "(self.norm(x) + self.norm(x * 3) + self.norm.running_var).softmax(1)"
    problem = problem_of(forward, "torch.randn(9, 6)", "self.norm = nn.BatchNorm1d(6)")
    Export(problem, device, family="reduce", beside="pointwise", library="add batch_norm").agrees()


def test_every_size_may_vary_down_to_one_and_zero(device):
    problem = problem_of("x.mean(0)", "torch.randn(*torch.randint(3, 9, (3,), device='cpu').tolist())")
    export = Export(problem, device, family="reduce")
    for shape in [(4, 16, 48), (3, 13, 41), (1, 1, 1), (0, 2, 4), (2, 0, 3), (300, 1, 4)]:
        export.agrees(torch.randn(shape, device=device))


@pytest.mark.parametrize("length", [3, 768, 4097, 65535, 393216, 2**31 + 8])
def test_by_default_a_row_that_fits_on_chip_is_read_once(length):
    stage = stage_of(problem_of("x.softmax(1)", f"torch.rand(4096, {length})"), "reduce")
    assert space_of(stage, Target()).defaults()[0]["KEEP"] == (length < 2**31)
    assert space_of(stage, Target(capability=80)).defaults()[0]["CLUSTER"] == 1


@pytest.mark.gpu
def test_a_row_of_over_2_to_the_31_elements():
    export = Export(problem_of("x.argmax(1), x.mean(1)", "torch.rand(1, 2**31 + 8)"), "cuda", family="reduce")
    export.inputs[0][0, -2] = 2
    export.agrees()


def test_two_batch_norms_share_a_stage(device):
    layers = "self.a, self.b = nn.BatchNorm1d(6), nn.BatchNorm1d(6)"
    fused("self.a(x) + self.b(x.exp())", "torch.randn(9, 6)", device, 1, layers)
