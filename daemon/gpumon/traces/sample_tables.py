"""Reads the samples and readings of gpumon's own files, from their packed copy or else from their rows."""

import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from gpumon.traces import packed
from gpumon.traces.kinds import RecordKind
from gpumon.traces.model import ReadingSeries
from gpumon.traces.sampled import SAMPLED_KINDS
from gpumon.traces.samples import SampleTable, sample_columns
from gpumon.traces.sqlite_file import SqliteFile

Readings = dict[tuple[int, str], ReadingSeries]

# Packing waits until a recording has ended, and must add little to the wait for its answer.
_MOST_ROWS_AFTER_RECORDING = 500_000


def read_samples(file: SqliteFile, kind: RecordKind) -> SampleTable | None:
    names = sample_columns(kind)
    if not file.columns_of(kind.table):
        return None
    if columns := _unpacked(file, kind.table):
        if any(
            columns[name].dtype.kind != "i" or len(columns[name]) != len(columns["start_ns"])
            for name in names
        ):
            raise ValueError(f"the copy of {kind.table} is not whole")
        table = SampleTable({name: columns[name] for name in names})
    elif chunks := list(file.chunks(kind.table, names)):
        table = SampleTable({name: np.concatenate([each[name] for each in chunks]) for name in names})
    else:
        return None
    table = table.only((table["start_ns"] > 0) & (table.duration >= 0))
    start = table["start_ns"]
    return table if (start[:-1] <= start[1:]).all() else table.only(np.argsort(start, kind="stable"))


def read_readings(file: SqliteFile) -> Readings:
    if columns := _unpacked(file, "readings"):
        names = columns["reading"].astype(np.uint8).tobytes().decode().split("\n")
        time, value, ends = columns["time_ns"], columns["value"], columns["end"].tolist()
        if (
            len(time) != len(value)
            or not np.isfinite(value).all()
            or not (np.diff([0, *ends, len(time) + 1]) > 0).all()
        ):
            raise ValueError("the copy of readings is not whole")
        return {
            (device, name): ReadingSeries(time[first:last], value[first:last])
            for device, name, (first, last) in zip(
                columns["device"].tolist(), names, pairwise([0, *ends]), strict=True
            )
        }
    times, values = defaultdict(list), defaultdict(list)
    for device, reading, time, value in file.connection.execute(
        "SELECT device, reading, time_ns, value FROM readings WHERE abs(value) < 1e300 ORDER BY time_ns"
    ):
        times[device, str(reading)].append(time)
        values[device, str(reading)].append(value)
    return {key: ReadingSeries(np.array(times[key], np.int64), np.array(values[key], float)) for key in times}


def _unpacked(file: SqliteFile, table: str) -> packed.Columns:
    return packed.unpack(file.connection, table) if file.columns_of("packed") else {}


def pack_recording(file: SqliteFile) -> None:
    """Adds the copy to a file that is open for writing, and whose rows are all there."""

    def is_worth_it(table: str) -> bool:
        return (
            bool(file.columns_of(table))
            and packed.FEWEST_ROWS <= file.last_row(table) <= _MOST_ROWS_AFTER_RECORDING
        )

    tables = {
        kind.table: table
        for kind in SAMPLED_KINDS
        if is_worth_it(kind.table) and (table := read_samples(file, kind))
    }
    pack_tables(file.connection, tables, read_readings(file) if is_worth_it("readings") else {})


def pack_tables(
    database: sqlite3.Connection, tables: Mapping[str, SampleTable], readings: Readings, origin_ns: int = 0
) -> None:
    for name, table in tables.items():
        if packed.FEWEST_ROWS <= len(table) <= packed.MOST_ROWS:
            times = {column: table[column] + origin_ns for column in ("start_ns", "end_ns")}
            packed.pack(database, name, {**table.columns, **times})
    lengths = [len(series.time) for series in readings.values()]
    names = [name for _, name in readings]
    if packed.FEWEST_ROWS <= sum(lengths) <= packed.MOST_ROWS and not any("\n" in name for name in names):
        columns: packed.Columns = {
            # These three have a value for each series, and the last two for each reading in it.
            "device": np.array([device for device, _ in readings]),
            "reading": np.frombuffer("\n".join(names).encode(), np.uint8),
            "end": np.cumsum(lengths),
            "time_ns": np.concatenate([series.time for series in readings.values()]) + origin_ns,
            "value": np.concatenate([series.value for series in readings.values()]),
        }
        packed.pack(database, "readings", columns)
