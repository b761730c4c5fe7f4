"""A study's rows in Optuna's tables.

Optuna's own `add_trial` makes three round trips through its ORM for each knob, which costs more than all else
that the coordinator does. Reading trials stays with Optuna, so every test of a study also tests these rows.
"""

import json
import logging
import sqlite3
from datetime import UTC
from typing import Any

import optuna
import sqlalchemy
from optuna.distributions import distribution_to_json
from optuna.storages._rdb import models
from optuna.trial import FrozenTrial
from sqlalchemy import delete, func, insert, or_, select

from autotune.errors import StorageError
from autotune.search.store.records import FORMAT_VERSION

ERRORS = (sqlite3.Error, sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
OURS = "autotune/"  # in a database, each of a study's Optuna studies is named autotune/<study>/<name>
PART = 30_000  # characters of JSON, which may double when quoted: MySQL's TEXT holds 65,535

Attributes = dict[str, dict[str, Any]]  # by the name of an Optuna study, and then by key

_TABLES = models.BaseModel.metadata.tables
_STUDIES, _TRIALS, _ATTRIBUTES = _TABLES["studies"], _TABLES["trials"], _TABLES["study_user_attributes"]


class Storage(optuna.storages.RDBStorage):
    """One study: the Optuna studies whose names begin with `prefix`, which is empty in a file of its own."""

    def __init__(self, dialect: str, engine: dict[str, Any], *, prefix: str = "", creating: bool = True) -> None:
        """`engine` says how to connect, so Optuna sees no password, and no path that would need quoting."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)  # it would log a Ctrl-C, and raises it anyway
        super().__init__(f"{dialect}:///study", engine, skip_table_creation=not creating)
        self.prefix = prefix

    def attributes(self, *keys: str, study: str | None = None) -> Attributes:
        """The attributes with these keys, of one Optuna study or of all. One query reads them, as of one moment."""
        query = select(_STUDIES.c.study_name, _ATTRIBUTES.c.key, _ATTRIBUTES.c.value_json).join(_ATTRIBUTES)
        query = query.where(_STUDIES.c.study_name.startswith(self.prefix + (study or ""), autoescape=True))
        found: Attributes = {}
        with self.engine.connect() as database:
            for name, key, text in database.execute(query.where(_has_key(*keys)).order_by(_STUDIES.c.study_id)):
                # Some databases compare without regard to case.
                if name.startswith(self.prefix) and "/" not in (name := name.removeprefix(self.prefix)):
                    found.setdefault(name, {})[key] = json.loads(text)
        return {name: {key: _joined(rows, key) for key in keys if key in rows} for name, rows in found.items()}

    def write(self, attributes: Attributes) -> None:
        """Sets attributes in one transaction, and makes the Optuna studies that are new. None removes an attribute."""
        with self.engine.begin() as database:
            for name, values in attributes.items():
                study = self._find(database, name) or self._create(database, name)
                for key, value in values.items():
                    database.execute(delete(_ATTRIBUTES).where(_ATTRIBUTES.c.study_id == study, _has_key(key)))
                    for part, text in self._parts(key, value).items() if value is not None else ():
                        database.execute(insert(_ATTRIBUTES), {"study_id": study, "key": part, "value_json": text})
            if attributes and not self.prefix:  # a file's mark of its format changes with its rows, or not at all
                database.exec_driver_sql(f"PRAGMA user_version = {FORMAT_VERSION}")

    def trials(self, name: str) -> list[FrozenTrial]:
        """An Optuna study's finished trials. Those that another program has added have no verdict, and are left out."""
        with self.engine.connect() as database:
            study = self._find(database, name)
        trials = [] if study is None else self.get_all_trials(study, deepcopy=False)
        return [trial for trial in trials if trial.state.is_finished() and "verdict" in trial.user_attrs]

    def append_trial(self, name: str, trial: FrozenTrial) -> None:
        """Stores a finished trial in one transaction."""
        start, end = (
            moment and moment.astimezone(UTC).replace(tzinfo=None)
            for moment in (trial.datetime_start, trial.datetime_complete)
        )
        details: dict[str, list[dict[str, Any]]] = {
            "trial_params": [
                {
                    "param_name": name,
                    "param_value": kind.to_internal_repr(trial.params[name]),
                    "distribution_json": distribution_to_json(kind),
                }
                for name, kind in trial.distributions.items()
            ],
            "trial_user_attributes": [
                {"key": key, "value_json": json.dumps(value)} for key, value in trial.user_attrs.items()
            ],
            "trial_values": [{"objective": 0, "value": value, "value_type": "FINITE"} for value in trial.values or []],
        }
        with self.engine.begin() as database:
            study = self._find(database, name)
            number = database.scalar(select(func.count()).where(_TRIALS.c.study_id == study))
            row = {"study_id": study, "number": number, "state": trial.state}
            added = database.execute(insert(_TRIALS), row | {"datetime_start": start, "datetime_complete": end})
            assert added.inserted_primary_key is not None
            for table, rows in details.items():
                if rows:
                    of_trial = [each | {"trial_id": added.inserted_primary_key[0]} for each in rows]
                    database.execute(insert(_TABLES[table]), of_trial)

    def close(self) -> None:
        self.remove_session()
        self.engine.dispose()

    def _find(self, database: sqlalchemy.Connection, name: str) -> int | None:
        found = database.execute(select(_STUDIES).where(_STUDIES.c.study_name == (name := self.prefix + name))).first()
        if found and found.study_name != name:  # MySQL ignores case and accents
            raise StorageError(f"This database cannot tell {name} from {found.study_name}. Give another --study.")
        return found.study_id if found else None

    def _create(self, database: sqlalchemy.Connection, name: str) -> int | None:
        database.execute(insert(_STUDIES), {"study_name": self.prefix + name})
        study = self._find(database, name)
        direction = {"study_id": study, "objective": 0, "direction": optuna.study.StudyDirection.MINIMIZE}
        database.execute(insert(_TABLES["study_directions"]), direction)
        return study

    def _parts(self, key: str, value: object) -> dict[str, str]:
        """An attribute's rows. In a database a long one, such as a winner with its submission, takes several."""
        text = json.dumps(value)
        if not self.prefix or len(text) <= PART:
            return {key: text}
        parts = {f"{key}.{at // PART}": json.dumps(text[at : at + PART]) for at in range(0, len(text), PART)}
        return parts | {key: json.dumps({"parts": len(parts)})}


def study_names_in(database: sqlalchemy.Connection) -> list[str]:
    """The names of our studies in a database. Optuna would read everybody's, with all their attributes."""
    if not sqlalchemy.inspect(database).has_table("studies"):
        return []
    names = database.scalars(select(_STUDIES.c.study_name).where(_STUDIES.c.study_name.startswith(OURS)))
    return sorted({name.removeprefix(OURS).rpartition("/")[0] for name in names if name.startswith(OURS)} - {""})


def _has_key(*keys: str) -> sqlalchemy.ColumnElement[bool]:
    return or_(_ATTRIBUTES.c.key.in_(keys), *(_ATTRIBUTES.c.key.startswith(f"{key}.") for key in keys))


def _joined(rows: dict[str, Any], key: str) -> Any:
    if isinstance(value := rows[key], dict) and value.keys() == {"parts"}:
        return json.loads("".join(rows[f"{key}.{part}"] for part in range(value["parts"])))
    return value


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).partition("\n")[0].split()).rstrip(".")
