"""Users' kernels in the place of a live model's layers. Most tests leave the search out, and run the default knobs."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import autotune
from autotune.errors import InputError
from autotune.frontend.live import plan as live_plan
from autotune.report.files import runs_in
from docs.examples.add_rms_norm import AddRMSNorm
from tests.helpers.bundles import stored_defaults
from tests.helpers.layer_templates import (
    SCALE,
    SOURCE,
    Net,
    Scale,
    Scaled,
    agrees,
    compiled,
    trains_alike,
    written,
)

WITHOUT_BACKWARD = SOURCE[: SOURCE.index("[[backward")] + SOURCE[SOURCE.index("*/") :]


@pytest.fixture(autouse=True)
def without_built_in_kernels(request, monkeypatch):
    """Building those takes most of the time, and the first test has them."""
    if "each_call" not in request.node.name:
        monkeypatch.setattr(live_plan, "families", dict)


@pytest.fixture
def file(tmp_path):
    return written(tmp_path)


def own_stages(plan):
    return [stage for stage in plan.stages.values() if stage.template == "custom"]


@pytest.mark.slow
def test_a_template_replaces_each_call_of_its_layer_and_leaves_the_model_alone(file, plans, launched):
    model = Net()
    before = [(type(part), sorted(vars(part)), len(part._forward_hooks)) for part in model.children()]
    agrees(compiled(model, file, "AddRMSNorm"), model, torch.randn(3, 40))
    assert (launched["custom"], len(own_stages(plans[0]))) == (4, 2)
    assert before == [(type(part), sorted(vars(part)), len(part._forward_hooks)) for part in model.children()]


@pytest.mark.slow
def test_one_program_serves_all_sizes_and_eps_is_guarded(file, plans, launched):
    fast = compiled(model := Net(), file, dynamic=True)
    for rows in (3, 5, 7):
        agrees(fast, model, torch.randn(rows, 40))
    assert (launched["custom"], len(plans)) == (12, 1)
    model.narrow.eps = 2.0
    agrees(fast, model, torch.randn(4, 40))
    assert launched["custom"] == 16


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "tuned_at"), [("", [3, 8]), ('constraints = ["x.numel < 2 ** 31"]\n', [3])])
def test_a_size_past_the_gated_ones_is_tuned_again_unless_the_head_bounds_it(file, plans, limit, tuned_at):
    file.write_text(SOURCE.replace("[[launch]]", f"{limit}[[launch]]"))
    fast = compiled(model := Net(), file, dynamic=True)
    for rows in (3, 7, 8):
        agrees(fast, model, torch.randn(rows, 40))
    assert [min(plan.tuned.graph.sizes.values()) for plan in plans] == tuned_at


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "kernels", "dynamic"), [(SOURCE, 8, True), (WITHOUT_BACKWARD, 4, None)], ids=["its own", "none"]
)
def test_training_gives_autograds_gradients_with_and_without_a_backward(
    file, plans, launched, source, kernels, dynamic
):
    file.write_text(source)
    model = Net()
    model.first.weight.requires_grad_(False)
    fast = compiled(model, file, dynamic=dynamic)
    for rows in (3, 5) if dynamic else (3,):
        launched.clear()
        trains_alike(fast, model, torch.randn(rows, 40))
        assert launched["custom"] == kernels
    assert len(plans) == 2


class Awkward(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.norm, self.how = AddRMSNorm(40), how
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        x = 2 * x
        if self.how == "checkpoint":
            return checkpoint(self.norm, x, x.flip(0), use_reentrant=False)
        y, total = self.norm(x, x.flip(0))
        return y.mul_(2), x.add_(total)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["checkpoint", "later writes"])
def test_training_in_awkward_places(file, plans, launched, how):
    model = Awkward(how)
    trains_alike(compiled(model, file), model, torch.randn(3, 40))
    assert launched["custom"] == 2 + (how == "checkpoint")


@pytest.mark.slow
def test_one_tensor_for_two_arguments_gets_its_gradient_from_pytorch(file, plans, launched):
    model = Twice(AddRMSNorm(40))
    with pytest.warns(UserWarning, match="backward of .*norm.cu is not used where x and residual are one tensor"):
        trains_alike(compiled(model, file), model, torch.randn(3, 40))
    assert launched["custom"] == 1


class Twice(nn.Sequential):
    def forward(self, x):
        return self[0](x, x)


@pytest.mark.slow
def test_a_layers_own_frame_behind_a_graph_break_is_replaced_and_its_hook_runs(file, plans, launched):
    def broken(layer, arguments, results):
        torch._dynamo.graph_break()
        return results[0].flip(0), results[1]

    model = nn.Sequential(Twice(AddRMSNorm(40)))
    model[0][0].register_forward_hook(broken)
    agrees(compiled(model, file), model, torch.randn(3, 40))
    assert launched["custom"] == 1


@pytest.mark.slow
def test_a_forward_saves_for_its_backward_and_pytorch_gives_the_other_gradients(file, plans, launched):
    file.write_text(SCALE)
    fast = compiled(model := Scaled(), file, Scale)
    trains_alike(fast, model, torch.randn(3, 8))
    assert launched["custom"] == 2
    assert [len(stage.outputs) for plan in plans for stage in own_stages(plan)] == [3, 1]
    agrees(fast, model, torch.randn(3, 8))
    assert launched["custom"] == 3


@pytest.mark.slow
def test_constraints_and_attributes_that_only_the_template_reads_are_guarded(file, plans, launched):
    file.write_text(SCALE)
    fast = compiled(model := Scaled(), file, Scale, dynamic=True)
    agrees(fast, model, torch.randn(3, 8))
    agrees(fast, model, torch.randn(5, 8))
    with pytest.warns(UserWarning, match=r"not used where Scale has out\[0\] of 7 x 8, at which no configuration"):
        agrees(fast, model, torch.randn(7, 8))
    assert (launched["custom"], len(plans)) == (2, 2)
    model.scale.width = 4
    with torch.no_grad():
        fast(torch.randn(3, 8))
    assert own_stages(plans[2])[0].parameters["custom"].launches[0]["block"] == "(4)"


@pytest.mark.slow
def test_under_autocast_the_layers_casts_are_the_kernels(file, plans, launched):
    file.write_text(
        '/* autotune\n[[launch]]\nkernel = "linear"\ngrid = "input.shape[0]"\nblock = "out_features"\n'
        'arguments = ["input", "weight", "out", "in_features"]\n*/\n'
        "__global__ void linear(const float* x, const float* w, BFloat16* y, int n) {\n  float sum = 0;\n"
        "  for (int k = 0; k < n; ++k) sum += BFloat16(x[blockIdx.x * n + k]) * BFloat16(w[threadIdx.x * n + k]);\n"
        "  y[blockIdx.x * blockDim.x + threadIdx.x] = sum;\n}"
    )
    model = nn.Sequential(nn.Linear(6, 5, bias=False))
    fast = compiled(model, file, nn.Linear)
    with torch.autocast("cpu", torch.bfloat16):
        trains_alike(fast, model, torch.randn(3, 6), tolerance=2e-2)
    assert launched["custom"] == 1


class Top(nn.Module):
    """The largest of each row's first few, and its index."""

    def __init__(self):
        super().__init__()
        self.window = (0, 4)

    def forward(self, x):
        return x[:, :4].max(-1)


TOP = """/* autotune
[[launch]]
kernel = "top"
grid = "x.shape[0]"
block = 1
arguments = ["x", "x.shape[1]", "window[1]", "out[0]", "out[1]"]
*/
__global__ void top(const float* x, int width, int count, float* best, int64_t* index) {
  int at = 0;
  for (int i = 1; i < count; ++i) at = x[blockIdx.x * width + i] > x[blockIdx.x * width + at] ? i : at;
  best[blockIdx.x] = x[blockIdx.x * width + at], index[blockIdx.x] = at;
}
"""


@pytest.mark.slow
def test_a_result_may_go_unused_and_the_head_may_name_an_item_of_a_tuple(file, plans, launched):
    file.write_text(TOP)
    top, x = Top(), torch.arange(24.0).view(3, 8)
    fast = compiled(lambda x: top(x)[1], file, Top)
    assert (fast(x).tolist(), launched["custom"]) == ([3, 3, 3], 1)
    top.window = (0, 2)
    assert fast(x).tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_layer_of_one_operation_is_replaced_on_both_sides_of_a_graph_break(file, plans, launched):
    def model(x):
        x = relu(x)
        torch._dynamo.graph_break()
        return relu(x)

    file.write_text(
        '/* autotune\n[[launch]]\nkernel = "relu"\ngrid = 1\nblock = "out.numel"\narguments = ["input", "out"]\n*/\n'
        "__global__ void relu(const float* x, float* y) { y[threadIdx.x] = fmaxf(x[threadIdx.x], 0.f); }"
    )
    relu = nn.ReLU()
    agrees(compiled(model, file, nn.ReLU), model, torch.randn(3, 8))
    assert launched["custom"] == 2


@pytest.mark.slow
def test_equal_calls_in_training_give_results_of_their_own(file, plans, launched):
    norm, x, residual = AddRMSNorm(40), torch.randn(3, 40), torch.randn(3, 40)
    first, second = compiled(lambda: [norm(x, residual)[0] for _ in range(2)], file)()
    torch.testing.assert_close([first, second], [norm(x, residual)[0]] * 2)
    assert first.data_ptr() != second.data_ptr() and launched["custom"] == 2


@pytest.mark.slow
def test_a_backward_whose_constraints_are_unmet_leaves_the_gradients_to_autograd(file, plans, launched):
    file.write_text(SOURCE.replace("[backward]\n", '[backward]\nconstraints = ["weight.numel < 8"]\n'))
    model = AddRMSNorm(40)
    with pytest.warns(UserWarning, match="the backward of .*norm.cu is not used where AddRMSNorm has"):
        trains_alike(compiled(model, file), model, torch.randn(3, 40), torch.randn(3, 40))
    assert launched["custom"] == 1


def test_another_compilation_gets_dynamos_own_graph(file, plans):
    def backend(module, examples):
        graphs.append([(node.name, sorted(node.meta)) for node in module.graph.nodes])
        return module

    graphs, model, x = [], Twice(AddRMSNorm(40)), torch.randn(3, 40)
    with pytest.warns(UserWarning, match="norm.cu has replaced nothing"):
        compiled(lambda x: x.sort()[0], file)(x)
    torch.compile(model, backend=backend)(x)
    assert graphs and not re.search("autotune|_returns", repr(graphs))


@pytest.mark.slow
def test_knobs_are_searched_and_an_edited_header_is_never_served_by_the_old_program(file, launched, capfd):
    model, inputs = AddRMSNorm(40), [torch.randn(3, 40), torch.randn(3, 40)]
    options = {
        "templates": {AddRMSNorm: {"path": file, "knobs": {"BLOCK": [32, 48, 64]}}},
        "study": file.with_name("s.db"),
    }
    agrees(torch.compile(model, backend="autotune", options=options), model, *inputs)
    agrees(torch.compile(copy.deepcopy(model), backend="autotune", options=options), model, *inputs)
    [run] = runs_in(file.with_name("s.db"))
    assert {trial.config["BLOCK"]: trial.verdict.passed for trial in run.trials} == {32: True, 48: False, 64: True}
    assert launched["custom"] == 2 and capfd.readouterr().err.count("autotune: tuning") == 1

    header = file.with_name("block_sum.cuh")
    header.write_text(header.read_text().replace("distance = 16", "distance = 8"))
    with pytest.raises(InputError, match=r"norm.cu fails the gate at .* 3 trials. With BLOCK=..: out\[0\] "):
        agrees(torch.compile(model, backend="autotune", options=options), model, *inputs)


@pytest.mark.slow
def test_a_backward_that_leaves_the_weight_out_fails_though_that_is_all_ones(file):
    file.write_text(SOURCE.replace(" * float(weight[i]) - along", " - along"))
    model = AddRMSNorm(40)
    with pytest.raises(InputError, match="The backward of .*norm.cu fails the gate.*redrawn weights"):
        trains_alike(compiled(model, file), model, torch.randn(3, 40), torch.randn(3, 40))


@pytest.mark.slow
def test_a_bundle_holds_its_templates_and_headers(file, launched):
    model, inputs, folder = AddRMSNorm(40), [torch.randn(3, 40), torch.randn(3, 40)], file.parent
    with stored_defaults():
        trains_alike(compiled(model, file), model, *inputs)
    autotune.export(output=folder / "bundle", format="bundle", study=folder / "study.db")
    for name in ("norm.cu", "block_sum.cuh", "study.db"):
        (folder / name).unlink()
    torch.compiler.reset()
    launched.clear()
    trains_alike(torch.compile(model, backend="autotune", options={"bundle": folder / "bundle"}), model, *inputs)
    assert launched["custom"] == 2
