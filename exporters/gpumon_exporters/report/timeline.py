"""Lays records out in rows, and packs them for the page's script."""

from typing import Any, NamedTuple

import numpy as np

from gpumon.analysis.advice import Analysis
from gpumon.analysis.kernel_kinds import kind_of
from gpumon.analysis.names import short_names
from gpumon.analysis.occupancy import occupancy
from gpumon.analysis.sites import SourceLine
from gpumon.analysis.units import percent, size
from gpumon.traces.model import Integers, Lane, Trace
from gpumon.traces.operations import Operation, OperationKind
from gpumon.traces.schema import Device
from gpumon_exporters.report.columns import pack_spans
from gpumon_exporters.report.counters import pack_counters
from gpumon_exporters.report.excerpt import excerpt_notes
from gpumon_exporters.report.flame import pack_flame
from gpumon_exporters.report.owners import device_label, owners_in_order, process_label
from gpumon_exporters.report.rank_map import MapRow, pack_map
from gpumon_exporters.report.readings import pack_readings
from gpumon_exporters.report.stacks import PackedFrames, StackLanes
from gpumon_exporters.text import printable

_MAX_DEPTH = 12


class _Track(NamedTuple):
    """Its fields put tracks in order. Records that overlap in a track take a row each."""

    on_gpu: bool
    owner: int  # the id of a device or a process
    place: tuple[int, ...]
    label: str


def pack(whole: Trace, trace: Trace, analysis: Analysis, ranks: list[MapRow]) -> dict[str, Any]:
    """`trace` is the part of the whole that gets lanes."""

    def both(column: str) -> Integers:
        return np.concatenate((getattr(trace.cpu, column), getattr(trace.gpu, column)))

    start, end, operation, lane = both("start"), both("end"), both("operation"), both("lane")
    tracks, track = _assign_tracks(trace, operation, lane)
    row = track * _MAX_DEPTH + _depths(track, start, end)
    order = np.lexsort((start, row))
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    launcher = np.concatenate((np.full(len(trace.cpu), -1), trace.launchers(trace.gpu)))
    link = np.where(launcher >= 0, position[launcher] - position, 0)
    short = short_names(trace.operations)
    names = {name: number for number, name in enumerate(dict.fromkeys(op.name for op in trace.operations))}
    tree = PackedFrames(trace)
    stack_lanes = StackLanes(trace, tree)
    groups = _groups(trace, tracks, row[order], stack_lanes)
    flame = pack_flame(trace, analysis.starvations, tree)
    locations = [finding.location for finding in analysis.advice.findings]
    lines = [SourceLine(each.file, each.line, each.function) if each else None for each in locations]
    texts = {line: each.text for line, each in zip(lines, locations, strict=True) if line and each}
    blamed = [line and tree.lines[line] for line in lines]
    return {
        "start": trace.start,
        "end": trace.end,
        "groups": groups,
        "notes": [*excerpt_notes(whole, trace), *_notes(groups, stack_lanes)],
        "names": [[printable(name), printable(short.get(name, name))] for name in names],
        "operations": [
            {
                "name": names[op.name],
                "kind": "communication" if op.communicates else op.kind,
                "alias": _alias(op),
                "facts": _facts(trace, op),
            }
            for op in trace.operations
        ],
        "lanes": [f"{'Thread' if lane.device is None else 'Stream'} {lane.number}" for lane in trace.lanes],
        "columns": pack_spans(
            start[order],
            end[order],
            operation=operation[order],
            lane=lane[order],
            bytes=both("bytes")[order],
            link=link[order],  # how far away the launching call is, or 0
            queued=np.concatenate((np.full(len(trace.cpu), -1), trace.queued(trace.gpu)))[order],
            node=tree.nodes_of(both("frame"))[order],
        ),
        "places": [pack_spans(*spans) for spans in analysis.places],
        "blamed": blamed,  # each finding's line, if it has one
        "flame": flame,
        "ranks": pack_map(whole, ranks, tree),
        "frames": tree.pack(texts),
    }


def _notes(groups: list[dict[str, Any]], lanes: StackLanes) -> list[str]:
    counters = [group["counters"] for group in groups if group.get("counters")]
    reduced = {
        "counters are averaged": any(it["merged"] for it in counters),
        "stacks are thinned": lanes.is_thinned,
    }
    how = " and ".join(words for words, is_so in reduced.items() if is_so)
    notes = (
        counters and "A counter is drawn as its mean in each pixel, and hatched where it has no sample.",
        any(group.get("readings") for group in groups) and "NVML's readings are hatched where there is none.",
        lanes.parked and f"Threads that only waited have no lane: {lanes.parked:,}.",
        lanes.left_out and f"The least active threads have no lane: {lanes.left_out:,}.",
        how and f"To keep this page small, {how}: for every sample, narrow it with --from and --to.",
    )
    return [note for note in notes if isinstance(note, str) and note]


def _track(trace: Trace, lane: Lane, operation: Operation) -> _Track:
    if lane.device is None:
        is_sync, is_range = operation.kind is OperationKind.SYNC, operation.kind is OperationKind.RANGE
        label = "Synchronisation" if is_sync else f"Thread {lane.number}" + " ranges" * is_range
        return _Track(
            on_gpu=False, owner=lane.process, place=(is_sync, lane.number, not is_range), label=label
        )
    if operation.moves_memory:
        label = f"Copies {operation.direction}" if operation.direction else "Memsets"
        return _Track(on_gpu=True, owner=lane.device, place=(1,), label=label)
    label, process = f"Stream {lane.number}", trace.processes_by_id.get(lane.process)
    if process and len(trace.processes) > 1:
        label += f" ({trace.pid_labels[process.id] if process.rank is None else f'rank {process.rank}'})"
    return _Track(on_gpu=True, owner=lane.device, place=(0, lane.process, lane.number), label=label)


def _assign_tracks(trace: Trace, operation: Integers, lane: Integers) -> tuple[list[_Track], Integers]:
    pairs, pair = np.unique(lane.astype(np.int64) << 32 | operation, return_inverse=True)
    wanted = [
        _track(trace, trace.lanes[key >> 32], trace.operations[key & 0xFFFFFFFF]) for key in pairs.tolist()
    ]
    numbers = {track: number for number, track in enumerate(sorted(set(wanted)))}
    return list(numbers), np.array([numbers[track] for track in wanted], np.int64)[pair]


def _depths(track: Integers, start: Integers, end: Integers) -> Integers:
    """How many earlier records of its track are still open when each record starts."""
    end = np.maximum(end, start + 1)
    order = np.lexsort((-end, start, track))
    depth = np.zeros(len(order), np.int64)
    for members in np.split(order, np.flatnonzero(np.diff(track[order])) + 1):
        closed = np.searchsorted(np.sort(end[members]), start[members], side="right")
        depth[members] = np.arange(len(members)) - closed
    return depth.clip(max=_MAX_DEPTH - 1)


def _groups(trace: Trace, tracks: list[_Track], row: Integers, lanes: StackLanes) -> list[dict[str, Any]]:
    groups: dict[tuple[bool, int], dict[str, Any]] = {}
    for process in trace.processes:
        label = process_label(trace, process)
        threads = [] if process.parent_pid else lanes.leading(process.id)
        groups[False, process.id] = {"label": label, "process": process.id, "rows": [], "threads": threads}
    coarse = []
    for device in trace.devices:
        label = device_label(trace, device)
        counters, readings = pack_counters(trace, device.id), pack_readings(trace, device.id)
        if counters and (plots := [each for each in readings if each["unit"]]):
            # Beside counters they are coarse and late, so only the reasons for a slowdown stay in view.
            readings = [each for each in readings if not each["unit"]]
            coarse.append(
                {"label": f"NVML's readings of device {device.id}", "readings": plots, "closed": True}
            )
        groups[True, device.id] = {
            "label": label,
            "device": device.id,
            "rows": [],
            "counters": counters,
            "readings": readings,
        }
    for key, first, count in np.stack(np.unique(row, return_index=True, return_counts=True), axis=1).tolist():
        track = tracks[key // _MAX_DEPTH]
        label = "" if key % _MAX_DEPTH else track.label
        groups[track.on_gpu, track.owner]["rows"].append(
            {"label": label, "first": first, "count": count, "gpu": track.on_gpu}
        )
    ordered = (groups[isinstance(each, Device), each.id] for each in owners_in_order(trace))
    filled = (each for each in ordered if any(map(each.get, ("rows", "threads", "counters", "readings"))))
    return [*filled, *lanes.further_groups(), *coarse]


def _alias(operation: Operation) -> str | None:
    """Its name in the table of kinds, or in that of operators by shape."""
    if kind := kind_of(operation):
        return kind.label
    return printable(f"{operation.name} {operation.shapes}") if operation.shapes else None


def _facts(trace: Trace, operation: Operation) -> list[tuple[str, str]]:
    if operation.moves_memory:
        return [("Call", "synchronous" if operation.synchronous else "asynchronous")]
    if operation.shapes:
        return [("Shapes", printable(operation.shapes))]
    facts = [("Kind", kind.label)] if (kind := kind_of(operation)) else []
    if call := operation.collective:
        told = {"Collective": call.name, "Group": call.group, "Sequence number": call.sequence}
        facts += [(name, printable(str(each))) for name, each in told.items() if each is not None]
    if not operation.grid:
        return facts
    facts += [
        ("Grid", " × ".join(map(str, operation.grid))),
        ("Block", " × ".join(map(str, operation.block))),
        ("Registers", str(operation.registers)),
        ("Shared memory", size(operation.shared_bytes)),
    ]
    # An operation may run on several devices; its occupancy is shown where they agree.
    fits = {occupancy(operation, device) for device in trace.devices}
    if len(fits) == 1 and (fit := fits.pop()):
        facts.append(("Max occupancy", percent(fit.ratio) + (f", by {fit.limit}" if fit.ratio < 1 else "")))
    return facts
