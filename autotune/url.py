"""A database's URL, parted from its passwords so that they are never shown or handed on."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, unquote_plus

from autotune.errors import InputError

LOOKS_LIKE_URL = re.compile(r"(postgres|mysql|mariadb|sqlite)[\w+]*:/", re.IGNORECASE)
MISPLACED = "A database's URL goes after --storage, and --study then names the study."
_SECRET = re.compile(r"(pass(?!file)|pwd|secret|token|conninfo|dsn)\w*=", re.IGNORECASE)
_BEFORE_QUERY = re.compile(
    r"""(?P<scheme>[\w+]+)://
    (?:(?P<user>[^:/?]*) (?::(?P<password>.*))? @)?  # up to the last @, which a password may hold
    (?P<host>(?:[^@/?:]* | \[[\w:.%]+\]) (?::[0-9]{1,5})?)
    (?P<path>/[^?]*)?""",
    re.VERBOSE | re.DOTALL,
)
_ARGUMENTS_START = 45  # among the fields of /proc/self/stat that follow the program's name


@dataclass(frozen=True)
class Url:
    public: str  # without its passwords: it still works where the driver finds them elsewhere
    whole: str = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        malformed = InputError(  # nobody knows which part of it is the password, so none is repeated
            "Cannot read the URL of --storage. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE or "
            "sqlite:///FILE, and percent-encode a password's ? and &."
        )
        head, *query = re.split(r"\?(?=[\w%]+=)", text.strip(), maxsplit=1)
        pairs = query[0].split("&") if query else []
        parts = _BEFORE_QUERY.fullmatch(head)
        if not parts or not all("=" in pair and (parts["path"] or "@" not in pair) for pair in pairs):
            raise malformed
        pairs = [pair.replace("@", "%40") for pair in pairs]  # or SQLAlchemy takes what follows for the host
        hidden = [pair for pair in pairs if _SECRET.search(unquote(pair.partition("=")[0]) + "=")]

        def spelled(password: str, pairs: list[str]) -> str:
            user = "" if parts["user"] is None else f"{parts['user']}{password}@"
            return f"{parts['scheme']}://{user}{parts['host']}{parts['path'] or ''}{'?' * bool(pairs)}{'&'.join(pairs)}"

        public = spelled("", [pair for pair in pairs if pair not in hidden])
        if _SECRET.search(unquote(public)) or not public.isprintable():
            raise malformed
        password = parts["password"] or ""
        given = [password, *(pair.partition("=")[2] for pair in hidden)]
        secrets = {form for secret in given if secret for form in (secret, unquote(secret), unquote_plus(secret))}
        whole = spelled(password and ":" + quote(os.fsencode(password), safe="%"), pairs)
        return cls(public, whole, tuple(sorted(secrets, key=len, reverse=True)))

    def __str__(self) -> str:
        return self.public

    def censor(self, message: str) -> str:
        for secret in self.secrets:
            message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", message)
        return message


def without_passwords(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for the processes that run a problem's code."""
    return {
        name: value
        for name, value in environment.items()
        if name not in ("PGPASSWORD", "MYSQL_PWD") and not (LOOKS_LIKE_URL.match(value) and _has_secrets(value))
    }


def _has_secrets(text: str) -> bool:
    try:
        return bool(Url.parse(text).secrets)
    except InputError:
        return True


def hide_in_command_line(text: str) -> None:
    """Wipes a URL's passwords from this process's arguments, which children and `ps` can read, and Ray records."""
    public = Url.parse(text).public
    sys.argv[:] = [word.replace(text, public) for word in sys.argv]
    with contextlib.suppress(OSError, IndexError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        start = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARGUMENTS_START])
        arguments, secret = Path("/proc/self/cmdline").read_bytes(), os.fsencode(text)
        if os.pread(memory.fileno(), len(arguments), start) == arguments:
            os.pwrite(memory.fileno(), arguments.replace(secret, os.fsencode(public).ljust(len(secret))), start)
