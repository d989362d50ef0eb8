"""Writes batches on a thread of its own, so that no state of the disk can hold up sampling."""

import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from gpumon.clock import boot_id
from gpumon.health.events import MOST_EVENTS
from gpumon.history import files
from gpumon.history.backlog import Backlog
from gpumon.history.batches import Batch, recent_events, store, store_events
from gpumon.history.eras import JUMP_SECONDS, Era, Moment, latest_era, read_eras
from gpumon.history.schema import FILE_NAME
from gpumon.history.upkeep import Limits, tidy
from gpumon.model.health import Event
from gpumon.times import rough_duration

STALLED_BATCHES = 12
UPKEEP_SECONDS = 300.0
OPENING_SECONDS = 10.0
CLOSING_SECONDS = 5.0
LARGEST_LOG_BYTES = 64 * 2**20
USUAL_DOWNTIME_SECONDS = 7 * 86400


class Writer:
    """After a failure it tries again with each new batch. `tell` hears of each change, on any thread."""

    def __init__(
        self, folder: Path, limits: Limits, tell: Callable[[Event], object], procfs: str = "/proc"
    ) -> None:
        self.path = folder / FILE_NAME
        self.error: str | None = None
        self._limits, self._tell, self._boot = limits, tell, boot_id(procfs)
        self._lock: int | None = None
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._checked = self._closing = self._trimmed = False
        self._batches = Backlog()
        # Any thread adds to the first. The second is the writer's own, and stays until it is stored.
        self._events: deque[tuple[Event, Moment]] = deque(maxlen=MOST_EVENTS)
        self._taken_events: deque[tuple[Event, Moment]] = deque(maxlen=MOST_EVENTS)
        self._wake = threading.Event()
        self._tidied: Era | None = None
        self._thread: threading.Thread | None = None

    def now(self) -> Moment:
        return Moment.now(self._boot)

    def start(self, restore: Callable[[list[Event]], object]) -> None:
        """Restores the latest events. Of all failures, only another daemon in the folder is raised.

        A large file takes long to check, migrate or repair, and monitoring does not wait for the end of that.
        """
        with suppress(OSError):  # the first attempt reports it
            self._lock = files.lock_folder(self.path.parent)
        opened = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(restore, opened), name="gpumon-history", daemon=True
        )
        self._thread.start()
        opened.wait(OPENING_SECONDS)

    def submit(self, batch: Batch) -> None:
        self._batches.add(batch)
        self._wake.set()

    def submit_event(self, event: Event) -> None:
        self._events.append((event, self.now()))
        self._wake.set()

    @property
    def up(self) -> bool:
        """A disk that hangs gives no error, but batches pile up."""
        return self.error is None and len(self._batches) < STALLED_BATCHES

    def suspect_damage(self) -> None:
        """A reader can meet damage in old pages that writing never touches."""
        self._checked = False
        self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if self._thread:
            self._thread.join(CLOSING_SECONDS)

    def _run(self, restore: Callable[[list[Event]], object], opened: threading.Event) -> None:
        self._attempt(lambda db: restore(recent_events(db, MOST_EVENTS, self.now())))
        opened.set()
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            self._attempt(self._write)
        if self._events:  # the last write had something to tell
            self._attempt(self._write)
        self._disconnect()
        if self._lock is not None:
            os.close(self._lock)

    def _write(self, db: sqlite3.Connection) -> None:
        while self._events:
            self._taken_events.append(self._events.popleft())
        before, batches = latest_era(db), self._batches.take()
        try:
            with db:
                for batch in batches:
                    store(db, batch)
                store_events(db, self._taken_events)
        except BaseException:
            self._batches.put_back(batches)
            raise
        self._taken_events.clear()
        era = latest_era(db)
        if era and before and era.id != before.id:
            for earlier, later in pairwise(each for each in read_eras(db) if each.id >= before.id):
                if message := _jump(earlier, later, self._limits):
                    action = "If the clock is wrong, set it right. Use booked meanwhile is not lost."
                    self._tell(Event(time.time(), "clock-jumped", "warning", message, action))
        if era and batches and not self._closing:
            self._keep_up(db, era)

    def _keep_up(self, db: sqlite3.Connection, era: Era) -> None:
        """It goes by the batches' own clock, and never asks the wall's."""
        if self._tidied and self._tidied.id == era.id and era.until < self._tidied.until + UPKEEP_SECONDS:
            return
        self._tidied = era
        if tidy(db, era.until, self._limits) and not self._trimmed:
            self._trimmed = True
            message = "History has reached its largest size, so its oldest rows go early."
            action = "To keep them for the whole retention, raise --history-max-size."
            self._tell(Event(time.time(), "history-full", "warning", message, action))
        # While a reader keeps a query open, SQLite can't empty its log, which would fill the disk.
        log = Path(f"{os.path.realpath(self.path)}-wal")
        large = log.exists() and log.stat().st_size > LARGEST_LOG_BYTES
        if large and db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            self._disconnect()
            files.rewrite(self.path)

    def _attempt(self, action: Callable[[sqlite3.Connection], object]) -> None:
        try:
            try:
                with files.noticing_damage(self.path):
                    action(self._connection())
            except files.DamagedError as damage:
                self._disconnect()
                kept, incomplete = files.repair(self.path, self.now())
                lost = (
                    f"Rows may be missing from: {', '.join(incomplete)}."
                    if incomplete
                    else "No row was lost."
                )
                message = (
                    f"{damage}. It is kept as {kept.name}, and what could be read is carried over. {lost}"
                )
                self._tell(Event(time.time(), "history-damaged", "warning", message))
                action(self._connection())
        except Exception as error:  # whatever it is, this thread must live to try again
            self._disconnect()
            self._report(getattr(error, "strerror", None) or str(error))
        else:
            self._report(None)

    def _connection(self) -> sqlite3.Connection:
        if self._db and not (self._checked and self.path.exists() and self.path.stat().st_ino == self._inode):
            self._disconnect()
        if self._lock is not None and not os.fstat(self._lock).st_nlink:  # the folder was emptied
            os.close(self._lock)
            self._lock = None
        if self._lock is None:
            self._lock = files.lock_folder(self.path.parent)
        if self._db is None:
            self._db = files.open_to_write(self.path, check=not self._checked)
            self._inode, self._checked = self.path.stat().st_ino, True
        return self._db

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _report(self, error: str | None) -> None:
        before, self.error = self.error, error
        if error and not before:
            message = f"History in {self.path.parent} has stopped: {error}."
            action = "Monitoring goes on, and history resumes by itself once it can be written."
            self._tell(Event(time.time(), "history-stopped", "warning", message, action))
        elif before and not error:
            self._tell(Event(time.time(), "history-stopped", "info", "History has resumed."))


def _jump(earlier: Era, later: Era, limits: Limits) -> str | None:
    """What to say of the clock, if the later era does not simply follow the earlier."""
    if (lead := later.lead(earlier)) is not None:
        way = "forward" if lead > 0 else "back"
        return f"The clock was set {way} by {rough_duration(abs(lead))}. That expires no history."
    downtime = later.since - earlier.until
    if downtime < -JUMP_SECONDS:
        return f"The clock is {rough_duration(-downtime)} behind the end of history. That expires none of it."
    if downtime > min(USUAL_DOWNTIME_SECONDS, limits.seconds):
        return (
            f"The clock is {rough_duration(downtime)} past the end of history. "
            "That time expires nothing until the clock has run on for a day."
        )
    return None
