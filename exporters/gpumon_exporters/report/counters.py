"""A device's hardware counters, as the page and the Chrome export draw them."""

from typing import Any, NamedTuple

import numpy as np

from gpumon.analysis.load import Floats
from gpumon.traces.model import Integers, Trace
from gpumon.traces.sampled import COUNTERS, MILLION, UNKNOWN
from gpumon_exporters.report.columns import pack_spans

MAX_SAMPLES = 300_000  # on a page, for all devices together


class CounterTrack(NamedTuple):
    name: str
    label: str
    columns: tuple[str, ...]  # of the table, which are added up
    is_rate: bool = False  # bytes a second, where the others are ratios


TRACKS = (
    CounterTrack("engine_active_ratio", "Engine", ("engine_ppm",)),
    CounterTrack("sm_active_ratio", "SMs", ("sm_ppm",)),
    CounterTrack("tensor_active_ratio", "Tensor", ("tensor_ppm",)),
    CounterTrack("dram_active_ratio", "DRAM", ("dram_read_ppm", "dram_write_ppm")),
    CounterTrack("pcie_bytes_per_second", "PCIe", ("pcie_read_bytes", "pcie_write_bytes"), is_rate=True),
)


class CounterSeries(NamedTuple):
    """Samples in order, cut to the window, of which none overlaps another."""

    start: Integers
    end: Integers
    values: dict[CounterTrack, Floats]


def counters_of(trace: Trace, device: int) -> CounterSeries:
    samples = trace.samples[COUNTERS].where("device", device)
    start, end = samples["start_ns"].clip(min=trace.start), samples["end_ns"].clip(max=trace.end)
    start[1:] = np.maximum(start[1:], np.maximum.accumulate(end)[:-1])
    kept = end > start
    samples, values = samples.only(kept), {}
    for track in TRACKS:
        if any((samples[column] == UNKNOWN).any() for column in track.columns):
            continue  # this GPU lacks the counter, which must not be drawn as zero
        total = np.sum([samples[column] for column in track.columns], axis=0, dtype=float)
        values[track] = total * 1e9 / samples.duration if track.is_rate else total / MILLION
    return CounterSeries(start[kept], end[kept], values)


def pack_counters(trace: Trace, device: int) -> dict[str, Any] | None:
    """Too many samples become means over bins, each with the time in it that was sampled."""
    start, end, values = counters_of(trace, device)
    if not len(start) or not values:
        return None
    most, first = max(MAX_SAMPLES // len(trace.devices), 1), np.arange(len(start))
    if len(start) > most:
        bins = (start - trace.start) // -((trace.start - trace.end) // most)
        first = np.flatnonzero(np.diff(bins, prepend=-1))
    seen = np.add.reduceat(end - start, first)
    columns, tracks = {}, []
    for track, value in values.items():
        # Whole numbers of a tenth of a percent, or of a megabyte a second.
        factor, unit = (1e-6, "GB/s") if track.is_rate else (1e3, "%")
        means = np.add.reduceat(value * (end - start), first) / seen
        columns[track.name] = (means * factor).round().astype(np.int64)
        scale = 1e-3 if track.is_rate else 0.1
        top = max(int(columns[track.name].max()) * scale, 1) if track.is_rate else 100
        tracks.append({"column": track.name, "label": track.label, "unit": unit, "scale": scale, "top": top})
    return {
        "tracks": tracks,
        "columns": pack_spans(start[first], np.maximum.reduceat(end, first), seen=seen, **columns),
        "merged": len(first) < len(start),
    }
