"""What the daemon says of its traces and watches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple

from gpumon.recording.options import Caller, TraceState

if TYPE_CHECKING:  # a daemon that does not trace imports this module too
    from gpumon.traces.sink import Traced

OTHER_KERNELS = "(other)"
TEMPORARY_SECONDS = 600  # for which a temporary trace outlives its recording


class Requester(NamedTuple):
    name: str  # for the log
    caller: Caller | None  # None for an admin

    def acts_for(self, user: Caller | None) -> bool:
        """Whether the requester is that user or an admin. What has no user is for admins alone."""
        return self.caller in (None, user)


class TracedProcess(NamedTuple):
    """One process in a trace."""

    pid: int
    name: str
    start_timestamp_seconds: Annotated[float | None, "When its recording began; null if it has not."] = None
    records: int = 0
    dropped_records: int = 0
    cut_short: Annotated[str | None, "Why its recording ended early, or never began."] = None
    note: Annotated[str | None, "Anything else that its owner should know."] = None

    @classmethod
    def of(cls, process: "Traced") -> "TracedProcess":
        return cls(
            pid=process.pid,
            name=process.name,
            start_timestamp_seconds=process.start_ns and process.start_ns / 1e9,
            records=process.records,
            dropped_records=process.dropped,
            cut_short=process.cut_short,
            note=process.note,
        )


class StoredTrace(NamedTuple):
    """A trace that the daemon is recording, or keeps."""

    id: str
    state: Annotated[TraceState, "A trace that is done has a file; one that failed has none."]
    requested_by: str
    start_timestamp_seconds: Annotated[float, "When it was asked for."]
    duration_seconds: Annotated[float, "What was asked for."]
    record: Annotated[tuple[str, ...], "The kinds of record."]
    processes: tuple[TracedProcess, ...] = ()
    recorded_seconds: float = 0.0
    size_bytes: int = 0
    error: Annotated[str | None, "Why it failed, or was left unfinished."] = None
    left_out: Annotated[tuple[str, ...], "With skip_refused, why each process that was refused was."] = ()

    @property
    def running(self) -> bool:
        return self.state not in ("done", "failed")


class Watch(NamedTuple):
    """Short traces of one process at intervals, whose totals go to /metrics. It ends with the process."""

    pid: int
    name: str
    requested_by: str
    window_seconds: Annotated[float, "The length of each trace."]
    interval_seconds: Annotated[float, "The least time from the end of one to the start of the next."]
    allow_nccl: bool
    allow_spinning: bool
    allow_unfinalized: bool
    windows: Annotated[int, "Traces taken so far."] = 0
    recorded_seconds: float = 0.0
    error: Annotated[str | None, "Why the last window was skipped or cut short, or why no more come."] = None
    note: Annotated[str | None, "Anything else that the process's owner should know."] = None


class KernelUse(NamedTuple):
    seconds: float = 0.0
    launches: int = 0

    def plus(self, other: "KernelUse") -> "KernelUse":
        return KernelUse(self.seconds + other.seconds, self.launches + other.launches)


class WatchCounts(NamedTuple):
    """What one window saw, or all the windows of a watch."""

    seconds: float = 0.0
    kernels: Mapping[str, KernelUse] = {}
    copied_bytes: Mapping[str, int] = {}  # by direction
