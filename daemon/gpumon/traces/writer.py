"""Writes the trace file as records arrive."""

import os
import shutil
import socket
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np

from gpumon.clock import boot_id
from gpumon.draft import DISK_FULL, Draft, explained
from gpumon.errors import LimitError, UnavailableError
from gpumon.traces import schema
from gpumon.traces.formats import COMPANIONS
from gpumon.traces.kinds import CUPTI_WORDS, RecordKind
from gpumon.traces.sample_tables import pack_recording
from gpumon.traces.sampled import Frame
from gpumon.traces.schema import OWN_HOST, Device, GpuFailure, TraceHost
from gpumon.traces.sink import RecordBatch, Sink, Traced
from gpumon.traces.sqlite_file import SqliteFile
from gpumon.version import VERSION

_ROWS_PER_INSERT = 60
_MAX_PARAMETERS = 999  # of a statement, in an old SQLite
_MAX_REMEMBERED_NAME_CHARACTERS = 32 << 20
# A commit logs the last page of each table again, and closing the file takes one more commit.
_SPARE_BYTES = 20 * schema.PAGE_BYTES


class TraceFile(Sink):
    """The file is removed if no process ever started recording.

    As the disk fills, the recording ends while there is still room to finish the file. A file that a full
    disk has cut short never replaces an older one.
    """

    def __init__(
        self, path: Path, kinds: frozenset[str], *, replace: bool = False, max_bytes: int | None = None
    ) -> None:
        self.path = path
        self._max_bytes = max_bytes
        self._names: dict[str, int] = {}
        self._name_characters = 0
        self._process_ids: dict[tuple[int, int], dict[int | None, int]] = {}  # by host and PID, then start
        self._unused_ids = count(1)
        self._failure: UnavailableError | None = None
        self._draft = Draft(path, replace=replace, live=True, companions=COMPANIONS)
        self._database = sqlite3.connect(self._draft.written.absolute(), check_same_thread=False)
        try:
            self._create(kinds)
        except UnavailableError:
            self.close([])
            raise

    def _create(self, kinds: frozenset[str]) -> None:
        with self._writing():
            # With a write-ahead log, a recorder that is killed leaves all that it had committed, and a
            # reader never holds it up.
            self._database.executescript(
                f"{schema.NEW_FILE} PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 256;"
            )
            words = [word for word in CUPTI_WORDS if word in kinds]
            recorded = ",".join(words + sorted(kinds.difference(words)))
            host = TraceHost(OWN_HOST, socket.gethostname(), boot_id(), clock_offset_ns=0, clock_error_ns=0)
            self._put(
                "trace", host=host.name, gpumon_version=VERSION, recorded=recorded, start_ns=time.time_ns()
            )
            self.host(host)
            described = self._database.execute("SELECT * FROM processes").description
            self._process_columns = [name for name, *_ in described if name != "id"]
            self._database.commit()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with explained(self.path):
                try:
                    yield
                except sqlite3.Error as error:
                    raise self._cause_of(error) from None
        except UnavailableError as failure:
            self._failure = self._failure or failure
            raise

    def _cause_of(self, error: sqlite3.Error) -> OSError:
        """SQLite says only "disk I/O error" of a quota, and of some full disks. A write of our own tells."""
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return OSError(DISK_FULL)
        written = self._draft.written
        size = max(
            (each.stat().st_size for each in (written, Path(f"{written}-wal")) if each.exists()), default=0
        )
        try:
            with tempfile.TemporaryFile(dir=written.parent) as probe:
                probe.seek(size)
                probe.write(bytes(_SPARE_BYTES))
                probe.flush()
                os.fsync(probe.fileno())
        except OSError as cause:
            return cause
        return OSError(str(error))

    def _put(self, table: str, **row: object) -> None:
        values = ", ".join(f":{column}" for column in row)
        with self._writing():
            self._database.execute(f"REPLACE INTO {table} ({', '.join(row)}) VALUES ({values})", row)

    def declare(self, kind: RecordKind) -> None:
        with self._writing():
            self._database.execute(schema.table_definition(kind))

    def host(self, host: TraceHost) -> None:
        self._put("hosts", **asdict(host))

    def device(self, device: Device) -> None:
        self._put("devices", **asdict(device))

    def _process_id(self, host: int, pid: int, start_ticks: int | None = None) -> int:
        """With no start time, this means the latest process to have that PID on that host."""
        known = self._process_ids.setdefault((host, pid), {})
        if known and start_ticks is None:
            return next(reversed(known.values()))
        if start_ticks not in known:
            # A process's first batch may come before its description, and so before its start time.
            known[start_ticks] = known.pop(None) if None in known else next(self._unused_ids)
        return known[start_ticks]

    def process(self, process: Traced) -> None:
        row = {column: getattr(process, column) for column in self._process_columns}
        self._put("processes", id=self._process_id(process.host, process.pid, process.start_ticks), **row)
        with self._writing():
            self._database.execute(
                "UPDATE trace SET start_ns = coalesce((SELECT min(start_ns) FROM processes), start_ns)"
            )

    def batch(self, batch: RecordBatch) -> None:
        with self._writing():
            new_names = sum(len(name.encode()) + 16 for name in batch.names if name not in self._names)
            self._require_room(new_names + len(batch) * 8 * len(batch.columns))
            columns = dict(batch.columns)
            if "name" in columns:
                columns["name"] = np.array([self._name_id(name) for name in batch.names])[columns["name"]]
            rows = np.column_stack(list(columns.values()))
            insert = f"INSERT INTO {batch.table} (pid, process, {', '.join(columns)}) VALUES "
            owner = f"{batch.pid:d},{self._process_id(batch.host, batch.pid)}" if batch.pid else "NULL,NULL"
            one = f"({owner}{',?' * len(columns)})"
            together = min(_ROWS_PER_INSERT, _MAX_PARAMETERS // len(columns))
            whole = len(rows) - len(rows) % together
            groups = rows[:whole].reshape(-1, together * len(columns))
            self._database.executemany(insert + ",".join([one] * together), groups.tolist())
            self._database.executemany(insert + one, rows[whole:].tolist())

    def _require_room(self, more_bytes: int) -> None:
        size = self._size() + more_bytes
        if more_bytes and self._max_bytes is not None and size > self._max_bytes:
            raise LimitError(f"the trace reached its limit of {self._max_bytes:,} bytes")
        if not self._fits_on_disk(size):
            self._database.commit()
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not self._fits_on_disk(size):
                raise OSError(DISK_FULL)

    def _fits_on_disk(self, size: int) -> bool:
        """A new page is written twice: to the log, and from there to the file."""
        try:
            disk, written = shutil.disk_usage(self._draft.written), self._draft.written.stat().st_size
        except FileNotFoundError:  # it was moved or deleted as it grew
            return True
        # Some file systems give their size as 0.
        return not disk.total or disk.free >= 2 * (size - written) + _SPARE_BYTES

    def _name_id(self, name: str) -> int:
        if name not in self._names:
            # NVTX ranges may all have different names. Forgetting costs only a repeated row.
            if self._name_characters > _MAX_REMEMBERED_NAME_CHARACTERS:
                self._names, self._name_characters = {}, 0
            self._name_characters += len(name) + 128
            self._names[name] = (
                self._database.execute("INSERT INTO names (text) VALUES (?)", (name,)).lastrowid or 0
            )
        return self._names[name]

    def frames(self, frames: Sequence[Frame]) -> None:
        with self._writing():
            self._require_room(sum(len(frame.file) + len(frame.function) + 32 for frame in frames))
            values = ", ".join("?" * len(Frame._fields))
            self._database.executemany(
                f"REPLACE INTO frames ({', '.join(Frame._fields)}) VALUES ({values})", frames
            )

    def readable_path(self) -> Path:
        self.flush()
        return self._draft.written

    def readings(self, time_ns: int, device_id: int, values: Mapping[str, float]) -> None:
        with self._writing():
            rows = [(time_ns, device_id, name, value) for name, value in values.items()]
            self._database.executemany(
                "INSERT INTO readings (time_ns, device, reading, value) VALUES (?, ?, ?, ?)", rows
            )

    def gpu_failure(self, failure: GpuFailure) -> None:
        self._put("gpu_failures", **failure._asdict())

    def flush(self) -> None:
        with self._writing():
            self._database.commit()
            self._require_room(0)

    def close(self, processes: Sequence[Traced]) -> None:
        ends = [each.end_ns for each in processes if each.end_ns is not None]
        finished = False
        with suppress(UnavailableError):
            self._finish(processes, max(ends, default=None))
            finished = True
        self._database.close()
        if not ends:
            self._draft.discard()
        elif self._failure and not self._draft.in_place:
            self._draft.discard()
            raise UnavailableError(f"{self._failure}, so that file is left as it was")
        elif not finished:
            raise UnavailableError(
                f"{self._failure}; what was recorded can be read with its -wal file beside it"
            )
        else:
            self._draft.keep()

    def _pack(self) -> None:
        """The copy only makes reading faster, so a file that has no room for it goes without."""
        if self._failure:
            return
        with suppress(OSError, sqlite3.Error), self._database:
            self._database.execute("BEGIN")
            pack_recording(SqliteFile(self.path, self._database))
            size = self._size()
            if size > (self._max_bytes or size) or not self._fits_on_disk(size):
                self._database.rollback()

    def _size(self) -> int:
        return int(self._database.execute("PRAGMA page_count").fetchone()[0]) * schema.PAGE_BYTES

    def _finish(self, processes: Sequence[Traced], end_ns: int | None) -> None:
        for process in processes:
            self.process(process)
        with self._writing():
            self._database.execute("UPDATE trace SET end_ns = ?", (end_ns,))
            self._database.commit()
            self._pack()
            self._database.execute("PRAGMA synchronous = NORMAL")
            try:
                self._database.execute("PRAGMA journal_mode = DELETE")
            except sqlite3.OperationalError as error:
                # A reader of the live file keeps the log open. The file and its log are whole together.
                if not (self._draft.in_place and error.sqlite_errorname.startswith("SQLITE_BUSY")):
                    raise
