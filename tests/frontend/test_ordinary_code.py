"""Models as people write them."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import autotune
from autotune.codegen.program import Program
from autotune.codegen.submission import forward_source, submission_text
from autotune.errors import InputError
from autotune.frontend.planner import Planner
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from tests.helpers.exports import Both, assert_agree, assert_loud
from tests.helpers.harness import Export, outline, plan_of, problem_of, problem_text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:ModelNew falls back")]
ROWS, LINEAR = "torch.randn(4, 8)", "self.f = nn.Linear(8, 8)"


@pytest.fixture(autouse=True)
def without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("seen", "op"), [("cpu", "exp"), ("cuda", "tanh")])
def test_forward_sees_the_device_that_it_is_planned_for(seen, op):
    forward = """made = torch.tensor([1.0] * 8, device=x.device)[[0, 1] * 4] + ~torch.ones(8, device=x.device).bool()
assert {x.device, self.f.weight.device, made.device, self.f(x)[1:].device} == {x.device} and not x.is_meta
return (x * made).tanh() if x.is_cuda else (x * made).exp()"""
    plan = plan_of(problem_of(forward, ROWS, LINEAR), seen)
    assert plan.tuned.stages[-1].op_names[-1] == op
    assert f"x.device.type == {seen!r}" in forward_source(Program(plan, [], seen))


def test_a_plan_for_a_gpu_is_that_for_the_cpu_and_leaves_the_gpu_alone():
    layers = "self.a, self.b, self.c = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(8, 2, 16)"
    problem = problem_of("self.c(self.b(self.a(x))).contiguous()", "torch.randn(3, 8, 8)", layers)
    was_initialised = torch.cuda.is_initialized()
    for_cpu, for_gpu = (forward_source(Program(plan_of(problem, seen), [], "")) for seen in ("cpu", "cuda"))
    assert for_gpu.replace("'cuda'", "'cpu'") == for_cpu and torch.cuda.is_initialized() == was_initialised


def test_a_write_to_what_was_moved_to_the_gpu_leaves_its_source_alone():
    forward = "made = torch.ones(8)\ny = made.to(x.device)\ny[1:] += x[0, 1:]\nreturn y, made"
    plan = plan_of(problem_of(forward, ROWS), "cuda")
    assert [value.name for value in plan.tuned.graph.outputs][1] == "ones"
    assert not any(op.mutates for op in plan.tuned.graph.ops)


def test_autocast_can_be_switched_off(device):
    forward = (
        "with torch.autocast(x.device.type, enabled=False):\n    return (x.float()[..., None] * self.f.bias).cos()"
    )
    Export(problem_of(forward, ROWS, LINEAR), device, family="pointwise").agrees()


def test_an_autocast_block_has_pytorchs_types(device):
    forward = """with torch.autocast(x.device.type, torch.bfloat16):
    y = self.f(x).relu()
    return y, y + x, self.norm(y), y.softmax(1), torch.tensordot(x, x, ([1], [1])), F.cosine_similarity(y, y + 1)"""
    export = Export(problem_of(forward, ROWS, f"{LINEAR}; self.norm = nn.BatchNorm1d(8)"), device)
    assert [stage.dtype for stage in export.plan.tuned.stages if "linear" in stage.op_names] == ["bfloat16"]
    of_tensordot = "float32" if device == "cuda" else "bfloat16"  # CUDA's autocast promotes it
    assert [stage.dtype for stage in export.plan.tuned.stages if stage.template == "matmul"][0] == of_tensordot
    export.agrees(tolerance=2e-2)


@pytest.mark.parametrize(("seen", "dtypes"), [("cuda", ["float16", "float32"]), ("cpu", ["float32", "float32"])])
def test_autocast_for_a_gpu_acts_only_there(seen, dtypes):
    forward = "with torch.autocast('cuda'):\n    y = self.f(x)\n    return y, y[:, 1:].softmax(1)"
    plan = plan_of(problem_of(forward, ROWS, LINEAR), seen)
    assert [value.dtype for value in plan.tuned.graph.outputs] == dtypes
    assert f"x.device.type == {seen!r}" in forward_source(Program(plan, [], seen))


def test_the_model_may_be_a_class_from_a_library(device):
    text = f"import torch\nModel = torch.nn.LayerNorm\nget_init_inputs = lambda: [8]\nget_inputs = lambda: [{ROWS}]\n"
    both = Both(Problem(Path("p.py"), text), device)
    assert_agree(*both.models(), inputs=both.inputs)
    with pytest.raises(ValueError, match="args"):
        both.export.model_class(9)


def test_get_init_inputs_may_be_left_out(device):
    text = problem_text("self.f(x).relu()", ROWS, LINEAR).partition("def get_init_inputs")[0]
    both = Both(Problem(Path("p.py"), text), device)
    assert_agree(*both.models(), inputs=both.inputs)


NESTED = (
    "extra['seen'].add_(1)\nreturn (pair[0] * pair[1]).tanh() + extra['shift'] * extra['gain']",
    f"[{ROWS}, {ROWS}], {{'shift': torch.randn(8), 'gain': 2, 'seen': torch.zeros(())}}",
    "",
    "pair, extra",
)


def test_inputs_may_be_lists_and_dicts_of_tensors(device):
    both = Both(problem_of(*NESTED), device)
    model, submission, module = both.models()
    pair, extra = both.inputs
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_agree(model, submission, module, compiled, inputs=[[each[:3] for each in pair], extra])
    assert extra["seen"] == 4
    for other in ([[*pair, pair[0]], extra], [pair, extra | {"gain": 3}], [pair, dict(reversed(extra.items()))]):
        assert_loud("pair" if len(other[0]) > 2 else "extra", *both.models(), *other)


def test_such_inputs_are_searched_gated_and_exported(tmp_path):
    """On the host, as on a GPU so small a model may lose to PyTorch."""
    problem, options = tmp_path / "p.py", autotune.Options(device="cpu")
    problem.write_text(problem_text(*NESTED))
    assert autotune.search(problem, trials=1, study=tmp_path / "p.db", options=options)["best"]
    for kind in ("submission", "module"):
        autotune.export(
            problem, tmp_path / f"{kind}.py", study=tmp_path / "p.db", options=options, format=kind, verify=True
        )


def test_a_tuple_stays_one_for_the_backward(device):
    problem = problem_of("x[0].reshape(x[0].shape[:1] + sizes).exp()", f"({ROWS},), (2, 4)", "", "x, sizes")
    both = Both(problem, device)
    [x], sizes = both.inputs
    with torch.enable_grad():
        both.models()[2]((x.requires_grad_(),), sizes).sum().backward()
    torch.testing.assert_close(x.grad, x.exp())


def test_other_objects_with_tensors_are_refused():
    with pytest.raises(InputError, match="input 0 is an object with tensors"):
        plan_of(problem_of("x.values", f"torch.max({ROWS}, 1)"))


def test_a_constructor_may_look_at_values_and_keep_closures(device):
    layers = f"{LINEAR}; self.k = torch.linspace(0, 1, 3)[1].item(); self.g = lambda x: self.f(x) * self.k"
    Export(problem_of("self.g(x)", ROWS, layers), device).agrees()


ONE_ROW = ("self.norm(x).relu()", "torch.randn(1, 8)", "self.norm = nn.BatchNorm1d(8)")


def test_a_model_that_cannot_train_at_its_batch_of_one_is_planned_for_inference(device):
    export = Export(replace(problem_of(*ONE_ROW), mode="eval"), device)
    export.agrees()
    export.model.train(), export.ours.train()
    assert_agree(export.model, export.ours, inputs=[torch.randn(5, 8, device=device)])
    with pytest.raises(ValueError, match="batch != 1"):
        export.ours(*export.inputs)
    with pytest.raises(InputError, match="more than 1 value"):
        plan_of(problem_of(*ONE_ROW))


def test_such_a_model_is_searched_and_gated(tmp_path, device):
    (tmp_path / "p.py").write_text(problem_text(*ONE_ROW))
    options = autotune.Options(device=device, mode="eval", library=False)
    assert autotune.search(tmp_path / "p.py", trials=1, study=tmp_path / "p.db", options=options)["best"]


def test_a_pretrained_gpt2_is_loaded_once(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=700, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    text = f"from transformers import AutoModelForCausalLM\nbatch, length, folder = 8, 512, {str(tmp_path)!r}\n"
    layers = "self.model = AutoModelForCausalLM.from_pretrained(folder)"
    text += problem_text("self.model(x).logits", "torch.randint(700, (batch, length))", layers)
    loads, load = [], transformers.GPT2LMHeadModel._load_pretrained_model
    counted = staticmethod(lambda *args, **kwargs: loads.append(1) or load(*args, **kwargs))
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "_load_pretrained_model", counted)
    plan = Planner().plan(Problem(Path("gpt2.py"), text), for_host=True)
    assert len(loads) == 1 and plan.shrunk
    assert {"addmm", "layer_norm", "embedding"} <= {name for stage in plan.tuned.stages for name in stage.op_names}
    assert "cat" not in plan.library_ops
    exec(submission_text(Program(plan, [], "cpu")), namespace := {})
    problem = LoadedProblem(plan.problem, torch.device("cpu"))
    assert_agree(problem.model(), namespace["ModelNew"](), inputs=problem.inputs())


@pytest.mark.parametrize(
    "forward",
    [
        "x[x > 0].sum() + x.tanh()",
        "x.tanh() * (x.sum().item() + 1)",
        "n = (x > 0).sum().item()\nreturn x.tanh(), x.new_ones(n + x.shape[0])",
        "x.tanh() * float(torch.tensor(64.0).sqrt()) / torch.tensor(x.shape[0]) + x.shape[0] * 0.5",
        "x.tanh()[x[:, 0].argmax(0, True)], x.tanh()[x.shape[0] - 1]",
    ],
)
def test_numbers_and_sizes_may_come_from_tensors(forward):
    export = Export(problem_of(forward, ROWS), "cpu")
    export.agrees()
    export.agrees(torch.randn(7, 8))


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("x = x if x.sum() > 0 else -x", r"problem.py:11: .*needs a tensor's values"),
        ("for _ in range(x.argmax()): x = x + 1", r"problem.py:11: .*needs a tensor's values"),
        ("x = x + x.numpy().sum()", r"problem.py:11: .*needs a tensor's values"),
        ("x = x + self.hidden[0]", r"problem.py:11: .*make it a buffer"),
        ("TABLE.add_(1)", "writes to a tensor that is no input"),
        ("pair.pop()", "changes a list"),
    ],
)
def test_what_cannot_be_traced_is_said_in_our_words(statement, words):
    problem = problem_of(f"{statement}\nreturn x", f"{ROWS}, [1, 2]", "self.hidden = [torch.ones(8)]", "x, pair")
    problem = replace(problem, text=f"{problem.text}TABLE = torch.ones(8)")
    with pytest.raises(InputError, match=words):
        outline(problem)


@pytest.mark.parametrize(
    ("forward", "drawn", "shape", "cause"),
    [
        ("x.sum(0) if x.shape[0] > 1 else x.sum(1)", 4, (1, 8), "batch > 1"),
        ("x.sum(0) if x.shape[0] > 1 else x.sum(1)", 1, (4, 8), "of shape"),
        ("x * 2 if x.shape[0] % 2 == 1 else x + 1", 4, (3, 8), "batch % 2"),
        ("x.mean() if x.numel() else x.new_zeros(())", 4, (0, 8), "!= 0"),
        ("x * 2 if x.shape[1] != 1 else x + 1", 4, (4, 1), "x_dim1 != 1"),
        ("x.sum(1) / max(x.shape[1], 2)", 4, (4, 1), "x_dim1 >= 2"),
    ],
)
def test_the_other_side_of_a_branch_on_a_small_size_is_refused(forward, drawn, shape, cause):
    problem = problem_of(forward, f"torch.randn({drawn}, int(torch.randint(5, 9, (), device='cpu')))")
    exec(submission_text(Program(plan_of(problem), [], "cpu")), namespace := {})
    model = LoadedProblem(problem, torch.device("cpu")).model()
    assert_agree(model, namespace["ModelNew"](), inputs=[torch.randn(drawn, 7)])
    with pytest.raises(ValueError, match=cause):
        namespace["ModelNew"]()(torch.randn(shape))


@pytest.mark.parametrize("before", ["", "self.k.copy_(x[0])\n"], ids=["read", "written first"])
def test_a_plain_attribute_that_forward_moves_to_the_device(device, before):
    forward = f"{before}self.k = self.k.to(x.device)\nreturn (x * self.k).tanh()"
    export = Export(problem_of(forward, "torch.randn(4, 8)", "self.k = torch.rand(8)"), device)
    [stage] = export.plan.tuned.stages
    assert export.ours.k.is_cpu and "to" in {value.name for value in stage.inputs.values()}
    export.agrees()
