"""Templates and submissions that users bring."""

import subprocess
from pathlib import Path

import pytest

from autotune.codegen.cuda import Candidate
from autotune.codegen.starter import starter
from autotune.errors import InputError
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.frontend.problem.source import Problem
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.build.builder import Builder
from autotune.runtime.building import CUDA_FLAGS
from autotune.search.constants import constant_knobs, with_constants
from autotune.search.knobs import with_knobs
from tests.helpers.harness import PROBLEMS, ROOT, SMALL, Export, autotune, plan_of, problem_of, problem_text

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs" / "examples"
SWISH = (EXAMPLES / "swish.cu.j2").read_text()


def test_the_guides_example_is_tuned_and_exported(tmp_path, device):
    assert SWISH in (ROOT / "docs" / "templates.md").read_text()
    same = [EXAMPLES / "swish.py", "--device", device, "--set", "channels=70", "--set", "batch_size=9"]
    options = ["--template", EXAMPLES / "swish.cu.j2", "--knob", "THREADS=48,64", "--knob", "ROWS=2,32"]
    report = autotune("search", *same, *options, cwd=tmp_path)
    assert (report["trials"], report["stopped"], report["failures"]) == (2, "space_spent", {})
    assert autotune("export", *same, "-o", "best.py", cwd=tmp_path)["best"]["config"]["ROWS"] == 2
    assert "__global__ void swish(" in (tmp_path / "best.py").read_text()
    rows = autotune("show", *same, "--csv", as_json=False, cwd=tmp_path).stdout.splitlines()
    assert (rows[0], len(rows)) == ("THREADS,ROWS,time_ms", 3)
    autotune("report", *same, "-o", "page.html", "--no-compile", cwd=tmp_path)
    assert "swish(const float*" in (tmp_path / "page.html").read_text()


STARTED = {
    "87": Problem.read(PROBLEMS / "87.py", SMALL),
    "73": Problem.read(PROBLEMS / "73.py", SMALL),
    "3-D": problem_of(
        "self.conv(x)", "torch.randn(2, 2, 5, 4, 6)", "self.conv = nn.Conv3d(2, 3, 3, stride=(2, 1, 1), padding=1)"
    ),
    "23": Problem.read(PROBLEMS / "23.py"),
    "after a library call": problem_of(
        "self.net(x) * x", "torch.randn(3, 9)", "self.net = nn.Sequential(nn.Linear(9, 9), nn.PReLU(9))"
    ),
    "softmax": problem_of("F.pad(x, (1, 2)).softmax(1)", "torch.randn(3, 300, 5)"),
    "nothing covered": problem_of("x.sort(1)[0]", "torch.randn(3, 9)"),
}


@pytest.mark.parametrize("name", STARTED)
def test_a_starter_is_right(tmp_path, device, name):
    (tmp_path / "new.cu.j2").write_text(starter(plan_of(STARTED[name])))
    export = Export(STARTED[name], device, template=Template.read(tmp_path / "new.cu.j2"), PER_THREAD=2)
    assert list(export.plan.stages) == ["custom_0"]
    for training in (True, False):
        export.model.train(training)
        export.ours.train(training)
        export.agrees()


def test_new_never_overwrites(tmp_path):
    (tmp_path / "23.cu.j2").write_text("mine")
    assert "exists" in autotune("new", PROBLEMS / "23.py", status=2, cwd=tmp_path)["error"]
    assert (tmp_path / "23.cu.j2").read_text() == "mine"


@pytest.fixture(scope="module")
def swish_plan():
    return plan_of(Problem.read(EXAMPLES / "swish.py"))


def candidate_of(plan, path, text):
    path.write_bytes(text.encode("utf-8-sig"))
    [(name, stage)] = with_template(plan, Template.read(path)).stages.items()
    return Candidate(name, stage, space_of(stage, Target()).defaults()[0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 2, 4, 8]", "[1, 2 4]", ":6: the head is not valid TOML"),
        ("[1, 2, 4, 8]", "[]", ":6: the knob ROWS needs a list"),
        ("block =", "blocks =", r":11: \[\[launch\]\] has no key blocks"),
        ("ROWS <=", "ROW <=", ":2: ROW is not known here"),
        ("ROWS <=", "ROWS // 0 <=", ":2: .*division"),
        ('"gain"', '"gains"', ":12: gains is not known here. Known are: .*gain"),
        ("cdiv(x.shape[0], ROWS)", "x.shape[0] / ROWS", ":10: cannot read"),
        ("{{ x.shape[1] }}", "{{ x.shape[0] }}", ":14: .*only known at run time"),
        ("  if (row", "{% if %}\n  if (row", ":18: TemplateSyntaxError"),
        (
            "constraints",
            'replaces = ["mull"]\nconstraints',
            ":2: the model has no operation mull. It has: sigmoid, mul, mul_1",
        ),
        ("{#\n", "", ":1: a template begins with"),
    ],
)
def test_a_mistake_is_told_with_the_templates_line(tmp_path, swish_plan, old, new, message):
    with pytest.raises(InputError, match=f"mine.cu.j2{message}"):
        candidate_of(swish_plan, tmp_path / "mine.cu.j2", SWISH.replace(old, new)).source("cpu")


@pytest.mark.parametrize(
    ("old", "new", "line"), [("* gain[channel]", "* gian[channel]", 24), ('= "swish"', '= "swash"', 9)]
)
def test_the_compiler_speaks_of_the_templates_line(tmp_path, swish_plan, old, new, line):
    text = SWISH.replace(old, new).replace(
        "constexpr", "#include <stdint.h>\n{% for i in range(9) %}\n// {{ i }}\n{% endfor %}\nconstexpr"
    )
    source = candidate_of(swish_plan, tmp_path / "mine.cu.j2", text.replace("\n", "\r\n")).source("cpu")
    assert Builder.build(None, source, "host", "").error.startswith(f"mine.cu.j2:{line}:")


STRIDED = """{#
[knobs]
THREADS = [64, 32]

[[launch]]
kernel = "negate"
grid = 1
block = "THREADS"
arguments = ["x", "out", "x.numel"]
#}
DEFINITION
__global__ void negate(const float* x, float* out, int count) {
  for (int i = threadIdx.x; i < count; i += THREADS) out[i] = -x[i];
}
"""
NEGATION = problem_of("-x", "torch.randn(3, 90)")


def strided(path, definition, kernel="negate", knobs=""):
    text = STRIDED.replace("DEFINITION", definition).replace('"negate"', f'"{kernel}"')
    path.write_text(text.replace("32]\n", f"32]\n{knobs}"))
    return Template.read(path)


def source_of(template, **knobs):
    [(name, stage)] = with_template(plan_of(NEGATION), template).stages.items()
    return Candidate(name, stage, space_of(stage, Target()).defaults()[0] | knobs).body


def test_a_knob_is_the_macro_that_the_file_asks_for(tmp_path, device):
    """With a stride of 64, 32 threads would skip half of the elements."""
    template = strided(tmp_path / "mine.cu.j2", "#ifndef THREADS\n#define THREADS 64\n#endif")
    Export(NEGATION, device, choose=lambda stage: {"THREADS": 32}, template=template).agrees()


@pytest.mark.parametrize(
    ("definition", "is_macro"),
    [
        ("", True),
        ("#if !defined(THREADS)  // a default\n#  define THREADS 64\n#endif", True),
        ("#ifdef THREADS\n#else\n#if 1\nconstexpr int THREADS = 64;\n#endif\n#endif", True),
        ("#ifndef THREADS\n#define THREADS {{ THREADS }}\n#endif", True),
        ("// #define THREADS 64\n/* int THREADS = 64; */\n#if 0\n#define THREADS 64\n#endif", True),
        ("#define TILE THREADS\n#if TILE > 32\n#endif\nconstexpr int A = 2 * THREADS, B = max(A, THREADS);", True),
        ("__device__ int twice() { return THREADS; }\nstatic_assert({{ THREADS }} == THREADS);", True),
        ("#define THREADS ({{ THREADS }})\n#if THREADS > 32\n#endif", False),
        ("constexpr int ONE = 1, THREADS = {{ THREADS }};", False),
        ("constexpr int WARPS = {{ THREADS // 32 }};\nconstexpr int THREADS = 32 * WARPS;", False),
        ("{% if THREADS == 64 %}\nenum { THREADS = 64 };\n{% else %}\nenum { THREADS = 32 };\n{% endif %}", False),
        ("#define THREADS blockDim.x", False),
        ("template <int N> struct Block { static constexpr int THREADS = N; };", False),
        ("__device__ float at(const float* THREADS, int i) { return THREADS[i]; }", False),
        ("__device__ void count() { for (int THREADS = 0; THREADS < 4; ++THREADS); }", False),
    ],
)
def test_a_knob_is_a_macro_unless_the_file_declares_it(tmp_path, definition, is_macro):
    source = source_of(strided(tmp_path / "mine.cu.j2", definition), THREADS=32)
    assert ("#define THREADS 32\n" in source.partition("namespace own {")[0]) == is_macro


@pytest.mark.parametrize("head", ["template <int THREADS>", "template <int THREADS = 64>"])
def test_a_knob_may_name_a_template_parameter(tmp_path, head):
    source = source_of(strided(tmp_path / "mine.cu.j2", head, kernel="negate<THREADS>"))
    assert "#define THREADS" not in source and "negate<knob_THREADS>" in source


def test_a_string_reaches_a_launch_as_a_type(tmp_path):
    template = strided(tmp_path / "mine.cu.j2", "template <class SUM>", "negate<SUM>", 'SUM = ["float", "double"]\n')
    Export(NEGATION, "cpu", template=template).agrees()


def test_strings_and_switches_are_macros_too(tmp_path):
    knobs = 'SUM = ["float", "double"]\nFAST = [true, false]\nEXACT = [true, false]\n'
    definition = "#ifdef FAST\nconst SUM zero = 0;\n#endif\n#ifndef EXACT\n#define EXACT 1\n#endif"
    template = strided(tmp_path / "mine.cu.j2", definition, knobs=knobs)
    assert "#define SUM float\n#define FAST 1\n#define EXACT 1\n" in source_of(template)
    assert "#define SUM double\n#define EXACT 0\n" in source_of(template, SUM="double", FAST=False, EXACT=False)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("#define THREADS 64", "11: THREADS is a knob, but has one value"),
        ("#ifndef BLOCK\n#define THREADS \\\n 64\n#endif", "12: THREADS is a knob, but has one value"),
        ("#ifdef THREADS\n#undef THREADS\n#endif\n#define THREADS 64", "14: THREADS is a knob, but has one value"),
        ("{% for i in range(9) %}\n//\n{% endfor %}\nconstexpr int THREADS = 64;", "14: THREADS is a knob, but has"),
        ("static const unsigned ONE = {{ THREADS }},\n  THREADS{64};", "12: THREADS is a knob, but has one value"),
        ("#define WARPS 2\nconstexpr int THREADS = int(32 * WARPS);", "12: THREADS is a knob, but has one value"),
        ("constexpr int THREADS = {{ x.shape[1] }};  // {{ THREADS }}", "11: THREADS is a knob, but has one value"),
        ("enum : int { ONE = 1, THREADS = 64 };", "11: THREADS is a knob, but has one value"),
        ("enum { NONE, THREADS };", "11: THREADS is a knob, but has one value"),
        ("#undef THREADS\n#ifndef THREADS\n#define THREADS 64\n#endif", "11: THREADS is a knob, and loses its value"),
        ("template <int THREADS = 64>", "11: THREADS is a knob, but no launch gives it"),
        ("constexpr int THREADS = {{ THREADS }};\n#if THREADS > 32\n#endif", "12: the preprocessor cannot see THREADS"),
    ],
)
def test_a_knob_that_the_file_defines_otherwise_is_refused(tmp_path, definition, message):
    with pytest.raises(InputError, match=f"mine.cu.j2:{message}"):
        source_of(strided(tmp_path / "mine.cu.j2", definition))


@pytest.mark.parametrize(
    "definition", ["", "// UNROLL is {{ UNROLL }} {# UNROLL #}", "template <int UNROLL> __device__ void step() {}"]
)
def test_a_knob_that_reaches_nothing_is_refused(tmp_path, definition):
    with pytest.raises(InputError, match="mine.cu.j2:4: the knob UNROLL reaches neither the code nor a launch"):
        source_of(strided(tmp_path / "mine.cu.j2", definition, knobs="UNROLL = [1, 2]\n"))


def test_more_knob_values_leave_the_stage_as_it_was(tmp_path, swish_plan):
    first = candidate_of(swish_plan, tmp_path / "a.cu.j2", SWISH)
    second = candidate_of(swish_plan, tmp_path / "b.cu.j2", SWISH.replace("4, 8]", "4, 8,\n  16]"))
    third = candidate_of(swish_plan, tmp_path / "a.cu.j2", SWISH.replace("__expf", "expf"))
    assert first.stage.key == second.stage.key != third.stage.key


@pytest.mark.nvcc
def test_a_users_template_compiles_with_nvcc(tmp_path, swish_plan):
    text = SWISH.replace("  if (row", "  extern __shared__ float scratch[];\n  if (row")
    (tmp_path / "k.cu").write_text(candidate_of(swish_plan, tmp_path / "mine.cu.j2", text).source("cuda"))
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)]
    done = subprocess.run(
        ["nvcc", "-std=c++17", *CUDA_FLAGS, *targets, "-c", "k.cu"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_knob_options_narrow_and_widen_the_built_in_ones():
    spaces = {name: space_of(stage, Target()) for name, stage in plan_of(STARTED["87"]).stages.items()}
    [space] = with_knobs(spaces, {"OC_TILE": [8, 48]}).values()
    assert [(config["VARIANT"], config["OC_TILE"]) for config in space.defaults()[:2]] == [("mma", 48), ("fma", 8)]
    assert {config["OC_TILE"] for config in space.defaults()} == {8, 48}
    [space] = with_knobs(spaces, {"VARIANT": ["fma"]}).values()
    assert [config["VARIANT"] for config in space.defaults()] == ["fma"]
    for knobs, message in [
        ({"OC": [1]}, "no knob OC"),
        ({"OC_TILE": ["big"]}, "values like"),
        ({"OC_TILE": [3]}, "No configuration"),
    ]:
        with pytest.raises(InputError, match=message):
            with_knobs(spaces, knobs)


def test_only_the_named_constants_definitions_change():
    text = 'a = "#define VPT 4\\n#define VPT2 (2 * VPT) // c"\nb = '
    text += '"""constexpr int A = f(1, 2), B=7;\nif (VPT == 4) B = 1;"""'
    changed = with_constants(text, {"VPT": 8, "VPT2": 1, "A": 5, "B": 9})
    assert (
        changed
        == 'a = "#define VPT 8\\n#define VPT2 1 // c"\nb = """constexpr int A = 5, B=9;\nif (VPT == 4) B = 1;"""'
    )
    assert constant_knobs(text, Path("s.py"), {"VPT": [1, 4]})[0].default == 4
    with pytest.raises(InputError, match="no #define or constexpr C. It has: VPT, VPT2, A, B"):
        constant_knobs(text, Path("s.py"), {"C": [1]})


SUBMISSION = '''import ctypes, torch
from torch.utils.cpp_extension import load_inline
source = """
#define STEP 1
extern "C" void negate(const float* x, float* y, long count) {
  static_assert(STEP > 0, "STEP must be positive");
  for (long i = 0; i < count; i += STEP) y[i] = -x[i];
}"""
library = ctypes.CDLL(load_inline("negate", source, is_python_module=False, no_implicit_headers=True))

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        library.negate(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), ctypes.c_long(x.numel()))
        return y
'''


def test_a_submissions_constants_are_tuned_behind_the_gate(tmp_path):
    (tmp_path / "p.py").write_text(problem_text("-x", "torch.randn(3, 9)"))
    (tmp_path / "theirs.py").write_text(SUBMISSION.replace("STEP 1", "STEP 2"))
    report = autotune(
        "search", "p.py", "--submission", "theirs.py", "--knob", "STEP=0,1,2", "--device", "cpu", cwd=tmp_path
    )
    assert (report["best"]["config"], report["failures"]) == ({"STEP": 1}, {"wrong": 1, "compile": 1})
    assert "STEP must be positive" in report["first_failures"]["compile"]["detail"]
    autotune("export", "p.py", "-o", "tuned.py", cwd=tmp_path)
    assert (tmp_path / "tuned.py").read_text().startswith(SUBMISSION)
