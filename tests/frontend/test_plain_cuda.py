"""Plain .cu files: several outputs, headers, #defines as knobs, launching functions, and CUDA's libraries."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from autotune.codegen.cuda import Candidate
from autotune.codegen.module import module_text
from autotune.errors import InputError
from autotune.frontend.custom.expressions import FUNCTIONS
from autotune.frontend.custom.stage import with_template
from autotune.frontend.custom.template import Template
from autotune.fusion.space import Target
from autotune.kernels.families import space_of
from autotune.measure.build.builder import cached_build
from autotune.measure.build.portable import build_portable
from autotune.measure.results import RejectedError
from tests.helpers.harness import Export, autotune, passes_the_audit, plan_of, problem_of, problem_text

LIBRARIES = Path(__file__).with_name("cuda_libraries")
NEGATION = problem_of("-x", "torch.randn(3, 90)")
NEGATE = """// A licence.
/* autotune
[[launch]]
kernel = "negate"
grid = 1
block = "BLOCK"
arguments = ["x", "out", "x.numel"]
*/
DEFINITION
__global__ void negate(const float* x, float* out, int count) {
  for (int i = threadIdx.x; i < count; i += BLOCK) out[i] = -x[i];
}
"""


def written(folder, text, headers=(), **knobs):
    for name, content in {"mine.cu": text, **dict(headers)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return Template.read(folder / "mine.cu", knobs)


def negate(folder, definition, headers=(), **knobs):
    return written(folder, NEGATE.replace("DEFINITION", definition), headers, **knobs)


def candidate_of(template, problem=NEGATION, **knobs):
    [(name, stage)] = with_template(plan_of(problem), template).stages.items()
    return Candidate(name, stage, space_of(stage, Target()).defaults()[0] | knobs)


def error_of(template, **knobs):
    return cached_build(candidate_of(template, **knobs).source("cpu"), "host", "").error


ROWS = """/* autotune
[[launch]]
function = "rows"
arguments = ["x", "out[0]", "out[1]", "out[2]", "out[1].numel", "out[2].shape[1]", "stream"]
*/
extern __shared__ __align__(16) float copy[];
template <class T>
__global__ void row(T* x, long long* place, T* sum, bool* is_positive, int width) {
  for (int i = threadIdx.x; i < width; i += blockDim.x) copy[i] = x[blockIdx.x * width + i];
  __syncthreads();
  if (threadIdx.x) return;
  const int pairs[1][2] = {{0, 0}};  // {% which Jinja would take for its own {#
  int best = pairs[0][1];
  for (int i = 0; i < width; ++i) {
    sum[blockIdx.x] += copy[i], best = copy[i] > copy[best] ? i : best;
    is_positive[blockIdx.x * width + i] = copy[i] > 0;
  }
  place[blockIdx.x] = best;
}
cudaError_t rows(float* x, long long* place, float* sum, bool* is_positive, int count, int width, cudaStream_t stream) {
  cudaMemsetAsync(sum, 0, count * sizeof(float), stream);
  row<<<count, dim3(32, 1),
        width * sizeof(float), stream>>>(x, place, sum, is_positive, width);
  return cudaGetLastError();
}
"""
THREE = problem_of("positive = x > 0\nsums = x.sum(1)\nreturn x.argmax(1), sums, positive", "torch.randn(5, 40)")


def test_outputs_of_several_shapes_and_types_come_in_the_order_of_the_return(tmp_path, device):
    export = Export(THREE, device, template=written(tmp_path, ROWS), family="custom")
    export.agrees()
    passes_the_audit(export)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "output"), [("= best;", "= 0;", 0), ("+= copy[i]", "+= copy[0]", 1), ("copy[i] > 0", "i > 0", 2)]
)
def test_each_output_is_gated(tmp_path, old, new, output):
    with pytest.raises(RejectedError) as miss:
        passes_the_audit(Export(THREE, "cpu", template=written(tmp_path, ROWS.replace(old, new))))
    assert f"output {output}" in miss.value.detail


def test_a_launch_that_names_no_stream_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="mine.cu:22: this launch names no stream"):
        Export(THREE, "cpu", template=written(tmp_path, ROWS.replace(", stream>>>", ">>>"))).agrees()
    with pytest.raises(InputError, match='mine.cu:3: a function needs the argument "stream"'):
        written(tmp_path, ROWS.replace(', "stream"', ""))


def test_pytorch_waits_for_an_early_result_but_cannot_come_between(tmp_path):
    problem = problem_of("y = -x\nz = y.sort(1)[0]\nreturn z, y.abs(), z.exp()", "torch.randn(3, 9)")
    text = NEGATE.replace("DEFINITION", "#define BLOCK 32").replace("float* out", "float* size, float* out")
    text = text.replace('"out"', '"out[0]", "out[1]"').replace("out[i] = -x[i]", "size[i] = fabsf(out[i] = -x[i])")
    template = written(tmp_path, text.replace("[[", 'replaces = ["neg", "abs_1"]\n[['))
    Export(problem, "cpu", template=template).agrees()
    with pytest.raises(InputError, match="mine.cu:3: PyTorch would compute getitem in the middle"):
        candidate_of(written(tmp_path, text.replace("[[", 'replaces = ["neg", "exp"]\n[[')), problem)


@pytest.mark.parametrize(
    "definition",
    [
        "#define BLOCK 64",
        "  #  define BLOCK (2 * \\\n 32) /* of\n threads */",
        "#ifndef BLOCK\n#define BLOCK 64\n#endif",
        "#if 1\n#define BLOCK 64u  // wide\n#else\n#define BLOCK 128\n#endif",
        "constexpr int WARPS = 2, BLOCK = 32 * WARPS;",
        '#include "sizes.h"',
    ],
)
def test_a_definition_takes_the_knobs_value(tmp_path, definition):
    template = negate(
        tmp_path, f"{definition}\nstatic_assert(BLOCK == 32);", {"sizes.h": "#define BLOCK 64"}, BLOCK=[32]
    )
    assert error_of(template) == ""


def test_the_files_own_value_is_tried_first_and_needs_no_knob(tmp_path):
    assert candidate_of(negate(tmp_path, "#define BLOCK 64u", BLOCK=[32, 64])).config == {"BLOCK": 64}
    text = NEGATE.replace("[[", 'constraints = ["BLOCK == 64"]\n[[').replace("DEFINITION", "constexpr int BLOCK = 64;")
    Export(NEGATION, "cpu", template=written(tmp_path, text), family="custom").agrees()


def test_an_export_takes_no_batch_that_breaks_a_constraint(tmp_path):
    text = NEGATE.replace("[[", 'constraints = ["cdiv(x.numel, BLOCK) <= 1"]\n[[').replace("i += BLOCK", "i = count")
    template = written(tmp_path, text.replace("DEFINITION", "#define BLOCK 512"), BLOCK=[512])
    export, too_many = Export(NEGATION, "cpu", template=template, family="custom"), torch.randn(6, 90)
    export.agrees(torch.randn(5, 90))
    with pytest.raises(ValueError, match=r"sizes with cdiv\(x.numel, BLOCK\) <= 1"):
        export.ours(too_many)
    exec(module_text(export.program), module := {})
    with pytest.warns(UserWarning, match="falls back"):
        assert torch.equal(module["ModelNew"]()(too_many), -too_many)


@pytest.mark.parametrize("definition", ["#define FAST", "#ifndef FAST\n#define FAST 1\n#endif", "// #define FAST"])
def test_a_switch_that_is_off_is_not_defined(tmp_path, definition):
    template = negate(
        tmp_path, f"#define BLOCK 64\n{definition}\n#ifdef FAST\n#error on\n#else\n#error off\n#endif", FAST=[0, 1]
    )
    assert [error_of(template, FAST=value).split()[-1] for value in (0, 1)] == ["off", "on"]


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("", " has no #define or constant TILE to vary. It has: BLOCK"),
        ("#define TILE 4", ":2: the knob TILE reaches neither"),
        ("#ifndef TILE\n#define TILE 4\n#endif", ":2: the knob TILE reaches neither"),
        ("#define TILE(i) 4\nint a = TILE(1);", ":2: the knob TILE reaches neither"),
        ("__device__ int twice(int TILE) { return 2 * TILE; }", ":2: the knob TILE reaches neither"),
        ("#ifdef TILE\n#endif", ":2: the code asks only whether TILE is defined"),
    ],
)
def test_a_knob_that_would_change_nothing_is_refused(tmp_path, definition, message):
    with pytest.raises(InputError, match=f"mine.cu{message}"):
        candidate_of(negate(tmp_path, f"#define BLOCK 64\n{definition}", TILE=[2, 4]))


HEADERS = {
    "lib/one.h": '#pragma once\n#include "deep/two.h"\n#include <stdio.h>\nconstexpr int ONE = TWO - 1;',
    "lib/deep/two.h": "#ifndef TWO_H\n#define TWO_H\nconstexpr int TWO = 2;\n"
    '#include "../one.h"\n#include "top.h"\n#endif',
    "top.h": "// a comment\n#pragma once\n#define BLOCK 64\nconstexpr int TOP = 3;\n",
    "twice.inc": "constexpr int NAME = 4;",
    "unused.h": "#error never",
}
INCLUDES = """#ifdef NOT_HERE
#include "lib/one.h"
#include <hip/hip_runtime.h>
#endif
/*
#include "unused.h"
*/
#include <lib/one.h>  /* as with
  -I. */
#include "./lib/one.h"
#include "cuda_runtime.h"
#define NAME A
#include "twice.inc"
#undef NAME
#define NAME B
#if __has_include("twice.inc")
#include "twice.inc"
#endif
static_assert(ONE + TWO + TOP + A + B == 14);"""


def test_headers_are_included_as_a_compiler_does_and_an_export_carries_them(tmp_path, device):
    template = negate(tmp_path / "a folder", INCLUDES, HEADERS, BLOCK=[32])
    shutil.rmtree(tmp_path / "a folder")
    assert template.headers.keys() == HEADERS.keys() - {"unused.h"}
    Export(NEGATION, device, template=template, family="custom").agrees()


def test_an_edit_of_a_header_makes_another_stage(tmp_path):
    edits = [{}, {"unused.h": ""}, {"top.h": HEADERS["top.h"].replace("64", "32")}]
    first, same, other = (candidate_of(negate(tmp_path, INCLUDES, HEADERS | edit)).stage.key for edit in edits)
    assert first == same != other


@pytest.mark.parametrize(
    ("file", "old", "new", "place"),
    [
        ("lib/deep/two.h", "= 2", "= zwei", "lib/deep/two.h:3:"),
        ("lib/one.h", "TWO - 1", "zwei - 1", "lib/one.h:4:"),
        ("lib/one.h", "stdio.h", "missing.h", "lib/one.h:3:"),
        ("lib/one.h", "stdio.h", "torch/extension.h", "lib/one.h:3:.*#ifndef AUTOTUNE"),
        ("twice.inc", "constexpr int NAME = 4;", '#include "twice.inc"', "twice.inc:1:.*includes itself"),
        ("mine.cu", "#endif\n/*", "#endif\nint a = b;\n/*", "mine.cu:13:"),
        ("mine.cu", ', "x.numel"', "", "mine.cu:4:.*arguments do not fit"),
        ("mine.cu", "const float* x", "const int* x", "mine.cu:4:.*a tensor keeps its type"),
        ("mine.cu", "== 14", "== 15", "mine.cu:27:"),
    ],
)
def test_the_compiler_speaks_of_the_users_file_and_line(tmp_path, file, old, new, place):
    files = HEADERS | {"mine.cu": NEGATE.replace("DEFINITION", INCLUDES)}
    files[file] = files[file].replace(old, new)
    with pytest.raises(InputError, match=f"^{place}"):
        raise InputError(error_of(written(tmp_path, "", files)))


def test_shuffles_keep_to_their_width(tmp_path, device):
    groups = "x.view(4, 8)"
    moved = f"{groups}[:, 3:4] + {groups}.flip(1) + 2 * torch.cat([{groups}[:, 1:], {groups}[:, 7:]], 1)"
    problem = problem_of(f"{moved} + 3 * torch.cat([{groups}[:, :1], {groups}[:, :7]], 1)", "torch.randn(32)")
    shuffles = "__shfl_sync(~0u, x[i], 3, 8) + __shfl_xor_sync(~0u, x[i], 7, 8) + 2 * __shfl_down_sync(~0u, x[i], 1, 8)"
    text = NEGATE.replace("DEFINITION", "#define BLOCK 32").replace(
        "-x[i]", f"{shuffles} + 3 * __shfl_up_sync(~0u, x[i], 1, 8)"
    )
    Export(problem, device, template=written(tmp_path, text), family="custom").agrees()


EXPRESSIONS = [
    "-(-x.numel // 64)",
    "-x.numel % WIDE",
    "cdiv(x.numel, 2 * 32)",
    "2 * ONE",
    "max(1e-6, 1e-12)",
    "min(-WIDE, 2.5)",
    "7.5 // 2",
    "65536 * 65536",
    "max(lowest, 3)",
    "True",
]
AS_PEOPLE_WRITE = """/* autotune
[[launch]]
kernel = "listed"
grid = 1
block = 2
shared = 16
arguments = ["x + 1", "out", "x.numel // (x.numel - x.numel)", EXPRESSIONS]
*/
#define WIDE 64u
#define ONE 2 - 1
#define cdiv(a, b) (a + b - 1) / b
__global__ void listed(const float* x, float* out, int by_zero, PARAMETERS) {
  static __shared__ float a[2];
  __shared__ static unsigned b[2];
  __shared__ alignas(16) float c[2];
  extern __shared__ __attribute__((aligned(16))) float d[];
  const int i = threadIdx.x;
  a[i] = c[i] = d[i] = i, b[i] = 0;
  atomicAdd(b + i, 1);
  __syncthreads();
  const float values[] = {NAMES};
  for (int at = 0; !i && at < sizeof values / 4; ++at) out[at] = values[at] * a[1] * b[1] * c[1] * d[1];
}
"""


def as_people_write(folder):
    names = [f"v{at}" for at in range(len(EXPRESSIONS))]
    text = AS_PEOPLE_WRITE.replace("EXPRESSIONS", str(EXPRESSIONS)[1:-1]).replace("NAMES", ", ".join(names))
    problem = problem_of(f"x[:{len(names)}].clamp(self.lowest)", "torch.randn(270)", "self.lowest = -math.inf")
    return problem, written(folder, text.replace("PARAMETERS", ", ".join(f"float {name}" for name in names)))


def test_the_head_computes_as_python_does_and_shared_memory_has_many_spellings(tmp_path, device):
    problem, template = as_people_write(tmp_path)
    names = {"x": SimpleNamespace(numel=270), "WIDE": 64, "ONE": 1, "lowest": -math.inf, **FUNCTIONS}
    wanted = torch.tensor([eval(each, names) for each in EXPRESSIONS])
    assert Export(problem, device, template=template, family="custom").run().tolist() == wanted.tolist()


def test_a_file_with_no_head_is_told_what_it_needs(tmp_path):
    with pytest.raises(InputError, match='mine.cu:1: .*/\\* autotune.*kernel = "scale"'):
        written(tmp_path, "__global__ void __launch_bounds__(256) scale(float* x) {}")


USING_LIBRARIES = {
    "row_sums.cu": problem_of("x.sum(1), x.amax()", "torch.randn(7, 300)"),
    "product.cu": replace(
        problem_of("a @ b + a", "torch.randn(32, 48), torch.randn(48, 48)", "", "a, b"), dtype="float16"
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", USING_LIBRARIES)
def test_cudas_libraries_run_on_a_gpu(name):
    export = Export(USING_LIBRARIES[name], "cuda", template=Template.read(LIBRARIES / name), family="custom")
    export.agrees(tolerance=2e-2 if name == "product.cu" else 1e-4)
    passes_the_audit(export)
    torch.cuda.synchronize()


@pytest.mark.slow
@pytest.mark.nvcc
def test_cub_and_cooperative_groups_compile_with_a_knob_that_cub_also_names():
    template = Template.read(LIBRARIES / "row_sums.cu")
    source = candidate_of(template, USING_LIBRARIES["row_sums.cu"]).source("cuda")
    assert b"DeviceReduce" in build_portable({source: "sums"}, "90")[source]


@pytest.mark.slow
@pytest.mark.nvcc
def test_with_no_gpu_wmma_is_compiled_and_said_not_to_have_run(tmp_path):
    (tmp_path / "p.py").write_text(problem_text("a @ b + a", "torch.randn(32, 48), torch.randn(48, 48)", "", "a, b"))
    shutil.copy(LIBRARIES / "product.cu", tmp_path)
    same = ["p.py", "--dtype", "float16", "--device", "cpu"]
    said = autotune("search", *same, "--template", "product.cu", status=1, cwd=tmp_path)["error"]
    assert "product.cu compiles with nvcc for sm_90" in said and "not run, gated or timed" in said
    autotune("export", *same, "--template", "product.cu", "-o", "out.py", status=1, cwd=tmp_path)
    assert not (tmp_path / "out.py").exists()

    (tmp_path / "product.cu").write_text((LIBRARIES / "product.cu").read_text().replace("mma_sync", "mma_synk"))
    said = autotune("search", *same, "--template", "product.cu", status=1, cwd=tmp_path)["error"]
    assert "product.cu(22)" in said and "mma_synk" in said
