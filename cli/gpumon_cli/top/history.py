"""The last hour or so of what the graphs show."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from gpumon.model import Process, Readings, Snapshot, number

MOST_SAMPLES = 3600
GPU_READINGS = (
    "utilization_ratio",
    "sm_active_ratio",
    "tensor_active_ratio",
    "memory_used_bytes",
    "power_watts",
    "temperature_celsius",
)
PROCESS_READINGS = ("utilization_ratio", "memory_used_bytes", "cpu_cores", "resident_memory_bytes")
HOST = "host"

Samples = list[float | None]


class Unit(NamedTuple):
    """A GPU, one of its MIG instances, or with no GPU all of them together."""

    gpu: int | None = None
    gpu_instance: int | None = None


class Identity(NamedTuple):
    """One process on one GPU. A later process with the same PID is another."""

    pid: int
    started: float | None
    unit: Unit


ALL = Unit()


def identity(process: Process) -> Identity:
    return Identity(*process.identity, Unit(process.gpu, process.gpu_instance))


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


_COMBINED: dict[str, Callable[[Sequence[float]], float]] = {
    **dict.fromkeys(GPU_READINGS, _mean),
    **dict.fromkeys(("memory_used_bytes", "memory_total_bytes", "power_watts", "power_limit_watts"), sum),
    "temperature_celsius": max,
}


def busy(readings: Readings) -> float | None:
    """Under MIG the driver gives no utilization. The engine's activity measures the same."""
    ratio = number(readings, "utilization_ratio")
    return number(readings, "engine_active_ratio") if ratio is None else ratio


def _reading(readings: Readings, name: str) -> float | None:
    return busy(readings) if name == "utilization_ratio" else number(readings, name)


def units(snapshot: Snapshot) -> dict[Unit, Readings]:
    """In the order of the screen."""
    whole: dict[str, float | None] = {}
    for name, combine in _COMBINED.items():
        values = [value for gpu in snapshot.gpus if (value := _reading(gpu.readings, name)) is not None]
        whole[name] = combine(values) if values else None
    # Beside the utilization of all GPUs, the activity of only some would mislead.
    for name in ("sm_active_ratio", "tensor_active_ratio"):
        if any(
            busy(gpu.readings) is not None and number(gpu.readings, name) is None for gpu in snapshot.gpus
        ):
            whole[name] = None
    found: dict[Unit, Readings] = {ALL: whole}
    for gpu in snapshot.gpus:
        found[Unit(gpu.index)] = gpu.readings
        found |= {Unit(gpu.index, instance.gpu_instance): instance.readings for instance in gpu.mig}
    return found


def _values(snapshot: Snapshot, host: Readings) -> Iterator[tuple[Hashable, str, float | None]]:
    for unit, readings in units(snapshot).items():
        yield from ((unit, name, _reading(readings, name)) for name in GPU_READINGS)
    for process in snapshot.processes:
        owner = identity(process)
        yield from ((owner, name, getattr(process, name)) for name in PROCESS_READINGS)
    yield from ((HOST, name, number(host, name)) for name in host)


class History:
    """Every series has one slot an interval, so a time without readings shows as a gap."""

    def __init__(self, interval: float, patience: float) -> None:
        self._interval, self._patience = interval, patience
        self._series: dict[tuple[Hashable, str], array[float]] = {}
        self._origin: float | None = None
        self._slot = -1

    def add(self, now: float, snapshot: Snapshot, host: Readings, keep: Hashable = None) -> None:
        """What is gone is forgotten, but for `keep`: the process that someone is looking at."""
        self._origin = now if self._origin is None else self._origin
        slot = round((now - self._origin) / self._interval)
        steps, self._slot = min(slot - self._slot, MOST_SAMPLES), slot
        merely_late = steps * self._interval <= self._patience
        values = {key: None for key in self._series if key[0] == keep} | {
            (owner, name): value for owner, name, value in _values(snapshot, host)
        }
        before, self._series = self._series, {}
        for key, value in values.items():
            series = before.get(key)
            if series is None and value is None:
                continue
            if series is None:
                series = array("f", [math.nan])
            elif steps:
                series.extend([series[-1] if merely_late else math.nan] * steps)
            series[-1] = math.nan if value is None else value
            del series[:-MOST_SAMPLES]
            self._series[key] = series

    def has(self, owner: Hashable, name: str) -> bool:
        return (owner, name) in self._series

    def recent(self, owner: Hashable, name: str, count: int, zoom: int = 1) -> Samples:
        """`count` means of `zoom` slots each, the newest last. A mean keeps its slots as time passes."""
        series: Sequence[float] = self._series.get((owner, name), ())
        means: Samples = []
        if zoom == 1:
            means = [None if math.isnan(value) else value for value in reversed(series[-count:])]
        end, size = len(series), self._slot % zoom + 1
        while zoom > 1 and end > 0 and len(means) < count:
            known = [value for value in series[max(0, end - size) : end] if not math.isnan(value)]
            means.append(_mean(known) if known else None)
            end, size = end - size, zoom
        return [*[None] * (count - len(means)), *reversed(means)]
