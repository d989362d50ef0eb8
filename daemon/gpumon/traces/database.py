"""Reads gpumon's own trace files, of every format, and never writes to one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from gpumon.traces.builder import TraceBuilder
from gpumon.traces.errors import InvalidTraceError
from gpumon.traces.jobs import name_jobs
from gpumon.traces.kinds import CUPTI_KINDS, RecordKind
from gpumon.traces.model import Integers, Lane, RecordArrays, Trace, TraceProcess
from gpumon.traces.sample_tables import read_readings, read_samples
from gpumon.traces.sampled import SAMPLED_KINDS, Frame
from gpumon.traces.samples import Samples
from gpumon.traces.schema import (
    APPLICATION_ID,
    FORMAT_VERSION,
    OWN_HOST,
    AbsentHost,
    Device,
    GpuFailure,
    HostClock,
)
from gpumon.traces.sqlite_file import SqliteFile, number_rows

# What stands in for a column that an older file lacks. Format 1 has one host, where a PID is an identity.
_STAND_INS = {
    "processes": {"id": "pid", "host": str(OWN_HOST)}
    | dict.fromkeys(
        ("job", "rank", "parent_pid", "start_ticks", "world_size", "launch", "ended_ns", "local_ranks"),
        "NULL",
    ),
    "devices": {"host": str(OWN_HOST), "nvml_index": "NULL"},
    **{kind.table: {"process": "pid"} for kind in CUPTI_KINDS},
}
_LATER_TABLES = ("hosts", "absent_hosts", "notes", "gpu_failures")
# CUPTI gives a time of zero to a record that it could not complete.
_START = "CASE WHEN start_ns>0 THEN start_ns ELSE -1 END"
_DURATION = "end_ns-start_ns"
# The GPU's clock is mapped onto the CPU's, so work may seem to start a little before its launch.
_QUEUED = "CASE WHEN launch_ns>0 THEN max(start_ns-launch_ns, 0) ELSE -1 END"


def read(file: SqliteFile) -> Trace:
    return _TraceReader(file).read()


def _known(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None}


class _TraceReader:
    def __init__(self, file: SqliteFile) -> None:
        self._file, self._database = file, file.connection
        self._builder = TraceBuilder()
        self._names: defaultdict[int, str] = defaultdict(lambda: "(unnamed)")
        self._processes: dict[int, TraceProcess] = {}
        self._frames: dict[int, Frame] = {}
        if self._file.value("PRAGMA application_id") != APPLICATION_ID:
            raise InvalidTraceError(file.path, "this is an SQLite database, but not a gpumon trace")
        self._version = self._file.value("PRAGMA user_version")
        if self._version > FORMAT_VERSION:
            reason = f"trace format {self._version} is newer than this gpumon reads ({FORMAT_VERSION})"
            raise InvalidTraceError(file.path, reason, "upgrade gpumon")
        sampled = ["frames", *(kind.table for kind in SAMPLED_KINDS)]
        file.check_size(
            ["readings", *(kind.table for kind in CUPTI_KINDS), *filter(file.columns_of, sampled)]
        )

    def read(self) -> Trace:
        about = next(self._rows("trace", texts=("host", "recorded"), numbers=("start_ns", "end_ns")), None)
        if about is None:
            raise ValueError("its recording never began")
        self._builder.notes += [
            row["text"] for row in self._rows("notes", texts=["text"], numbers=()) if row["text"]
        ]
        if about["end_ns"] is None:
            self._builder.notes.append("The recording was not finished: the last record ends the window.")
        self._names.update(self._database.execute("SELECT id, CAST(text AS TEXT) FROM names"))
        self._read_processes()
        if self._file.columns_of("frames"):
            self._read_frames()
        for kind in CUPTI_KINDS:
            self._read_records(kind)
        # Attaching and detaching take time, in which nothing could be recorded: that is not idle time.
        began = self._file.value("SELECT min(start_ns) FROM processes")
        ended = self._file.value(
            "SELECT CASE count(end_ns) WHEN count(start_ns) THEN max(end_ns) END FROM processes"
        )
        samples = self._samples()
        last = max((table["end_ns"].max() for table in samples.tables.values()), default=None)
        window = began or about["start_ns"], ended or about["end_ns"] or last
        hosts = list(self._rows("hosts", texts=["name", "boot_id"], numbers=["id"]))
        texts = ("uuid", "model")
        numbers = [field.name for field in fields(Device) if field.name not in texts]
        trace = self._builder.finish(
            source="gpumon",
            hosts={row["id"]: row["name"] for row in hosts} | {OWN_HOST: about["host"]},
            recorded=frozenset(str(about["recorded"]).split(",")),
            window=[int(time) for time in window if time is not None],
            processes=name_jobs(self._processes.values()),
            devices=[Device(**row) for row in self._rows("devices", texts=texts, numbers=numbers)],
            readings=read_readings(self._file),
            samples=samples,
            gpu_failures=self._gpu_failures(),
            all_devices_are_used=len(hosts) > 1,
        )
        absent = self._rows("absent_hosts", texts=AbsentHost._fields, numbers=())
        return replace(
            trace,
            clocks=self._clocks(),
            boot_ids={row["id"]: row["boot_id"] for row in hosts if row["boot_id"]},
            absent_hosts=[AbsentHost(row["name"] or "", row["reason"] or "") for row in absent],
        )

    def _clocks(self) -> dict[int, HostClock]:
        if self._version == 1:
            return {OWN_HOST: HostClock(0, 0)}
        rows = self._database.execute(
            "SELECT id, CAST(clock_offset_ns AS INTEGER), abs(CAST(clock_error_ns AS INTEGER)) FROM hosts "
            "WHERE clock_offset_ns NOTNULL AND clock_error_ns NOTNULL"
        )
        return {host: HostClock(offset, error) for host, offset, error in rows}

    def _gpu_failures(self) -> list[GpuFailure]:
        rows = self._rows("gpu_failures", texts=("cause", "reason", "action"), numbers=("device", "time_ns"))
        blank = GpuFailure(device=0, time_ns=0, cause="", reason="")
        return [blank._replace(**_known(row)) for row in rows if row["device"] is not None]

    def _samples(self) -> Samples:
        tables = {kind.table: table for kind in SAMPLED_KINDS if (table := read_samples(self._file, kind))}
        return Samples(tables, self._frames, self._names)

    def _read_frames(self) -> None:
        """Many ranks have many frames, and so each becomes a `Frame` with no step between."""
        texts = [f"ifnull(CAST({name} AS TEXT), '')" for name in ("file", "function")]
        number, parent, line = (
            f"abs(CAST(ifnull({name}, 0) AS INTEGER))" for name in ("id", "parent", "line")
        )
        rows = self._database.execute(
            f"SELECT {number}, {parent}, {', '.join(texts)}, {line}, synchronises != 0, CAST(text AS TEXT) "
            f"FROM frames WHERE {parent} < {number}"  # so that no stack is endless
        )
        self._frames = {frame.id: frame for frame in map(Frame._make, rows)}

    def _known_frames(self, ids: Integers) -> Integers:
        """An id that `frames` lacks becomes 0, as does one too large for a record to hold."""
        distinct, places = np.unique(ids, return_inverse=True)
        known = [each if each in self._frames and each < 2**31 else 0 for each in distinct.tolist()]
        return np.array(known, np.int32)[places]

    def _column(self, table: str, name: str) -> str:
        return name if name in self._file.columns_of(table) else _STAND_INS.get(table, {}).get(name, name)

    def _rows(self, table: str, *, texts: Iterable[str], numbers: Iterable[str]) -> Iterator[dict[str, Any]]:
        """SQLite lets a column hold any type, so each is cast to its own."""
        if table in _LATER_TABLES and not self._file.columns_of(table):
            return iter(())
        casts = {name: f"CAST({self._column(table, name)} AS TEXT)" for name in texts}
        casts |= {name: f"abs(CAST({self._column(table, name)} AS INTEGER))" for name in numbers}
        rows = self._database.execute(f"SELECT {', '.join(casts.values())} FROM {table}")
        return (dict(zip(casts, row, strict=True)) for row in rows)

    def _read_processes(self) -> None:
        for row in self._rows(
            "processes",
            texts=("name", "cut_short", "note", "job", "launch"),
            numbers=(
                *("id", "pid", "host", "start_ticks", "parent_pid", "rank", "world_size"),
                *("dropped", "start_ns", "end_ns", "ended_ns", "local_ranks"),
            ),
        ):
            start, end = row.pop("start_ns"), row.pop("end_ns")
            window = (start, end) if start and end and start <= end else None
            ended = row.pop("ended_ns")
            self._processes[row["id"]] = TraceProcess(**row, window=window, ended=ended, workload=row["job"])

    def _read_records(self, kind: RecordKind) -> None:
        on_gpu = kind.has("device")
        process = self._column(kind.table, "process")
        # A wait for the GPU has a stream, but it happens on the CPU, in a thread that CUPTI does not give.
        places = ["device", "stream"] if on_gpu else ["thread"] if kind.has("thread") else []
        words = {each.name: each.words for each in kind.columns if each.words and each.name in kind.details}

        def lane(row: dict[str, int]) -> int:
            if (owner := row[process]) not in self._processes:  # the recorder died before it described it
                pid = self._file.value(
                    f"SELECT max(pid) FROM {kind.table} WHERE ifnull({process}, 0) = {owner}"
                )
                self._processes[owner] = TraceProcess(id=owner, pid=int(pid or 0))
            number = row["stream"] if on_gpu else row.get("thread", 0)
            return self._builder.lanes[Lane(process=owner, device=row.get("device"), number=number)]

        def operation(row: dict[str, Any]) -> int:
            assert kind.operation
            for name, known in words.items():
                row[name] = known[row[name]] if 0 <= row[name] < len(known) else "unknown"
            if "name" in row:
                row["name"] = self._names[row["name"]]
            return self._builder.operations[kind.operation(row)]

        own = [*filter(kind.has, ("correlation", "bytes"))]
        stored = self._file.columns_of(kind.table)
        own += [value for name, value in (("frame", "frame"), ("launch_ns", _QUEUED)) if name in stored]
        for chunk in self._file.chunks(
            kind.table, [_START, _DURATION, process, *places, *own, *kind.details]
        ):
            zeros = np.zeros_like(chunk[_START])
            records = RecordArrays(
                start=chunk[_START],
                end=chunk[_START] + chunk[_DURATION],
                operation=number_rows({name: chunk[name] for name in kind.details}, operation),
                lane=number_rows({name: chunk[name] for name in (process, *places)}, lane),
                correlation=chunk.get("correlation", zeros),
                bytes=chunk.get("bytes", zeros),
                frame=self._known_frames(chunk.get("frame", zeros)),
                queued=chunk.get(_QUEUED, zeros - 1),
            )
            self._builder.add(records, on_gpu=on_gpu)
