"""Views, joins and padding inside a stage."""

import pytest
import torch

from tests.helpers.harness import Export, problem_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "forward",
    [
        "gate, up = x.chunk(2, -1)\nreturn F.silu(gate) * up + F.glu(y)",
        "x * y.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * y.sin()",
        "torch.stack([x[..., ::2] * 2, y[..., 1::2]], -1).flatten(-2) + x.flip(1, 3) + y.roll((1, -4), (1, 3))",
        "F.pad(x, (4, 4, -1, 6), value=2.0) + F.pad(x, (5, 3, 2, 3), 'reflect') + F.pad(y, (4, 4, 2, 3), 'replicate')"
        "+ F.pad(y, (1, 7, 5, 0), 'circular')",
        "x.split([1, 5], 1)[1] * x.unbind(1)[3][:, None] + x[:, 1:, None, -1] + y.diagonal(1, 2, 3)[:, :5, :, None]",
        "x.mT.movedim(1, -1).reshape(-1, 30) * 2",
        "x.transpose(1, 2).contiguous()",
        "x.repeat(1, 1, 2, 2)[:, :1] + F.interpolate(y, scale_factor=2.0) + F.pixel_shuffle(x[:, :4], 2)"
        "+ y.repeat_interleave(4, 2).view(-1, 6, 10, 32)",
        "x.tril(1) + y.triu(-2) + torch.eye(5, 16, device=x.device) + torch.arange(1, 3, 0.125, device=x.device)"
        "+ torch.outer(x[0, 0, :, 0], y[0, 0, 0]).nan_to_num() + torch.einsum('w,h->hw', x[0, 0, 0], y[0, 0, :, 0])",
        "torch.cat([x, y[1:]]) * 2",
        "(F.pixel_unshuffle(x[:, :, :4], 2).tile(2) * 20).round().clamp(-128, 127).to(torch.int8)",
        "z = x + y\nreturn z.exp(), z > 0, (z * 9).long() * 2 + torch.arange(16, device=x.device), z.mT",
        "F.channel_shuffle(x, 3).diff(dim=2).unfold(3, 5, 2).flatten(1)[:, :90]"
        "+ F.unfold(y, (2, 3), (2, 1), (1, 2), (1, 3)).flatten(1)[:, 400:490]",
        "z = torch.empty_like(x)\nz[..., ::2] = x[..., 1::2] * 2\nz[..., 1::2] = y[..., :1].cos()\nreturn z",
        "z = x.sigmoid()\nz[:, -1, 1:4] *= y[:, 0, :3]\nz[..., 3:14:3] = 2.5\nz[:, :2].zero_()\nz += y\nreturn z * 2",
        "q = (x * 40).int()\nreturn (q & 15 | (q >> 4) << 5) ^ q >> (y * 30).int() ^ q << (y * 30).int()",
    ],
)
def test_these_are_one_launch(device, forward):
    problem = problem_of(forward, "torch.randn(3, 6, 5, 16), torch.randn(3, 6, 5, 16)", "", "x, y")
    export = Export(problem, device, family="pointwise")
    assert len(export.plan.tuned.stages) == 1
    export.agrees()
    export.agrees(*(tensor.repeat(2, 1, 1, 1)[1:] for tensor in export.inputs))


@pytest.mark.parametrize(
    ("forward", "family"),
    [
        ("F.layer_norm(self.table(ids) + self.table.weight[:5], (12,))", "reduce"),
        ("x * self.table.weight[ids - 9] + x.index_select(1, ids[0] * 0 + 4)", "pointwise"),
        ("x.log_softmax(-1).gather(2, ids[..., None])", "reduce"),
        ("F.pad(x.gather(2, ids[:, :4, None].expand(-1, -1, 3)), (0, 0, 1, 1))", "pointwise"),
    ],
)
def test_rows_are_looked_up_inside_a_stage(device, forward, family):
    inputs = "torch.randn(3, 5, 12), torch.randint(0, 9, (3, 5))"
    Export(problem_of(forward, inputs, "self.table = nn.Embedding(9, 12)", "x, ids"), device, family=family).agrees()


@pytest.mark.parametrize(
    ("forward", "library"),
    [
        ("z = x * 2\nseen = z[:, :3]\nz[:, 1:] = 7\nreturn seen + 1, z", ""),
        ("z = x * 2\nseen = z[:, :3]\nz[:, 1:] = 7\nreturn seen", ""),
        ("z = x * 2\nz.view(-1)[::3] = 7\nreturn z + 1", ""),
        ("z = x * 2\npart = z[:, :2].mul_(3)\npart.add_(1)\nreturn z + 1", ""),
        ("z = x * 2\npart = z[:, :2].mul_(3)\nz[:, 1] = 5\nreturn part + 1, z", ""),
        ("z = x * 2\nold = z + 1\nz[0] = 5\nw = z.exp()\nw[:, 1] = z[:, 2]\nz[:, 2] = w[:, 3]\nreturn old, z, w", ""),
        ("z = x * 2\nz[:, :2] = 1\nz[z > 1] = 0\nreturn z + 1", "index_put" * (torch.__version__ < "2.16")),
        ("z = x * 2\nz[:, 2:9] = 1\nz[:, 7:] = 2\nz[1:] = x[:-1]\nreturn z + 1", ""),
    ],
)
def test_every_view_sees_a_write_to_a_slice(device, forward, library):
    export = Export(problem_of(forward, "torch.randn(3, 5)"), device, family="pointwise", library=library)
    export.agrees()
    export.agrees(export.inputs[0].repeat(2, 1))


def test_a_gather_joins_the_softmax_before_it(device):
    inputs = "torch.randn(3, 5, 12), torch.randint(0, 9, (3, 5, 1))"
    export = Export(problem_of("x.log_softmax(-1).gather(2, ids)", inputs, "", "x, ids"), device, family="reduce")
    assert len(export.plan.tuned.steps) == 1
    export.agrees()


@pytest.mark.parametrize(
    ("shape", "knobs"),
    [("3, 72, 20", {}), ("2, 17, 67", {"ACROSS": 2, "THREADS": 64}), ("2, 36, 9", {"VEC": 2, "UNROLL": 4})],
)
def test_a_transposition_goes_by_tiles(device, shape, knobs):
    problem = problem_of("(x.mT + 1).contiguous()", f"torch.randn({shape})")
    export = Export(problem, device, family="pointwise", VARIANT="tiles", **knobs)
    assert "ACROSS" in export.text
    export.agrees()
    export.agrees(export.inputs[0].repeat(3, 1, 1)[1:])


def test_integers_are_divided_and_clamped_as_in_pytorch(device):
    forward = "x // y, x % y, x.div(-7, rounding_mode='floor'), (x - y).abs().clamp(2, 2**40), torch.max(x, y)"
    inputs = "torch.randint(-50, 50, (3, 99)) + 2**41 * torch.arange(3)[:, None], 2 * torch.randint(-4, 4, (3, 99)) + 1"
    export = Export(problem_of(f"return torch.stack([{forward}])", inputs, "", "x, y"), device, family="pointwise")
    assert torch.equal(export.run(), export.model(*export.inputs))


def test_packs_give_way_where_a_run_time_size_breaks_them(device):
    inputs = "torch.randn(3, 2, 8 + int(torch.randint(0, 9, (), device='cpu')))"
    export = Export(problem_of("x[:, 1] * x[:, 0, :1]", inputs), device, family="pointwise", THREADS=64, UNROLL=1)
    for length in (400, 401):
        export.agrees(torch.randn(3, 2, length, device=device))


def test_a_stage_does_not_move_past_a_write_to_what_it_reads(device):
    forward = "before = x * 2\nreturn before + x.lgamma_().square_() + x.sum(1, True)"
    export = Export(
        problem_of(forward, "torch.randn(3, 5)"), device, family="pointwise reduce", library="lgamma square"
    )
    export.agrees()


def test_a_result_that_pytorch_needs_early_ends_its_stage(device):
    forward = "y = x + 1\nz = y.t().sort()[0].t()\nreturn (y * z).softmax(1), y[0]"
    Export(problem_of(forward, "torch.randn(3, 5)"), device, family="pointwise reduce", library="sort").agrees()


def test_integers_keep_their_width(device):
    forward = "x.int() * torch.full_like(x, 10**9), (x + 2**40).masked_fill(x > 0, 1.0), (x.byte() == -1).long()"
    problem = problem_of(f"return torch.stack([{forward}])", "torch.arange(-4, 5)")
    export = Export(problem, device, family="pointwise", library="eq")  # -1 is no byte
    assert torch.equal(export.run(), export.model(*export.inputs))


def test_a_constant_is_broadcast_in_full(device):
    forward = "torch.broadcast_tensors(x, torch.tensor(0.5, device=x.device))[1].clone().msort()"
    Export(problem_of(forward, "torch.rand(3, 4)"), device, family="pointwise", library="msort").agrees()


def test_a_run_time_size_is_chunked_in_two(device):
    forward = "first, second = x.chunk(2, -1)\nreturn torch.cat([second.exp(), first], -1) + first.sum(-1, True)"
    problem = problem_of(forward, "torch.randn(3, int(torch.randint(20, 40, (), device='cpu')))")
    export = Export(problem, device, family="reduce pointwise")
    for width in (2, 21, 24, 44, 1001):
        export.agrees(torch.randn(3, width, device=device))
