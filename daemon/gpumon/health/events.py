"""Turns a sequence of judged snapshots into events, and keeps the recent ones."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from gpumon.health.xids import cause_of, meaning_of
from gpumon.model import Gpu, Health, Snapshot, Xid
from gpumon.model.health import STALLED, Event, Problem, Severity, Status

MOST_EVENTS = 1000


class EventLog:
    def __init__(self) -> None:
        self.listeners: list[Callable[[Event], object]] = []
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)
        self._lock = threading.Lock()

    def add(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
        for listener in self.listeners:
            listener(event)

    def restore(self, events: Iterable[Event]) -> None:
        """Puts an earlier run's events, the oldest first, before all others. No listener is called."""
        with self._lock:
            self._events = deque([*events, *self._events], MOST_EVENTS)

    def recent(self) -> list[Event]:
        return list(self._events)


# For each code on each GPU, so that a program that faults in a loop can't flush the log.
XID_EVENTS_A_MINUTE = 5

_Subject = str | int | None  # a GPU's UUID or index, or None for the node
_SEVERITIES: dict[Status, Severity] = {"ok": "warning", "degraded": "warning", "failed": "error"}


class _XidTally:
    def __init__(self) -> None:
        self.reported = Xid(code=0, total=0, last_timestamp_seconds=-math.inf)
        self.minute_began, self.events = -math.inf, 0


class ChangeDetector:
    """Call it with each snapshot for the events since the last. The first gives what is already wrong."""

    def __init__(self) -> None:
        self._problems: dict[_Subject, dict[str, Problem]] = {}
        self._xids: dict[tuple[str | None, int], _XidTally] = {}
        self._flags: dict[str | None, set[str]] = {}  # of each GPU's symptoms
        self._looked_at = -math.inf

    def __call__(self, snapshot: Snapshot) -> list[Event]:
        now = snapshot.timestamp_seconds
        events = list(self._compare(None, snapshot.health, now, up=snapshot.driver.state == "up"))
        for gpu in snapshot.gpus:
            if gpu.uuid and gpu.state == "up" and gpu.index in self._problems:  # its first answer ever
                self._problems.setdefault(gpu.uuid, {}).update(self._problems.pop(gpu.index))
            own = [
                *self._new_xids(gpu, now),
                *self._compare(gpu.uuid or gpu.index, gpu.health, now, up=gpu.state == "up"),
                *self._changed_symptoms(gpu, now),
            ]
            events += [event._replace(gpu=gpu.index, uuid=gpu.uuid) for event in own]
        self._looked_at = now
        return sorted(events, key=lambda event: event.timestamp_seconds)

    def _compare(self, key: _Subject, health: Health | None, now: float, *, up: bool) -> Iterator[Event]:
        if health is None:
            return
        before = self._problems.pop(key, {})
        current = {problem.cause: problem for problem in health.problems}
        # While there are no readings, no problem counts as cleared.
        if standing := current if up else before | current:
            self._problems[key] = standing
        for cause, problem in before.items():
            if cause not in standing:
                yield Event(now, cause, "info", f"Cleared: {problem.reason}")
        for cause, problem in current.items():
            known = cause in before and before[cause].action == problem.action
            if not known and not cause.startswith("xid-"):  # an Xid has an event of its own
                yield Event(now, cause, _SEVERITIES[problem.status], problem.reason, problem.action)

    def _changed_symptoms(self, gpu: Gpu, now: float) -> Iterator[Event]:
        before, self._flags[gpu.uuid] = self._flags.get(gpu.uuid, set()), {it.flag for it in gpu.symptoms}
        for flag in sorted(before - self._flags[gpu.uuid]):
            cause, words = flag.replace("_", "-"), flag.replace("_", " ")
            if flag == STALLED and gpu.stalled_seconds is None:
                yield Event(now, cause, "warning", f"Its readings no longer tell whether it is {words}.")
            else:
                yield Event(now, cause, "info", f"Cleared: it is no longer seen to be {words}.")
        for symptom in gpu.symptoms:
            if symptom.flag not in before:
                yield Event(now, symptom.flag.replace("_", "-"), "warning", symptom.reason, symptom.action)

    def _new_xids(self, gpu: Gpu, now: float) -> Iterator[Event]:
        for xid in gpu.xids:
            tally = self._xids.setdefault((gpu.uuid, xid.code), _XidTally())
            if abs(now - tally.minute_began) >= 60:
                tally.minute_began, tally.events = now, 0
            if xid == tally.reported or tally.events >= XID_EVENTS_A_MINUTE:
                continue
            # A count that has not risen began again, with a new daemon.
            count = xid.total - tally.reported.total if xid.total > tally.reported.total else xid.total
            tally.reported, tally.events = xid, tally.events + 1
            meaning = meaning_of(xid.code)
            # Never before an event already reported, or a client that polls with `since` would miss it.
            yield Event(
                xid.last_timestamp_seconds if xid.last_timestamp_seconds > self._looked_at else now,
                cause_of(xid.code),
                _SEVERITIES[meaning.status],
                f"Xid {xid.code}{f', {count} times' if count > 1 else ''}: {meaning.text}.",
                meaning.action,
            )
