"""Users' kernels in the place of a live model's layers. Most tests leave the search out, and run the default knobs."""

import copy
import re
import shutil
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

import autotune
from autotune.backend.segment import Segment
from autotune.errors import InputError
from autotune.frontend.live import plan as live_plan
from autotune.report.files import runs_in
from docs.examples.add_rms_norm import AddRMSNorm
from tests.helpers.bundles import stored_defaults
from tests.helpers.harness import ROOT

EXAMPLES = ROOT / "docs" / "examples"
SOURCE = (EXAMPLES / "add_rms_norm.cu").read_text().replace("BLOCK 256", "BLOCK 32")
WITHOUT_BACKWARD = SOURCE[: SOURCE.index("[[backward")] + SOURCE[SOURCE.index("*/") :]


@torch.library.custom_op("template_tests::log", mutates_args=())
def log(x: torch.Tensor) -> None:
    """It has no result, so only its effect would be lost."""


log.register_fake(lambda x: None)


class Net(nn.Module):
    """The layer at two widths, with two values of eps, and one of them called twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.narrow = AddRMSNorm(40), AddRMSNorm(40), AddRMSNorm(20, eps=0.5)
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        y, total = self.first(x, x.flip(0))
        y, total = self.second(residual=total, x=y)
        y, _ = self.second(y, total)
        return self.narrow(y[:, :20], total[:, 20:])


@pytest.fixture(autouse=True)
def without_built_in_kernels(request, monkeypatch):
    """Building those takes most of the time, and the first test has them."""
    if "each_call" not in request.node.name:
        monkeypatch.setattr(live_plan, "families", dict)


@pytest.fixture
def file(tmp_path):
    shutil.copy(EXAMPLES / "block_sum.cuh", tmp_path)
    (tmp_path / "norm.cu").write_text(SOURCE)
    return tmp_path / "norm.cu"


def compiled(model, file, layer=AddRMSNorm, dynamic=None, **options):
    options = {"templates": {layer: file}, "study": file.with_name("study.db"), **options}
    return torch.compile(model, backend="autotune", dynamic=dynamic, options=options)


@torch.no_grad()
def agrees(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def trains_alike(fast, model, *inputs, tolerance=1e-4):
    found = []
    for call in (model, fast):
        given = [each.clone().requires_grad_() for each in inputs]
        loss = sum((each.float() * torch.arange(each.shape[-1]).cos()).sum() for each in call(*given))
        wanted = [*given, *(each for each in model.parameters() if each.requires_grad)]
        found.append([loss, *torch.autograd.grad(loss, wanted)])
    for ours, theirs in zip(found[1], found[0], strict=True):
        torch.testing.assert_close(ours, theirs, atol=tolerance * float(theirs.detach().abs().max()), rtol=tolerance)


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


def test_a_layer_inside_an_operator_that_pytorch_runs_warns(file, plans):
    norm, x = AddRMSNorm(40), torch.randn(3, 40)
    with pytest.warns(UserWarning, match="AddRMSNorm is called inside cond"), torch.no_grad():
        compiled(lambda x, flag: torch.cond(flag, lambda: norm(x, -x)[0], lambda: -x), file)(x, torch.tensor(True))


@pytest.mark.slow
def test_a_layers_own_frame_behind_a_graph_break_is_replaced_and_its_hook_runs(file, plans, launched):
    def broken(layer, arguments, results):
        torch._dynamo.graph_break()
        return results[0].flip(0), results[1]

    model = nn.Sequential(Twice(AddRMSNorm(40)))
    model[0][0].register_forward_hook(broken)
    agrees(compiled(model, file), model, torch.randn(3, 40))
    assert launched["custom"] == 1


Pair = namedtuple("Pair", "scaled peak")


class Scale(nn.Module):
    """Its arguments are nested, a closure reads them, and forward never reads `width`."""

    def __init__(self):
        super().__init__()
        self.parts, self.width = nn.ModuleList([nn.Linear(8, 8)]), 8

    def forward(self, pair, *, factor):
        def scaled():
            return torch.exp(pair[0] * factor) * self.parts[0].bias

        return Pair(scaled(), pair[1].argmax(-1))


SCALE = """/* autotune
constraints = ["pair[0].shape[0] < 6"]

[saved]
grown = "torch.exp(pair[0] * factor)"

[[launch]]
kernel = "scale"
grid = "pair[0].shape[0]"
block = "width"
arguments = ["pair[0]", "pair[1]", "parts[0].bias", "factor", "out[0]", "out[1]", "grown"]

[[backward.launch]]
kernel = "slope"
grid = "grown.shape[0]"
block = "width"
arguments = ["out[0].grad", "grown", "parts[0].bias", "factor", "pair[0].grad"]
*/
__global__ void scale(float* x, float* y, float* bias, float factor, float* out, int64_t* peak, float* grown) {
  const int row = blockIdx.x * blockDim.x, i = row + threadIdx.x;
  out[i] = expf(x[i] * factor) * bias[threadIdx.x];
  if (grown) grown[i] = expf(x[i] * factor);
  int best = 0;
  for (int at = 0; at < blockDim.x; ++at) best = y[row + at] > y[row + best] ? at : best;
  peak[blockIdx.x] = best;
}
__global__ void slope(float* tangent, float* grown, float* bias, float factor, float* gradient) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  gradient[i] = tangent[i] * grown[i] * bias[threadIdx.x] * factor;
}
"""


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = Scale()
        self.scale.parts[0].weight.requires_grad_(False)

    def forward(self, x):
        return tuple(self.scale((x, x.flip(1)), factor=0.5))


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


@pytest.mark.parametrize("change", [lambda x, y: x.t_(), lambda x, y: y.detach_()], ids=["t_", "detach_"])
def test_a_layer_whose_tensors_later_change_in_place_warns(file, plans, change):
    def model(x):
        y, _ = norm(wide := x.sort()[0], x)
        return y.sort()[0], change(wide, y)

    norm = AddRMSNorm(40)
    with pytest.warns(UserWarning, match="AddRMSNorm has an argument or a result that the model later reshapes"):
        compiled(model, file)(torch.randn(3, 40))


def test_a_path_that_reads_a_layers_weights_and_never_calls_it_warns(file, plans):
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with pytest.warns(UserWarning, match="weights of model.norm1 are read without a call of Layer"), torch.no_grad():
        compiled(model, file, nn.LayerNorm)(torch.randn(2, 3, 8))


def test_unmet_constraints_warn_while_dynamo_compiles_and_so_in_every_process(file, monkeypatch):
    monkeypatch.setattr(Segment, "_first_call", lambda self, arguments: self._in_pytorch(arguments))
    file.write_text(SCALE)
    with pytest.warns(UserWarning, match="no configuration meets the constraints"), torch.no_grad():
        compiled(Scaled(), file, Scale)(torch.randn(7, 8))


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


def test_a_template_for_a_layer_that_the_model_lacks_is_an_error(file):
    with pytest.raises(
        BackendCompilerFailed, match="norm.cu is for AddRmsNorm, but the model's layers are: AddRMSNorm, Net"
    ):
        compiled(Net(), file, "AddRmsNorm")(torch.randn(3, 40))


def test_a_template_that_no_graph_meets_warns(file):
    with pytest.warns(UserWarning, match="norm.cu has replaced nothing"):
        compiled(lambda x: x.sort()[0], file)(torch.randn(3))


@pytest.mark.parametrize(
    ("body", "obstacle"),
    [
        (lambda x: x.add_(1).sort()[0], "writes to an argument"),
        (lambda x: torch.rand_like(x), "draws random numbers"),
        (lambda x: [torch.ops.template_tests.log(x), x.sort()[0]][1], "calls template_tests.log"),
        (lambda x: x.t(), "returns a view"),
        (lambda x: x.sort()[0], "has None for residual"),
        (lambda x: [x.sort(), torch._dynamo.graph_break(), x.sort()[0]][2], "is not whole in one graph"),
    ],
)
@pytest.mark.slow
def test_a_layer_that_no_template_can_replace_warns(file, plans, body, obstacle):
    class Odd(nn.Module):
        def forward(self, x, residual=None if "None" in obstacle else 1):
            return body(x.sort()[0] if "whole" in obstacle else x)

    with pytest.warns(UserWarning, match=f"norm.cu is not used where Odd {obstacle}"):
        compiled(nn.Sequential(Odd()), file, Odd)(torch.randn(3, 2))


@pytest.mark.parametrize(
    "templates", [{Net(): "a.cu"}, {Net: 3}, {Net: {"file": "a.cu"}}, {Net: {"path": "a.cu", "knobs": {"A": 1}}}]
)
def test_a_bad_option_is_told_its_form(templates):
    with pytest.raises(BackendCompilerFailed, match="maps a layer's class or its name to a file"):
        torch.compile(lambda x: -x, backend="autotune", options={"templates": templates})(torch.ones(1))


@pytest.mark.slow
def test_a_mistake_in_the_head_names_its_line_and_what_the_layer_has(file):
    file.write_text(SOURCE.replace('"eps"]', '"epsilon"]'))
    with pytest.raises(InputError, match="norm.cu:6: epsilon is not known here. Known are: .*eps"), torch.no_grad():
        compiled(Net(), file)(torch.randn(3, 40))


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
