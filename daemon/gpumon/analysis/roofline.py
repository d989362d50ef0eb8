"""What bounds each kernel, from the samples of the hardware counters that it had to itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpumon.analysis.intervals import busy, merge
from gpumon.analysis.kernel_kinds import KernelKind, kind_of
from gpumon.analysis.names import short_names
from gpumon.traces.model import Integers, RecordArrays, Trace, seconds
from gpumon.traces.operations import Operation, OperationKind
from gpumon.traces.sampled import COUNTERS, MILLION, UNKNOWN
from gpumon.traces.samples import SampleTable
from gpumon.traces.schema import Device

# "parallelism" is too few blocks for the SMs. "other" is arithmetic on CUDA cores, a cache or latency, which
# these counters can't tell apart.
Bound = Literal["tensor", "dram", "parallelism", "other"]
SATURATED_RATIO = 0.6  # of a unit's peak, from which that unit bounds a kernel
_FEW_SMS_RATIO = 0.5
_LEAST_OWN_RATIO = 0.9  # of a sample, in which the kernel must have been running
_MOST_FOREIGN_RATIO = 0.02  # room for the memset that cuBLAS puts before many a product


@dataclass(frozen=True)
class KernelActivity:
    """One kernel on one device. The ratios are of the GPU's peak while it ran, and null is unknown."""

    name: str
    short_name: str
    kind: KernelKind
    device: int
    total_seconds: float  # of all its launches there
    measured_seconds: float  # the part of that time that the ratios come from
    tensor_active_ratio: float | None
    dram_active_ratio: float | None
    sm_active_ratio: float | None
    bound_by: Bound | None


def kernel_activity(trace: Trace) -> list[KernelActivity]:
    """The kernels that had a sample to themselves, the costliest first."""
    if not len(trace.samples[COUNTERS]) or not len(trace.gpu):
        return []
    short = short_names(trace.operations)
    rows = [row for device in trace.devices for row in _rows(trace, device, short)]
    return sorted(rows, key=lambda row: (-row.total_seconds, row.name, row.device))


def _rows(trace: Trace, device: Device, short: dict[str, str]) -> Iterator[KernelActivity]:
    work = trace.work_on(device)
    samples = _accountable_samples(trace, device, work)
    if not len(work) or not len(samples):
        return
    names = list(short)
    numbers = {name: number for number, name in enumerate(names)}
    # A last, spare number takes the copies, memsets and whole graphs.
    kernel = trace.by_operation(
        work, lambda op: numbers[op.name] if op.kind is OperationKind.KERNEL else len(names), np.int64
    )
    owner, own = _owners(work, kernel, samples)
    total = np.bincount(kernel, work.duration)
    for number in np.unique(owner[(own > 0) & (owner < len(names))]):
        chosen, name = (owner == number) & (own > 0), names[number]
        its, time = samples.only(chosen), own[chosen]
        tensor, sm = _mean(its, time, "tensor_ppm"), _mean(its, time, "sm_ppm")
        dram = _mean(its, time, "dram_read_ppm", "dram_write_ppm")
        kind = kind_of(Operation(OperationKind.KERNEL, name)) or KernelKind.OTHER
        yield KernelActivity(
            name=name,
            short_name=short[name],
            kind=kind,
            device=device.id,
            total_seconds=seconds(total[number]),
            measured_seconds=seconds(time.sum()),
            tensor_active_ratio=tensor,
            dram_active_ratio=dram,
            sm_active_ratio=sm,
            # A collective is bound by its links and its peers, which these counters don't see.
            bound_by=None if kind is KernelKind.COMMUNICATION else _bound(tensor=tensor, dram=dram, sm=sm),
        )


def _accountable_samples(trace: Trace, device: Device, work: RecordArrays) -> SampleTable:
    """Counters are the whole GPU's, so a sample is of use only if all the work in it was recorded."""
    samples, users = trace.samples[COUNTERS].where("device", device.id), trace.users_of(device)
    traced = set(trace.lane_processes[np.unique(work.lane)].tolist())
    is_whole = not trace.others_on(device) and all(each.id in traced and not each.dropped for each in users)
    chosen = (samples.duration > 0) & is_whole
    for start, end in (each.window or (trace.start, trace.end) for each in users):
        chosen &= (samples["start_ns"] >= max(start, trace.start)) & (
            samples["end_ns"] <= min(end, trace.end)
        )
    return samples.only(chosen)


def _owners(work: RecordArrays, kernel: Integers, samples: SampleTable) -> tuple[Integers, Integers]:
    """For each sample, the kernel at its middle and that kernel's time in it, or 0 if it was not alone."""
    start, end = samples["start_ns"], samples["end_ns"]
    reach = np.maximum.accumulate(work.end)
    owner = kernel[np.searchsorted(reach, (start + end) // 2).clip(max=len(work) - 1)]
    # Each kernel's launches move to a stretch of time of their own, so that one search serves all kernels.
    stretch = max(reach[-1], end.max()) - min(work.start[0], start.min()) + 1
    order = np.argsort(kernel, kind="stable")
    shift = kernel[order] * stretch
    launches = merge(work.start[order] + shift, work.end[order] + shift)
    own = launches.covered(start + owner * stretch, end + owner * stretch)
    overlaps = work.start[1:] < reach[:-1]
    crowded = merge(work.start[1:][overlaps], np.minimum(work.end[1:], reach[:-1])[overlaps])
    foreign = busy(work).covered(start, end) - own + crowded.covered(start, end)
    is_alone = (own >= _LEAST_OWN_RATIO * (end - start)) & (foreign <= _MOST_FOREIGN_RATIO * (end - start))
    return owner, own * is_alone


def _mean(samples: SampleTable, running: Integers, *columns: str) -> float | None:
    if any((samples[column] == UNKNOWN).any() for column in columns):
        return None
    active = sum((samples[column] / MILLION * samples.duration).sum() for column in columns)
    return min(float(active / running.sum()), 1.0)


def _bound(*, tensor: float | None, dram: float | None, sm: float | None) -> Bound | None:
    if max(tensor or 0, dram or 0) >= SATURATED_RATIO:
        return "tensor" if (tensor or 0) > (dram or 0) else "dram"
    if sm is not None and sm < _FEW_SMS_RATIO:
        return "parallelism"
    return None if tensor is None or dram is None else "other"
