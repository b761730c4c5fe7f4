"""From a study to a bundle, and from a bundle to a running model."""

import inspect
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import autotune
from autotune.backend import backward, bundled, ready, rewrites, storing, tuning
from autotune.codegen import bundle as folders
from autotune.errors import InputError
from autotune.frontend.live.plan import LiveGraph
from autotune.frontend.precision import with_tf32_products
from autotune.measure.build import toolchain
from autotune.report import files
from autotune.runtime.live import program
from tests.helpers import sandbox
from tests.helpers.bundles import Net, Scaled, released, stored_defaults, weighted

SAMPLES = Path(__file__).with_name("bundles")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples hold x86 code")

DEPLOYED = """
import os, sys, warnings, torch, torch._dynamo
from torch import nn

NET

def watch(event, arguments):
    is_write = event == "open" and isinstance(arguments[0], str) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_write |= event == "os.mkdir" and not os.path.isdir(arguments[0])
    if is_write or event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "sqlite3.connect"):
        print(event, arguments)

sys.addaudithook(watch)
sys.modules.update(dict.fromkeys(["optuna", "sqlalchemy", "setuptools", "ninja"]))
from autotune.backend import compile_graph

for layers, action in ((2, "error"), (3, "ignore")):
    warnings.filterwarnings(action, "autotune")
    torch.compiler.reset()
    model, x = Net(layers), torch.randn(4, 16)
    fast = torch.compile(model, backend=compile_graph, options={"bundle": sys.argv[1]})
    torch.testing.assert_close(*(torch.autograd.grad(it(x).sum(), model.parameters()) for it in (fast, model)))
assert "/memfd:autotune" in open("/proc/self/maps").read()
"""


def compiled(function, bundle, dynamic=None, **options):
    return torch.compile(function, backend="autotune", dynamic=dynamic, options={"bundle": bundle, **options})


def exported(folder, call, **changes):
    """The bundle of what `call` compiles, given the options."""
    torch.compiler.reset()
    with stored_defaults(**changes):
        call({"study": folder / "study.db"})
    autotune.export(output=folder / "bundle", format="bundle", study=folder / "study.db")
    return folder / "bundle"


def assert_runs(model, bundle, *inputs, **how):
    with torch.no_grad():
        torch.testing.assert_close(compiled(model, bundle, **how)(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)


def rewrite_manifest(folder, change):
    """Changes it, and gives it the checksum that then fits."""
    fields = json.loads((folder / folders.MANIFEST).read_text())
    del fields["checksum"]
    change(fields)
    (folder / folders.MANIFEST).write_text(json.dumps(fields | {"checksum": folders._checksum_of_manifest(fields)}))


@pytest.fixture
def no_planning(monkeypatch):
    """Returns what forbids it."""

    def forbid():
        monkeypatch.setattr(LiveGraph, "of", lambda *given: pytest.fail("A graph is planned."))
        monkeypatch.setattr(rewrites.Rewrites, "_check", lambda *given: pytest.fail("A step is checked again."))

    return forbid


@pytest.fixture(scope="module")
def first_export(device, tmp_path_factory):
    @torch.no_grad()
    def call(options):
        torch.compile(Net().to(device), backend="autotune", options=options)(torch.randn(4, 16, device=device))

    return exported(tmp_path_factory.mktemp("net"), call)


@pytest.fixture
def net(first_export, tmp_path):
    """A bundle that has given no warning yet."""
    return shutil.copytree(first_export, tmp_path / "a bundle")


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLES / "format-1", tmp_path / "sample")


@on_x86
@pytest.mark.parametrize("version", range(1, folders.FORMAT + 1))
def test_the_bundle_of_each_release_runs_whole(version, launched, no_planning):
    """If this fails, users' bundles would. Mend the code, and leave the sample as it is."""
    no_planning()
    torch.testing.assert_close(*released({"bundle": SAMPLES / f"format-{version}"}), check_stride=True)
    assert launched == {"calls": 7, "reduce": 7, "pointwise": 1, "custom": 1}


def test_a_program_gets_no_fewer_names_than_released_ones_may_call():
    text = "unmet = forward = lambda *_: None\nREPLAY = {'static': [], 'copied': [], 'sizes': []}\n"
    text += "torch.ops, math.inf, operator.getitem, _device, Launches, uninitialised, with_strides, backward_by_cudnn\n"
    assert program.LiveProgram.load(text, {}, torch.device("cpu"), replayed=True).unmet() is None


def test_another_instance_runs_from_it_with_its_own_weights(device, net, launched, no_planning):
    no_planning()
    assert_runs(Net().to(device), net, torch.randn(4, 16, device=device))
    assert launched == {"calls": 1, "matmul": 3}


def test_a_changed_model_runs_the_stages_that_are_there_and_warns_once(device, net, launched, caplog):
    x = torch.randn(4, 16, device=device)
    with pytest.warns(
        UserWarning, match=r"1 of its 2 stages .* not together.* PyTorch: linear \(head, 4 x 5\)"
    ) as said:
        assert_runs(Net(classes=5).to(device), net, x)
    assert launched["matmul"] == 2 and len(said) == 1
    torch.compiler.reset()
    with caplog.at_level(logging.INFO, "autotune"):
        assert_runs(Net(layers=3).to(device), net, x)
    assert launched["matmul"] == 2 + 4 and "2 of its 2 stages" in caplog.text


def test_a_gap_is_told_with_what_the_bundle_has(device, net):
    with warnings.catch_warnings(action="error", category=UserWarning):
        with pytest.raises(UserWarning, match=r"lacks Net \(x 5 x 16\): it has Net \(x 4 x 16\)"), torch.no_grad():
            compiled(Net().to(device), net)(torch.randn(5, 16, device=device))
        torch.compiler.reset()
        with pytest.raises(UserWarning, match=r"needs gradients.*torch\.no_grad"):
            compiled(Net().to(device), net)(torch.randn(4, 16, device=device))


@torch.no_grad()
def test_a_later_graph_finds_it_after_a_chdir_and_once_its_folder_is_gone(device, net, launched, monkeypatch):
    monkeypatch.chdir(net.parent)
    fast, x = compiled(Net().to(device), net.name), torch.randn(4, 16, device=device)
    for change in (lambda: None, lambda: monkeypatch.chdir(sandbox.ROOT), lambda: shutil.rmtree(net)):
        change()
        torch.compiler.reset()
        fast(x)
    assert launched["calls"] == 3


def test_an_export_needs_no_ninja(first_export, tmp_path, monkeypatch):
    """pip's is not on the PATH unless its environment is activated."""
    monkeypatch.setattr(toolchain, "ninja", lambda: toolchain.Check("ninja", None, ""))
    assert autotune.export(output=tmp_path, format="bundle", study=first_export.with_name("study.db"))["bytes"]


def test_a_tilde_is_the_home_for_the_export_as_for_the_backend(first_export, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(first_export.with_name("study.db"), tmp_path)
    autotune.export(output="~/bundle", format="bundle", study="~/study.db")
    assert (tmp_path / "bundle" / folders.MANIFEST).is_file()


@on_x86
def test_a_users_template_is_a_stage_like_any_other(sample, launched):
    with pytest.warns(UserWarning, match="1 of its 1 stages"):
        assert_runs(nn.Sequential(Scaled(), Scaled()), sample, torch.randn(4, 16))
    assert launched["custom"] == 2


def test_a_graph_that_differs_in_a_constant_gets_no_kernel(tmp_path, launched):
    def scaled(factor):
        return lambda x: x.tanh() * torch.tensor(factor)

    x = torch.randn(3, 8)
    bundle = exported(tmp_path, lambda options: torch.compile(scaled(2.0), backend="autotune", options=options)(x))
    launched.clear()
    for _ in range(2):  # as an error, the warning stops every call
        with pytest.raises(UserWarning, match="not those that were tuned. It runs in PyTorch"):
            compiled(scaled(3.0), bundle)(x)
    with pytest.warns(UserWarning):
        assert_runs(scaled(3.0), bundle, x)
    assert not launched


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("arch", "75", "built for sm_75, and not for"),
        ("assumes", ["torch.backends.cuda.matmul.fp32_precision = 'tf32'"], "tuned with .*fp32_precision = 'tf32'"),
        ("assumes", ["torch.set_default_dtype(torch.float64)"], "tuned with .*float64"),
        ("machine", "riscv64", "built for riscv64"),
    ],
)
def test_elsewhere_it_runs_in_pytorch_and_says_why(device, net, launched, field, value, reason):
    rewrite_manifest(net, lambda fields: (fields if field in fields else fields["graphs"][0]).update({field: value}))
    with pytest.warns(UserWarning, match=reason):
        assert_runs(Net().to(device), net, torch.randn(4, 16, device=device))
    assert not launched


def test_flags_that_allow_more_and_another_card_or_torch_are_no_obstacle(device, net, launched):
    rewrite_manifest(net, lambda fields: fields["graphs"][0]["gated"].update(device="NVIDIA H20", torch="2.0"))
    with with_tf32_products(), torch.no_grad():
        compiled(Net().to(device), net)(torch.randn(4, 16, device=device))
    assert launched["matmul"] == 3


def test_it_notes_the_flags_that_its_graph_depends_on(tmp_path):
    def call(options):
        with with_tf32_products(), torch.no_grad():
            for function in (Net(), torch.tanh):
                torch.compile(function, backend="autotune", options=options)(torch.randn(4, 16))

    graphs = json.loads((exported(tmp_path, call) / folders.MANIFEST).read_text())["graphs"]
    assert [["tf32" in each for each in graph["assumes"]].count(True) for graph in graphs] == [0, 1]
    assert all("torch.use_deterministic_algorithms(False)" in graph["assumes"] for graph in graphs)


@pytest.mark.slow
def test_graph_breaks_frozen_weights_and_names(tmp_path, launched, no_planning):
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))

        def forward(self, x):
            x = self.layer(x)
            torch._dynamo.graph_break()
            return x.tanh() * torch.tensor([1234.5] * 16)

    x, tuned = torch.randn(4, 16), Broken()

    @torch.no_grad()
    def call(options):
        torch.compile(tuned, backend="autotune", options=options | {"frozen": True})(x)
        torch.compile(weighted, backend="autotune", options=options)(x, x + 1)

    bundle = exported(tmp_path, call)
    report = autotune.export(output=bundle, format="bundle", study=tmp_path / "study.db", model="brok")
    assert "Left out: weighted (x 4 x 16)." in report["warnings"] and not list(bundle.glob("weighted*"))
    everything = b"".join(path.read_bytes() for path in bundle.iterdir())
    for private in (tuned.layer.weight.detach().numpy().tobytes()[:16], b"1234.5", os.fsencode(tmp_path.parents[1])):
        assert private not in everything
    assert os.fsencode(sandbox.ROOT) not in everything
    with pytest.raises(UserWarning, match="tuned with the option frozen=True"):
        assert_runs(Broken(), bundle, x)
    torch.compiler.reset()
    launched.clear()
    no_planning()
    assert_runs(Broken(), bundle, x, frozen=True)
    assert launched["matmul"] == launched["pointwise"] == 1


def test_sizes_outside_the_range_that_was_tuned_run_in_pytorch(tmp_path, launched):
    def call(options):
        torch._dynamo.mark_dynamic(x := torch.randn(6, 8), 0, min=4, max=16)
        torch.compile(lambda x: x.tanh(), backend="autotune", options=options)(x)

    fast = compiled(lambda other_name: other_name.tanh(), exported(tmp_path, call))
    launched.clear()
    torch._dynamo.mark_dynamic(x := torch.randn(9, 8), 0)
    torch.testing.assert_close(fast(x), x.tanh())
    with pytest.warns(UserWarning, match="<= 16"):
        torch.testing.assert_close(fast(x := torch.randn(17, 8)), x.tanh())
    assert launched["calls"] == 1


@pytest.mark.slow
def test_a_backward_without_some_tangents(device, tmp_path, launched, no_planning, monkeypatch):
    def two(x):
        return (y := x.tanh()), (y * y).sum(1)

    def gradients(call):
        return [torch.autograd.grad(sum(map(torch.sum, call(x)[first:])), x) for first in (0, 1)]

    monkeypatch.setattr(backward, "FEW_BYTES", 0)
    x = torch.randn(4, 16, device=device, requires_grad=True)
    bundle = exported(tmp_path, lambda options: gradients(torch.compile(two, backend="autotune", options=options)))
    assert len(json.loads((bundle / folders.MANIFEST).read_text())["graphs"]) == 3
    launched.clear()
    no_planning()
    torch.testing.assert_close(gradients(compiled(two, bundle)), gradients(two))
    assert launched["calls"] == 4


@on_x86
def test_a_step_whose_rewrites_missed_runs_without_them(sample, launched):
    rewrite_manifest(sample, lambda fields: fields.update(steps=dict.fromkeys(fields["steps"], "a gradient is off")))
    inputs = [torch.randn(4, 16, requires_grad=True) for _ in range(2)]
    with pytest.warns(UserWarning, match="without the rewrites.*a gradient is off"):
        compiled(weighted, sample)(*inputs).sum().backward()
    assert not launched


@pytest.mark.nvcc
@pytest.mark.slow
def test_kernels_for_gpus_are_built_without_one(tmp_path, monkeypatch):
    ranges, study = iter([[(0, None)], [(90, 90)]]), tmp_path / "study.db"
    monkeypatch.setattr(storing, "architectures", lambda stage, config: next(ranges))
    with stored_defaults(type="cuda", arch="90"):
        for function in (lambda x: x.tanh(), lambda x: x.cosh()):
            torch.compile(function, backend="autotune", options={"study": study})(torch.randn(4, 16))
    report = autotune.export(output=tmp_path / "bundle", format="bundle", study=study, arch="8.0")
    found = [(graph["arch"], graph["kernels"], graph["whole"]) for graph in report["graphs"]]
    assert found == [("90", 1, True), ("90", 1, True), ("80", 0, False), ("80", 1, True)]
    assert any("sm_80 are only compiled" in each for each in report["warnings"])
    bundle = folders.read_bundle(tmp_path / "bundle", folders.read_manifest(tmp_path / "bundle"))
    assert bundle.cuda_runtime and b"sm_80" in bundle.files[bundle.graphs[-1].stages["pointwise_0"].library]
    assert not any(os.fsencode(os.environ["AUTOTUNE_CACHE"]) in content for content in bundle.files.values())


def test_a_new_study_takes_no_program_from_the_cache_of_a_deleted_one(tmp_path):
    study, old = tmp_path / "study.db", ready.Key("graph", "cached")
    tuning.keep_verdict("step", ready.Key("a", "a"), "", study, [])
    ready.keep(old, study, ready.Ready(None, {}))
    tuning.keep_verdict("step", ready.Key("b", "b"), "", study, [])
    assert ready.find(old, study)
    study.unlink()
    tuning.keep_verdict("step", ready.Key("a", "a"), "", study, [])
    assert not ready.find(old, study)


@pytest.mark.slow
def test_from_a_search_to_a_process_that_can_neither_build_nor_write(tmp_path):
    model, study, options = Net(), tmp_path / "study.db", {"trials": 1, "library": False}
    torch.compile(model, backend="autotune", options=options | {"study": study})(torch.randn(4, 16)).sum().backward()
    environment = {**os.environ, "AUTOTUNE_CACHE": str(tmp_path / "another cache")}
    words = ["export", "--study", study, "--format", "bundle", "-o", tmp_path / "bundle"]
    report = sandbox.autotune(*words, env=environment)
    assert [graph["name"].split()[0] for graph in report["graphs"]] == ["Net.backward", "Net"]
    assert all(graph["kernels"] for graph in report["graphs"]) and "options={'bundle':" in report["log"]

    study.unlink()
    script = DEPLOYED.replace("NET", inspect.getsource(Net))
    bare = {"PATH": "", "HOME": "/nonexistent", "PYTHONPATH": str(sandbox.ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-B", "-c", script, tmp_path / "bundle"]
    done = subprocess.run(command, env=bare, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def _library(folder):
    return next(folder.glob("reduce*.so"))


def _change(path, function):
    path.write_bytes(function(path.read_bytes()))


DAMAGES = {
    "There is no bundle at": lambda folder: (folder / folders.MANIFEST).unlink(),
    "is cut short": lambda folder: _change(folder / folders.MANIFEST, lambda text: text[:-40]),
    "or is no manifest": lambda folder: (folder / folders.MANIFEST).write_text("[]"),
    "has been changed": lambda folder: _change(folder / folders.MANIFEST, lambda it: it.replace(b"false", b"true")),
    "reads up to 1. Upgrade": lambda folder: (folder / folders.MANIFEST).write_text('{"format": 2}'),
    r"\.so is missing": lambda folder: _library(folder).unlink(),
    r"\.so fails its checksum": lambda folder: _change(_library(folder), lambda content: content[:-1]),
    r"\.py fails its checksum": lambda folder: _change(next(folder.glob("*.py")), lambda text: text + b"#"),
    "pointer of Git LFS": lambda folder: _library(folder).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "no file of a bundle": lambda folder: rewrite_manifest(folder, lambda it: it["files"].update({"../x.so": ""})),
    "no checksum of": lambda folder: rewrite_manifest(folder, lambda it: it["graphs"][0].update(program="../x.py")),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_bundle_is_refused_before_anything_is_loaded(sample, message, monkeypatch):
    monkeypatch.setattr(bundled, "load_from_memory", lambda content: pytest.fail("It is loaded."))
    DAMAGES[message](sample)
    with pytest.raises((InputError, torch._dynamo.exc.BackendCompilerFailed), match=message):
        compiled(weighted, sample)(torch.ones(4, 16), torch.ones(4, 16))


def test_text_may_have_been_through_git_or_an_editor(sample):
    clean = folders.read_bundle(sample, folders.read_manifest(sample))
    for path in (sample / folders.MANIFEST, *sample.glob("*.py")):
        _change(path, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    assert folders.read_bundle(sample, folders.read_manifest(sample)) == clean


def test_an_export_replaces_a_bundle_whole_or_not_at_all(first_export, sample, monkeypatch):
    (sample / "README").write_text("mine")
    export = {"output": sample, "format": "bundle", "study": first_export.with_name("study.db")}
    before, replace = folders.read_bundle(sample, folders.read_manifest(sample)), Path.replace

    def full_disk(draft, target):
        if Path(target).name == folders.MANIFEST:
            raise OSError(28, "No space left on device")
        return replace(draft, target)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space"):
        patch.setattr(Path, "replace", full_disk)
        autotune.export(**export)
    assert folders.read_bundle(sample, folders.read_manifest(sample)) == before
    autotune.export(**export)
    assert sorted(os.listdir(sample)) == sorted([*os.listdir(first_export), "README"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"output": "."}, "holds notes.txt and is no bundle"),
        ({"output": "notes.txt"}, "is a file"),
        ({"output": "x" * 300}, "Cannot write x+: File name too long"),  # as where a folder may not be entered
        ({"model": "llama"}, r"It holds: Net \(x 4 x 16\)"),
        ({"study": "missing.db"}, "There is no study"),
        ({"problem": "87.py"}, "does not go with a PROBLEM"),
        ({"verify": True}, "does not go with --verify"),
        ({"options": autotune.Options(dtype="float16")}, "does not go with --dtype"),
        ({"options": autotune.Options(library=False)}, "does not go with --no-library"),
        ({"arch": "hopper"}, "--arch takes"),
        ({"format": "module"}, "takes a PROBLEM"),
    ],
)
def test_a_bad_export_writes_nothing(first_export, tmp_path, monkeypatch, given, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("mine")
    with pytest.raises(InputError, match=message):
        autotune.export(**{"output": "out", "format": "bundle", "study": first_export.with_name("study.db")} | given)
    assert os.listdir() == ["notes.txt"] and Path("notes.txt").read_text() == "mine"


def test_a_file_that_cannot_be_looked_at_is_an_error_of_its_writing(tmp_path):
    files.require_writable(output := tmp_path / ("x" * 300), [tmp_path])
    with pytest.raises(InputError, match="Cannot write .*: File name too long"):
        files.write(output, "")


def test_a_bundle_goes_with_no_option_of_a_search():
    with pytest.raises((InputError, torch._dynamo.exc.BackendCompilerFailed), match="does not go with 'timeout'"):
        compiled(torch.exp, "bundle", timeout=5)(torch.ones(3))
