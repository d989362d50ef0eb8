"""Which processes are listed, in which order and in which groups."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpumon.model import Process
from gpumon_cli.console.processes import workload
from gpumon_cli.top.history import Identity, Unit, identity

Commands = Mapping[int, str]


class Entry(NamedTuple):
    """A line of the table: a process, or a group with its members' totals in `process`."""

    key: Identity | str
    process: Process
    command: str | None
    members: tuple[Process, ...] = ()


class Order(NamedTuple):
    value: Callable[[Entry], Any]  # None sorts last, whichever way
    descending: bool = False


# By the column's title, from left to right.
ORDERS = {
    "GPU": Order(lambda entry: (entry.process.gpu, entry.process.gpu_instance or 0)),
    "PID": Order(lambda entry: entry.process.pid),
    "User": Order(lambda entry: entry.process.user),
    "Workload": Order(lambda entry: workload(entry.process)),
    "GPU Mem": Order(lambda entry: entry.process.memory_used_bytes, descending=True),
    "Util": Order(lambda entry: entry.process.utilization_ratio, descending=True),
    "CPU": Order(lambda entry: entry.process.cpu_cores, descending=True),
    "RAM": Order(lambda entry: entry.process.resident_memory_bytes, descending=True),
    "Time": Order(lambda entry: (start := entry.process.identity[1]) and -start, descending=True),
    "Command": Order(lambda entry: entry.command),
}
GROUPINGS: dict[str, Callable[[Process], str | None]] = {
    "user": lambda process: process.user,
    "job": lambda process: process.slurm_job and f"job {process.slurm_job}",
    "pod": lambda process: process.pod and workload(process._replace(slurm_job=None)),
}


def entries(processes: Iterable[Process], commands: Commands, unit: Unit, search: str) -> list[Entry]:
    """Those on the unit that have every word of the search somewhere."""
    found = [
        Entry(identity(process), process, commands.get(process.pid) or process.name)
        for process in processes
        if unit.gpu in (None, process.gpu) and unit.gpu_instance in (None, process.gpu_instance)
    ]
    words = search.casefold().split()
    return [entry for entry in found if all(word in _searched(entry) for word in words)]


def _searched(entry: Entry) -> str:
    process = entry.process
    facts = (process.pid, process.name, entry.command, process.container)
    groups = (group_of(process) for group_of in GROUPINGS.values())
    return " ".join(str(fact) for fact in (*facts, *groups) if fact).casefold()


def ordered(found: Iterable[Entry], column: str, inverted: bool) -> list[Entry]:
    value, descending = ORDERS[column]
    # Ties keep an order that no reading moves, so that lines stay where they are.
    steady = sorted(found, key=lambda entry: (entry.process.gpu, entry.process.pid))
    known = [entry for entry in steady if value(entry) is not None]
    known.sort(key=value, reverse=descending != inverted)
    return known + [entry for entry in steady if value(entry) is None]


def grouped(found: Sequence[Entry], by: str, column: str, inverted: bool, folded: set[str]) -> list[Entry]:
    groups: dict[str, list[Entry]] = {}
    for entry in found:
        groups.setdefault(GROUPINGS[by](entry.process) or f"(no {by})", []).append(entry)
    heads = [_head(name, [entry.process for entry in members]) for name, members in groups.items()]
    lines = []
    for head in ordered(heads, column, inverted):
        lines += [head] if head.key in folded else [head, *groups[str(head.key)]]
    return lines


def _head(name: str, members: Sequence[Process]) -> Entry:
    # A process on several GPUs is listed on each, but has its CPU and RAM only once.
    distinct = {process.pid: process for process in members}.values()
    oldest = min(members, key=lambda process: process.identity[1] or math.inf)
    totals = Process(
        pid=min(process.pid for process in members),
        gpu=min(process.gpu for process in members),
        memory_used_bytes=_total(process.memory_used_bytes for process in members),
        utilization_ratio=_total(process.utilization_ratio for process in members),
        cpu_cores=_total(process.cpu_cores for process in distinct),
        resident_memory_bytes=_total(process.resident_memory_bytes for process in distinct),
        start_timestamp_seconds=oldest.start_timestamp_seconds,
        start_uptime_seconds=oldest.start_uptime_seconds,
        user=_shared(process.user for process in members),
        pod=_shared(map(workload, members)),
    )
    return Entry(name, totals, name, tuple(members))


def _total(values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _shared(values: Iterable[str | None]) -> str | None:
    first, *others = set(values)
    return None if others else first
