"""Finds the hosts, processes and GPUs that several files share, and takes each from one file."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import count

import numpy as np

from gpumon.traces.builder import numbering
from gpumon.traces.joining.parts import TracePart, file_names
from gpumon.traces.model import TraceProcess
from gpumon.traces.sampled import COUNTERS
from gpumon.traces.schema import OWN_HOST, Device


def identify(parts: Sequence[TracePart], notes: list[str]) -> list[TracePart]:
    """Fills in the parts' hosts, processes and devices, and gives those parts that have something to add."""
    hosts: defaultdict[Hashable, int] = numbering()
    for part in parts:
        trace = part.trace
        used = [each.host for each in trace.processes] + [each.host for each in trace.devices]
        for host in sorted({OWN_HOST, *trace.hosts, *used}):
            part.hosts[host] = hosts[part.occasion, part.host_key(host)]
    repeating = _number_processes(parts)
    _number_devices(parts)
    if repeating:
        notes.append(
            "A process that is in several files is taken from the one that holds most of it, and so is left "
            f"out of {file_names(repeating)}."
        )
    return [part for part in parts if part.processes or part.counted_devices or part.read_devices] or [
        parts[0]
    ]


def _number_processes(parts: Sequence[TracePart]) -> list[TracePart]:
    """Gives the parts that lose a process to another."""
    best: dict[Hashable, tuple[tuple[int, ...], TracePart]] = {}
    for part in parts:
        for process in part.trace.processes:
            key, worth = (part.occasion, part.process_key(process)), _worth(part, process)
            if key not in best or worth > best[key][0]:
                best[key] = worth, part
    ids = count(1)
    for part in parts:
        for process in part.trace.processes:
            if best[part.occasion, part.process_key(process)][1] is part:
                part.processes[process.id] = next(ids)
    return [part for part in parts if len(part.processes) < len(part.trace.processes)]


def _worth(part: TracePart, process: TraceProcess) -> tuple[int, ...]:
    """A process that was asked for is sampled more often than one that was found as a descendant."""
    trace = part.trace
    start, end = process.window or (0, 0)
    has_kernels = bool(len(trace.gpu))
    return end > start, not process.parent_pid, has_kernels, process.ended is not None, end - start


def _number_devices(parts: Sequence[TracePart]) -> None:
    ids: defaultdict[Hashable, int] = numbering()
    counted: dict[int, tuple[int, TracePart, int]] = {}  # the most samples of each, and where they are
    read: dict[int, tuple[int, TracePart, int]] = {}
    users: defaultdict[int, set[Hashable]] = defaultdict(set)
    for part in parts:
        trace = part.trace
        found, samples = np.unique(trace.samples[COUNTERS]["device"], return_counts=True)
        counters = dict(zip(found.tolist(), samples.tolist(), strict=True))
        readings: defaultdict[int, int] = defaultdict(int)
        for (device_id, _), series in trace.readings.items():
            readings[device_id] += len(series.time)
        for device in trace.devices:
            its_users = trace.users_of(device)
            if (
                not device.uuid
                and trace.processes
                and not any(each.id in part.processes for each in its_users or trace.processes)
            ):
                continue
            joined = part.devices[device.id] = ids[_device_key(part, device)]
            users[joined].update(map(part.process_key, its_users))
            for most, held in (counted, counters.get(device.id, 0)), (read, readings[device.id]):
                if held > most.get(joined, (0,))[0]:
                    most[joined] = held, part, device.id
    for joined, (_, part, device_id) in counted.items():
        part.counted_devices[device_id] = joined
    for joined, (_, part, device_id) in read.items():
        part.read_devices[device_id] = joined
    for part in parts:
        own = set(map(part.process_key, part.trace.processes))
        part.peers = {device_id: len(users[joined] - own) for device_id, joined in part.devices.items()}


def _device_key(part: TracePart, device: Device) -> Hashable:
    """A number alone says nothing, since each rank may see its own GPU as device 0."""
    return (part.hosts[device.host], device.uuid) if device.uuid else (part, device.id)
