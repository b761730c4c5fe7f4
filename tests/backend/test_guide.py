"""docs/templates.md, run as it is written."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from autotune.frontend.live import plan
from autotune.kernels.families import families
from autotune.runtime.live import native, program
from tests.helpers.harness import ROOT, autotune

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs" / "examples"
GUIDE = (ROOT / "docs" / "templates.md").read_text().partition("\n## Reference")[0]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_guides_code_is_that_of_the_examples():
    files = [path.read_text() for path in EXAMPLES.iterdir() if path.is_file()]
    pieces = [piece for block in (*blocks("cuda"), *blocks("python")) for piece in block.split("...\n")]
    assert len(pieces) > 4
    for piece in pieces:
        assert any(piece.strip() in text for text in files), piece


def test_the_guides_commands_tune_and_export_the_users_kernel(folder):
    commands = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    assert [words for words in commands if words[0] != "autotune"] == [["cd", "docs/examples"], ["python", "llama.py"]]
    search, export = (autotune(*words[1:], cwd=folder) for words in commands if words[0] == "autotune")
    assert (search["trials"], search["failures"], export["verification"]["correct"]) == (3, {}, True)
    text = (folder / "submission.py").read_text()
    assert f"#define BLOCK {search['best']['config']['BLOCK']}\n" in text and "float block_sum(" in text

    header = folder / "block_sum.cuh"
    header.write_text(header.read_text().replace("distance = 16", "distance = 8"))
    assert "has been edited" in autotune("export", "add_rms_norm.py", "-o", "old.py", cwd=folder)["warnings"][0]
    again = autotune(*commands[1][1:], status=1, cwd=folder)
    assert (again["new_trials"], again["failures"]) == (3, {"wrong": 3})


def test_the_guides_kernels_run_in_both_passes_of_a_llama(folder, monkeypatch):
    """Without the built-in families, whose thirty stages have tests of their own."""
    pytest.importorskip("transformers")
    monkeypatch.setattr(plan, "families", lambda: {"custom": families()["custom"]})
    ran = []

    class Noted(native.Launches):
        def __init__(self, libraries, device, launches, **words):
            super().__init__(libraries, device, launches, **words)
            self.files = [libraries[name]._name for name, *_ in launches]

        def __call__(self, *arguments):
            ran.extend(self.files)
            super().__call__(*arguments)

    monkeypatch.setattr(program, "Launches", Noted)
    made = runpy.run_path("llama.py", run_name="__main__")
    model, tokens = made["model"], made["tokens"]
    symbols = (b"custom8rms_normI", b"custom12add_rms_normI", b"custom15weight_gradientI")
    counts = [sum(symbol in Path(file).read_bytes() for file in ran) for symbol in symbols]
    assert all(counts) if tokens.is_cuda else counts == [3, 2, 2]  # recording a CUDA graph launches them again

    gradients = [weight.grad.clone() for weight in model.parameters()]
    model.zero_grad()
    (loss := model(tokens, labels=tokens, use_cache=False).loss).backward()
    torch.testing.assert_close(made["loss"], loss, atol=0.02, rtol=0)
    for ours, weight in zip(gradients, model.parameters(), strict=True):
        torch.testing.assert_close(ours, weight.grad, atol=0.05 * float(weight.grad.abs().max()), rtol=0.05)
