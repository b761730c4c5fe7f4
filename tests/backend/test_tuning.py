"""The one line as users write it, with the search, the gate and the store behind it."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import autotune
from autotune.backend import tuning
from autotune.errors import InputError
from autotune.runtime import dense
from tests.helpers.sandbox import wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import gc, json, sys, torch, weakref

x = torch.randn(5, 201, device={device!r})
fast = torch.compile(lambda x: -x, backend="autotune", options={options!r})
right, first = torch.equal(result := fast(x), -x), weakref.ref(result)
del result
gc.collect()
assert first() is None, "tuning keeps the first call's result"
print(json.dumps({{"right": right, "tuned": "optuna" in sys.modules}}))
"""


def start(sandbox, **options):
    """A script with no main guard, beside the sandbox's copy of the package."""
    script = sandbox.folder / "script.py"
    options |= {"study": str(sandbox.study), "library": False}
    script.write_text(textwrap.dedent(SCRIPT).format(device=sandbox.device, options=options))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.Popen([sys.executable, script], env=sandbox.environment, preexec_fn=default_interrupt, **pipes)


def finish(process):
    output, log = process.communicate(timeout=600)
    assert process.returncode == 0 and "Traceback" not in log, log
    assert (found := json.loads(output))["right"]
    return found["tuned"], log


def runs_in(study):
    return autotune.show(study=study)["models"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"trails": 3}}, "no option 'trails'"),
        ({"options": {"trials": 0}}, "at least 1"),
        ({"options": {"timeout": "5m"}}, "a number of seconds"),
        ({"options": {"gate": "none"}}, "'evaluator' or 'accuracy'"),
        ({"options": {"frozen": "no"}}, "True or False"),
        ({"mode": "max-autotune"}, "has no mode"),
    ],
)
def test_a_bad_option_is_an_error(keywords, message):
    with pytest.raises((InputError, torch._dynamo.exc.BackendCompilerFailed), match=message):
        torch.compile(torch.exp, backend="autotune", **keywords)(torch.ones(3))


def test_two_processes_tune_once_through_crashes_and_a_third_starts_from_their_result(sandbox):
    sandbox.faults(FAULT=["crashes", "wrong_below_zero", "writes_its_input", "none"])
    for process in [start(sandbox, trials=4) for _ in range(2)]:
        finish(process)
    [run] = runs_in(sandbox.study)
    assert (run["trials"], sum(run["failures"].values())) == (4, 3) and run["best"]["config"] == {"FAULT": "none"}

    built = sorted(sandbox.cache.glob("*.so"))
    assert finish(start(sandbox, trials=4))[0] is False
    assert sorted(sandbox.cache.glob("*.so")) == built != []
    wait_until(lambda: not sandbox.processes())


def test_ctrl_c_leaves_the_best_model_so_far(host_sandbox):
    host_sandbox.faults(FAULT=["none"], BUILD=range(500))
    process = start(host_sandbox, trials=500)
    while "trials," not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert "checking the best so far" in finish(process)[1]
    [run] = runs_in(host_sandbox.study)
    assert run["submission"] and 0 < run["trials"] < 500


@torch.no_grad()
def test_a_folder_named_autotune_in_the_working_directory_is_not_read(device, launched, tmp_path, monkeypatch):
    (tmp_path / "autotune").mkdir()
    (tmp_path / "autotune" / "draft.py").write_text("def unfinished(")
    monkeypatch.chdir(tmp_path)
    x, options = torch.randn(5, 201, device=device), {"trials": 1, "library": False, "study": tmp_path / "study.db"}
    assert torch.equal(torch.compile(lambda x: -x, backend="autotune", options=options)(x), -x)
    assert launched["pointwise"] == 1


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        return nn.functional.dropout(self.norm(self.linear(x.mul_(2)))).tanh()


@torch.no_grad()
def test_tuning_leaves_tensors_buffers_and_random_state_as_one_call_does(device, launched, tmp_path, capsys):
    outcomes, options = [], {"trials": 1, "library": False, "study": tmp_path / "study.db"}
    for keywords in ({"backend": "autotune", "options": options}, {"backend": "aot_eager"}):
        torch.manual_seed(0)
        model, x = Tracking().to(device), torch.randn(8, 16, device=device)
        result = torch.compile(model, **keywords)(x)
        outcomes.append((result, x, model.state_dict(), torch.rand(3), torch.rand(3, device=device)))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)
    assert launched["matmul"] and ("ran on the host" in capsys.readouterr().err) == (device == "cpu")


@torch.no_grad()
def test_models_share_the_trials_of_equal_stages_and_a_new_size_inherits(launched, tmp_path):
    options = {"trials": 5, "study": tmp_path / "study.db", "gate": "evaluator"}
    norm = nn.LayerNorm(24)
    torch.compile(norm, backend="autotune", options=options)(torch.randn(4, 24))
    model = nn.Sequential(norm, nn.Linear(24, 8))
    fast = torch.compile(model, backend="autotune", options=options)
    for rows in (4, 6, 9):
        torch.testing.assert_close(fast(x := torch.randn(rows, 24)), model(x), atol=1e-4, rtol=1e-4)
    dynamic, static, first = runs_in(options["study"])
    assert {trial["ms"] for trial in first["top"]} < {trial["ms"] for trial in static["top"]}
    assert (first["trials"], static["trials"], dynamic["trials"]) == (5, 10, 2 * tuning.TRIALS_AT_A_NEW_SIZE)
    assert static["gate"] == "evaluator" and launched["reduce"] == 4


def test_with_no_time_the_model_still_runs_and_says_what_is_untried(tmp_path):
    options, x = {"timeout": 0, "study": tmp_path / "study.db"}, torch.randn(7, 3)
    assert torch.equal(torch.compile(torch.cosh, backend="autotune", options=options)(x), x.cosh())
    [run] = runs_in(options["study"])
    assert not run["submission"] and [part["reason"] for part in run["parts"]] == ["untried"]


def test_a_worker_and_its_kernels_get_memory_for_autograds_zeros(tmp_path):
    zeros = torch._efficientzerotensor(3, 4)
    for copy in (*torch.load(tuning._saved([zeros], tmp_path)), dense(zeros, (3, 4), zeros.dtype, zeros.device)):
        assert copy.data_ptr() and torch.equal(copy, torch.zeros(3, 4))


def test_a_worker_gets_operands_that_show_one_memory_in_two_types(tmp_path):
    pairs = torch.randn(3, 4, 2)
    operands = [pairs, torch.view_as_complex(pairs).t(), pairs[1], 7]
    copies = torch.load(tuning._saved(operands, tmp_path))
    torch.testing.assert_close(copies, operands, rtol=0, atol=0, check_stride=True)
    assert copies[0].untyped_storage() is copies[2].untyped_storage()
