"""Studies in a database that holds many, and other people's Optuna studies too.

A study has one connection, which holds its lock and makes its writes, and is never opened again. So a coordinator
that has lost the lock cannot write.
"""

import contextlib
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy
from sqlalchemy.pool import NullPool, StaticPool

from autotune.digest import digest
from autotune.errors import InputError, StorageError
from autotune.search.store.dialects import DIALECTS, SQLITE
from autotune.search.store.lock import holds_file
from autotune.search.store.read_only import copy_if_read_only
from autotune.search.store.rows import ERRORS, OURS, Storage, root_cause, study_names_in
from autotune.url import Url

STUDY_WAIT_SECONDS = 2  # a server takes a moment to see that the last holder was killed
TABLES_WAIT_SECONDS = 60


@contextlib.contextmanager
def open_study(url: Url, name: str, *, writing: bool) -> Iterator[Storage]:
    with _connect(url, writing=writing) as database, contextlib.ExitStack() as locks:
        if not writing and name not in (names := study_names_in(database)):
            held = f"It holds: {', '.join(names[:20])}{', ...' * (len(names) > 20)}. " * bool(names)
            raise InputError(f"There is no study {name} in {url}. {held}Run `autotune search` first, or give --study.")
        if writing and not _lock(database, f"{OURS}{name}", locks, STUDY_WAIT_SECONDS):
            raise StorageError(f"Another autotune is writing to {name} in {url}. Wait for it, or give another --study.")
        yield _optuna_on(database, url, f"{OURS}{name}/", writing=writing)


def study_names(url: Url) -> list[str]:
    with _connect(url, writing=False) as database:
        return study_names_in(database)


def sqlite_file(url: Url) -> Path | None:
    address = _address(url)
    return Path(address.database or "") if address.get_backend_name() == "sqlite" else None


def _address(url: Url) -> sqlalchemy.URL:
    try:
        address = sqlalchemy.make_url(url.whole)
    except (ValueError, sqlalchemy.exc.ArgumentError):
        raise StorageError(f"Cannot read the URL {url}.") from None
    backend, _, driver = address.drivername.lower().partition("+")
    backend = "postgresql" if backend == "postgres" else backend
    if backend not in DIALECTS:
        raise StorageError(f"--storage takes one of {', '.join(DIALECTS)}, not {backend}.")
    if backend == "sqlite" and (address.database in (None, "", ":memory:") or "uri" in address.query):
        raise StorageError("For SQLite, --storage names a file, as in sqlite:///studies.db.")
    drivers = DIALECTS[backend].drivers
    installed = (name for name, module in drivers.items() if importlib.util.find_spec(module))
    return address.set(drivername=f"{backend}+{driver or next(installed, next(iter(drivers)))}")


@contextlib.contextmanager
def _connect(url: Url, *, writing: bool) -> Iterator[sqlalchemy.Connection]:
    with contextlib.ExitStack() as stack:
        address = _address(url)
        if not writing and (file := sqlite_file(url)):
            address = address.set(database=str(stack.enter_context(copy_if_read_only(file))))
        yield stack.enter_context(_connect_to(address, url, writing=writing))


@contextlib.contextmanager
def _connect_to(address: sqlalchemy.URL, url: Url, *, writing: bool) -> Iterator[sqlalchemy.Connection]:
    """Puts what goes wrong with the database, inside the block too, into words that hold no password."""
    dialect = DIALECTS[address.get_backend_name()]
    arguments = {name: value for name, value in dialect.connect_arguments.items() if name not in address.query}
    if address.get_driver_name() not in dialect.drivers:
        arguments = {}
    try:
        if file := sqlite_file(url):
            arguments["check_same_thread"] = False
            if writing:
                file.parent.mkdir(parents=True, exist_ok=True)
            elif not file.exists():
                address = address.set(database=":memory:")  # reading creates nothing
        database = sqlalchemy.create_engine(address, poolclass=NullPool, connect_args=arguments).connect()
    except (ImportError, sqlalchemy.exc.NoSuchModuleError) as error:
        raise StorageError(f"There is no driver for {url}: {root_cause(error)}. {dialect.remedy}") from None
    except Exception as error:  # a driver raises what it likes at an option that it does not know
        raise StorageError(f"Cannot connect to {url}: {url.censor(root_cause(error))}.") from None
    try:
        for statement in dialect.session:
            database.exec_driver_sql(statement)
        database.commit()
        yield database
    except (*ERRORS, database.dialect.loaded_dbapi.Error) as error:
        cause = url.censor(root_cause(error))
        raise StorageError(f"Cannot use the database {url}: {cause}. The trials that it holds are kept.") from None
    finally:
        database.invalidate()  # closes it with no last rollback, which a lost server would fail


def _lock(database: sqlalchemy.Connection, name: str, locks: contextlib.ExitStack, seconds: float) -> bool:
    """Tries to take a named lock, which lasts as long as both the connection and `locks`."""
    dialect, deadline = DIALECTS[database.dialect.name], time.monotonic() + seconds
    while True:
        if dialect is SQLITE:
            folder = Path(f"{Path(database.engine.url.database or '').resolve()}.locks")
            is_ours = holds_file(folder / digest(name), locks)
        else:
            key = int(digest(name)[:15], 16)
            is_ours = database.scalar(sqlalchemy.text(dialect.try_lock), {"key": key})
            database.commit()
        if is_ours or time.monotonic() > deadline:
            return bool(is_ours)
        time.sleep(0.05)


def _optuna_on(database: sqlalchemy.Connection, url: Url, prefix: str, *, writing: bool) -> Storage:
    connection = database.connection.dbapi_connection
    engine = {"creator": lambda: connection, "poolclass": StaticPool, "pool_pre_ping": False}
    with contextlib.ExitStack() as stack:
        if writing:  # two first searches would both create the tables
            other = stack.enter_context(_connect(url, writing=True))
            if not _lock(other, "tables", stack, TABLES_WAIT_SECONDS):
                raise StorageError(f"Another autotune is still creating the tables of {url}.")
        try:
            return Storage(database.engine.url.drivername, engine, prefix=prefix, creating=writing)
        except RuntimeError as error:  # its tables are of another Optuna
            raise StorageError(f"Cannot use the database {url}: {error}") from None
