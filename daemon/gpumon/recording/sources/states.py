"""When each process ended, and when it could not run: a rank that dies or is stopped hangs all its peers."""

import time
from collections.abc import Container
from typing import NamedTuple

from gpumon.recording.open_trace import OpenTrace
from gpumon.recording.sources.source import RecordSource
from gpumon.recording.targets.target import read_state
from gpumon.traces.sampled import PROCESS_STATES, STATES
from gpumon.traces.sink import RecordBatch, Sink

_LOOK_SECONDS = 0.1
_WORDS = {"T": "stopped", "t": "stopped", "D": "uninterruptible", "Z": "zombie"}


class _Stretch(NamedTuple):
    state: str
    start_ns: int
    end_ns: int


class StateSource(RecordSource):
    name = "states"

    def __init__(self, trace: OpenTrace) -> None:
        super().__init__(trace)
        self._stretches: dict[int, _Stretch] = {}  # by PID, while they last
        self._gone: set[int] = set()
        self._due = 0.0
        self._watching = False

    def poll(self, ready: Container[int]) -> None:
        if self.trace.window.closed:
            self.close()
        elif time.monotonic() >= self._due:
            self._watching = True
            self._look()
            self._due = time.monotonic() + _LOOK_SECONDS

    def close(self) -> None:
        if self._watching:
            self._watching = False
            self._look()
        for pid in list(self._stretches):
            self._end_stretch(pid)

    def _look(self) -> None:
        for process in self.trace.processes():
            if (pid := process.pid) in self._gone:
                continue
            state, now = read_state(pid, process.start_ticks), time.time_ns()
            if state in (None, "Z"):
                self.trace.mark_ended(pid, now)
            if state is None:
                self._gone.add(pid)
            word, stretch = _WORDS.get(state or ""), self._stretches.get(pid)
            if stretch and stretch.state != word:
                self._end_stretch(pid)
            # Until its recording begins, it may be gpumon that has stopped it, to attach.
            if word and (process.start_ns or word == "zombie"):
                self._stretches[pid] = self._stretches.get(pid, _Stretch(word, now, now))._replace(end_ns=now)

    def _end_stretch(self, pid: int) -> None:
        """One look alone is no stretch: any read from a disk may be caught so."""
        stretch = self._stretches.pop(pid)
        row = stretch._asdict() | {"state": PROCESS_STATES.index(stretch.state)}

        def write(sink: Sink) -> None:
            sink.declare(STATES)
            sink.batch(RecordBatch.of(pid, STATES, [row]))

        if stretch.end_ns - stretch.start_ns >= _LOOK_SECONDS * 1e9:
            self.trace.write(write)
