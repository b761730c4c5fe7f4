"""The package as pip installs it, away from the checkout."""

import subprocess
import sys

import pytest

from tests.helpers.harness import PROBLEMS, ROOT, SMALL, sets
from tests.helpers.sandbox import autotune

pytestmark = pytest.mark.slow


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


def test_an_installed_wheel_is_whole_and_tunes(tmp_path):
    pytest.importorskip("hatchling")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", tmp_path, ROOT], check=True)
    package = tmp_path / "autotune"
    assert files_in(package) > files_in(ROOT / "autotune")
    assert files_in(package / "templates") == files_in(ROOT / "templates")
    assert (tmp_path / "bin" / "autotune").exists()

    # A command imports the package from its working folder.
    script = "from autotune.search import known; print(known.SHIPPED, len(known.read_table(None)) > 100)"
    found = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert found.stdout == f"{package / 'studies' / 'best_known.csv'} True\n"
    report = autotune("search", PROBLEMS / "87.py", *sets(SMALL), "--trials", 1, "--device", "cpu", cwd=tmp_path)
    assert report["submission"]
