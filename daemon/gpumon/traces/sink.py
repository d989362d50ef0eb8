"""Where a recording goes. The trace file is one sink; a watch that only counts is another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gpumon.traces.kinds import RecordKind
from gpumon.traces.sampled import Frame
from gpumon.traces.schema import OWN_HOST, Device, GpuFailure, TraceHost

if TYPE_CHECKING:  # the daemon imports this module, and must not load numpy
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class RecordBatch:
    """Checked rows for one kind's table, column by column, without `pid` and `process`."""

    pid: int  # 0 for records of a whole GPU
    table: str
    columns: Mapping[str, "NDArray[np.int64]"]
    names: Sequence[str]  # the column `name` indexes these, which are demangled and may repeat
    host: int = OWN_HOST

    @classmethod
    def of(cls, pid: int, kind: RecordKind, rows: Sequence[Mapping[str, Any]]) -> Self:
        """From rows by column, with `start_ns` and `end_ns`, in which `name` is text."""
        import numpy as np

        names = [row["name"] for row in rows] if kind.has("name") else []
        columns = {
            name: np.array(range(len(rows)) if name == "name" else [row[name] for row in rows], np.int64)
            for name in ("start_ns", "end_ns", *(column.name for column in kind.columns))
        }
        return cls(pid, kind.table, columns, names)

    def __len__(self) -> int:
        return len(self.columns["start_ns"])


@dataclass(frozen=True)
class Traced:
    """How the recording went in one process."""

    pid: int
    name: str
    cupti_version: int | None = None
    start_ns: int | None = None  # None if it never started
    end_ns: int | None = None
    records: int = 0
    dropped: int = 0
    cut_short: str | None = None
    note: str | None = None
    finalized: bool = False  # CUPTI has let go of the process, which is as fast as before
    left_loaded: bool = False  # CUPTI will not let go, so launches may stay slower
    held_seconds: float = 0.0  # from the agent's arrival to its last word: the window, and any pauses
    start_ticks: int | None = None  # as /proc/PID/stat gives it; tells two processes with one PID apart
    job: str | None = None
    rank: int | None = None
    parent_pid: int | None = None  # of a process that is recorded only for being a descendant
    host: int = OWN_HOST
    world_size: int | None = None
    launch: str | None = None  # equal in the ranks that were started together, on any host
    ended_ns: int | None = None  # when the process itself was found to have ended
    local_ranks: int | None = None  # of its launch that lived on its host, recorded or not


class Sink:
    """Ignores everything: override what you need. Calls come one at a time, from the session's thread.

    A GpumonError, such as LimitError, or an OSError from any call but `close` ends the recording early.
    """

    def declare(self, kind: RecordKind) -> None:
        """Comes before any batch of that kind. Repeating a kind does no harm."""

    def host(self, host: TraceHost) -> None:
        """Comes before anything from another host, whose times must already have its offset subtracted."""

    def device(self, device: Device) -> None:
        """Comes before any batch that refers to it."""

    def process(self, process: Traced) -> None:
        """Comes when a process starts or ends its recording, or drops records."""

    def batch(self, batch: RecordBatch) -> None:
        pass

    def frames(self, frames: Sequence[Frame]) -> None:
        """Comes before any batch that refers to them. A frame that comes again replaces itself."""

    def readable_path(self) -> Path | None:
        """Where all that has come so far can be read as a trace, if anywhere."""
        return None

    def readings(self, time_ns: int, device_id: int, values: Mapping[str, float]) -> None:
        pass

    def gpu_failure(self, failure: GpuFailure) -> None:
        """Comes once for each cause on a GPU, after its device."""

    def flush(self) -> None:
        """Comes a few times a second."""

    def close(self, processes: Sequence[Traced]) -> None:
        """Comes once, last, whatever happened."""
