"""What a rank's GPU says: whether it really works, and how it stands against its peers'."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpumon.analysis.intervals import Spans, merge
from gpumon.analysis.load import LEAST_COUNTED_RATIO, Floats
from gpumon.health.stalls import FULL_RATIO, QUIET_MEMORY_RATIO, QUIET_SM_RATIO, QUIET_UNIT_RATIO
from gpumon.traces.model import Integers, Mask, Trace
from gpumon.traces.sampled import COUNTERS, MILLION, UNKNOWN
from gpumon.traces.schema import Device

PARTS = 3  # of the window, in each of which an effect must show
_IDLE_RATIO = 0.05
_LEAST_WORKING_RATIO = 0.01  # of the counters' samples; a rank that exits makes fewer active
_SLOWER_RATIO = 0.9  # of its peers' clock or power limit
_HEAT = ("software_thermal", "hardware_thermal")
_HARDWARE = ("hardware_slowdown", "power_brake")


class GpuUse(NamedTuple):
    """A whole GPU's time. `busy` counts a kernel that only waits, and `effort` next to none of it."""

    busy: Floats  # in each of the window's PARTS
    effort: float | None  # the activity of its SMs or else its memory, which only compares with its peers'
    sm_ratio: float | None
    works: bool | None  # whether it did any real work
    work: Spans | None  # by counters alone: all that is not `waiting`
    waiting: Spans | None  # when it was busy with next to nothing

    @property
    def busy_ratio(self) -> float:
        return float(self.busy.mean())

    @property
    def is_idle(self) -> bool:
        return bool(self.busy[1:].mean() < _IDLE_RATIO)

    @property
    def spins(self) -> bool:
        return self.works is False and self.busy[1:].mean() >= FULL_RATIO


class Handicap(NamedTuple):
    """How a GPU falls short of its peers of the same model."""

    words: str
    cure: str
    clock_ratio: float  # of theirs
    is_fault: bool  # a GPU that has more work reaches a power limit sooner, and is sound


def use_of(trace: Trace, device: Device) -> GpuUse | None:
    return _by_counters(trace, device) or _by_readings(trace, device)


def _by_counters(trace: Trace, device: Device) -> GpuUse | None:
    rows = trace.samples[COUNTERS].where("device", device.id)
    rows = rows.only((rows.duration > 0) & (rows["engine_ppm"] != UNKNOWN) & (rows["sm_ppm"] != UNKNOWN))
    lengths = rows.duration
    if lengths.sum() <= LEAST_COUNTED_RATIO * (trace.end - trace.start) or len(rows) < PARTS:
        return None
    engine, sm = rows["engine_ppm"] / MILLION, rows["sm_ppm"] / MILLION
    memory = rows["dram_read_ppm"].clip(0) + rows["dram_write_ppm"].clip(0)
    units = np.maximum(memory, rows["tensor_ppm"]) / MILLION
    is_quiet = (sm < QUIET_SM_RATIO) & (units < QUIET_UNIT_RATIO)
    waits = (engine >= FULL_RATIO) & is_quiet
    works = (~is_quiet[len(rows) // PARTS :]).mean() >= _LEAST_WORKING_RATIO

    def spans(chosen: Mask) -> Spans:
        return merge(rows["start_ns"][chosen], rows["end_ns"][chosen]).within(trace.start, trace.end)

    busy, effort = _in_parts(engine), float(sm[~waits].sum() / len(sm))
    return GpuUse(busy, effort, float(sm.mean()), bool(works), spans(~waits), spans(waits))


def _by_readings(trace: Trace, device: Device) -> GpuUse | None:
    def mean(name: str, *, skipped: int = 0) -> float | None:
        values = _values(trace, device, name)
        return float(values[len(values) * skipped // PARTS :].mean()) if len(values) else None

    utilization = _values(trace, device, "utilization_ratio")
    if not len(busy := utilization if len(utilization) else _values(trace, device, "engine_active_ratio")):
        return None
    # NVML's first readings are averages over the time before the window.
    memory, sm = (mean(name, skipped=1) for name in ("memory_utilization_ratio", "sm_active_ratio"))
    units = [mean(name, skipped=1) or 0 for name in ("tensor_active_ratio", "dram_active_ratio")]
    works = (
        (memory or 0) > QUIET_MEMORY_RATIO or (sm or 0) >= QUIET_SM_RATIO or max(units) >= QUIET_UNIT_RATIO
    )
    is_known = memory is not None or sm is not None or busy.max() < _IDLE_RATIO
    effort = memory if sm is None else sm
    return GpuUse(_in_parts(busy), effort, sm, works if is_known else None, work=None, waiting=None)


def _values(trace: Trace, device: Device, name: str) -> Floats:
    series = trace.readings_of(device).get(name)
    return series.value[np.isfinite(series.value)] if series else np.empty(0)


def _in_parts(values: Floats) -> Floats:
    values = np.repeat(values, PARTS) if len(values) < PARTS else values
    edges: Integers = np.arange(PARTS + 1) * len(values) // PARTS
    means: Floats = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
    return means.clip(0, 1)


def handicaps(trace: Trace, devices: Sequence[Device]) -> dict[int, Handicap]:
    """By device id. A GPU that has little to do lowers its clock and its link, so give only busy ones."""
    models: defaultdict[str | None, list[Device]] = defaultdict(list)
    for device in devices:
        models[device.model].append(device)
    found = {}
    for peers in (each for each in models.values() if len(each) > 1):
        table = np.array([_figures(trace, device) for device in peers])
        # The upper median is a sound GPU's while at most half of them fall short.
        known = (np.sort(column[~np.isnan(column)]) for column in table.T)
        usual = _Figures(*(float(each[len(each) // 2]) if len(each) else np.nan for each in known))
        for place in np.flatnonzero((table < np.array(usual)).any(axis=1)).tolist():
            if handicap := _handicap(trace, peers[place], _Figures(*table[place]), usual):
                found[peers[place].id] = handicap
    return found


class _Figures(NamedTuple):
    """NaN is unknown, and so never falls short of another figure."""

    clock: float
    power_limit: float
    pcie_lanes: float
    pcie_generation: float
    nvlinks: float


def _figures(trace: Trace, device: Device) -> _Figures:
    readings = trace.readings_of(device)
    links = [series.value.min() for name, series in readings.items() if name.startswith("nvlink_up.")]
    clock, limit, lanes, generation = (
        _values(trace, device, name)
        for name in ("clock_hertz.sm", "power_limit_watts", "pcie_lanes", "pcie_generation")
    )
    return _Figures(
        clock=clock.mean() if len(clock) else np.nan,
        power_limit=max(limit, default=np.nan),
        pcie_lanes=max(lanes, default=np.nan),
        pcie_generation=max(generation, default=np.nan),
        nvlinks=sum(links) if links else np.nan,
    )


def _handicap(trace: Trace, device: Device, own: _Figures, usual: _Figures) -> Handicap | None:
    def is_held_by(*reasons: str) -> bool:
        flags = (_values(trace, device, f"clock_event_active.{each}") for each in reasons)
        return any(len(each) and each.mean() >= 0.25 for each in flags)

    if own.clock <= _SLOWER_RATIO * usual.clock and usual.clock > 0:
        words = f"runs at {own.clock / 1e6:,.0f} MHz against its peers' {usual.clock / 1e6:,.0f} MHz"
        ratio = own.clock / usual.clock
        if is_held_by(*_HEAT):
            heat = _values(trace, device, "temperature_celsius")
            words += ", because of heat" + (f" ({heat.max():.0f} °C)" if len(heat) else "")
            return Handicap(
                words, "Have its cooling checked, and run the job without that node.", ratio, True
            )
        if own.power_limit <= _SLOWER_RATIO * usual.power_limit:
            words += f", with a power limit of {own.power_limit:.0f} W against {usual.power_limit:.0f} W"
            return Handicap(words, "Ask an admin to give it their limit (`nvidia-smi -pl`).", ratio, True)
        if is_held_by(*_HARDWARE):
            cure = "Have its power supply and cooling checked, and run the job without that node."
            return Handicap(f"{words}, because of a hardware slowdown", cure, ratio, True)
        if is_held_by("power_cap"):
            cure = "Check that this rank has no more work than the others. If not, move it to another GPU."
            return Handicap(f"{words}, at its power limit", cure, ratio, False)
        cure = "Ask an admin whether its clocks are locked (`nvidia-smi -rgc` frees them)."
        return Handicap(words, cure, ratio, True)
    links = (
        (own.nvlinks, usual.nvlinks, "has {:.0f} NVLinks up against its peers' {:.0f}"),
        (own.pcie_lanes, usual.pcie_lanes, "has {:.0f} PCIe lanes against its peers' {:.0f}"),
        (own.pcie_generation, usual.pcie_generation, "has a PCIe {:.0f} link against its peers' PCIe {:.0f}"),
    )
    cure = "Have the link checked (`gpumon -q`), and run the job without that node."
    return next(
        (Handicap(it.format(its, theirs), cure, 1, True) for its, theirs, it in links if its < theirs), None
    )
