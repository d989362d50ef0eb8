"""A trace in memory: a few numbers a record, which point into short lists of operations and lanes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gpumon.traces.operations import Operation, OperationKind
from gpumon.traces.sampled import PLACEMENTS, SAMPLED_KINDS
from gpumon.traces.samples import Samples
from gpumon.traces.schema import OWN_HOST, AbsentHost, Device, GpuFailure, HostClock

Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


class Lane(NamedTuple):
    """Where a record ran: a stream of a device, or with no device, a thread."""

    process: int  # its id, since PIDs repeat across hosts and over time
    device: int | None
    number: int


@dataclass(frozen=True)
class RecordArrays:
    """Columns of equal length, in order of start. Times are nanoseconds from the trace's origin."""

    start: Integers
    end: Integers
    operation: Integers
    lane: Integers
    correlation: Integers
    bytes: Integers
    frame: Integers  # the innermost Python frame of the launch or the wait, in `samples.frames`; 0 for none
    queued: Integers  # of GPU work, the time from its launch to its start; -1 where that is unknown

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: Mask | Integers | slice) -> Self:
        return type(self)(**{name: column[chosen] for name, column in vars(self).items()})

    def only(self, chosen: Mask) -> Self:
        return self if chosen.all() else self[chosen]

    @property
    def duration(self) -> Integers:
        return self.end - self.start


class TraceProcess(NamedTuple):
    id: int
    pid: int
    name: str = ""
    host: int = OWN_HOST
    job: str | None = None  # ranks belong together where it is equal: see `jobs.name_jobs`
    rank: int | None = None  # its own word, so numbers may repeat, be missing or pass `world_size`
    window: tuple[int, int] | None = None  # when its recording began and ended, where the file says
    dropped: int = 0
    cut_short: str | None = None
    note: str | None = None
    parent_pid: int | None = None
    world_size: int | None = None
    ended: int | None = None  # when it was found to have ended, which may be before the window
    start_ticks: int | None = None
    workload: str | None = None  # its Slurm job, or else its pod's UID
    launch: str | None = None  # equal in the ranks that were started together, on any host


class ReadingSeries(NamedTuple):
    time: Integers
    value: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Trace:
    source: str  # "gpumon", "pytorch", "nsight" or "jax"
    hosts: Mapping[int, str | None]  # names by id
    recorded: frozenset[str]
    origin_ns: int  # since the Unix epoch
    start: int
    end: int
    processes: Sequence[TraceProcess]
    devices: Sequence[Device]
    operations: Sequence[Operation]
    lanes: Sequence[Lane]
    gpu: RecordArrays
    cpu: RecordArrays
    readings: dict[tuple[int, str], ReadingSeries]  # by device and name
    notes: Sequence[str] = ()
    samples: Samples = field(default_factory=Samples)
    ends_early: bool = False  # a filter or a profiler's limit cut what was running at `end`
    clocks: Mapping[int, HostClock] = field(default_factory=dict)  # by host; missing where nobody measured it
    absent_hosts: Sequence[AbsentHost] = ()
    gpu_failures: Sequence[GpuFailure] = ()
    boot_ids: Mapping[int, str] = field(default_factory=dict)  # by host, where the file says

    @property
    def host(self) -> str | None:
        return self.hosts[OWN_HOST]

    def on_host(self, host: int) -> str:
        """The words that follow a PID or a device's name: none, unless the trace has several hosts."""
        return f" on {self.hosts.get(host)}" if len(self.hosts) > 1 else ""

    @cached_property
    def pid_labels(self) -> dict[int, str]:
        """By process id, such as "4242" or "4242 on node2"."""
        return {each.id: f"{each.pid}{self.on_host(each.host)}" for each in self.processes}

    @property
    def is_sampled(self) -> bool:
        """Whether it was asked to hold samples from outside its processes."""
        return any(kind.word in self.recorded for kind in SAMPLED_KINDS)

    def others_on(self, device: Device) -> int:
        """The most processes that were not recorded and may have worked on it at once."""
        placements = self.samples[PLACEMENTS]
        return int(placements["others"][placements["device"] == device.id].max(initial=0))

    def family_of(self, parents: Sequence[TraceProcess]) -> list[TraceProcess]:
        """With the processes that were recorded for being their descendants."""
        family = list(parents)
        for member in family:  # it grows as it is walked
            children = (each for each in self.processes if each.parent_pid == member.pid)
            family += [child for child in children if child.host == member.host and child not in family]
        return family

    def users_of(self, device: Device) -> list[TraceProcess]:
        ids = {lane.process for lane in self.lanes if lane.device == device.id}
        placements = self.samples[PLACEMENTS]
        ids.update(placements["process"][placements["device"] == device.id].tolist())
        return [process for process in self.processes if process.id in ids]

    def doing(self, records: RecordArrays, test: Callable[[Operation], bool]) -> Mask:
        return np.fromiter(map(test, self.operations), bool)[records.operation]

    def running_on(self, records: RecordArrays, test: Callable[[Lane], bool]) -> Mask:
        return np.fromiter(map(test, self.lanes), bool)[records.lane]

    def is_cut(self, records: RecordArrays) -> Mask:
        """A file's first and last records touch its window's ends too, but only a filter cuts them."""
        return ((records.start <= self.start) & (self.start > 0)) | (
            (records.end >= self.end) & self.ends_early
        )

    def work_on(self, device: Device) -> RecordArrays:
        return self.gpu.only(self.running_on(self.gpu, lambda lane: lane.device == device.id))

    def queued(self, work: RecordArrays) -> Integers:
        """For each of these GPU records, the time from its launch to its start, or -1 if that is unknown."""
        launchers = self.launchers(work)
        if not (known := launchers >= 0).any():
            return work.queued
        return np.where(known, np.maximum(work.start - self.cpu.end[launchers], 0), work.queued)

    def launchers(self, work: RecordArrays) -> Integers:
        """For each of these GPU records, the index of the API call that queued it, or -1."""
        keys, calls = self._calls_by_key
        if not len(calls):
            return np.full(len(work), -1)
        wanted = self._keys(work.lane, work.correlation)
        place = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        return np.where(keys[place] == wanted, calls[place], -1)

    @cached_property
    def _calls_by_key(self) -> tuple[Integers, Integers]:
        """The API calls' keys in order, and for each the index of its first call."""
        cpu = self.cpu
        calls = np.flatnonzero(
            self.doing(cpu, lambda op: op.kind is OperationKind.CALL) & (cpu.correlation > 0)
        )
        keys, first = np.unique(self._keys(cpu.lane[calls], cpu.correlation[calls]), return_index=True)
        return keys, calls[first]

    def _keys(self, lanes: Integers, correlations: Integers) -> Integers:
        """A correlation is unique only within its process, so a key holds both."""
        _, places = np.unique([lane.process for lane in self.lanes], return_inverse=True)
        keys: Integers = (places.astype(np.int64) << 32)[lanes] | correlations
        return keys


def seconds(nanoseconds: float | np.number[Any]) -> float:
    return float(nanoseconds) / 1e9
