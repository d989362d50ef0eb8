"""A few seconds of history, and how they are stored."""

import sqlite3
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from gpumon.accounting.ledger import Amounts
from gpumon.accounting.shares import Account, Owner, Run
from gpumon.history.eras import Era, Moment, corrections, enter_era, latest_era, read_eras
from gpumon.history.schema import AMOUNTS, MEANS, PEAKS, RAW_STEP
from gpumon.history.spans import Span
from gpumon.model import Gpu, number, text
from gpumon.model.health import Event

_SOURCES = (*MEANS.values(), *PEAKS.values())
_amounts = attrgetter(*AMOUNTS)


class Sample(NamedTuple):
    time: int
    gpu: tuple[str | None, int, str | None]  # UUID, index and model
    values: list[float | None]


class Batch(NamedTuple):
    time: int
    samples: Sequence[Sample] = ()
    usage: Mapping[Account, Amounts] = {}
    spans: Sequence[Span] = ()  # when the usage was booked, on the boot's clock
    boot_time: float | None = None
    boot: str | None = None
    step: int = RAW_STEP  # of its rows of usage


def sample_of(gpu: Gpu, time: int) -> Sample:
    identity = (gpu.uuid, gpu.index, text(gpu.readings, "model"))
    return Sample(time, identity, [number(gpu.readings, *source) for source in _SOURCES])


def store(db: sqlite3.Connection, batch: Batch) -> None:
    """Within the caller's transaction."""
    moment = Moment(batch.time, batch.boot_time, batch.boot)
    era = enter_era(db, moment, min([batch.time, *(since for since, _ in _spans(batch, batch.boot_time))]))
    lead = round(era.lead(moment) or 0)
    for span in _spans(batch, era.boot_time):
        _cover(db, era, *span)
    gpus = {gpu: _gpu_id(db, gpu) for gpu in dict.fromkeys(sample.gpu for sample in batch.samples)}
    readings = [
        (RAW_STEP, time + lead, gpus[gpu], 1, *values, *_counts(values), era.id)
        for time, gpu, values in batch.samples
    ]
    _insert(db, "readings", readings)
    owners: dict[Owner | None, int | None] = {None: None}
    by_owner, by_process = [], []
    start = (batch.step, (batch.time + lead) // batch.step * batch.step)
    for account, amounts in batch.usage.items():
        owner = account.owner if isinstance(account, Run) else account
        if owner is not None and owner not in owners:
            owners[owner] = _owner_id(db, owner)
        if isinstance(account, Run):
            process = _process_id(db, account, owners[owner], era, batch.time + lead)
            by_process.append((*start, process, *_amounts(amounts), era.id))
        else:
            by_owner.append((*start, owners[owner], *_amounts(amounts), era.id))
    _insert(db, "owner_usage", by_owner)
    _insert(db, "process_usage", by_process)


def store_events(db: sqlite3.Connection, events: Sequence[tuple[Event, Moment]]) -> None:
    """Each comes with the moment at which it was told. Only a batch says that the clock has been set."""
    for event, moment in events:
        era = latest_era(db)
        if era is None or era.lead(moment) is None:
            era = enter_era(db, moment, moment.time)
        time = event.timestamp_seconds + round(era.lead(moment) or 0)
        _insert(db, "events", [(None, time, *map(_storable, event[1:7]), era.id)])


def recent_events(db: sqlite3.Connection, most: int, now: Moment | None = None) -> list[Event]:
    """The oldest first."""
    shifts = corrections(read_eras(db), now)
    query = (
        "SELECT era, time, cause, severity, message, action, gpu, uuid FROM events ORDER BY id DESC LIMIT ?"
    )
    rows = reversed(db.execute(query, (most,)).fetchall())
    return [Event(time + shifts.get(era, 0), *rest) for era, time, *rest in rows]


def _spans(batch: Batch, boot_time: float | None) -> list[Span]:
    if boot_time is None:
        start = batch.time // batch.step * batch.step
        return [(start, start + batch.step)] if batch.usage else []
    return [(since + boot_time, until + boot_time) for since, until in batch.spans]


def _cover(db: sqlite3.Connection, era: Era, since: float, until: float) -> None:
    values = {"era": era.id, "since": since, "until": until}
    longer = "UPDATE coverage SET until = :until WHERE era = :era AND until = :since"
    if not db.execute(longer, values).rowcount:
        db.execute("INSERT INTO coverage VALUES (:era, :since, :until)", values)


def _counts(values: Sequence[float | None]) -> list[int]:
    return [int(value is not None) for value in values[: len(MEANS)]]


def _insert(db: sqlite3.Connection, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
    if rows:
        db.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def _gpu_id(db: sqlite3.Connection, gpu: tuple[str | None, int, str | None]) -> Any:
    db.execute(
        "INSERT INTO gpus VALUES (NULL, ?, ?, ?) "
        'ON CONFLICT (uuid) DO UPDATE SET "index" = excluded."index", model = excluded.model',
        gpu,
    )
    return db.execute("SELECT id FROM gpus WHERE uuid = ?", gpu[:1]).fetchone()[0]


def _owner_id(db: sqlite3.Connection, owner: Owner) -> Any:
    names = [_storable(name or "") for name in owner]
    query = "SELECT id FROM owners WHERE (user, container, pod, namespace, slurm_job) = (?, ?, ?, ?, ?)"
    if found := db.execute(query, names).fetchone():
        return found[0]
    return db.execute("INSERT INTO owners VALUES (NULL, ?, ?, ?, ?, ?)", names).lastrowid


# Version 1 knew a start only by the wall clock, to the second.
_FIND_PROCESS = """
    SELECT processes.id FROM processes LEFT JOIN eras ON eras.id = era
    WHERE pid = :pid AND owner = :owner AND CASE
        WHEN :uptime IS NULL THEN started = :started
        WHEN start_uptime IS NULL THEN abs(started - :started) < 2
        ELSE start_uptime = :uptime AND boot IS :boot END"""


def _process_id(db: sqlite3.Connection, run: Run, owner: int | None, era: Era, time: int) -> Any:
    started, uptime = run.start_timestamp_seconds or 0, run.start_uptime_seconds
    if uptime is not None and era.boot_time is not None and abs(era.boot_time + uptime - started) >= 2:
        started = round(era.boot_time + uptime, 2)
    values = {"pid": run.pid, "owner": owner, "started": started, "uptime": uptime, "boot": era.boot}
    values |= {"name": _storable(run.name), "time": time, "era": era.id}
    if found := db.execute(_FIND_PROCESS, values).fetchone():
        db.execute(
            "UPDATE processes SET started = :started, name = :name, last_seen = :time, "
            "start_uptime = :uptime, era = :era WHERE id = :id",
            values | {"id": found[0]},
        )
        return found[0]
    insert = "INSERT INTO processes VALUES (NULL, :pid, :started, :owner, :name, :time, :uptime, :era)"
    return db.execute(insert, values).lastrowid


def _storable(value: Any) -> Any:
    """A file's name may hold bytes that are not UTF-8."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
