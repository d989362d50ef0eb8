"""How busy a GPU was, by the best measure that a trace has: its kernels, its counters or NVML."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpumon.analysis.intervals import Spans, busy, recorded, union
from gpumon.analysis.memo import once_per_trace
from gpumon.traces.model import Integers, RecordArrays, Trace
from gpumon.traces.operations import OperationKind
from gpumon.traces.sampled import COUNTERS, MILLION, PLACEMENTS, UNKNOWN
from gpumon.traces.schema import Device

Floats = NDArray[np.float64]
_BIN_NS = 1_000_000
_MOST_BINS = 30_000
_MOST_BINS_OF_ALL_DEVICES, _BINS_OF_EACH_DEVICE = 640_000, 500  # each has that many, if the window does
LEAST_COUNTED_RATIO = 0.3  # counters that cover less of the window give way to NVML
_LEAST_EDGE_NS = 500_000_000  # a shorter one may be only the wait for the first or the last snapshot


@dataclass(frozen=True)
class LoadSummary:
    """Means over the window. Null is unknown."""

    measured_by: Literal["kernels", "counters", "nvml"]
    idle_ratio: float
    sm_active_ratio: float | None
    tensor_active_ratio: float | None
    dram_active_ratio: float | None
    pcie_bytes_per_second: float | None


class GpuLoad(NamedTuple):
    summary: LoadSummary
    edges: Integers  # of bins of a millisecond, or longer in a long trace or with very many GPUs
    seen: Floats  # the nanoseconds of each bin that were measured
    idle: Floats  # those of them in which the GPU had no work; from NVML, the same share of every bin
    resolution_ns: float  # the length of a bin, or of a sample of the counters if that is longer

    @property
    def is_estimate(self) -> bool:
        return self.summary.measured_by == "nvml"


@once_per_trace
def bin_edges(trace: Trace) -> Integers:
    share = max(_MOST_BINS_OF_ALL_DEVICES // max(len(trace.devices), 1), _BINS_OF_EACH_DEVICE)
    bins = min(max((trace.end - trace.start) // _BIN_NS, 1), _MOST_BINS, share)
    return np.linspace(trace.start, trace.end, bins + 1).astype(np.int64)


@once_per_trace
def time_on_gpu(trace: Trace, device: Device) -> tuple[int, int]:
    """The window, less what may be the job's start-up and exit."""
    listed, work = trace.samples[PLACEMENTS].where("device", device.id), trace.work_on(device)
    times = np.unique(listed["start_ns"])
    if len(work) and not (trace.is_sampled and len(times)):
        return _time_at_work(trace, device, work)
    if len(times) < 2:
        return trace.start, trace.end
    least = max(_LEAST_EDGE_NS, 2 * int(np.diff(times).max(initial=0)))
    first = int(np.concatenate((times, work.start)).min())
    last = int(np.concatenate((listed["end_ns"], work.end)).max())
    start = first if first - trace.start > least else trace.start
    end = last if trace.end - last > least else trace.end
    return (start, end) if start < end else (trace.start, trace.end)


def window_of(trace: Trace, device: Device, work: RecordArrays) -> Spans:
    """The time that a device's kernels are judged in."""
    return union(recorded(trace, device), busy(work)).within(*time_on_gpu(trace, device))


def _time_at_work(trace: Trace, device: Device, work: RecordArrays) -> tuple[int, int]:
    """From the first work to the last, with the ranges around them and a gap that the window cuts."""
    window, working = recorded(trace, device), busy(work)
    longest_gap = int((working.start[1:] - working.end[:-1]).max(initial=0))
    cpu = trace.cpu_of(trace.users_of(device))
    ranges = trace.doing(cpu, lambda op: op.kind is OperationKind.RANGE)
    first, last = int(working.start[0]), int(working.end[-1])
    opened, closed = min(int(window.start[0]), first), max(int(window.end[-1]), last)
    start = opened if first - opened <= longest_gap else cpu.start[ranges].min(initial=first)
    end = closed if closed - last <= longest_gap else cpu.end[ranges].max(initial=last)
    return max(int(start), opened), min(int(end), closed)


@once_per_trace
def load_of(trace: Trace, device: Device) -> GpuLoad | None:
    start, end = time_on_gpu(trace, device)
    bins = bin_edges(trace)
    edges = bins.clip(start, end)  # so the bins outside that time are empty
    counters = trace.samples[COUNTERS].where("device", device.id)
    counters = counters.only((counters.duration > 0) & (counters["engine_ppm"] != UNKNOWN))
    times = np.maximum.accumulate(np.column_stack((counters["start_ns"], counters["end_ns"])).ravel())
    spread = partial(_spread, times.astype(float), edges.astype(float))
    lengths = counters.duration
    counted = spread(lengths)
    weights = _time_inside(times, lengths, start, end)
    has_counters = counted.sum() > LEAST_COUNTED_RATIO * (end - start)

    def reading(name: str) -> float | None:
        series = trace.readings.get((device.id, name))
        values = series.value[(series.time >= start) & (series.time <= end)] if series else ()
        return float(np.clip(np.mean(values), 0, 1)) if len(values) else None

    def mean(name: str, *columns: str) -> float | None:
        if not has_counters or any((counters[each] == UNKNOWN).any() for each in columns):
            return reading(name)
        return float(sum((counters[each] * weights).sum() for each in columns) / MILLION / counted.sum())

    measured_by: Literal["kernels", "counters", "nvml"]
    if "kernels" in trace.recorded and len(work := trace.work_on(device)):
        measured_by, seen = "kernels", recorded(trace, device).covered(edges[:-1], edges[1:]).astype(float)
        idle = seen - busy(work).covered(edges[:-1], edges[1:])
    elif has_counters:
        measured_by, seen = "counters", counted
        idle = seen - spread(counters["engine_ppm"] / MILLION * lengths)
    else:
        # Under MIG there is no utilization, and the engine's activity measures the same.
        ratios = (reading(name) for name in ("utilization_ratio", "engine_active_ratio"))
        if (utilization := next((each for each in ratios if each is not None), None)) is None:
            return None
        measured_by, seen = "nvml", np.diff(edges).astype(float)
        idle = seen * (1 - utilization)
    if not seen.sum():
        return None
    idle = idle.clip(0, seen)
    moved = np.append(counters["pcie_read_bytes"], counters["pcie_write_bytes"])
    summary = LoadSummary(
        measured_by=measured_by,
        idle_ratio=float(idle.sum() / seen.sum()),
        sm_active_ratio=mean("sm_active_ratio", "sm_ppm"),
        tensor_active_ratio=mean("tensor_active_ratio", "tensor_ppm"),
        dram_active_ratio=mean("dram_active_ratio", "dram_read_ppm", "dram_write_ppm"),
        pcie_bytes_per_second=float(moved.sum() / lengths.sum() * 1e9)
        if has_counters and (moved >= 0).all()
        else None,
    )
    sample_ns = lengths.sum() / len(lengths) if measured_by == "counters" else 0
    return GpuLoad(summary, bins, seen, idle, resolution_ns=float(max(bins[1] - bins[0], sample_ns)))


def _spread(times: Floats, edges: Floats, amounts: Floats | Integers) -> Floats:
    """How much of the samples' amounts falls in each bin. `times` has each one's start and end, in order."""
    if not len(amounts):
        return np.zeros(len(edges) - 1)
    after = np.cumsum(amounts, dtype=float)
    totals = np.interp(edges, times, np.column_stack((after - amounts, after)).ravel())
    spread: Floats = totals[1:] - totals[:-1]
    return spread


def _time_inside(times: Integers, lengths: Integers, start: int, end: int) -> Floats:
    """Of each sample's length, the part that lies between the two times."""
    first, last, inside = times[::2], times[1::2], times.clip(start, end)
    whole = (first >= start) & (last <= end)
    shares: Floats = np.where(whole, 1.0, (inside[1::2] - inside[::2]) / np.maximum(last - first, 1))
    return shares * lengths
