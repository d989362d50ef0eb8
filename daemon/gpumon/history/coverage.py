"""Which rows a range of time takes in, and how much of that range they cover."""

import heapq
import math
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from gpumon.history.eras import Moment, corrections, read_eras
from gpumon.history.schema import BATCH_SECONDS, RAW_STEP, STEPS
from gpumon.history.spans import Span, joined, without

MOST_GAPS = 100


class Gap(NamedTuple):
    """A part of the range whose figures are missing."""

    since_timestamp_seconds: float
    until_timestamp_seconds: float
    cause: Annotated[
        Literal["not_recorded", "damaged"],
        "not_recorded: the daemon or its GPUs were down, or the rows have expired. "
        "damaged: damage to the file took some or all of the rows.",
    ]

    @property
    def seconds(self) -> float:
        return self.until_timestamp_seconds - self.since_timestamp_seconds


class Coverage(NamedTuple):
    seconds: float
    gaps: tuple[Gap, ...]
    gaps_left_out: int


class Range:
    """A range of time over one view of the file. It makes `temp.ranges`: its ends by each era's clock."""

    def __init__(self, db: sqlite3.Connection, since: float, until: float, now: Moment | None) -> None:
        self._db, eras = db, read_eras(db)
        if now and since > now.time:  # only the dates as they were stored can lie in the future
            now, shifts = None, {era.id: 0 for era in eras}
        else:
            shifts = corrections(eras, now)
        present = now.time if now else max((era.until + shifts[era.id] for era in eras), default=since)
        self._span = (since, min(until, present))
        self._to_the_present = bool(now and until >= now.time)
        # A correction may move rows before 1970, and a small step of the clock may leave some after now.
        start, end = -math.inf if since == 0 else since, math.inf if self._to_the_present else until
        self._ranges = [(era, shift, start - shift, end - shift) for era, shift in shifts.items()]
        self._table("ranges (era INTEGER PRIMARY KEY, shift INTEGER, since REAL, until REAL)", self._ranges)

    def weigh(self) -> None:
        """Makes `temp.weights`: the rows that count, and the share of them that lies in the range."""
        weights = []
        for era, _, since, until in self._ranges:
            weights.append((era, RAW_STEP, since, until, 1.0))
            for step in STEPS[1:]:
                cut = [end // step * step for end in (since, until) if math.isfinite(end) and end % step]
                for start in set(cut):
                    share = self._share(era, (start, start + step), (since, until))
                    weights += [(era, step, start, start + 1, share)] if share else []
                weights.append((era, step, since, until - until % step if until < math.inf else until, 1.0))
        self._table("weights (era INTEGER, step INTEGER, since REAL, until REAL, weight REAL)", weights)

    def keep(self, name: str, query: str, parameters: Mapping[str, float] | None = None) -> None:
        """Makes `temp.NAME` from a query over the range, so that its rows need not all be in memory."""
        self._db.execute(f"DROP TABLE IF EXISTS temp.{name}")
        self._db.execute(f"CREATE TEMP TABLE {name} AS {query}", parameters or {})

    def coverage(self, series: Sequence[str]) -> Coverage:
        """The longest gaps are given, in order of time."""
        lost = self.losses(series)
        known = heapq.merge(self._spans("coverage"), (gap[:2] for gap in lost))
        missing, count, longest = 0.0, 0, list[tuple[float, Gap]]()
        unrecorded = (Gap(*span, "not_recorded") for span in without([self._span], known))
        for gap in heapq.merge(lost, unrecorded):
            missing += gap.seconds
            unwritten = self._to_the_present and gap[1] == self._span[1] and gap.seconds < 2 * BATCH_SECONDS
            if gap.cause == "damaged" or not unwritten:
                count += 1
                (heapq.heappush if count <= MOST_GAPS else heapq.heappushpop)(longest, (gap.seconds, gap))
        seconds = max(0.0, self._span[1] - self._span[0] - missing)
        return Coverage(round(seconds, 3), tuple(sorted(gap for _, gap in longest)), count - len(longest))

    def losses(self, series: Sequence[str]) -> list[Gap]:
        spans = self._spans("losses", f"AND series IN ({', '.join(map(repr, series))})")
        return [Gap(*span, "damaged") for span in joined(spans)]

    def _spans(self, table: str, condition: str = "") -> Iterator[Span]:
        yield from self._db.execute(
            f"""SELECT max(span.since + shift, :since) AS start, min(span.until + shift, :until)
            FROM ranges JOIN {table} AS span USING (era)
            WHERE span.until + shift > :since AND span.since + shift < :until {condition} ORDER BY start""",
            dict(zip(("since", "until"), self._span, strict=True)),
        )

    def _share(self, era: int, row: Span, wanted: Span) -> float:
        """Of the time in which the row was being booked, which may be less than its step."""
        if whole := self._covered(era, *row):
            return self._covered(era, max(row[0], wanted[0]), min(row[1], wanted[1])) / whole
        return float(wanted[0] <= row[0] < wanted[1])

    def _covered(self, era: int, since: float, until: float) -> float:
        query = """SELECT total(min(until, :until) - max(since, :since)) FROM coverage
            WHERE era = :era AND until > :since AND since < :until"""
        return float(self._db.execute(query, {"era": era, "since": since, "until": until}).fetchone()[0])

    def _table(self, declaration: str, rows: Sequence[tuple[float, ...]]) -> None:
        name = declaration.split()[0]
        self._db.execute(f"DROP TABLE IF EXISTS temp.{name}")
        self._db.execute(f"CREATE TEMP TABLE {declaration}")
        self._db.execute("SAVEPOINT filling")  # or Python would begin a transaction, and leave it open
        for row in rows:
            self._db.execute(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", row)
        self._db.execute("RELEASE filling")
