import contextlib
import math
from pathlib import Path

import pytest
import torch

from autotune.errors import InputError
from autotune.frontend import fake_call
from autotune.frontend.planner import Planner
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.search.knobs import with_knobs
from tests.helpers.harness import PROBLEMS, Export, outline, plan_of, problem_of, problem_text

CONV = "self.conv = nn.Conv2d(4, 4, 3, padding=1)"


@pytest.mark.parametrize(
    ("forward", "stages", "library"),
    [
        ("y = self.conv(x)\ny -= 1\nreturn F.relu(y, inplace=True)", [("conv", "conv2d", "sub", "relu")], []),
        ("self.conv(x).relu().msort() * 2", [("conv", "conv2d", "relu"), ("pointwise", "mul")], ["msort"]),
        ("y = self.conv(x)\nreturn y, y.exp()", [("conv", "conv2d"), ("pointwise", "exp")], []),
        ("y = self.conv(x)\nreturn y - y.amax(1, True)", [("conv", "conv2d"), ("reduce", "amax", "sub")], []),
        ("(x * x).sum((2, 3)).sqrt()", [("reduce", "mul", "sum", "sqrt")], []),
        ("x.sum((0, 2))", [("reduce", "sum")], []),
        ("x.mean(1), x.mean(2)", [("reduce", "mean"), ("reduce", "mean")], []),
        ("self.conv(x.mT)", [("conv", "conv2d")], ["mT"]),  # its neighbours lie a sector apart
        ("F.conv2d(x, self.conv.weight[:, :2], groups=2)", [("conv", "conv2d")], ["slice"]),
        ("x.double().exp()", [], ["to", "exp"]),
        ("with torch.no_grad():\n    return x.flatten(1) + 1", [("pointwise", "flatten", "add")], []),
    ],
)
def test_what_is_fused_and_what_is_left(forward, stages, library):
    assert outline(problem_of(forward, "torch.rand(2, 4, 8, 8)", CONV)) == (stages, library)


def test_library_calls_and_kernels_work_together_at_any_batch(device):
    layers = f"{CONV}; self.head = nn.Sequential(nn.Linear(64, 5), nn.ReLU())"
    forward = "y = F.max_pool2d(self.conv(x).relu(), 2)\nreturn self.head(y.view(x.size(0), -1).msort()).max(1)[0]"
    problem = problem_of(forward, "torch.rand(1, 4, 8, 8)", layers)
    export = Export(problem, device, family="conv matmul reduce", library="msort", VARIANT="fma")
    export.agrees()
    export.agrees(export.inputs[0].repeat(3, 1, 1, 1))


@pytest.mark.parametrize("layer", ["LSTM(3, 4, 2, bidirectional=True, proj_size=2)", "GRU(3, 700, batch_first=True)"])
def test_a_recurrent_layer_is_one_call(layer):
    export = Export(problem_of("self.f(x)[0] * 2", "torch.randn(5, 6, 3)", f"self.f = nn.{layer}"), "cpu")
    assert export.plan.library_ops == [layer.partition("(")[0].lower()]
    export.agrees()


def test_a_branch_on_the_batch_becomes_a_refusal():
    export = Export(problem_of("x + 1 if len(x.shape) == 2 and x.shape[0] > 4 else x * x", "torch.rand(8, 3)"), "cpu")
    with pytest.raises(ValueError, match="batch > 4"):
        export.ours(export.inputs[0][:2])


def test_a_model_that_takes_no_run_time_size_is_planned_for_its_own():
    export = Export(problem_of("x * torch._C._infer_size(x.size(), x.size()[:1] + (1,))[0]", "torch.rand(8, 3)"), "cpu")
    export.agrees()
    with contextlib.suppress(ValueError):  # a refusal, unless this torch can trace it
        export.agrees(export.inputs[0][:2])


def test_a_variant_of_one_family_leaves_the_others_alone():
    plan = plan_of(problem_of("F.max_pool2d(self.conv(x), 3, 2)", "torch.rand(2, 4, 8, 8)", CONV))
    spaces = {name: space_of(stage, Target()) for name, stage in plan.stages.items()}
    convolution, pool = with_knobs(spaces, {"VARIANT": ["fma"]}).values()
    assert [config["VARIANT"] for config in convolution.defaults()] == ["fma"]
    assert pool.defaults() == spaces["window_1"].defaults()
    with pytest.raises(InputError, match="No configuration"):
        with_knobs(spaces, {"VARIANT": ["fam"]})


def test_shrinking_keeps_the_features_and_fits_the_full_problem_too():
    plan = Planner().plan(Problem.read(PROBLEMS / "87.py"), for_host=True)
    assert set(plan.shrunk) == {"batch_size", "height", "width"}
    assert math.prod(plan.shrunk.values()) * 64 < 1 << 19
    assert sorted(plan.tuned.graph.sizes.values()) == [128, 256, 256]


def test_shrinking_takes_features_last_and_leaves_settings_alone():
    text = "batch, features, rows = 64, 4096, 40\n" + problem_text(
        "self.f(x)", "torch.rand(batch, rows, features)", "self.f = nn.Linear(features, features)"
    )
    small = Planner().shrink(Problem(Path("p.py"), text, {"rows": 50})).settings
    assert (small["batch"], small["rows"]) == (2, 50) and 128 < small["features"] <= 512


def test_the_evaluators_injected_globals_are_there():
    text = "from kernelbench.distributed_collectives import default_device\n"
    text += problem_text("x.mean(0)", "torch.randn(4, popcorn_pri.jitter_int(48, align=8), device=default_device())")
    plan = plan_of(Problem(Path("p.py"), text))
    assert plan.shapes_vary and plan.tuned.graph.sizes == {"batch": 4, "x_dim1": 48}


def test_a_model_that_cannot_be_traced_is_told_where():
    with pytest.raises(InputError, match=r"problem.py:11: .*while tracing"):
        plan_of(problem_of("x if x.sum() > 0 else -x", "torch.rand(3)"))


def test_a_graph_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(fake_call, "MAX_OPERATIONS", 100)
    with pytest.raises(InputError, match="limit of 100 "):
        plan_of(problem_of("for _ in range(10**9):\n    x = x + 1\nreturn x", "torch.rand(3)"))


def test_sizes_that_have_to_agree_shrink_together():
    text = "batch, shape = 4096, (4096,)\n" + problem_text("x * x[:, 0]", "torch.rand(batch, *shape)")
    small = Planner().shrink(Problem(Path("p.py"), text)).settings
    assert small["shape"] == (small["batch"],) and small["batch"] <= 512


NORMS = f"{CONV}; self.a, self.b = nn.BatchNorm2d(4), nn.BatchNorm2d(4)"


@pytest.mark.parametrize(
    ("forward", "stages", "library"),
    [
        (
            "before = self.a.running_mean * 2\nreturn self.a(x) + before",
            [("pointwise", "mul"), ("pointwise", "add")],
            ["add", "batch_norm"],
        ),
        ("self.a(self.conv(x)), self.a(self.conv(x))", [("conv", "conv2d")] * 2, ["add", "batch_norm"] * 2),
        ("self.a(x) * self.a.num_batches_tracked", [("reduce", "batch_norm", "mul")], ["add"]),
        ("(x.mT * 2).as_strided((2, 3), (1, 4))", [], ["mul"]),
        ("row = x[0]\nx.transpose_(2, 3)\nreturn row + 1", [("pointwise", "add")], ["select", "transpose"]),
        ("x[:, :0].sum(1)", [], ["sum"]),
    ],
)
def test_what_a_kernel_would_get_wrong_stays_in_pytorch(forward, stages, library):
    assert outline(problem_of(forward, "torch.rand(2, 4, 4, 4)", NORMS)) == (stages, library)


def test_hidden_writes_and_aliases_reach_the_export():
    forward = """self.mean = self.mean.lgamma()
        y = x.sort()[0]
        F.dropout(y, 0.5, False).lgamma_()
        total = torch.tensor(0.0, device=x.device)
        total.view(1).copy_(x[0, :1])
        return y, total""".replace("    ", "")
    Export(problem_of(forward, "torch.rand(3, 4)", "self.register_buffer('mean', torch.rand(4))"), "cpu").agrees()


@pytest.mark.parametrize(
    "forward",
    [
        "x.T.reshape(-1)[:2].add_(1)\nreturn x.exp()",
        "flat = x.T.flatten()\nx.mul_(2)\nreturn flat.exp()",
        "y = x * 2\ny.reshape(-1).relu_()\nreturn y.exp()",
        "y = x * 2\nflat = y.T.contiguous()\ny += 1\nreturn flat.exp()",
        "(x * 2).as_strided((2, 3), (1, 4)).exp()",
    ],
)
def test_a_result_that_depends_on_the_inputs_strides_is_right_for_each(forward):
    export = Export(problem_of(f"{forward}, other + 1", "torch.randn(3, 4), torch.randn(3)", "", "x, other"), "cpu")
    x, other = export.inputs
    for layout in (x, x.T.contiguous().T):
        torch.testing.assert_close(export.run(layout.clone(), other), export.model(layout.clone(), other))


def test_a_write_to_a_reshaped_tensor_that_nothing_else_reads_is_fused():
    stages, library = outline(problem_of("(x * 2).T.reshape(-1).relu_()", "torch.randn(3, 4)"))
    assert (len(stages), library) == (1, [])


def test_a_write_through_a_view_of_a_transposed_result_is_fused():
    problem = problem_of("y = x.mT * 2\ny.mT.view(-1)[:1].zero_()\nreturn y", "torch.rand(2, 4, 4, 4)")
    Export(problem, "cpu", family="pointwise").agrees()


def test_lists_of_indices_keep_their_values_at_any_batch():
    export = Export(
        problem_of("y = x.data.msort()\ny[:, [0, 2]] = x[[0], [1, 3]]\nreturn y * 2", "torch.rand(3, 4)"), "cpu"
    )
    export.agrees()
    export.agrees(export.inputs[0][:1])


def test_an_assignment_to_data_is_refused():
    with pytest.raises(InputError, match="use copy_"):
        plan_of(problem_of("self.conv.bias.data = x[0]\nreturn x", "torch.rand(3, 4)", CONV))


@pytest.mark.parametrize("forward", ["x[-2:].sum(0)", "x * (2 if x.shape[0] == 1 else 3)"])
def test_a_batch_of_one_that_the_trace_does_not_hold_for_is_refused(forward):
    assert "batch != 1" in map(str, plan_of(problem_of(forward, "torch.rand(3, 4)")).tuned.graph.conditions)


def test_a_slice_may_reach_the_end_of_its_source():
    inputs = "torch.rand(2, 3 + int(torch.randint(0, 6, (), device='cpu')))"
    problem = problem_of("x[:, None] + self.f.weight[:, : x.shape[1]].contiguous()", inputs, "self.f = nn.Linear(8, 3)")
    assert list(map(str, plan_of(problem).tuned.graph.conditions)) == ["x_dim1 <= 8"]


def test_stages_that_share_a_kernel_take_the_same_sizes():
    forward = "(x.new_ones(4) + self.conv.bias).msort(), (self.conv.bias.new_ones(4) + self.conv.bias).msort()"
    stages = plan_of(problem_of(forward, "torch.rand(3, 4)", CONV)).tuned.stages
    assert len({stage.key for stage in stages}) == len({stage.symbols for stage in stages})


@pytest.mark.parametrize(
    ("channels", "templates"),
    [(4, ["conv/direct", "conv", "conv/flat"]), (32, ["conv/flat", "conv", "conv/direct", "conv/thin"])],
)
def test_all_convolution_kernels_share_one_space(device, channels, templates):
    layers = f"self.conv, self.norm = nn.Conv2d({channels}, 8, 3), nn.BatchNorm2d(8)"
    problem = problem_of("self.norm(self.conv(x)) * 2", f"torch.randn(2, {channels}, 7, 9)", layers)
    [stage] = plan_of(problem).stages.values()
    assert list(dict.fromkeys(variant.template for variant in space_of(stage, Target()).variants)) == templates
    narrowed = with_knobs({"stage": space_of(stage, Target())}, {"WAVES": [1]})["stage"]
    assert {variant.template for variant in narrowed.variants} == {"conv/direct"}
    export = Export(problem, device, family="conv", VARIANT="fma" if channels == 32 else "plain")
    for training in (True, False):
        export.model.train(training), export.ours.train(training)
        export.agrees()


def test_a_gpu_with_no_kernel_for_a_product_leaves_it_to_pytorch():
    plan = plan_of(problem_of("self.f(x).relu()", "torch.rand(4, 8)", "self.f = nn.Linear(8, 8)"))
    assert plan.on(Target(capability=80)) is plan
    older = plan.on(Target(64 << 10, 75))
    assert (older.library_ops, [stage.op_names for stage in older.tuned.stages]) == (["linear"], [["relu"]])


def product_spaces():
    plan = plan_of(problem_of("self.f(x).relu()", "torch.rand(4, 8)", "self.f = nn.Linear(8, 8)"))
    return {name: space_of(stage, Target()) for name, stage in plan.stages.items()}


def test_variants_that_are_switched_off_leave_no_points_to_try():
    [space] = with_knobs(product_spaces(), {"VARIANT": ["fma"]}).values()
    assert [variant.knobs[0].default for variant in space.variants if variant.points > 1] == ["fma"]


@pytest.mark.parametrize("knobs", [{"SPLIT": [0]}, {"TILE_N": [64, -1]}, {"STAGES": [2.5]}])
def test_a_built_in_knob_takes_only_counts(knobs):
    with pytest.raises(InputError, match="takes values like"):
        with_knobs(product_spaces(), knobs)


def test_a_slice_of_everything_is_no_library_call():
    layers, inputs = "self.conv = nn.Conv1d(4, 4, 3)", "torch.rand(2, 4, 9), torch.rand(2, 4)"
    plan = plan_of(problem_of("self.conv(x) + t[:, :, None]", inputs, layers, "x, t"))
    assert ([stage.template for stage in plan.tuned.stages], plan.library_ops) == (["conv"], [])


IDLE_DROPOUTS = {
    "p = 0": "nn.Dropout(0.0)",
    "of channels": "nn.Dropout2d(0.0)",
    "alpha, off": "lambda x: F.alpha_dropout(x, 0.5, False)",
    "in place": "nn.Dropout(0.0, inplace=True)",
}
BETWEEN_ANY_TWO = """\
d = self.dropout
x = d(F.max_pool2d(d(d(self.norm(d(self.conv(d(x))))).relu()), 2))
x = d(d(self.other_norm(d(self.depthwise(x)))).relu())
x = d(torch.cat([d(self.conv(x)), d(self.conv(x))], 1))
x = d(F.layer_norm(d(d(self.linear(x)).tanh()) + x, [16]))
return d(d(d(x @ x.mT).softmax(-1)) @ x)"""


@pytest.mark.slow
@pytest.mark.parametrize("dropout", IDLE_DROPOUTS)
def test_a_dropout_that_drops_nothing_parts_no_stage(dropout):
    def stages_with(dropout):
        layers = (
            "self.conv, self.depthwise = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, groups=8)"
            "; self.linear = nn.Linear(16, 16)"
            f"; self.norm, self.other_norm, self.dropout = nn.BatchNorm2d(8), nn.BatchNorm2d(8), {dropout}"
        )
        stages, library = outline(problem_of(BETWEEN_ANY_TWO, "torch.rand(2, 8, 8, 32)", layers))
        return [[name for name in stage if "dropout" not in name] for stage in stages], library

    assert stages_with(IDLE_DROPOUTS[dropout]) == stages_with("nn.Identity()")
