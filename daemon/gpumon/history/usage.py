"""Who used the GPUs over a range of time, and who wasted them."""

import sqlite3
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

from gpumon.accounting.shares import Owner
from gpumon.history.coverage import Gap, Range
from gpumon.history.eras import Moment
from gpumon.history.schema import AMOUNTS, BATCH_SECONDS, MERGED_AMOUNTS, PEAK

By = Literal["user", "job", "pod", "container", "process"]
MOST_ROWS = 100_000

# The owner's fields that make one row.
KEYS: dict[By, tuple[str, ...]] = {
    "user": ("user",),
    "job": ("slurm_job",),
    "pod": ("namespace", "pod"),
    "container": ("namespace", "pod", "container"),
    "process": Owner._fields,
}
_NO_TIME = 1e-6
_WORST_FIRST = "ORDER BY wasted_seconds DESC, gpu_seconds DESC"


class UsageRow(NamedTuple):
    """What one user, job, pod, container or process used. A null key gathers all that has none."""

    user: Annotated[str | None, "For a job, pod or container, its user if it had only one."] = None
    container: str | None = None
    pod: str | None = None
    namespace: str | None = None
    slurm_job: str | None = None
    pid: int | None = None
    process: Annotated[str | None, "The program, without arguments."] = None
    start_timestamp_seconds: Annotated[float | None, "When the process began."] = None
    last_seen_timestamp_seconds: Annotated[float | None, "When the process was last on a GPU."] = None
    gpu_seconds: Annotated[float, "GPU time held. Those who share a GPU hold equal parts of it."] = 0.0
    busy_seconds: Annotated[float, "GPU time that its work ran."] = 0.0
    idle_seconds: Annotated[float, "GPU time held while known to do no work."] = 0.0
    unknown_seconds: Annotated[float, "GPU time held while its use could not be measured."] = 0.0
    energy_joules: float = 0.0
    peak_memory_used_bytes: Annotated[
        int | None, "The most that one workload held at once, over all GPUs."
    ] = None
    busy_ratio: Annotated[float | None, "Busy time over the held time whose use is known; at most 1."] = None
    wasted_seconds: Annotated[
        float | None,
        "GPU time held and not used, which includes idle time. Null if none of its use is known.",
    ] = None


class Usage(NamedTuple):
    """A report of use, the most wasted time first."""

    since_timestamp_seconds: float
    until_timestamp_seconds: float
    by: By
    rows: tuple[UsageRow, ...]
    rows_left_out: Annotated[int, "Rows past the limit."]
    unheld: Annotated[UsageRow, "The time and energy of GPUs that nobody held."]
    total: Annotated[UsageRow, "All that was recorded, held or not."]
    demo: Annotated[bool, "True for a recording."] = False
    covered_seconds: Annotated[float | None, "How much of the range was recorded and is whole."] = None
    resolution_seconds: Annotated[
        float | None,
        "The longest time that one of its stored rows covers. A row that an end of the range cuts is "
        "shared out in proportion.",
    ] = None
    gaps: Annotated[tuple[Gap, ...], "The rest of the range: the 100 longest parts, in order."] = ()
    gaps_left_out: int = 0


def read_usage(
    db: sqlite3.Connection,
    since: float,
    until: float,
    by: By,
    limit: int = MOST_ROWS,
    now: Moment | None = None,
) -> Usage:
    usage, rows = stream_usage(db, since, until, by, limit, now)
    return usage._replace(rows=tuple(rows))


def stream_usage(
    db: sqlite3.Connection,
    since: float,
    until: float,
    by: By,
    limit: int = MOST_ROWS,
    now: Moment | None = None,
) -> tuple[Usage, Iterator[UsageRow]]:
    """The report without its rows, and those one at a time. Dates are corrected to the clock of `now`."""
    span = Range(db, since, until, now)
    span.weigh()
    covered, gaps, more_gaps = span.coverage(
        ["owner_usage", "process_usage"] if by == "process" else ["owner_usage"]
    )
    span.keep("used", _amounts("owner_usage", "owner"))
    unheld, total = (
        _row(db.execute(f"SELECT {'NULL, ' * 9} {MERGED_AMOUNTS} FROM used {where}").fetchone())
        for where in ("WHERE owner IS NULL", "")
    )
    if total.unknown_seconds and _known(total) - _known(unheld) <= _NO_TIME:
        total = total._replace(wasted_seconds=None)
    step = db.execute("SELECT max(step) FROM used").fetchone()[0]
    span.keep("found", _BY_PROCESS if by == "process" else _by_owner(KEYS[by]))
    (count,) = db.execute("SELECT count(*) FROM found").fetchone()
    usage = Usage(
        since,
        until,
        by,
        rows=(),
        rows_left_out=max(0, count - limit),
        unheld=unheld,
        total=total._replace(peak_memory_used_bytes=None),
        covered_seconds=covered,
        resolution_seconds=step and max(step, BATCH_SECONDS),
        gaps=gaps,
        gaps_left_out=more_gaps,
    )
    return usage, map(_row, islice(db.execute(f"SELECT * FROM found {_WORST_FIRST}"), limit))


def _amounts(table: str, key: str) -> str:
    """CROSS JOIN keeps SQLite to this order of the tables, in which each search has an index."""
    merged = (
        f"max({name}) AS {name}" if name == PEAK else f"total({name} * weight) AS {name}" for name in AMOUNTS
    )
    return f"""
        SELECT {key}, max(step) AS step, {", ".join(merged)} FROM weights CROSS JOIN {table} USING (era, step)
        WHERE time >= since AND time < until GROUP BY {key}"""


_BY_PROCESS = f"""
    SELECT {", ".join(f"nullif({name}, '')" for name in Owner._fields)},
        pid, name, nullif(started, 0) + coalesce(shift, 0), last_seen + coalesce(shift, 0),
        {", ".join(AMOUNTS)}
    FROM ({_amounts("process_usage", "process")})
    JOIN processes ON processes.id = process JOIN owners ON owners.id = owner LEFT JOIN ranges USING (era)"""


def _by_owner(keys: tuple[str, ...]) -> str:
    fields = {name: f"nullif({name}, '')" if name in keys else "NULL" for name in Owner._fields}
    fields["user"] = "CASE count(DISTINCT nullif(user, '')) WHEN 1 THEN max(user) END"
    return f"""
        SELECT {", ".join(fields.values())}, NULL, NULL, NULL, NULL, {MERGED_AMOUNTS}
        FROM used JOIN owners ON owners.id = owner GROUP BY {", ".join(keys)}"""


def _known(row: UsageRow) -> float:
    return row.gpu_seconds - row.unknown_seconds


def _row(values: tuple[Any, ...]) -> UsageRow:
    held, busy, _, unknown = values[9:13]
    known = held - unknown
    ratio = min(1.0, busy / known) if known > _NO_TIME else None
    return UsageRow._make((*values[:-1], ratio, None if unknown and ratio is None else values[-1]))
