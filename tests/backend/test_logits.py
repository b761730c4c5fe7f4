"""The last linear layer with its cross-entropy, in chunks of the vocabulary."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

from autotune import backend
from autotune.ir import logits
from tests.helpers.training import agreeing_step, compiled_step, eager_step, planned_step

CLASSES, WIDTH = 579, 16


def flat(scores, labels, **options):
    return F.cross_entropy(scores.float().flatten(0, 1), labels.flatten(), **options)


def gathered(scores, labels):
    return scores.gather(2, labels.clamp(min=0).unsqueeze(2)).squeeze(2)


LOSSES = {
    "mean": flat,
    "shifted": lambda scores, labels: flat(scores[:, :-1].contiguous(), labels[:, 1:], label_smoothing=0.1),
    "counted": lambda scores, labels: flat(30 * (scores / 30).tanh(), labels, reduction="sum") / labels.ge(0).sum(),
    "by-row": lambda scores, labels: F.cross_entropy(scores.transpose(1, 2), labels, reduction="none"),
    "weighted": lambda scores, labels: flat(scores, labels, weight=torch.arange(1.0, CLASSES + 1)),
    "gathered": lambda scores, labels: gathered(scores.log_softmax(-1), labels),
    "z-loss": lambda scores, labels: scores.logsumexp(-1).square() - gathered(scores, labels),
    "predicted": lambda scores, labels: flat(scores, labels) * scores.argmax(-1),
    "masked": lambda scores, labels: flat(scores.masked_fill(torch.arange(CLASSES) > 99, -torch.inf), labels % 99),
}


@pytest.fixture(autouse=True)
def small_logits_count(monkeypatch):
    monkeypatch.setattr(logits, "LEAST_BYTES", 0)


def operands(dtype=torch.float32, device="cpu"):
    x, weight, bias = (torch.randn(shape) for shape in ((3, 20, WIDTH), (CLASSES, WIDTH), (CLASSES,)))
    labels = torch.randint(CLASSES, (3, 20))
    labels[0, :6] = torch.tensor([-100, 0, 127, 128, CLASSES - 1, -100])
    return *(each.to(device, dtype).requires_grad_() for each in (x, weight / 2, bias)), labels.to(device)


def in_pytorch(model, *inputs, **options):
    """The step with PyTorch for each half, and the most elements that any of their tensors has."""
    sizes = []

    def segment(name, budget, module, device):
        fakes = (node.meta.get("val") for node in module.graph.nodes if "expand" not in node.name)
        sizes.extend(getattr(each.numel(), "node", each.numel()) for each in fakes if torch.is_tensor(each))
        return lambda arguments: module(*arguments)

    with mock.patch.object(backend, "Segment", segment):
        return agreeing_step(model, *inputs, **options), max(getattr(size, "hint", size) for size in sizes)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "dynamic"), [*((name, False) for name in LOSSES), ("shifted", None)])
def test_no_tensor_holds_all_logits_and_the_gradients_are_eagers(loss, dynamic):
    x, *others, labels = operands()
    if dynamic is None:
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(labels, 1)

    def model(x, weight, bias, labels):
        return LOSSES[loss](F.linear(x, weight, bias), labels)

    _, largest = in_pytorch(model, x, *others, labels, tolerance=1e-5, dynamic=dynamic)
    assert largest == CLASSES * WIDTH


@pytest.mark.parametrize("beside", [lambda scores: scores, lambda scores: scores.softmax(-1)[..., 0]])
def test_logits_that_something_needs_whole_stay_whole(beside):
    def model(x, weight, bias, labels):
        return flat(scores := F.linear(x, weight, bias), labels), beside(scores)

    assert in_pytorch(model, *operands(), tolerance=1e-5)[1] == 60 * CLASSES


@pytest.mark.parametrize("label", [-1, CLASSES])
def test_a_label_out_of_range_is_refused(label):
    x, weight, _, labels = operands()
    with mock.patch.object(backend, "Segment", lambda name, budget, module, device: lambda given: module(*given)):
        fast = torch.compile(lambda x, weight, labels: flat(F.linear(x, weight), labels), backend="autotune")
        fast(x, weight, labels)  # in a first call autograd would refuse it, before the chunks do
        with pytest.raises(RuntimeError, match="out of bounds"):
            fast(x, weight, labels.fill_(label))


def test_each_chunk_is_used_up_before_the_next_is_made():
    x, weight = (torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta") for rows in (8192, 128256))
    given = x[None].requires_grad_(), weight.requires_grad_(), torch.zeros(1, 8192, dtype=torch.int64)
    step = planned_step(lambda x, weight, labels: flat(F.linear(x, weight), labels), *given)
    for plan in (step.forward, step.backward):
        made, read = [], []
        for stage in plan.tuned.stages:
            chunks = [each for each in stage.outputs.values() if 8192 in each.shape and max(each.shape) > 30_000]
            read += [each for each in stage.inputs.values() if each in made[:-1]]
            made += chunks
        assert [each.dtype for each in made] == ["bfloat16"] * 4 and not read and not plan.library_ops


@pytest.mark.slow
def test_half_precision_is_as_accurate_as_eager_with_a_tied_weight_and_a_scaled_loss(device):
    _, weight, _, labels = operands(torch.bfloat16, device)

    def model(weight, labels):
        return flat(F.linear(F.embedding(labels.roll(1).abs(), weight), weight), labels) * 1000

    ours, theirs = compiled_step(model, weight, labels), eager_step(model, weight, labels)
    exact = eager_step(model, weight, labels, dtype=torch.float32)
    for got, eager, wanted in zip(*(each.outputs + each.gradients for each in (ours, theirs, exact)), strict=True):
        assert (got - wanted).norm() <= 1.3 * (eager - wanted).norm() + 1e-6 * wanted.norm()
