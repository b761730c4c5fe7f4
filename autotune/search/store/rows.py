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
from sqlalchemy import delete, func, insert, select

from autotune.errors import StorageError

ERRORS = (sqlite3.Error, sqlalchemy.exc.SQLAlchemyError, optuna.exceptions.StorageInternalError)
OURS = "autotune/"  # in a database, a stage's Optuna study is autotune/<study>/<stage>-<run>
PART = 30_000  # characters of JSON, which may double when quoted: MySQL's TEXT holds 65,535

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

    def stages(self) -> list[int]:
        """Their ids, for every run."""
        with self.engine.connect() as database:
            found = studies_under(database, self.prefix)
        return [study for study, name in found.items() if "/" not in name]

    def stage_named(self, name: str) -> int:
        """Its id. It is made if it is new."""
        name = self.prefix + name
        try:
            study = self.get_study_id_from_name(name)
        except KeyError:
            return self.create_new_study([optuna.study.StudyDirection.MINIMIZE], name)
        if (found := self.get_study_name_from_id(study)) != name:  # MySQL ignores case and accents
            raise StorageError(f"This database cannot tell {name} from {found}. Give another --study.")
        return study

    def attributes(self, study: int) -> dict[str, Any]:
        stored = self.get_study_user_attrs(study)
        for key, value in stored.items():
            if isinstance(value, dict) and value.keys() == {"parts"}:
                stored[key] = json.loads("".join(stored[f"{key}.{part}"] for part in range(value["parts"])))
        return stored

    def set_attribute(self, study: int, key: str, value: object) -> None:
        """In one transaction. In a database a long one, such as a winner with its submission, goes in parts."""
        text = json.dumps(value)
        texts = {key: text}
        if self.prefix and len(text) > PART:
            texts = {f"{key}.{at // PART}": json.dumps(text[at : at + PART]) for at in range(0, len(text), PART)}
            texts[key] = json.dumps({"parts": len(texts)})
        old = (_ATTRIBUTES.c.key == key) | _ATTRIBUTES.c.key.startswith(f"{key}.")
        with self.engine.begin() as database:
            database.execute(delete(_ATTRIBUTES).where(_ATTRIBUTES.c.study_id == study, old))
            rows = [{"study_id": study, "key": name, "value_json": part} for name, part in texts.items()]
            database.execute(insert(_ATTRIBUTES), rows)

    def append_trial(self, study: int, trial: FrozenTrial) -> None:
        """In one transaction."""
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


def studies_under(database: sqlalchemy.Connection, prefix: str) -> dict[int, str]:
    """From their ids to the rest of their names. Optuna would read everybody's studies, with all their attributes."""
    ours = _STUDIES.c.study_name.startswith(prefix, autoescape=True)  # which some databases do without regard to case
    found = database.execute(select(_STUDIES.c.study_id, _STUDIES.c.study_name).where(ours).order_by("study_id"))
    return {study: name.removeprefix(prefix) for study, name in found if name.startswith(prefix)}


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(error).partition("\n")[0].split()).rstrip(".")
