"""Each family launches in its own way, so each has to keep an export's promises on batches, layouts and streams."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.harness import Export, layouts_of, problem_of

# The forward, its layers, the input's shape, and knobs. Those that split their work also use a workspace.
FAMILIES = {
    "conv": ("self.f(x)", "nn.ConvTranspose2d(16, 8, 3, stride=2)", "3, 16, 3, 5", {}),
    "conv-epilogue": (
        "F.max_pool2d(self.f(x), 2).softmax(1)",
        "nn.Sequential(nn.Conv2d(12, 8, 3), nn.GroupNorm(2, 8))",
        "3, 12, 6, 7",
        {},
    ),
    "matmul": ("self.f(x).relu()", "nn.Linear(132, 20)", "3, 2, 3, 132", {"VARIANT": "wgmma", "SPLIT": 2}),
    "matmul-unpacked": ("self.f(x).relu()", "nn.Linear(132, 20)", "3, 2, 3, 132", {"VARIANT": "unpacked"}),
    "depthwise_norm": ("self.f(x)", "nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.BatchNorm2d(3))", "3, 3, 5, 7", {}),
    "window": ("self.f(x)", "nn.Conv2d(3, 3, 3, padding=1, groups=3)", "3, 3, 5, 7", {}),
    "window_nhwc": (
        "self.f(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)",
        "nn.Conv2d(4, 4, 3, padding=1, groups=4)",
        "3, 5, 7, 4",
        {},
    ),
    "reduce": ("self.f(x)", "nn.BatchNorm2d(3)", "3, 3, 5, 7", {}),
    "scan": ("self.f(x).cumsum(3)", "nn.PReLU(2)", "3, 2, 2, 1027", {"THREADS": 32, "UNROLL": 2, "SPLIT": 16}),
    "pointwise": ("self.f(x).mT.contiguous()", "nn.PReLU(3)", "3, 3, 5, 7", {}),
}


@pytest.fixture(scope="module", params=FAMILIES)
def built(request, device):
    forward, layer, shape, knobs = FAMILIES[request.param]
    problem = problem_of(forward, f"torch.randn({shape})", f"self.f = {layer}")
    export = Export(problem, device, family=request.param.partition("-")[0], **knobs)
    assert len(export.plan.tuned.steps) == 1
    return export


@pytest.fixture
def export(built):
    return built.reset()


def batch_of(count, x):
    return torch.randn(count, *x.shape[1:], device=x.device)


@pytest.mark.slow
def test_small_batches_and_any_layout(export):
    [x] = export.inputs
    for each in (batch_of(1, x), batch_of(13, x), *layouts_of(x)):
        export.agrees(each)


def test_loaded_and_changed_weights_take_effect(export):
    export.agrees()
    export.model = export.problem.model(seed=5)
    export.ours.load_state_dict(export.model.state_dict())
    export.agrees()
    for weight in (*export.model.parameters(), *export.ours.parameters()):
        weight.data.mul_(-2)
    export.agrees()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_batch_over_65535(export):
    export.agrees(batch_of(65_539, export.inputs[0]), tolerance=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@torch.no_grad()
def test_a_side_stream_and_a_cuda_graph(export):
    [x], graph = export.inputs, torch.cuda.CUDAGraph()
    export.agrees_on_a_side_stream()
    with torch.cuda.graph(graph):
        out = export.run(x)
    for _ in range(3):  # each replay finds the workspace as the last one left it
        x.normal_()
        graph.replay()
        torch.testing.assert_close(out, export.model(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(export.ours.state_dict(), export.model.state_dict(), atol=1e-4, rtol=1e-4)


# Each image has 2^20 elements, and most results have as many.
LARGE = {
    "pointwise": ("x * self.f", "nn.Parameter(torch.randn(1024, 1))", "1, 1024, 1024", {}),
    "reduce": ("x.sum(3)", "None", "1, 1024, 1024", {}),
    "reduce-norm": ("self.f(x)", "nn.GroupNorm(4, 16)", "16, 256, 256", {}),
    "scan": ("x.cumsum(2) / 16", "None", "16, 256, 256", {}),
    "window": ("F.max_pool2d(x, 3, 1, 1)", "None", "16, 256, 256", {}),
    "conv-direct-mma": ("self.f(x)", "nn.Conv2d(1, 1, 1)", "1, 1024, 1024", {"VARIANT": "mma"}),
    "conv-direct-fma": ("self.f(x)", "nn.Conv2d(1, 1, 1)", "1, 1024, 1024", {"VARIANT": "fma"}),
    "conv": ("self.f(x)", "nn.Conv2d(16, 16, 3, padding=1, groups=2)", "16, 256, 256", {}),
    "conv-epilogue": ("self.f(x).softmax(1)", "nn.ConvTranspose2d(16, 16, 3, padding=1)", "16, 256, 256", {}),
    "matmul": ("self.f(x)", "nn.Linear(256, 256)", "16, 256, 256", {}),
    "matmul-half": ("self.f(x)", "nn.Linear(256, 256)", "16, 256, 256", {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
@torch.no_grad()
def test_the_last_of_more_than_2_to_the_31_elements_are_right(name):
    forward, layer, image, knobs = LARGE[name]
    problem, tolerance = problem_of(forward, f"torch.rand(2, {image})", f"self.f = {layer}"), 1e-4
    if name.endswith("half"):
        problem, tolerance = replace(problem, dtype="bfloat16"), 1e-2
    export = Export(problem, "cuda", family=name.partition("-")[0], **knobs)
    [small] = export.inputs
    x = small.new_empty(2051, *small.shape[1:]).uniform_()
    try:
        torch.testing.assert_close(export.run(x)[-4:], export.model(x[-4:]), atol=tolerance, rtol=tolerance)
    finally:
        del x
        torch.cuda.empty_cache()
