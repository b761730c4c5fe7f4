"""The package as pip installs it, away from the checkout. From a git URL, pip goes by way of a wheel."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers.harness import PROBLEMS, ROOT, SMALL, sets
from tests.helpers.sandbox import autotune

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("git"), reason="no git")]

# Only the entry point can lead torch to the package.
BACKEND = """import sys, torch
x = torch.rand(4, 16)
fast = torch.compile(lambda x: x.exp() + 1, backend="autotune", options={"trials": 1, "library": False})
torch.testing.assert_close(fast(x), x.exp() + 1)
known = sys.modules["autotune.search.known"]
print(known.SHIPPED, len(known.read_table()) > 100)
"""


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in found}


@pytest.fixture
def site(tmp_path):
    """A folder into which the working tree is installed, less what git ignores."""
    pytest.importorskip("hatchling")
    subprocess.run(["git", "init", "-q", repository := tmp_path / "repository"], check=True)
    git = ["git", f"--git-dir={repository}/.git", f"--work-tree={ROOT}", "-c", "user.name=a", "-c", "user.email=a@b"]
    folders = ["autotune", "benchmarks", "docs", "problems", "studies", "templates", "tests"]
    subprocess.run([*git, "add", ".gitignore", "README.md", "pyproject.toml", *folders], cwd=ROOT, check=True)
    subprocess.run([*git, "commit", "-q", "--no-verify", "--no-gpg-sign", "-m", "All"], cwd=ROOT, check=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, f"git+{repository.as_uri()}"], check=True)
    return tmp_path / "site"


def test_an_installed_package_is_whole_and_tunes(site):
    package = site / "autotune"
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"autotune", "bin"}
    assert os.listdir(site / "bin") == ["autotune"]
    assert files_in(package) > files_in(ROOT / "autotune")
    assert files_in(package / "templates") == files_in(ROOT / "templates")

    # A command imports the package from its working folder.
    problem = [PROBLEMS / "87.py", *sets(SMALL), "--device", "cpu"]
    assert autotune("search", *problem, "--trials", 1, cwd=site)["submission"]
    autotune("export", *problem, "-o", "submission.py", cwd=site)
    autotune("report", *problem, "-o", "report.html", cwd=site)
    assert "class ModelNew" in (site / "submission.py").read_text()
    assert "<h1>87.py</h1>" in (site / "report.html").read_text(encoding="utf-8")

    done = subprocess.run([sys.executable, "-c", BACKEND], cwd=site, capture_output=True, text=True)
    assert done.stdout == f"{package / 'studies' / 'best_known.csv'} True\n", done.stderr
    assert "Left to PyTorch: nothing" in done.stderr
