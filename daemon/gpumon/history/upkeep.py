"""Keeps the file small: merges rows as they age, and drops the oldest."""

import math
import sqlite3
from typing import NamedTuple

from gpumon.history.eras import horizons, read_eras
from gpumon.history.schema import (
    ANY_STEP,
    MERGED_AMOUNTS,
    MERGED_COUNTS,
    MERGED_READINGS,
    ROLL_UPS,
    SERIES,
    STEPS,
)

MOST_EVENTS = 50_000


class Limits(NamedTuple):
    seconds: float = 90 * 86400
    size_bytes: int = 512 * 2**20


def tidy(db: sqlite3.Connection, now: float, limits: Limits) -> bool:
    """`now` is by the latest era's clock. Gives whether rows had to go early, for the file's size."""
    eras, trimmed = read_eras(db), False
    with db:
        times = horizons(eras, now)
        for era, horizon in times.items():
            _roll_up(db, era, horizon)
        db.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", (MOST_EVENTS,))
        _forget(db, {era: horizon - limits.seconds for era, horizon in times.items()})
        while _used_bytes(db) > limits.size_bytes and (cut := _oldest_tenth(db)):
            _forget(db, {era.id: math.inf for era in eras if era.id < cut[0]} | {cut[0]: cut[1] + 1})
            trimmed = True
    db.executescript("PRAGMA incremental_vacuum")  # execute() would free only one page
    return trimmed


def _roll_up(db: sqlite3.Connection, era: int, now: float) -> None:
    for finer, (step, age) in zip(STEPS, ROLL_UPS, strict=False):
        aged = f"era = ? AND step = {finer} AND time < ?"
        values = (era, (now - age) // step * step)
        for table, key in SERIES.items():
            merged = f"{MERGED_READINGS}, {MERGED_COUNTS}" if table == "readings" else MERGED_AMOUNTS
            db.execute(
                f"INSERT INTO {table} SELECT {step}, time / {step} * {step} AS start, {key}, {merged}, era "
                f"FROM {table} WHERE {aged} GROUP BY start, {key}",
                values,
            )
            db.execute(f"DELETE FROM {table} WHERE {aged}", values)


def _forget(db: sqlite3.Connection, cuts: dict[int, float]) -> None:
    """Drops what each era has from before its cut."""
    old, dropped = f"era = ? AND {ANY_STEP} AND time < ?", 0
    for era, cut in cuts.items():
        last = db.execute(f"SELECT max(time + step) FROM owner_usage WHERE {old}", (era, cut)).fetchone()[0]
        for table in ("coverage", "losses"):
            values = (max(cut, last or cut), era)
            db.execute(f"DELETE FROM {table} WHERE until <= ? AND era = ?", values)
            db.execute(
                f"UPDATE {table} SET since = max(since, ?) WHERE since < ? AND era = ?", (values[0], *values)
            )
        dropped += sum(
            db.execute(f"DELETE FROM {table} WHERE {old}", (era, cut)).rowcount for table in SERIES
        )
    events = db.execute("SELECT era, min(time) FROM events GROUP BY era").fetchall()
    for era, first in events:
        if era in cuts and first < cuts[era]:
            db.execute("DELETE FROM events WHERE era = ? AND time < ?", (era, cuts[era]))
    if dropped:
        db.execute("DELETE FROM processes WHERE id NOT IN (SELECT process FROM process_usage)")
        db.execute(
            "DELETE FROM owners WHERE id NOT IN "
            "(SELECT owner FROM owner_usage WHERE owner NOT NULL UNION SELECT owner FROM processes)"
        )
    # An empty era stays while an older one has rows, whose age is counted through it.
    firsts = " UNION ALL ".join(
        f"SELECT min(era) AS era FROM {table}" for table in (*SERIES, "events", "losses")
    )
    db.execute(
        f"DELETE FROM eras WHERE id < (SELECT min(era) FROM ({firsts} UNION ALL SELECT max(id) FROM eras))"
    )


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size


def _oldest_tenth(db: sqlite3.Connection) -> tuple[int, float] | None:
    """The era and time up to which a tenth of the rows lie."""
    counts = [f"SELECT era, time, count(*) FROM {table} GROUP BY era, step, time" for table in SERIES]
    rows = db.execute(f"{' UNION ALL '.join(counts)} UNION ALL SELECT era, time, 1 FROM events").fetchall()
    left = sum(count for _, _, count in rows) / 10
    for era, time, count in sorted(rows):
        if (left := left - count) < 0:
            return era, time
    return None
