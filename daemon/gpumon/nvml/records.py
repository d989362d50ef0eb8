"""Reads the keys that a query names into a record: plain values, and lists of further records."""

import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from gpumon.fields.keys import read_key
from gpumon.fields.sources import Absent
from gpumon.nvml.details import DetailedDevice
from gpumon.nvml.mig import find_instances
from gpumon.nvml.processes import list_processes, match_shares, read_shares
from gpumon.owners.titles import program_path

Record = dict[str, Any]

_SHARES = ("utilization", "memory_utilization", "encoder_utilization", "decoder_utilization")
# nvmlSamplingType_t, with the factor to base units.
_SAMPLED = {
    "power": (0, 1e-3), "gpu": (1, 0.01), "memory": (2, 0.01), "encoder": (3, 0.01), "decoder": (4, 0.01),
    "sm_clock": (5, 1e6), "memory_clock": (6, 1e6), "jpeg": (8, 0.01), "ofa": (9, 0.01),
}  # fmt: skip


def read_record(device: DetailedDevice, keys: Iterable[str], seconds: float) -> Record:
    """A key without a value is left out, and `absent` says why. `seconds` is the window of processes' use."""
    record: Record = {"absent": {}}
    query = _Query(list(keys), seconds)
    device.next_sample()
    for key in query.keys:
        name, _, member = key.partition(".")
        if "/" in key:  # for the items of a list
            continue
        try:
            record[key] = _LISTS[name](device, member, query) if name in _LISTS else read_key(key, device)
        except Absent as absent:
            record["absent"][key] = absent.reason
    return record


class _Query:
    def __init__(self, keys: list[str], seconds: float) -> None:
        self.keys, self.seconds = keys, seconds

    def within(self, name: str) -> list[str]:
        """What is asked of each item of a list: `mig/memory_used_bytes`, `processes/use`."""
        return [key.removeprefix(f"{name}/") for key in self.keys if key.startswith(f"{name}/")]


def _mig(device: DetailedDevice, _: str, query: _Query) -> list[Record]:
    records = []
    for position, (identity, handle) in enumerate(find_instances(device).items()):
        known = identity._asdict() | {"mig_index": position}
        keys = [key for key in query.within("mig") if key not in known]
        records.append(known | read_record(DetailedDevice(handle), keys, query.seconds))
    return records


def _processes(device: DetailedDevice, _: str, query: _Query) -> list[Record]:
    processes = [
        process
        for identity, handle in find_instances(device).items()
        for process in list_processes(DetailedDevice(handle), 0, *identity[:2])
    ] or list_processes(device, 0)
    records = [process._asdict() for process in processes]
    for record in records:
        with suppress(Absent):
            title = device.call("ProcessName", record["pid"])
            # On Linux the driver gives the process's first argument, which is its title if it set one.
            record["name"] = (program_path(title) if title and sys.platform == "linux" else title) or None
    if "use" in query.within("processes"):
        with suppress(Absent):
            shares = match_shares(processes, read_shares(device, query.seconds), {p.pid for p in processes})
            for record in records:
                record.update(zip((f"{name}_ratio" for name in _SHARES), shares[record["pid"]], strict=True))
            _add_image_engines(device, records, query.seconds)
    return records


def _add_image_engines(device: DetailedDevice, processes: list[Record], seconds: float) -> None:
    samples = device.call("ProcessesUtilizationInfo", int((time.time() - seconds) * 1e6))
    latest = {sample.pid: sample for sample in samples}
    for process in processes:
        if sample := latest.get(process["pid"]):
            process["jpeg_utilization_ratio"] = sample.jpgUtil / 100
            process["ofa_utilization_ratio"] = sample.ofaUtil / 100


def _accounted(device: DetailedDevice, *_: object) -> list[Record]:
    records = []
    for pid in device.call("AccountingPids"):
        with suppress(Absent):  # the ring buffer has moved on
            totals = device.call("AccountingStats", pid)
            records.append(
                {
                    "pid": pid,
                    "utilization_ratio": totals.gpuUtilization / 100,
                    "memory_utilization_ratio": totals.memoryUtilization / 100,
                    "memory_used_bytes": totals.maxMemoryUsage,
                    "milliseconds": totals.time,
                    "running": totals.isRunning,
                }
            )
    return records


def _supported_clocks(device: DetailedDevice, *_: object) -> list[Record]:
    return [
        {
            "hertz": memory * 10**6,
            "graphics": [{"hertz": mhz * 10**6} for mhz in device.call("SupportedGraphicsClocks", memory)],
        }
        for memory in device.call("SupportedMemoryClocks")
    ]


def _retired_pages(device: DetailedDevice, cause: str, _: _Query) -> list[Record]:
    return [{"address": page} for page in device.call("RetiredPages", int(cause == "uncorrectable"))]


def _samples(device: DetailedDevice, kind: str, _: _Query) -> list[Record]:
    """One record that sums up the driver's own buffer of recent samples."""
    code, factor = _SAMPLED[kind]
    try:
        samples = device.call("Samples", code, 0)[1]
    except Absent as absent:
        if absent.lasting:
            raise
        samples = []
    if not samples:
        return [{}]
    values = [sample.sampleValue.uiVal for sample in samples]
    times = [sample.timeStamp for sample in samples]
    summary = {"max": max(values), "min": min(values), "mean": sum(values) // len(values)}
    span = {"seconds": (max(times) - min(times)) / 1e6, "samples": len(values)}
    return [span | {name: value * factor for name, value in summary.items()}]


_LISTS: dict[str, Callable[[DetailedDevice, str, _Query], list[Record]]] = {
    "mig": _mig,
    "processes": _processes,
    "accounted": _accounted,
    "supported_clocks": _supported_clocks,
    "retired_pages": _retired_pages,
    "samples": _samples,
}
