"""Studies in a database: a real PostgreSQL, which is `$AUTOTUNE_TEST_POSTGRES` or one started here, and SQLite."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import tempfile
import traceback
import uuid
from pathlib import Path
from urllib.parse import quote

import optuna
import psutil
import pytest
import sqlalchemy

import autotune
from autotune.measure.results import TrialResult
from autotune.search.store import database
from autotune.search.store.location import InDatabase, open_study
from autotune.search.store.records import FORMAT_VERSION, Winner
from autotune.search.store.trials import read_runs
from autotune.url import Url
from tests.helpers.sandbox import NEGATION, start_command, wait_until
from tests.helpers.sandbox import autotune as command
from tests.search.test_study import CONDITIONS, store_of

pytestmark = pytest.mark.slow

PASSWORD = "Zebra@Yak/Xenops:{0}#"
SERVER = Path(__file__).parents[1] / "helpers" / "postgres.sh"
SPY = """
import pathlib
seen = [pathlib.Path("/proc/self", name).read_bytes() for name in ("environ", "cmdline")]
with open("seen", "ab") as file:
    file.write(b"".join(seen))
"""


def has_password(text):
    return any(word in str(text) for word in ("Zebra", "Yak", "Xenops"))


@pytest.fixture(scope="module")
def server():
    with contextlib.ExitStack() as stack:
        if not (url := os.environ.get("AUTOTUNE_TEST_POSTGRES")):
            pytest.importorskip("psycopg")
            folder = tempfile.mkdtemp()  # root's tmp_path is closed to the server's user
            started = subprocess.run([SERVER, "start", folder], stdout=subprocess.PIPE, text=True)
            if started.returncode == 3:
                os.rmdir(folder)
                pytest.skip("no PostgreSQL")
            stack.callback(subprocess.run, [SERVER, "stop", folder], check=True)
            started.check_returncode()
            url = started.stdout.strip()
        yield stack.enter_context(sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT").connect())


class Postgres:
    """A new database and its owner."""

    def __init__(self, server):
        self.server, self.name = server, f"test_{uuid.uuid4().hex}"
        server.exec_driver_sql(f"CREATE ROLE {self.name} LOGIN PASSWORD '{PASSWORD}'")
        server.exec_driver_sql(f"CREATE DATABASE {self.name} OWNER {self.name}")
        self.public = f"postgresql://{self.name}@127.0.0.1:{server.engine.url.port}/{self.name}"
        self.url = self.public.replace("@", f":{PASSWORD}@")
        self._engine = sqlalchemy.create_engine(
            server.engine.url.set(database=self.name), poolclass=sqlalchemy.NullPool
        )

    def trials(self):
        """Their ids and their knobs, read without the package."""
        query = "SELECT trial_id, array_agg(param_value ORDER BY param_name)::text FROM trial_params GROUP BY 1"
        with self._engine.connect() as connection:
            has_tables = sqlalchemy.inspect(connection).has_table("trial_params")
            return dict(connection.exec_driver_sql(query).all()) if has_tables else {}

    @contextlib.contextmanager
    def gone(self):
        self.server.exec_driver_sql(f"ALTER ROLE {self.name} NOLOGIN")
        self.server.exec_driver_sql(
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{self.name}'"
        )
        yield
        self.server.exec_driver_sql(f"ALTER ROLE {self.name} LOGIN")


@pytest.fixture
def postgres(server):
    return Postgres(server)


@pytest.fixture(params=["postgres", "sqlite"])
def url(request, tmp_path):
    given = request.getfixturevalue("postgres").url if request.param == "postgres" else f"sqlite:///{tmp_path}/a/all.db"
    return Url.parse(given)


def test_studies_share_a_database_with_each_other_and_with_strangers(url):
    assert autotune.show(options=autotune.Options(storage=url.whole))["studies"] == []
    names = ["a", "A", "a/b", "_", "'é%"]
    for count, name in enumerate(names, 1):
        with open_study(InDatabase(url, name), writing=True) as storage:
            store = store_of(storage)
            for number in range(count):
                store.tell(store.ask("stage"), TrialResult("wrong", "\0") if number % 2 else TrialResult(ms=0.1))
    with open_study(InDatabase(url, "a"), writing=True) as storage:
        theirs = optuna.create_study(storage=storage, study_name="a")
        theirs.set_user_attr("run", 7)
        theirs.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
        before = theirs.trials
        store = store_of(storage)
        for submission in ('"\\' * 100_000, "é" * 20_000):
            store.set_winner(Winner(1, {}, [], [], {}, None, submission))
            assert read_runs(storage)[0].winner == store.run.winner
        with storage.engine.connect() as connection:
            assert (
                connection.exec_driver_sql("SELECT max(length(value_json)) FROM study_user_attributes").scalar() < 2**16
            )
        assert (theirs.trials, theirs.user_attrs) == (before, {"run": 7})
    for count, name in enumerate(names, 1):
        with open_study(InDatabase(url, name), writing=False) as storage:
            [run] = read_runs(storage)
            assert (len(run.trials), run.trials[0].verdict.ms, run.conditions) == (count, 0.1, CONDITIONS)
    with pytest.raises(autotune.InputError, match="no study b in .* It holds: 'é%, A, _, a, a/b. "):
        autotune.show(study="b", options=autotune.Options(storage=url.whole))


def test_a_study_of_a_newer_format_is_refused(url):
    with open_study(InDatabase(url, "a"), writing=True) as storage:
        name = store_of(storage).run.key
        storage.write({name: {"run": storage.attributes("run")[name]["run"] | {"format": FORMAT_VERSION + 1}}})
        with pytest.raises(autotune.InputError, match="Upgrade"):
            store_of(storage)


def test_a_study_has_one_writer_and_any_number_of_readers(url, monkeypatch):
    monkeypatch.setattr(database, "STUDY_WAIT_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        store_of(stack.enter_context(open_study(InDatabase(url, "a"), writing=True)))
        stack.enter_context(open_study(InDatabase(url, "b"), writing=True))
        assert len(read_runs(stack.enter_context(open_study(InDatabase(url, "a"), writing=False)))) == 1
        with pytest.raises(autotune.InputError, match="Another autotune is writing to a in"):
            stack.enter_context(open_study(InDatabase(url, "a"), writing=True))


def test_a_writer_that_lost_its_lock_writes_no_more(postgres):
    location = InDatabase(Url.parse(postgres.url), "a")
    with open_study(location, writing=True) as storage:
        store = store_of(storage)
        with postgres.gone():
            pass
        with open_study(location, writing=True):
            for _ in range(2):
                with pytest.raises(sqlalchemy.exc.OperationalError):
                    store.tell(store.ask("stage"), TrialResult(ms=1.0))
    assert postgres.trials() == {}


def test_a_search_outlives_a_kill_and_its_database_and_tells_no_password(postgres, host_sandbox):
    sandbox, storage, said = host_sandbox, ["--storage", postgres.url], []
    sandbox.faults(FAULT=["slow"], COPY=range(5000))
    sandbox.problem.write_text(SPY + NEGATION)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sandbox.environment, "PGPASSWORD", PASSWORD)
        patch.setitem(sandbox.environment, "DATABASE_URL", postgres.url)
        search = sandbox.start("search", *storage, "--trials", 5000, cold=True)
    try:
        wait_until(postgres.trials)
        assert postgres.public in (arguments := " ".join(psutil.Process(search.pid).cmdline()))
        kept = postgres.trials()
    finally:
        search.kill()
    said += [arguments, *search.communicate(), (sandbox.folder / "seen").read_bytes()]

    before = len(postgres.trials())
    search = sandbox.start("search", *storage, "--trials", 5000)
    try:
        wait_until(lambda: len(postgres.trials()) > before)
        kept |= postgres.trials()
        with postgres.gone():
            output, log = search.communicate(timeout=120)
    finally:
        search.kill()
    assert search.returncode == 2 and "Cannot use the database" in json.loads(output)["error"]
    assert "Traceback" not in log and sandbox.processes() == []
    said += [output, log]

    trials = len(postgres.trials()) + 1
    said.append(found := sandbox.run("search", *storage, "--trials", trials))
    assert (found["new_trials"], found["study"], found["storage"]) == (1, "negation", postgres.public)
    assert kept.items() <= postgres.trials().items() and len(set(postgres.trials().values())) == trials

    here = {"cwd": sandbox.folder, "env": sandbox.environment | {"PGPASSWORD": PASSWORD}}
    said.append(command(*shlex.split(found["export"])[1:], **here))
    in_query = f"{postgres.public}?sslmode=disable&password={quote(PASSWORD)}"
    said.append(sandbox.run("report", "--storage", in_query, "-o", "page.html"))
    said.append(listed := command("show", "--storage", Url.parse(postgres.url).whole))
    assert [(each["study"], each["best"]) for each in listed["studies"]] == [("negation", found["best"])]
    said += [(sandbox.folder / name).read_text() for name in ("submission.py", "page.html")]
    assert not any(map(has_password, said)) and not (sandbox.folder / "studies").exists()


def test_a_suite_stops_with_its_database_and_fails_no_problem(postgres, host_sandbox):
    sandbox = host_sandbox
    sandbox.faults(FAULT=["slow"], COPY=range(5000))
    words = ["suite", sandbox.problem, "--device", "cpu", "--storage", postgres.url, "--study", "far/night"]
    here = {"cwd": sandbox.folder, "env": sandbox.environment}
    suite = start_command([*words, "--trials", 5000], **here)
    try:
        wait_until(lambda: len(postgres.trials()) > 1)
        with postgres.gone():
            log = suite.communicate(timeout=120)[1]
    finally:
        suite.kill()
    assert suite.returncode == 2 and "Cannot use the database" in log
    assert not list(sandbox.folder.glob("far/night/host/*.json"))

    board = command(*words, "--study", "other/night", "--trials", 1, **here)  # as on another machine
    [row] = board["rows"]
    assert (row["status"], row["trials"], board["new_rows"]) == ("tuned", len(postgres.trials()), 1)
    shown = autotune.show(study=row["study"], options=autotune.Options(storage=postgres.url))
    assert row["study"].startswith("night/host/negation-") and shown["studies"][0]["submission"]
    files = [file for file in (sandbox.folder / "other").rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {"", ".csv", ".md", ".json", ".py"}
    assert not any(map(has_password, [log, board, *(file.read_text() for file in files)]))


def refusal(storage):
    with pytest.raises(autotune.InputError) as raised:
        autotune.show(options=autotune.Options(storage=storage))
    assert not has_password(traceback.format_exception(raised.value))
    return str(raised.value)


def test_a_wrong_password_database_or_option_is_named(postgres):
    assert "password authentication failed" in refusal(postgres.url.replace(":{0}", ""))
    assert "does not exist" in refusal(postgres.url + "x")
    assert "invalid connection option" in refusal(postgres.url + "?colour=red")


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        ("postgresql://me:Zebra@Yak@HOST/db", "Cannot connect to postgresql://me@127.0.0.1:"),
        ("postgres://me:Zebra%40Yak@HOST/db?sslpassword=Xenops&sslmode=disable", "/db?sslmode=disable: "),
        ("postgresql://HOST/db?user=me&password=Zebra@Yak", "/db?user=me: "),
        ("postgresql://me:Zebra?Yak@HOST/db?PASS%57ORD=Xenops", "Cannot connect"),
        ("postgresql+pg8000://me:Zebra@HOST/db", "no driver"),
        ("postgresql+nonsense://me:Zebra@HOST/db", "no driver"),
        ("redis://:Zebra@HOST", "takes one of"),
        ("sqlite://", "names a file"),
        *(
            (malformed, "Cannot read the URL")
            for malformed in (
                "",
                "me:Zebra@HOST/db",
                "postgresql:/me:Zebra@HOST/db",
                "postgresql://me:Zebra/db",
                "postgresql://me:Zebra@HOST:port/db",
                "postgresql://me:Zebra@Yak?Xenops=1@HOST/db",
                "postgresql://HOST/db&password=Zebra",
                "postgresql://HOST/db?sslmode=disable?password=Zebra",
                "postgresql://HOST/db?password=Zebra&Yak",
            )
        ),
    ],
)
def test_a_url_that_leads_nowhere_is_refused_without_its_password(storage, message):
    with socket.socket() as deaf:  # bound, so that nobody else is there, and not listening
        deaf.bind(("127.0.0.1", 0))
        assert message in refusal(storage.replace("HOST", f"127.0.0.1:{deaf.getsockname()[1]}"))


def test_a_url_in_the_wrong_place_is_not_repeated(tmp_path):
    url = "postgresql://me:Zebra@127.0.0.1/db"
    for words in (["show", url], ["search", "p.py", f"--study={url}"]):
        report = command(*words, status=2, cwd=tmp_path)
        assert "goes after --storage" in report["error"] and not has_password(report)
    with pytest.raises(autotune.InputError, match="goes after --storage"):
        autotune.show(study=url)
