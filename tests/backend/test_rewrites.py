"""The rewrites before a training step's cut are compared with autograd. PyTorch runs the halves in these tests."""

import copy
import inspect
import textwrap
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from autotune import backend
from autotune.backend import backward, rewrites, tuning
from autotune.frontend.live import group_norm, joint, joint_attention, resizing
from autotune.frontend.live.segments import in_pytorch
from autotune.ir import cross_entropy, group_norm_gradients, logits, saving
from autotune.measure.gate.step import Step
from tests.helpers.training import agreeing_step

DIFFERS = "without the rewrites, which differ from autograd"
RAN = Counter()


@pytest.fixture(autouse=True)
def halves_run(monkeypatch):
    """The names of the halves that have run outside the check."""
    names = []

    def segment(name, budget, module, device):
        return lambda arguments: names.append(name) or in_pytorch(module)(arguments)

    monkeypatch.setattr(backend, "Segment", segment)
    monkeypatch.setattr(tuning, "keep_verdict", lambda *given: None)
    monkeypatch.setattr(logits, "LEAST_BYTES", 0)
    monkeypatch.setattr(backward, "FEW_BYTES", 0)
    torch.manual_seed(0)
    RAN.clear()
    return names


def mutate(monkeypatch, function, old, new):
    source, made = textwrap.dedent(inspect.getsource(function)).removeprefix("@staticmethod\n"), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)


def leaves(device, *shapes, dtype=torch.bfloat16):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def head(device, between=torch.positive, *, shows_logits=False):
    def model(x, weight, labels):
        scores = F.linear(between(x), weight / 4)
        return F.cross_entropy(scores.float(), labels, label_smoothing=0.1), *[scores] * shows_logits

    labels = torch.randint(512, (64,), device=device)
    return model, *leaves(device, (64, 16), (512, 16)), labels.masked_fill(labels < 50, -100)


def head_with_logits(device):
    return head(device, shows_logits=True)


def head_behind_dropouts(device):
    def attend(x):
        return F.dropout(F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5))[0, 0]

    return head(device, lambda x: attend(x) + checkpoint(attend, x, use_reentrant=False), shows_logits=True)


def many_rows(device):
    scores = torch.full((64, 2), -1.1, dtype=torch.bfloat16, device=device, requires_grad=True)
    return F.nll_loss, scores, torch.zeros(64, dtype=torch.int64, device=device)


def attention(device):
    return lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, *leaves(device, *[(2, 24, 16)] * 3)


def norms(device, layout=torch.contiguous_format):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2, mode="bilinear"))
    return model.to(device), torch.randn(2, 8, 3, 3, device=device).contiguous(memory_format=layout).requires_grad_()


def norms_with_channels_last(device):
    model, x = norms(device, torch.channels_last)
    return model[1], x


def attention_behind_zeros(device):
    """As behind LoRA's B, or a residual's scale."""
    attend, *operands = attention(device)
    return lambda scale, *given: attend(*given) * scale, nn.Parameter(operands[0][0, 0].detach() * 0), *operands


COUNTED = cross_entropy._loss_backward, "gradient / total", "gradient / len(labels)"
MUTANTS = {
    "ignored rows count, beside logits": (head_with_logits, *COUNTED),
    "ignored rows count, behind dropouts": (head_behind_dropouts, *COUNTED),
    "a chunk is left out": (head, logits._Logits._gradient, "self._wide, parts)", "self._wide, parts[1:])"),
    "label smoothing is dropped": (
        head,
        logits._Logits.rewrite,
        "old.replace_all_uses_with(new)",
        "old.replace_all_uses_with(new)\n        for user in self._graph.nodes:"
        "\n            user.args = tuple(0.0 if it == 0.1 / 512 else it for it in user.args)",
    ),
    "a missing tangent takes the other along": (head_with_logits, backward._without, "with(other)", "with(tangent)"),
    "a sum is kept in bfloat16": (
        many_rows,
        cross_entropy._loss,
        "return tuple(",
        "picked = scores.gather(1, labels[:, None]).bfloat16().flatten().unbind()\n"
        "    results = -sum(picked) / len(picked), results[1]\n    return tuple(",
    ),
    "attention lacks its row sums": (attention, joint_attention._WrittenOut.rewrite, "row_sums))", "0))"),
    "attention lacks its row sums, behind zeros": (
        attention_behind_zeros,
        joint_attention._WrittenOut.rewrite,
        "row_sums))",
        "0))",
    ),
    "an unbiased variance": (norms, group_norm_gradients.group_norm_in_parts, "correction=0", "correction=1"),
    "corners are aligned": (norms, resizing._by_size, "*flags, *(", "True, *("),
    "a buffer is not written": (
        norms,
        saving.forget_unread_statistics,
        "    for node in graph.find_nodes(",
        "    write = graph.find_nodes(op='call_function', target=aten.copy_.default)[0]\n"
        "    write.update_arg(1, write.args[0])\n    for node in graph.find_nodes(",
    ),
    "a norm's backward ignores its weight of ones": (
        norms_with_channels_last,
        group_norm._GroupNorm.backward,
        " if weight is None else weight",
        "",
    ),
    "a norm's gradients change places": (
        norms_with_channels_last,
        group_norm._GroupNorm.backward,
        "None, *of_affine,",
        "None, *of_affine[::-1],",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("subject", dict.fromkeys(subject for subject, *_ in MUTANTS.values()))
def test_the_rewrites_as_they_are_pass(device, halves_run, subject):
    agreeing_step(*subject(device), tolerance=3e-2)
    assert len(set(halves_run)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("bug", MUTANTS)
def test_a_step_with_a_wrong_rewrite_runs_without(device, monkeypatch, halves_run, bug):
    subject, *change = MUTANTS[bug]
    mutate(monkeypatch, *change)
    with pytest.warns(UserWarning, match=f"{DIFFERS}.* times the accuracy bound|{DIFFERS}.* differs from eager"):
        agreeing_step(*subject(device), tolerance=1e-2)
    assert not halves_run


def test_a_view_of_a_result_whose_real_strides_are_not_the_traced_ones(device, halves_run):
    def model(x, weight, across):
        return across.mT * F.softplus(F.linear(x, weight))

    agreeing_step(model, *leaves(device, (2, 9, 16), (16, 16), (2, 16, 9), dtype=torch.float32))
    assert len(halves_run) == 2


def test_two_equal_draws_stay_two(device, halves_run):
    agreeing_step(lambda x: (x + torch.randn_like(x)).tanh() - (x + torch.randn_like(x)).sin(), *leaves(device, (4, 8)))
    assert len(halves_run) == 2


def test_a_rounding_that_flips_a_relu_is_no_bug(device, monkeypatch, halves_run):
    monkeypatch.setitem(joint.DECOMPOSITIONS, torch.ops.aten.addcmul.default, lambda x, a, b: (x + a * b + 1) - 1)
    x, a = leaves(device, (64,), (64,), dtype=torch.float32)
    x.data[0], a.data[0] = 1e-8, 0
    torch.compile(lambda x, a: torch.addcmul(x, a, a).relu(), backend="autotune")(x, a).sum().backward()
    assert x.grad[0] == 0 and len(halves_run) == 2


def test_the_check_leaves_no_trace(device, halves_run):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(device)
    twin, x, found = copy.deepcopy(model), torch.randn(16, 8, device=device), []
    for own, call in ((model, torch.compile(model, backend="autotune")), (twin, twin)):
        hooked = []
        own[0].weight.register_hook(hooked.append)
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            loss = checkpoint(call, x, use_reentrant=False).float().square().mean()
        assert not hooked and own[0].weight.grad is None
        loss.backward()
        found.append([own.state_dict(), hooked, own[1].bias.grad, torch.rand(4), torch.rand(4, device=device)])
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-2)
    assert halves_run


@torch.library.custom_op("autotune_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    RAN["counted"] += 1
    return x.flip(0)


@torch.library.custom_op("autotune_tests::noted", mutates_args=["notes"])
def noted(x: torch.Tensor, notes: torch.Tensor) -> None:
    RAN["noted"] += 1
    notes.copy_(x)


counted.register_fake(torch.empty_like)
counted.register_autograd(lambda context, gradient: counted(gradient))


def with_custom_operators(x):
    noted(x.detach(), notes := torch.empty_like(x))
    return checkpoint(counted, x, use_reentrant=False) + notes


@pytest.mark.slow
def test_custom_operators_run_once_and_what_is_around_them_is_compared(device, monkeypatch):
    def step():
        torch.compiler.reset()
        model, *inputs = head(device, with_custom_operators)
        torch.compile(model, backend="autotune")(*inputs)[0].backward()

    step()
    assert RAN["noted"] == 1 and RAN["counted"] in (2, 3)  # both passes, and the checkpoint's
    mutate(monkeypatch, *MUTANTS["a chunk is left out"][1:])  # which only shows behind the operator's backward
    with pytest.warns(UserWarning, match=f"{DIFFERS}. With them, the gradient of x "):
        step()


@pytest.mark.slow
def test_a_collective_runs_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        world = torch.distributed.group.WORLD

        def model(x):
            torch.distributed.all_reduce(total := x.detach().sum(0))
            return (x * total).log_softmax(1)

        before = world._get_sequence_number_for_group()
        torch.compile(model, backend="autotune")(*leaves("cpu", (4, 8))).sum().backward()
        assert world._get_sequence_number_for_group() == before + 1
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_later_process_finds_the_verdict(monkeypatch, tmp_path, recwarn, is_wrong):
    monkeypatch.undo()
    monkeypatch.setattr(backend, "Segment", lambda name, budget, module, device: in_pytorch(module))
    if is_wrong:
        mutate(monkeypatch, *COUNTED)
    (study := tmp_path / "study.db").touch()
    for _ in range(2):
        torch.compiler.reset()
        model, *inputs = head("cpu")
        torch.compile(model, backend="autotune", options={"study": study})(*inputs)
        monkeypatch.setattr(rewrites.Rewrites, "_check", lambda *given: pytest.fail("It is checked again."))
    assert [DIFFERS in str(each.message) for each in recwarn if "autotune" in str(each.message)] == [
        True
    ] * 2 * is_wrong


@pytest.mark.slow
def test_without_memory_it_saves_in_files_and_then_runs_in_pytorch(device, monkeypatch, halves_run):
    def run(step, *given, fits=lambda step: step.saves_in_files, run=Step.run, **keywords):
        if not fits(step):
            raise torch.OutOfMemoryError
        return run(step, *given, **keywords)

    monkeypatch.setattr(Step, "run", run)
    with monkeypatch.context() as wrong, pytest.warns(UserWarning, match=f"{DIFFERS}.* times the accuracy bound"):
        mutate(wrong, *COUNTED)
        agreeing_step(*head_behind_dropouts(device), tolerance=1e-2)
    agreeing_step(*head(device), tolerance=3e-2)
    monkeypatch.setattr(Step, "run", lambda step, *given, **more: run(replace(step, saves_in_files=False)))
    with pytest.warns(
        UserWarning, match="runs in PyTorch, as its rewrites could not be .* because of OutOfMemoryError"
    ):
        agreeing_step(*head(device), tolerance=3e-2)
    assert len(halves_run) == 2


@torch.library.custom_op("autotune_tests::positive_rows", mutates_args=())
def positive_rows(x: torch.Tensor) -> torch.Tensor:
    return x[x[:, 0] > 0]


positive_rows.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.shape[1]))


def test_a_custom_operator_whose_size_depends_on_data_gets_no_rewrites(monkeypatch, halves_run):
    monkeypatch.setattr(joint, "JOINT_PASSES", [lambda graph: pytest.fail("A pass has run.")])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agreeing_step(lambda x: x.sin() * positive_rows(x.detach()).sum(), *leaves("cpu", (8, 4)), tolerance=3e-2)
    assert len(set(halves_run)) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(torch.func.grad(lambda row: row.tanh().sum()))(x),
        lambda x: torch.cond(x.sum() > 0, torch.sin, lambda x: F.gelu(x), (x.exp(),)).tanh(),
    ],
    ids=["torch.func.grad", "cond"],
)
def test_a_step_that_the_check_cannot_run_is_tuned_as_it_was_traced(device, halves_run, function):
    agreeing_step(function, *leaves(device, (4, 8), dtype=torch.float32))
    assert len(set(halves_run)) == 2


def test_views_of_one_tensor_may_cross_a_graph_break_and_be_written_to(device, halves_run):
    def model(x):
        first, second = (y := x * 2)[:6], y[2:]
        torch._dynamo.graph_break()
        return (first.mul_(3) * second).tanh()

    agreeing_step(model, *leaves(device, (8, 16), dtype=torch.float32))
    assert len(halves_run) == 4


def test_a_tensor_subclass_gets_no_rewrites(monkeypatch, halves_run):
    monkeypatch.setattr(joint, "JOINT_PASSES", [lambda graph: pytest.fail("A pass has run.")])
    x = TwoTensor(torch.randn(4, 8), torch.randn(4, 8)).requires_grad_()
    torch.compile(torch.sin, backend="autotune")(x).sum().backward()
    torch.testing.assert_close(x.grad.b, x.b.cos())
    assert len(halves_run) == 2


def test_a_sparse_gradient_is_compared_and_stays_sparse(device, halves_run):
    table, ids = nn.Embedding(9, 4, sparse=True).to(device), torch.tensor([1, 5, 1], device=device)
    calls = torch.compile(table, backend="autotune"), table
    ours, theirs = (torch.autograd.grad(call(ids).square().sum(), table.weight) for call in calls)
    torch.testing.assert_close(ours, theirs)
    assert len(halves_run) == 2
