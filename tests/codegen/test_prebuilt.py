"""`export --prebuilt`: files that run where nothing can be built, and never run a binary that is not their source's."""

import ctypes
import os
import re
import warnings
from pathlib import Path

import pytest
import torch

from autotune.codegen.module import module_text
from autotune.codegen.submission import split_header, with_header
from autotune.errors import InputError
from autotune.measure.build.portable import parse_archs
from autotune.measure.build.prebuilder import Prebuilder
from autotune.measure.results import RAN_PREBUILT
from autotune.runtime.building import architecture
from autotune.runtime.prebuilt import Binary, driver_lack, load_from_memory
from tests.helpers.bare import binaries_run_bare
from tests.helpers.harness import PROBLEMS, SMALL, Export, problem_of, problem_text, sets
from tests.helpers.sandbox import autotune

FORMATS = ["submission", "module"]


def prebuilt(text, *archs):
    return Prebuilder().run({Path("out.py"): text}, archs)[Path("out.py")]


def texts_of(export, device):
    lines = [f"Tuned on: a GPU (sm_{architecture(torch.device(device))}); torch"] * (device == "cuda")
    submission = with_header(lines, export.text)
    return {"submission": submission, "module": module_text(export.program, split_header(submission)[0])}


class Shipped:
    def __init__(self, device):
        self.export = Export(problem_of("x * 0.375", "torch.rand(5, 40)"), device)
        self.plain = texts_of(self.export, device)
        self.texts = {format: prebuilt(text) for format, text in self.plain.items()}
        [self.x] = self.export.inputs

    def run(self, text):
        exec(text, namespace := {})
        with torch.no_grad():
            return namespace["ModelNew"]()(self.x)

    def assert_refused(self, format, text, why):
        if format == "submission":
            with pytest.raises(RuntimeError, match=f"{why}.*no C\\+\\+ compiler"):
                self.run(text)
            return
        with pytest.warns(UserWarning, match=f"falls back.*{why}.*no C\\+\\+ compiler") as warned:
            assert torch.equal(self.run(text), self.x * 0.375)
        assert len(warned) == 1


@pytest.fixture(scope="module")
def shipped(device):
    return Shipped(device)


@pytest.fixture
def no_compiler(shipped, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))


def with_a_changed_letter(text):
    at = text.index("\n", text.index("PREBUILT.append(") + 400) + 1
    return text[:at] + "AB"[text[at] == "A"] + text[at + 1 :]


def test_the_spellings_of_an_architecture():
    assert parse_archs(["80", "sm_86,8.9", "90a", 9.0, "SM_120 compute_75", "10.0"]) == [
        "80",
        "86",
        "89",
        "90",
        "120",
        "75",
        "100",
    ]
    for wrong in ("", "8", "hopper", "8.6+PTX", "sm_52", "80a", "9.00", "-80", "８０"):
        with pytest.raises(InputError, match="--arch"):
            parse_archs(wrong)


def test_a_driver_of_the_same_major_version_will_do():
    assert driver_lack(12080, 12020) is None and driver_lack(12080, 13000) is None
    assert driver_lack(13000, 12040) == "they need a driver for CUDA 13, and this machine's is for CUDA 12.4"


def test_no_bytes_spell_a_banned_word():
    content = os.urandom(1 << 16)
    binary = Binary.of(content, "label")
    assert not re.search('[aeiouy"\\\\]', binary.text)
    assert binary.content("label") == content and binary.content("another") is None


@pytest.mark.parametrize("format", FORMATS)
def test_it_runs_without_a_compiler_however_it_was_saved(shipped, no_compiler, tmp_path, format):
    text = shipped.texts[format]
    assert "needs only torch and a driver" in text and split_header(shipped.plain[format])[1] in text
    with warnings.catch_warnings(action="error", category=UserWarning):
        for saved in (text, b"\xef\xbb\xbf" + text.replace("\n", " \r\n").encode()):
            assert torch.equal(shipped.run(saved), shipped.x * 0.375)
    assert not any(tmp_path.iterdir())


def test_a_submission_still_suits_the_static_checker(shipped):
    code = re.sub(r"(#|//).*", "", shipped.texts["submission"])
    assert not re.search(r"\b(try|except|pass|threading)\b|import autotune|from autotune", code)
    assert "__global__" in code and "load_inline" in code


def test_an_edited_kernel_is_built_from_its_source(shipped):
    with pytest.warns(UserWarning, match="built from source.*source in the file has changed"):
        assert torch.equal(shipped.run(shipped.texts["submission"].replace("0.375f", "0.5f")), shipped.x * 0.5)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda text: text.replace("0.375f", "0.5f"), "source in the file has changed"),
        (lambda text: text.replace('"-O1"', '"-O2"'), "source in the file has changed"),
        (with_a_changed_letter, "they are damaged"),
        (lambda text: re.sub(r"'(host|\d+)'\): Binary", "'75'): Binary", text), "they are for sm_75, not"),
        (lambda text: re.sub(r"\(Prebuilt\('\w+'", "(Prebuilt('s390x'", text), "for an s390x processor"),
    ],
    ids=["source", "flags", "damage", "card", "processor"],
)
def test_a_binary_that_does_not_fit_is_never_loaded(shipped, no_compiler, format, edit, why):
    text = edit(shipped.texts[format]) + "open_from_memory = None\n"
    shipped.assert_refused(format, text, why)


def test_the_loaders_own_complaint_is_told(shipped, no_compiler):
    text = shipped.texts["submission"] + "Binary.content = lambda *labels: b'no library' * 20\n"
    shipped.assert_refused("submission", text, "do not load here .*invalid ELF header")


def test_libraries_from_memory_keep_no_descriptor_and_are_not_mistaken_for_each_other(shipped):
    exec(shipped.texts["submission"], namespace := {})
    shipped.run(shipped.texts["submission"])  # which loads libcudart
    [(labels, binary)] = namespace["PREBUILT"][0]._kernels.items()
    before, content = os.listdir("/proc/self/fd"), binary.content(*labels)
    first, second = (ctypes.CDLL(load_from_memory(content + bytes(padding))) for padding in (1, 2))
    assert first._handle != second._handle and os.listdir("/proc/self/fd") == before


def test_it_does_without_the_private_names_that_only_save_time(shipped, no_compiler, monkeypatch):
    for name in ("TensorGuards", "_empty_strided_cuda"):
        monkeypatch.delattr(torch._C._dynamo.guards, name)
    assert torch.equal(shipped.run(shipped.texts["submission"]), shipped.x * 0.375)
    monkeypatch.delattr(torch._C, "_len_torch_dispatch_stack")
    with pytest.raises(ImportError, match=r"needs torch\._C\._len_torch_dispatch_stack, which torch 2"):
        shipped.run(shipped.texts["submission"])


def test_a_card_that_a_kernel_does_not_fit_is_refused_at_export(shipped):
    text = re.sub(r"runs_on=\[.*\]\)", "runs_on=[(90, 90)])", shipped.plain["submission"])
    with pytest.raises(InputError, match=r"--arch 86: .* pointwise_0 of out.py needs a GPU of sm_90, for its instr"):
        prebuilt(text, "86")


@pytest.mark.slow
@pytest.mark.nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine without a driver")
def test_a_gpus_export_is_written_without_a_gpu_and_asks_for_a_driver(shipped, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    text = prebuilt(with_header(["Tuned on: a GPU (sm_90); torch"], shipped.export.text), "80")
    assert "Prebuilt for sm_90, where the gate" in text and "NEVER RUN, gated or timed, for sm_80." in text
    exec(text, namespace := {})
    [binaries], source = namespace["PREBUILT"], namespace["PRELUDES"]["cuda"] + namespace["POINTWISE_0"].body
    assert re.search(r"a driver for CUDA 1\d, and this machine's is missing", binaries.find(source, "80").failure)
    assert "for sm_90 and sm_80, not sm_86" in binaries.find(source, "86").failure
    for labels, binary in binaries._kernels.items():
        assert b"-arch sm_" + labels[1].encode() in (content := binary.content(*labels)) and b"libtorch" not in content
        assert ctypes.CDLL(load_from_memory(content)).run


@pytest.mark.slow
def test_a_group_of_stages_runs_bare(device, tmp_path):
    layers = "self.table, self.bias = nn.Embedding(3, 40), nn.Parameter(torch.randn(40))"
    forward = "for _ in range(3):\n    x = (x + self.bias).cumsum(1).softmax(0)\nreturn x"
    export = Export(problem_of(forward, "torch.rand(5, 40)", layers), device)
    assert "LAUNCHER = " in export.text
    for format, text in texts_of(export, device).items():
        (path := tmp_path / f"{format}.py").write_text(prebuilt(text))
        assert binaries_run_bare(path, export.model, [], export.inputs, tmp_path) > 1


@pytest.mark.slow
def test_87_from_search_to_a_bare_machine_and_through_the_gate(device, tmp_path):
    same, here = [PROBLEMS / "87.py", "--device", device, *sets(SMALL | {"out_channels": 16})], {"cwd": tmp_path}
    autotune("search", *same, "--trials", 1, "--no-library", **here)
    assert "goes with --prebuilt" in autotune("export", *same, "-o", "a.py", "--arch", 80, status=2, **here)["error"]
    folder = ["--format", "kernelbench-run", "my run", "--level", 2]
    report = autotune("export", *same, *folder, "--prebuilt", **here)
    assert report["prebuilt"] == {"gated": [architecture(torch.device(device))], "never_run": []}
    path = tmp_path / report["output"]

    exec((PROBLEMS / "87.py").read_text(), problem := {})
    arguments, x = [8, 16, 3, 0.5, 0.2], torch.rand(2, 8, 14, 20, device=device)
    assert binaries_run_bare(path, problem["Model"](*arguments).to(device), arguments, [x], tmp_path) == 1

    no_tools = {**os.environ, "PATH": "", "CXX": "no-such-compiler"}
    assert RAN_PREBUILT in autotune("eval", *same, path, env=no_tools, **here)["checks"]
    (other := tmp_path / "other.py").write_text(with_a_changed_letter(path.read_text()))
    assert "damaged" in autotune("eval", *same, other, status=1, **here)["detail"]
    other.write_text(path.read_text().replace("- 0.2f", "- 0.20f"))
    verdict = autotune("eval", *same, other, **here)
    assert RAN_PREBUILT not in verdict["checks"] and "not on its binaries" in " ".join(verdict["notes"])


@pytest.mark.slow
def test_a_suites_folder(device, tmp_path):
    (level := tmp_path / "level1").mkdir()
    (level / "3_twice.py").write_text(problem_text("x * 2", "torch.rand(4, 24)"))
    same = [level, "--device", device, "--no-library"]
    autotune("suite", *same, "--trials", 1, cwd=tmp_path)
    [file] = autotune("export", *same, "--format", "kernelbench-run", "run", "--prebuilt", cwd=tmp_path)[
        "files"
    ].values()
    exec((level / "3_twice.py").read_text(), problem := {})
    assert binaries_run_bare(tmp_path / file, problem["Model"](), [], [torch.rand(4, 24, device=device)], tmp_path) == 1
