"""Stored readings over a range of time."""

import math
import sqlite3
from collections.abc import Iterator
from typing import Annotated, NamedTuple

from gpumon.errors import InvalidInputError, NotFoundError
from gpumon.history.coverage import MOST_GAPS, Gap, Range
from gpumon.history.eras import Moment
from gpumon.history.schema import ANY_STEP, MERGED_READINGS, STEPS

USUAL_POINTS = 500
MOST_POINTS = 11_000  # for each GPU, as in Prometheus
_ROUND_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)


class Point(NamedTuple):
    """Means and peaks over one step. A step with no sample has no point."""

    timestamp_seconds: Annotated[int, "The step's start."]
    samples: int
    utilization_ratio: float | None
    sm_active_ratio: float | None
    tensor_active_ratio: float | None
    dram_active_ratio: float | None
    memory_used_bytes: float | None
    power_watts: float | None
    temperature_celsius: float | None
    sm_clock_hertz: float | None
    peak_memory_used_bytes: float | None
    peak_power_watts: float | None
    peak_temperature_celsius: float | None


class GpuHistory(NamedTuple):
    """One GPU's stored readings."""

    index: Annotated[int, "Its index when it was last seen."]  # type: ignore[assignment]
    uuid: str
    model: str | None
    points: tuple[Point, ...]


class History(NamedTuple):
    """Stored readings. Old ones have been merged, so their points may be further apart than the step."""

    since_timestamp_seconds: float
    until_timestamp_seconds: float
    step_seconds: int
    gpus: tuple[GpuHistory, ...]
    gaps: Annotated[
        tuple[Gap, ...], "Where damage took readings. Time that was never recorded only has no points."
    ] = ()


def stream_history(
    db: sqlite3.Connection,
    since: float,
    until: float,
    step: float | None = None,
    gpu: str | None = None,
    now: Moment | None = None,
) -> tuple[History, Iterator[GpuHistory]]:
    """The history without its GPUs, and those one at a time. Dates are corrected to the clock of `now`."""
    step = _usual_step(until - since) if step is None else max(1, math.ceil(step))
    if (until - since) / step > MOST_POINTS:
        least = math.ceil((until - since) / MOST_POINTS)
        raise InvalidInputError(
            f"that is over {MOST_POINTS} points: this range takes a step of {least}s or more"
        )
    found = db.execute('SELECT id, "index", uuid, model FROM gpus ORDER BY "index", id').fetchall()
    if gpu is not None:
        found = [row for row in found if gpu.strip().upper() in (str(row[1]), row[2].upper())]
        if not found:
            raise NotFoundError(f"history has no GPU {gpu!r}")
    span = Range(db, since, until, now)
    gaps = tuple(span.losses(["readings"])[-MOST_GAPS:])
    # A row counts if any of it lies in the range. A correction moves it by whole steps of its own.
    query = f"""
        SELECT gpu, (time + CAST(round(1.0 * shift / step) AS INTEGER) * step) / :step * :step AS start,
            {MERGED_READINGS}
        FROM ranges CROSS JOIN readings USING (era)
        WHERE {ANY_STEP} AND time > since - {STEPS[-1]} AND time + step > since AND time < until
            AND gpu IN ({", ".join(str(row[0]) for row in found)})
        GROUP BY gpu, start"""
    span.keep("points", query, {"step": step})

    def points(key: int) -> tuple[Point, ...]:
        rows = db.execute("SELECT * FROM points WHERE gpu = ? ORDER BY start", (key,))
        return tuple(Point(*row[1:]) for row in rows)

    gpus = (GpuHistory(index, uuid, model, points(key)) for key, index, uuid, model in found)
    return History(since, until, step, (), gaps), gpus


def _usual_step(seconds: float) -> int:
    least = seconds / USUAL_POINTS
    return next((step for step in _ROUND_STEPS if step >= least), math.ceil(least / 3600) * 3600)
