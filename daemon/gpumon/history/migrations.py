"""Brings a draft of the file to this version's layout. The file itself is never changed in place."""

import sqlite3

from gpumon.history import schema
from gpumon.history.eras import PROVEN_SECONDS
from gpumon.history.schema import BATCH_SECONDS, RAW_STEP, SERIES
from gpumon.history.spans import Span, joined
from gpumon.owners.titles import program_name


def migrate(db: sqlite3.Connection, target: int | None = None) -> None:
    version = db.execute("PRAGMA user_version").fetchone()[0]
    for number, script in enumerate(schema.MIGRATIONS[version:target], version + 1):
        marks = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {number}"
        db.executescript(f"BEGIN; {script}; {marks}; COMMIT")
        if number == 2:
            with db:
                _cut_arguments_from_names(db)
                _divide_into_eras(db)
                infer_coverage(db)


def infer_coverage(db: sqlite3.Connection) -> None:
    """For rows that have no record of it. It is only as exact as their steps."""
    db.execute("DELETE FROM coverage")
    for (era,) in db.execute("SELECT id FROM eras").fetchall():
        spans = spans_of_rows(db, "owner_usage", f"era = {era}")
        db.executemany(f"INSERT INTO coverage VALUES ({era}, ?, ?)", spans)


def spans_of_rows(db: sqlite3.Connection, table: str, condition: str) -> list[Span]:
    rows = db.execute(f"SELECT DISTINCT step, time FROM {table} WHERE {condition}")
    spans = ((time - BATCH_SECONDS, time) if step == RAW_STEP else (time, time + step) for step, time in rows)
    return list(joined(sorted(spans), slack=BATCH_SECONDS))


def _cut_arguments_from_names(db: sqlite3.Connection) -> None:
    db.create_function("program_name", 1, program_name)
    db.execute("UPDATE processes SET name = program_name(name) WHERE name NOT NULL")


def _divide_into_eras(db: sqlite3.Connection) -> None:
    """A long silence may be a jump of the clock, so what follows it is dated and aged apart."""
    queries = " UNION ".join(f"SELECT time, time FROM {table}" for table in SERIES)
    times = db.execute(f"{queries} ORDER BY 1").fetchall()
    times = times or db.execute("SELECT time, time FROM events ORDER BY 1").fetchall()
    for era, (since, until) in enumerate(joined(times, slack=PROVEN_SECONDS), 1):
        db.execute("INSERT INTO eras VALUES (?, NULL, NULL, ?, ?)", (era, since, until))
    era_at = "coalesce((SELECT max(id) FROM eras WHERE since <= {}), 1)".format
    for table, column in {**dict.fromkeys((*SERIES, "events"), "time"), "processes": "last_seen"}.items():
        later = f"{column} >= (SELECT since FROM eras WHERE id = 2)"
        db.execute(f"UPDATE {table} SET era = {era_at(column)} WHERE {later}")
