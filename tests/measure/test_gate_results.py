"""The gate on what a model returns: its structure, its types, and that the reference is PyTorch's own."""

import ast
import inspect
import re

import pytest
import torch
from torch.nn import functional as F

from autotune.frontend.lost_arguments import LOST, keeping_arguments
from autotune.frontend.problem.loaded import LoadedProblem
from autotune.frontend.problem.source import Problem
from autotune.measure.gate.like_gpu import like_gpu
from autotune.measure.gate.model import has_constant_output
from autotune.measure.gate.module import ModuleGate
from autotune.measure.results import ModelResult, RejectedError, Setup, TrialResult
from tests.helpers.harness import PROBLEMS, Export, problem_text
from tests.measure.test_gate import gate

INTEGERS = ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float64")
CLASSES = """
import collections, dataclasses
Pair = collections.namedtuple("Pair", "low high")
Box = dataclasses.make_dataclass("Box", ["value"])
Slotted = dataclasses.make_dataclass("Slotted", ["value"], slots=True)
class Plain:
    def __init__(self, value):
        self.value, self.me = value, self
"""


def gated(theirs, ours, device="cpu"):
    """The submission defines the classes again."""
    namespace = {"torch": torch}
    exec(f"{CLASSES}\nforward = lambda self, x: ({ours})", namespace)
    return gate(CLASSES + problem_text(theirs, "torch.rand(4, 9)"), namespace["forward"], device)


def test_classes_of_the_same_name_are_the_same():
    everything = "Pair(x, -x), [Box(x), Slotted(x), Plain(x)], {'a': None, 'b': 3}, x.max(1), x.sum().item(), 'text'"
    assert "repeated runs" in gated(everything, everything.replace("item()", "item() * (1 + 1e-7)")).checks


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ("x, x", "[x, x]", r"its output is a list of \[0\], \[1\], not a tuple of"),
        ("(x,)", "x", "is a tensor, not a tuple"),
        ("Pair(x, x)", "x, x", "not a Pair of .low, .high"),
        ("x.max(1)", "tuple(x.max(1))", r"not a \S*max of"),
        ("collections.OrderedDict(a=x)", "dict(a=x)", "is a dict of .*, not a OrderedDict"),
        ("dict(a=x, b=x)", "dict(b=x, a=x)", r"\['b'\], \['a'\], not a dict of \['a'\], \['b'\]"),
        ("x, None", "x, 0", r"output\[1\] is 0, not None"),
        ("x, [len(x)]", "x, [4]", r"output\[1\]\[0\] is 4, not 1"),
        ("x, x.sum().item()", "x, 1.0", "output 1 is off"),
        ("Box(x)", "Slotted(x)", "is a Slotted of .value, not a Box"),
        *((f"{kind}(x)", f"{kind}(-x)", "the output is off") for kind in ("Box", "Slotted", "Plain")),
    ],
)
def test_a_difference_in_structure_is_named(theirs, ours, message):
    with pytest.raises(RejectedError, match=message):
        gated(theirs, ours)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return x * 2, x", "return [x * 2, x]", r"with gradients in train\(\), its output is a list"),
        ("self.last = x + 1", "self.last = x", "last is off"),
    ],
)
def test_a_module_keeps_structure_and_state_with_gradients(monkeypatch, old, new, message):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", "")  # which the gate sets
    text = problem_text("self.last = x + 1\nreturn x * 2, x", "torch.rand(4, 9)")
    module = text.replace(old, new) + "\nModelNew, WARNED = Model, set()"
    result = ModuleGate().run(Setup(Problem(PROBLEMS / "p.py", text), "cpu", 0), module, ModelResult(TrialResult()))
    assert re.search(message, result.verdict.detail)


def test_a_result_inside_an_object_is_not_taken_for_constant():
    problem = Problem(PROBLEMS / "p.py", CLASSES + problem_text("Box(x)", "torch.rand(4, 9)"))
    loaded = LoadedProblem(problem, torch.device("cpu"))
    assert not has_constant_output(loaded, loaded.model(), 0)


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS, "complex32", "complex64", "complex128"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_results_of_every_type_and_of_no_size(dtype):
    results = f"(y := (x > 0.5).to(torch.{dtype})), y[0, 0], y[:0]"
    assert "signed inputs times 100, for overflow" in gated(results, results).checks
    with pytest.raises(RejectedError, match="output 0 is off"):
        gated(results, results.replace(">", "<"))


def test_a_sparse_result():
    assert gated("x.to_sparse()", "x.to_sparse()").checks
    with pytest.raises(RejectedError, match="is a tensor, not a torch.sparse_coo tensor"):
        gated("x.to_sparse()", "x")


def weighted_loss(dtype=None):
    text = problem_text("l1_loss(x, y, reduction='none', weight=w)", "*torch.rand(3, 4, 32)", parameters="x, y, w")
    return Problem(PROBLEMS / "p.py", "from torch.nn.functional import l1_loss\n" + text, dtype=dtype)


def test_a_dropped_weight_fails_in_half_precision():
    assert gate(weighted_loss("bfloat16"), lambda self, x, y, w: (x - y).abs() * w, "cpu").checks
    with pytest.raises(RejectedError, match="the output is off"):
        gate(weighted_loss("bfloat16"), lambda self, x, y, w: (x - y).abs(), "cpu")


def test_the_trace_keeps_the_weight(device):
    export = Export(weighted_loss(), device)
    assert [stage.template for stage in export.plan.stages.values()] == ["pointwise"]
    export.agrees()


@pytest.mark.filterwarnings("ignore:torch.chain_matmul")
def test_an_out_argument_reaches_a_mode():
    a, out = torch.rand(3, 3), torch.zeros(3, 3)
    with keeping_arguments(), torch.device("cpu"):
        torch.chain_matmul(a, a, out=out)
    torch.testing.assert_close(out, a @ a)


def test_no_other_function_loses_an_argument():
    lost = set()
    for function in ast.parse(inspect.getsource(F)).body:
        for call in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "handle_torch_function":
                handed = (node for part in (*call.args[2:], *call.keywords) for node in ast.walk(part))
                names = {node.id for node in handed if isinstance(node, ast.Name)}
                parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
                lost |= {(function.name, name) for name in parameters - names}
    assert lost <= {(function.__name__, name) for function, name in LOST.items()}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_an_encoder_keeps_its_zeros_for_padding():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    encoder, x = encoder.bfloat16().eval(), torch.rand(2, 3, 8).bfloat16()
    padding = torch.tensor([[False, False, True], [False] * 3])
    with like_gpu(x.device, [x]):
        result = encoder(x, src_key_padding_mask=padding)
    assert torch.equal(result, encoder(x, src_key_padding_mask=padding)) and not result[0, 2].any()
