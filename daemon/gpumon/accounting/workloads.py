"""Running totals for Prometheus, which can count only what it sees a series gain."""

import json
import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from gpumon.accounting.ledger import Amounts, Entries
from gpumon.accounting.shares import Owner
from gpumon.draft import write_whole
from gpumon.errors import GpumonError

FILE_NAME = "counters.json"
# increase() carries an ended series on for half a scrape interval, which is 1 % of this at 30 s.
LINGER_SECONDS = 1500.0
LONGEST_SCRAPE_SECONDS = 75.0  # Prometheus's default interval, with room to spare
MOST_SCRAPERS = 64
_FURTHER = object()  # stands for every scraper past that, and never counts as served
_COUNTERS = [field.name for field in fields(Amounts) if field.name != "peak_memory_bytes"]

log = logging.getLogger("gpumon")


class Workload(NamedTuple):
    user: str | None
    pod: str | None
    namespace: str | None
    slurm_job: str | None


class Carried(NamedTuple):
    """A counter as one daemon leaves it to the next."""

    workload: Workload
    amounts: Amounts
    seconds_since_seen: float
    published: bool


class _Counter(NamedTuple):
    amounts: Amounts
    born: float


class _Scrapes(NamedTuple):
    previous: float = -math.inf
    last: float = -math.inf


class WorkloadTotals:
    """A new workload is published at zero until every scraper has seen that, and then in full.

    All scrapers get the same values, so none sees a counter fall when it changes its connection.
    """

    def __init__(self) -> None:
        # Replaced, never resized, so that a scrape on another thread can walk it.
        self._counters: Mapping[Workload, _Counter] = {}
        self._last_seen: dict[Workload, float] = {}  # the longest ago first
        self._now = 0.0
        self._scrapes: dict[Hashable, _Scrapes] = {}
        self._seen_at_zero_until = -math.inf
        self._resuming: Sequence[Carried] = ()

    @property
    def published(self) -> dict[Workload, Amounts]:
        until, zero = self._seen_at_zero_until, Amounts()
        return {key: amounts if born <= until else zero for key, (amounts, born) in self._counters.items()}

    def carried(self) -> Sequence[Carried]:
        return self._resuming or [
            Carried(workload, amounts, self._now - seen, published=born <= self._seen_at_zero_until)
            for workload, seen in self._last_seen.items()
            for amounts, born in [self._counters[workload]]
        ]

    def save(self, folder: Path) -> None:
        """Leaves the counters to the next daemon, so that what no scraper has fetched is not lost."""
        rows = [
            each._asdict() | {"amounts": {name: getattr(each.amounts, name) for name in _COUNTERS}}
            for each in self.carried()
        ]
        try:
            if rows:
                with write_whole(folder / FILE_NAME, replace=True, private=True) as file:
                    file.write(json.dumps(rows).encode())
        except GpumonError as error:
            log.warning("the workloads' counters will start from zero: %s", error)

    def restore(self, folder: Path) -> None:
        """Call before the first booking. The file is used once: after a crash it would set counters back."""
        path = folder / FILE_NAME
        try:
            content = path.read_bytes()
            path.unlink()
            self._resuming = [_carried(**row) for row in json.loads(content)]
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError, KeyError) as error:
            log.warning("the workloads' counters start from zero: can't use %s: %s", path, error)

    def add(self, entries: Entries, now: float) -> None:
        if carried := self._resuming:  # the first booking dates them
            self._resuming = ()
            self._last_seen = {each.workload: now - each.seconds_since_seen for each in carried}
            self._counters = {
                each.workload: _Counter(each.amounts, -math.inf if each.published else now)
                for each in carried
            }
        for owner, amounts in entries.items():
            if isinstance(owner, Owner):
                workload = Workload(owner.user, owner.pod, owner.namespace, owner.slurm_job)
                if self._last_seen.pop(workload, None) is None:
                    self._counters = {**self._counters, workload: _Counter(Amounts(), now)}
                self._counters[workload].amounts.add(amounts)
                self._last_seen[workload] = now
        while (
            self._last_seen and now - self._last_seen[oldest := next(iter(self._last_seen))] > LINGER_SECONDS
        ):
            del self._last_seen[oldest]
            self._counters = {key: counter for key, counter in self._counters.items() if key != oldest}
        self._now = now

    def scraped(self, connection: Hashable) -> None:
        """Called before each scrape, and never from two threads at once.

        Each connection must have been given the zero twice, because a proxy may carry a pair of scrapers.
        """
        now = self._now  # of the last booking, so that a scrape at this time has every workload born by it
        overdue = now - LONGEST_SCRAPE_SECONDS
        self._scrapes = {key: times for key, times in self._scrapes.items() if times.last > overdue}
        if len(self._scrapes) >= MOST_SCRAPERS and connection not in self._scrapes:
            connection = _FURTHER
            self._scrapes[connection] = _Scrapes()
        last = self._scrapes.setdefault(connection, _Scrapes()).last
        served = min(times.previous for times in self._scrapes.values())
        self._seen_at_zero_until = max(self._seen_at_zero_until, overdue, served)
        self._scrapes[connection] = _Scrapes(previous=last, last=now)


def _carried(workload: Any, amounts: Any, seconds_since_seen: Any, published: bool) -> Carried:
    names = Workload._make(None if name is None else str(name) for name in workload)
    totals: dict[str, Any] = {name: float(amounts[name]) for name in _COUNTERS if name in amounts}
    return Carried(names, Amounts(**totals), float(seconds_since_seen), published)
