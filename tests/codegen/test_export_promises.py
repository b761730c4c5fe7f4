"""An export stands alone, and is right or raises a clear error."""

import math
import re

import pytest
import torch

from autotune.frontend.problem.source import Problem
from tests.helpers.harness import PROBLEMS, Export, layouts_of, problem_of

SIZES = {"batch_size": 4, "height": 9, "width": 11, "out_channels": 16}


@pytest.fixture(scope="module", params=[("87", "mma"), ("73", "mma"), ("73", "fma")], ids="-".join)
def built(request, device):
    name, variant = request.param
    return Export(Problem.read(PROBLEMS / f"{name}.py", SIZES), device, VARIANT=variant)


@pytest.fixture
def export(built):
    return built.reset()


def test_it_has_the_originals_keys_and_seeded_weights(export):
    assert list(export.ours.state_dict()) == list(export.model.state_dict())
    torch.testing.assert_close(export.ours.state_dict(), export.model.state_dict(), atol=0, rtol=0)


def test_it_needs_only_torch_and_suits_the_static_checker(export):
    code = re.sub(r"(#|//).*", "", export.text)
    assert not re.search(r"\b(try|except|pass|threading|__file__|__future__)\b|import autotune|from autotune", code)
    assert "__global__" in code and "load_inline" in code and "torch.ops" not in code


@pytest.mark.parametrize("batch", [0, 1, 13])
def test_any_batch(export, device, batch):
    export.agrees(torch.rand(batch, 8, 9, 11, device=device), tolerance=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["mma", "fma"])
def test_a_batch_over_65535(device, variant):
    layers = "self.conv = nn.Conv2d(1, 2, 1)"
    knobs = {"VARIANT": variant, "THREADS": 128 if variant == "mma" else 64}
    Export(problem_of("self.conv(x)", "torch.randn(2, 1, 1, 2)", layers), device, **knobs).agrees(
        torch.randn(65_539, 1, 1, 2, device=device)
    )


def test_strided_and_misaligned_inputs(export):
    for layout in layouts_of(export.inputs[0]):
        export.agrees(layout)
    export.ours.to(memory_format=torch.channels_last)
    export.agrees()


def test_train_then_eval_then_train(export):
    for training in (True, True, False, True):
        export.model.train(training)
        export.ours.train(training)
        export.agrees()


def test_loaded_and_changed_weights_take_effect(export):
    export.agrees()
    export.model = export.problem.model(seed=5)
    export.ours.load_state_dict(export.model.state_dict())
    export.agrees()
    for model in (export.model, export.ours):
        model.conv.weight.data.mul_(-2)
    export.agrees()


def test_nan_spreads_as_in_pytorch(export):
    export.inputs[0][1, 2, 4, 4] = math.nan
    with torch.no_grad():
        assert torch.equal(
            export.ours(*export.inputs).isnan().cpu(), export.model.cpu()(export.inputs[0].cpu()).isnan()
        )


def test_what_it_was_not_made_for_is_refused(export, device):
    [x] = export.inputs
    for wrong, message in [
        (x.double(), "x to be torch.float32 .* not torch.float64"),
        (x[:, :, 1:], r"shape \(any, 8, 9, 11\), not .* \(4, 8, 8, 11\)"),
        (x[0], r"not .* \(8, 9, 11\)"),
        (x.to("meta" if device == "cpu" else "cpu"), f"where it found .* on {device}"),
        (3.0, "to be a tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            export.ours(wrong)
    with pytest.raises(ValueError, match="needs torch.float32 of shape .* found torch.float16"):
        export.ours.half()(x)


def test_other_constructor_arguments_and_changed_attributes_are_refused(export):
    arguments = export.problem.init_inputs()
    with pytest.raises(ValueError, match=f"= {arguments[-1]}, not 9"):
        export.model_class(*arguments[:-1], 9)
    export.ours.scaling_factor = export.ours.subtract_value_1 = 9
    with pytest.raises(ValueError, match="not 9"):
        export.ours(*export.inputs)


def test_backward_raises_even_inside_a_larger_model(export):
    [x] = export.inputs
    loss = export.ours(x.requires_grad_()).relu_().sum() + x.sum()
    with pytest.raises(RuntimeError, match="no backward"):
        loss.backward()


def test_two_exports_share_a_process(export, device):
    other = Export(Problem.read(PROBLEMS / "23.py"), device)
    for each in (export, other, export, other):
        each.agrees()


@pytest.mark.gpu
@torch.no_grad()
def test_a_side_stream_and_a_cuda_graph():
    export = Export(Problem.read(PROBLEMS / "73.py", SIZES), "cuda")
    [x], graph = export.inputs, torch.cuda.CUDAGraph()
    export.agrees_on_a_side_stream()
    with torch.cuda.graph(graph):
        out = export.ours(x)
    graph.replay()
    export.model(x)
    x.uniform_()
    graph.replay()
    torch.testing.assert_close(out, export.model(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(export.ours.state_dict(), export.model.state_dict(), atol=1e-4, rtol=1e-4)
