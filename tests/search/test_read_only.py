"""Studies that the user may read, and not write."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.helpers.harness import autotune
from tests.helpers.sandbox import NEGATION
from tests.helpers.unprivileged import drop_capabilities

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """The files of a study while it is open, with the second search's trial and its winner in the log alone."""
    folder = tmp_path_factory.mktemp("searched")
    (folder / "p.py").write_text(NEGATION)
    autotune("search", "p.py", "--device", "cpu", "--trials", 1, cwd=folder)
    with contextlib.closing(sqlite3.connect(folder / "studies" / "p.db")) as reader:
        reader.execute("SELECT count(*) FROM trials").fetchall()  # only the last to close empties the log
        autotune("search", "p.py", "--device", "cpu", "--trials", 2, cwd=folder)
        return shutil.copytree(folder / "studies", folder / "open")


def read_only(searched, tmp_path, suffixes, modes=(0o444, 0o555)):
    (tmp_path / "p.py").write_text(NEGATION)
    (studies := tmp_path / "studies").mkdir()
    for suffix in ("", *suffixes):
        shutil.copy(searched / f"p.db{suffix}", studies)
        (studies / f"p.db{suffix}").chmod(modes[0])
    studies.chmod(modes[1])
    return {"cwd": tmp_path, "prepare": drop_capabilities}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("suffixes", "modes", "trials"),
    [
        ([], (0o444, 0o555), 1),
        ([], (0o444, 0o755), 1),
        (["-wal"], (0o644, 0o555), 2),
        (["-wal", "-shm"], (0o444, 0o555), 2),
    ],
)
def test_it_is_read_whole_and_left_as_it_was(searched, tmp_path, suffixes, modes, trials):
    here = read_only(searched, tmp_path, suffixes, modes)
    before = files_in(tmp_path / "studies")
    assert autotune("show", "p.py", **here)["trials"] == trials
    assert files_in(tmp_path / "studies") == before


def test_it_is_exported_and_reported_but_not_searched(searched, tmp_path):
    here = read_only(searched, tmp_path, ["-wal"])
    assert autotune("export", "p.py", "-o", "best.py", **here)["trials"] == 2
    assert autotune("export", "p.py", "-o", "first.py", "--trial", 0, **here)["best"]["trials"] == [0]
    assert autotune("report", "p.py", "-o", "page.html", **here)["trials"] == 2
    assert autotune("show", "--storage", "sqlite:///studies/p.db", **here)["studies"] == []
    assert "its folder is read-only" in autotune("search", "p.py", "--device", "cpu", status=2, **here)["error"]
