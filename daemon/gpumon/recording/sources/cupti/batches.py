"""Checks one process's records, and sorts them into the tables of their kinds."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpumon.recording.sources.cupti.frames import LaunchFrames
from gpumon.recording.sources.cupti.wire import AgentRecord, AgentRecords, WireKind
from gpumon.traces.kinds import CALLS, CUPTI_KINDS, KERNELS, RANGES, RecordKind
from gpumon.traces.sink import RecordBatch

MAX_DEVICES = 64
RECORD = np.dtype(AgentRecord)
_MAX_BYTES = 1 << 44
_MAX_OPEN_RANGES = 4096
_MARK, _RANGE_START, _RANGE_END = 1, 2, 4
_API_SUFFIX = re.compile(r"(_v\d+|_ptsz|_ptds)+$")

_KINDS: dict[int, RecordKind] = {WireKind[kind.word.upper()]: kind for kind in CUPTI_KINDS}
_NAMED_KINDS = [number for number, kind in _KINDS.items() if kind.has("name")]
# A kind's other columns come in the record's `values`, in the order of their declaration.
_OWN_FIELDS = ("bytes", "name", "device", "stream", "correlation", "graph", "frame", "launch_ns")

_Columns = dict[str, NDArray[np.int64]]


class CheckedRecords(NamedTuple):
    batches: list[RecordBatch]
    impossible: int  # how many records were left out


class _Marker(NamedTuple):
    time_ns: int
    thread: int
    flags: int
    name: str


class _NvtxRange(NamedTuple):
    start: _Marker  # only this has the name
    end: _Marker


class Batcher:
    def __init__(
        self,
        pid: int,
        device_id: Callable[[int], int],
        demangle: Callable[[bytes], str],
        frames: LaunchFrames,
    ) -> None:
        self._pid, self._device_id, self._demangle, self._frames = pid, device_id, demangle, frames
        self._unpaired: dict[int, _Marker] = {}

    def check(self, records: AgentRecords, *, earliest_ns: int, latest_ns: int) -> CheckedRecords:
        sent = np.frombuffer(records.rows, RECORD)
        rows = sent[
            np.isin(sent["kind"], list(_KINDS))
            & (earliest_ns <= sent["start_ns"])
            & (sent["start_ns"] <= sent["end_ns"])
            & (sent["end_ns"] <= latest_ns)
            & (sent["bytes"] >= 0)
            & (sent["bytes"] < _MAX_BYTES)
            & (sent["device"] < MAX_DEVICES)
            & (~np.isin(sent["kind"], _NAMED_KINDS) | (sent["name"] < len(records.names)))
        ]
        rows["launch_ns"][(rows["launch_ns"] < earliest_ns) | (rows["launch_ns"] > latest_ns)] = 0
        batches = [
            self._batch(_KINDS[number], rows[rows["kind"] == number], records.names)
            for number in np.unique(rows["kind"]).tolist()
        ]
        return CheckedRecords([batch for batch in batches if len(batch)], impossible=len(sent) - len(rows))

    def _batch(self, kind: RecordKind, rows: NDArray[np.void], symbols: list[bytes]) -> RecordBatch:
        columns = _columns(kind, rows)
        for column in kind.columns:
            if column.words:  # a newer CUPTI may know more values than we do; they become "unknown"
                columns[column.name][columns[column.name] >= len(column.words)] = 0
        if kind.has("device"):
            ordinals, places = np.unique(columns["device"], return_inverse=True)
            columns["device"] = np.array([self._device_id(ordinal) for ordinal in ordinals.tolist()])[places]
        if kind.has("frame"):
            columns["frame"] = self._frames.stored_ids(columns["frame"])
        names = []
        if kind.has("name"):
            used, columns["name"] = np.unique(columns["name"], return_inverse=True)
            names = [self._name(kind, symbols[index]) for index in used.tolist()]
        if kind is RANGES:
            return self._ranges(columns, names)
        return RecordBatch(pid=self._pid, table=kind.table, columns=columns, names=names)

    def _name(self, kind: RecordKind, symbol: bytes) -> str:
        if kind is KERNELS:
            return self._demangle(symbol)
        text = symbol.decode(errors="replace")
        return _API_SUFFIX.sub("", text[:200]) if kind is CALLS else text

    def _ranges(self, markers: _Columns, names: list[str]) -> RecordBatch:
        ranges = list(self._paired(markers, names))
        columns = {
            "start_ns": np.array([each.start.time_ns for each in ranges], np.int64),
            "end_ns": np.array([each.end.time_ns for each in ranges], np.int64),
            "thread": np.array([each.start.thread for each in ranges], np.int64),
            "name": np.arange(len(ranges)),
        }
        names = [each.start.name for each in ranges]
        return RecordBatch(pid=self._pid, table=RANGES.table, columns=columns, names=names)

    def _paired(self, markers: _Columns, names: list[str]) -> Iterator[_NvtxRange]:
        """A range comes as two markers with one id, in either order."""
        fields = (markers[field].tolist() for field in ("start_ns", "thread", "id", "flags", "name"))
        for time_ns, thread, marker_id, flags, name in zip(*fields, strict=True):
            marker = _Marker(time_ns=time_ns, thread=thread, flags=flags, name=names[name])
            if flags & _MARK:
                yield _NvtxRange(marker, marker)
            elif other := self._unpaired.pop(marker_id, None):
                start, end = (marker, other) if flags & _RANGE_START else (other, marker)
                if start.flags & _RANGE_START and end.flags & _RANGE_END and start.time_ns <= end.time_ns:
                    yield _NvtxRange(start, end)
            else:
                self._unpaired[marker_id] = marker
                if len(self._unpaired) > _MAX_OPEN_RANGES:
                    del self._unpaired[next(iter(self._unpaired))]


def _columns(kind: RecordKind, rows: NDArray[np.void]) -> _Columns:
    declared = [column.name for column in kind.columns]
    own = ["start_ns", "end_ns", *(name for name in declared if name in _OWN_FIELDS)]
    values = [name for name in declared if name not in _OWN_FIELDS]
    if kind is RANGES:
        values += ["id", "flags"]
    columns = {name: rows[name] for name in own} | dict(zip(values, rows["values"].T, strict=False))
    return {name: column.astype(np.int64) for name, column in columns.items()}
