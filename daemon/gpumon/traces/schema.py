"""The trace file: an SQLite database. Times are nanoseconds since the Unix epoch, on one clock."""

import sqlite3
from dataclasses import dataclass, field
from typing import NamedTuple

from gpumon.traces.kinds import CUPTI_KINDS, RecordKind

APPLICATION_ID = int.from_bytes(b"gpmT")
FORMAT_VERSION = 2
OWN_HOST = 0  # the id of the host that wrote the file, or of the first in a joined one
PAGE_BYTES = 16384
MOST_RANKS = 10**7  # a larger number is nobody's rank or world size

# A released column keeps its position, so a new one goes last.
_FIXED_TABLES = """
CREATE TABLE trace (  -- one row
    host TEXT NOT NULL,
    gpumon_version TEXT NOT NULL,
    recorded TEXT NOT NULL,  -- the kinds' words, with commas between them
    start_ns INTEGER NOT NULL,
    end_ns INTEGER  -- NULL where the recorder died: the last record then ends the window
);
CREATE TABLE hosts (
    id INTEGER PRIMARY KEY,  -- 0 is trace.host
    name TEXT NOT NULL,
    boot_id TEXT,
    clock_offset_ns INTEGER,  -- what was subtracted from this host's own times; NULL if it is unknown
    clock_error_ns INTEGER  -- how far that offset may be wrong, either way
);
CREATE TABLE processes (
    pid INTEGER NOT NULL,
    name TEXT NOT NULL,
    cupti_version INTEGER,
    start_ns INTEGER,  -- when recording began and ended in this process
    end_ns INTEGER,
    dropped INTEGER NOT NULL DEFAULT 0,
    cut_short TEXT,  -- why recording ended before its time; NULL if it did not
    note TEXT,  -- anything else that its owner should know
    id INTEGER PRIMARY KEY,
    host INTEGER NOT NULL DEFAULT 0,
    start_ticks INTEGER,  -- when the process was created, in clock ticks since its host's boot
    job TEXT,
    rank INTEGER,
    parent_pid INTEGER,  -- NULL unless it was recorded only for being a descendant
    world_size INTEGER,
    launch TEXT,  -- equal in the ranks that were started together, on any host
    ended_ns INTEGER,  -- when the process was found to have ended; NULL if it outlived the recording
    local_ranks INTEGER  -- of its launch that lived on its host, recorded or not; NULL if not counted
);
CREATE TABLE absent_hosts (name TEXT NOT NULL, reason TEXT NOT NULL);  -- they were asked, and gave no trace
CREATE TABLE notes (text TEXT NOT NULL);  -- what a reader of a joined trace should know of its parts
CREATE TABLE gpu_failures (
    device INTEGER,
    time_ns INTEGER,  -- when the recording first saw it
    cause TEXT,  -- health's id for it, such as xid-79 or gpu-lost
    reason TEXT,
    action TEXT
);
CREATE TABLE devices (
    id INTEGER PRIMARY KEY,
    uuid TEXT,
    model TEXT,
    compute_major INTEGER,
    compute_minor INTEGER,
    sm_count INTEGER,
    warp_size INTEGER,
    max_threads_per_sm INTEGER,
    max_blocks_per_sm INTEGER,
    registers_per_sm INTEGER,
    shared_bytes_per_sm INTEGER,
    reserved_shared_bytes_per_block INTEGER,
    host INTEGER NOT NULL DEFAULT 0,
    nvml_index INTEGER  -- as nvidia-smi numbered it on its host
);
CREATE TABLE names (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE frames (  -- Python frames; a stack is its innermost frame, and its callers by way of `parent`
    id INTEGER PRIMARY KEY,
    parent INTEGER,  -- 0 for the outermost
    file TEXT, function TEXT, line INTEGER,
    synchronises INTEGER,  -- whether the line waits for the GPU; NULL if its text was not read
    text TEXT  -- only of a line that is blamed
);
CREATE TABLE readings (  -- NVML's, under gpumon's names and units
    time_ns INTEGER, device INTEGER,
    reading TEXT,  -- such as utilization_ratio, or clock_hertz.sm for one of a labelled set
    value REAL
);
"""


@dataclass(frozen=True)
class TraceHost:
    """A row of `hosts`."""

    id: int
    name: str
    boot_id: str | None = None
    clock_offset_ns: int | None = None
    clock_error_ns: int | None = None


class HostClock(NamedTuple):
    """How a host's clock was measured to stand against the trace's."""

    offset_ns: int  # how far it was ahead, which is subtracted from its times
    error_ns: int  # how far that may be wrong, either way


class AbsentHost(NamedTuple):
    """A row of `absent_hosts`."""

    name: str
    reason: str


class GpuFailure(NamedTuple):
    """A row of `gpu_failures`: a GPU that had failed, or whose readings were lost."""

    device: int
    time_ns: int  # in a `Trace`, from its origin
    cause: str
    reason: str
    action: str = ""


@dataclass(frozen=True)
class Device:
    """A row of `devices`."""

    id: int = 0
    uuid: str | None = None
    model: str | None = None
    compute_major: int | None = None
    compute_minor: int | None = None
    sm_count: int | None = None
    warp_size: int | None = None
    max_threads_per_sm: int | None = None
    max_blocks_per_sm: int | None = None
    registers_per_sm: int | None = None
    shared_bytes_per_sm: int | None = None
    reserved_shared_bytes_per_block: int | None = None
    host: int = field(default=OWN_HOST, kw_only=True)
    nvml_index: int | None = field(default=None, kw_only=True)


def table_definition(kind: RecordKind) -> str:
    """SQLite keeps the comments, so a file explains itself to `.schema`."""
    lines = [
        f"CREATE TABLE IF NOT EXISTS {kind.table} (  -- {kind.comment}",
        "pid INTEGER, start_ns INTEGER, end_ns INTEGER,",
    ]
    for column in kind.columns:
        comment = f"from 0: {', '.join(column.words)}" if column.words else column.comment
        lines.append(f"{column.name} INTEGER," + (f"  -- {comment}" if comment else ""))
    return "\n    ".join([*lines, "process INTEGER  -- processes.id"]) + "\n);"


SCHEMA = _FIXED_TABLES + "\n".join(map(table_definition, CUPTI_KINDS))
NEW_FILE = (
    f"PRAGMA synchronous = OFF; PRAGMA page_size = {PAGE_BYTES}; BEGIN; {SCHEMA}"
    f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
)


def record_tables(database: sqlite3.Connection) -> list[str]:
    """The tables of records in an open trace of any format, whichever sources declared them."""
    query = """
        SELECT tables.name FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
        WHERE tables.type = 'table' AND tables.name != 'processes' AND columns.name = 'pid'"""
    return [table for (table,) in database.execute(query)]
