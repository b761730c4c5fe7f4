"""An export returns what the model returns: its types, its strides, and its writes to the caller's tensors."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from autotune.errors import InputError
from autotune.frontend.problem.source import Problem
from autotune.measure.gate.model import Gate
from tests.helpers.exports import Both
from tests.helpers.harness import Export, plan_of, problem_of, problem_text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:ModelNew falls back")]

CLASSES = """
import collections, dataclasses

Pair = collections.namedtuple("Pair", "first second")

class Plain:
    def __init__(self, y):
        self.y = y

@dataclasses.dataclass(frozen=True)
class Doubled:
    value: object
    note: str = "{braces}"

    def __post_init__(self):
        object.__setattr__(self, "value", self.value * 2)

@dataclasses.dataclass
class Output(collections.OrderedDict):
    logits: object = None
    loss: object = None

    def __post_init__(self):
        self.update({name: getattr(self, name) for name in ("logits", "loss") if getattr(self, name) is not None})
"""
NESTED = (
    "y = x.tanh()\nreturn Pair(Doubled(y), [None, x.shape[0], x.dtype]), Output(logits=y + 1), "
    "collections.OrderedDict({'{a}': y.max(1)}), Plain(y - 1)"
)


@pytest.fixture(autouse=True)
def without_gradients():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_results_keep_their_types(device):
    both = Both(Problem(Path("p.py"), CLASSES + problem_text(NESTED, "torch.randn(4, 8)")), device)
    model, submission, module = both.models()
    for export in (submission, module, torch.compile(module, fullgraph=True, backend="aot_eager")):
        x = torch.randn(3, 8, device=device)
        pair, output, table, space = export(x)
        kinds = pair, pair.first, output, table, table["{a}"], space
        assert [type(each).__name__ for each in kinds] == ["Pair", "Doubled", "Output", "OrderedDict", "max", "Plain"]
        assert (pair.second, pair.first.note, list(output)) == ([None, 3, torch.float32], "{braces}", ["logits"])
        y = x.tanh()
        torch.testing.assert_close((pair.first.value, output.logits, space.y), (2 * y, y + 1, y - 1))
        torch.testing.assert_close(table["{a}"].values, y.amax(1))


def test_a_result_that_cannot_be_made_again_is_refused():
    with pytest.raises(InputError, match="forward returns a function"):
        plan_of(problem_of("x.tanh(), lambda: 0", "torch.randn(4, 8)"))


def strided(x):
    """Contiguous, channels last, in another order, with gaps, and with one image."""
    last = x.contiguous(memory_format=torch.channels_last)
    return x, last, x.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0), last.repeat(1, 1, 1, 2)[..., ::2], last[:1]


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        ("self.norm(self.conv(x)).relu()", "self.conv, self.norm = nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8)"),
        ("x.transpose(1, 3) * 2, (x + 1).permute(2, 0, 3, 1), (x - 1).contiguous(), x.softmax(1), x.sum(0)", ""),
        ("F.max_pool2d(x.tanh(), 2), self.conv(x.permute(0, 3, 1, 2))", "self.conv = nn.Conv2d(6, 2, 3)"),
    ],
    ids=["convolution", "pointwise", "permuted operand"],
)
def test_results_have_pytorchs_strides(device, forward, layers):
    both = Both(problem_of(forward, "torch.randn(3, 4, 5, 6)", layers), device)
    for weights in (torch.contiguous_format, torch.channels_last):
        model, *exports = both.models(lambda model, weights=weights: model.to(memory_format=weights))
        for x in strided(*both.inputs) * 2:
            wanted = tree_leaves(model(x))
            for export in exports:
                found = tree_leaves(export(x))
                torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
                assert [each.stride() for each in found] == [each.stride() for each in wanted]
        torch.testing.assert_close(exports[0].state_dict(), model.state_dict(), atol=1e-3, rtol=1e-3)


def test_a_compiled_module_knows_those_strides_ahead(device):
    both = Both(problem_of("x.tanh() + 1", "torch.randn(3, 4, 5, 6)"), device)
    model, _, module = both.models()
    seen = []

    def backend(graph, inputs):
        seen.extend(node.meta["example_value"].stride() for node in graph.graph.output_node().all_input_nodes)
        return graph

    x = strided(*both.inputs)[1]
    assert torch.compile(module, fullgraph=True, backend=backend)(x).stride() == model(x).stride() == seen[0]


@pytest.mark.parametrize(
    "forward",
    [
        "y = x.contiguous()\ny.mul_(2)\nreturn y.tanh() + x",
        "y = x.contiguous()\ny += 1\nreturn y.tanh()",
        "t = x + 1\ny = t.contiguous()\ny[0] = 0\nreturn t * y.tanh()",
    ],
    ids=["read again", "only the caller looks", "of an intermediate"],
)
def test_a_write_after_contiguous_reaches_the_source_only_where_pytorchs_does(device, forward):
    both = Both(problem_of(forward, "torch.randn(3, 4, 5, 6)"), device)
    for layout in range(4):
        found = []
        for model in both.models():
            x = strided(both.inputs[0].clone())[layout]
            found.append((model(x), x))
        torch.testing.assert_close(found[1:], found[:1] * 2)


@pytest.mark.parametrize(
    ("forward", "inputs", "layers"),
    [
        ("torch.cumsum(x * y, 1)", "torch.rand(4, 40), torch.rand(4, 40) < 0.5", ""),
        (
            "self.f(x) + y",
            "torch.rand(4, 8).bfloat16(), torch.randint(9, (4, 8))",
            "self.f = nn.LayerNorm(8).bfloat16()",
        ),
    ],
    ids=["a mask", "half precision and integers"],
)
def test_a_submission_takes_inputs_as_the_evaluator_casts_them(device, forward, inputs, layers):
    export = Export(problem_of(forward, inputs, layers, "x, y"), device)
    assert export.plan.cast[0].stages
    gate = Gate(export.problem, export.ours, {}, 0)
    gate.run()
    assert any("evaluator" in check for check in gate.checks)
    export.model.float(), export.ours.float()
    export.agrees(*(each.float() * 0.5 for each in export.inputs))


@pytest.fixture
def with_helpers(tmp_path):
    """A problem whose layers, and the class of its result, come from a module and a package beside it."""
    files = {
        "gated_blocks.py": "import collections\nfrom gated_parts.scale import Scale\n"
        "Out = collections.namedtuple('Out', 'y')\n",
        "gated_parts/numbers.py": "GAIN = 3\n",
        "gated_parts/scale.py": "import torch\nfrom . import numbers\n"
        "class Scale(torch.nn.Module):\n    '''A forward pass.'''\n"
        "    def forward(self, x):\n        return x * numbers.GAIN\n",
        "p.py": "import gated_blocks\n"
        + problem_text("gated_blocks.Out(self.f(x).tanh())", "torch.randn(4, 8)", "self.f = gated_blocks.Scale()"),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    yield Problem.read(tmp_path / "p.py")
    sys.path.remove(str(tmp_path))


def test_an_export_holds_the_modules_beside_its_problem(with_helpers, monkeypatch):
    both = Both(with_helpers, "cpu")
    for name in [name for name in sys.modules if name.startswith("gated_")]:
        monkeypatch.setitem(sys.modules, name, None)
    exec(both.export.text, submission := {})
    for namespace in (submission, both.module):
        torch.testing.assert_close(namespace["ModelNew"]()(*both.inputs).y, (3 * both.inputs[0]).tanh())
    assert "forward pass" not in both.export.text


def test_the_problems_names_do_not_hide_the_runtimes():
    clashing = "from operator import neg as require\ndef dense(n):\n    return nn.LayerNorm(require(-n))\n"
    Export(
        Problem(Path("p.py"), clashing + problem_text("self.f(x)", "torch.randn(4, 8)", "self.f = dense(8)")), "cpu"
    ).agrees()


def test_it_is_written_in_the_syntax_of_python_3_10():
    layers = (
        """self.names = {"a": 1.5}; self.label = f"{self.names['a']:{2 * 2}.1f}{{!"; self.k = {(1, 2): 3}[(*[1], 2)]"""
    )
    export = Export(problem_of("x.tanh() * self.k * len(self.label)", "torch.randn(4, 8)", layers), "cpu")
    export.agrees()
    constructor = export.text.rpartition("class ModelNew")[2]
    assert export.ours.label == " 1.5{!" and ".format(self.names['a']" in constructor and "[*" not in constructor
