"""What differs between databases: the driver, how soon a silent peer counts as dead, and locks.

A server's lock belongs to a connection, so it ends when its holder does, on whichever machine that is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Dialect:
    drivers: Mapping[str, str]  # SQLAlchemy's name to the module, for a URL that names none: the first that is there
    remedy: str
    try_lock: str = ""  # takes the number :key, and is true if the lock is now ours
    connect_arguments: Mapping[str, object] = field(default_factory=dict)  # unless the URL has them
    session: Sequence[str] = ()


SQLITE = Dialect({"pysqlite": "sqlite3"}, "Use a Python that has sqlite3.", connect_arguments={"timeout": 30})
POSTGRESQL = Dialect(
    {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "Install autotune's extra `postgres`, or `pip install 'psycopg[binary]'`.",
    "SELECT pg_try_advisory_lock(:key)",
    {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 5, "tcp_user_timeout": 60_000},
    ("SET tcp_keepalives_idle = 30", "SET tcp_keepalives_interval = 10", "SET tcp_keepalives_count = 3"),
)
MYSQL = Dialect(
    {"mysqldb": "MySQLdb", "pymysql": "pymysql"},
    "Install one with `pip install pymysql`.",
    "SELECT GET_LOCK(MD5(CONCAT(DATABASE(), :key)), 0)",  # its locks are the whole server's
    {"connect_timeout": 10, "read_timeout": 60, "write_timeout": 60},
)
DIALECTS = {"postgresql": POSTGRESQL, "mysql": MYSQL, "mariadb": MYSQL, "sqlite": SQLITE}
