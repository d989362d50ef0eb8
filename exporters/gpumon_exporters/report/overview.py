"""What stands above a report's tables, kept short however many devices and processes it has."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gpumon.analysis.breakdown import Breakdown
from gpumon.analysis.load import LoadSummary
from gpumon.analysis.summary import DeviceSummary, Summary
from gpumon_exporters.report import tables

_MOST_ALIKE = 3
_MOST_WARNINGS = 12
_NUMBERED_WORD = re.compile(r"(?<!\S)(?=\S*\d)\S+")


class DeviceRow(NamedTuple):
    label: str
    breakdown: Breakdown
    load: LoadSummary | None = None


def device_rows(summary: Summary, *, every: bool = False) -> list[DeviceRow]:
    """Many devices give their mean, and those at either end."""
    if every or len(summary.devices) <= tables.MOST_DEVICES:
        return [_row(summary, device) for device in summary.devices]
    known = [each for each in summary.devices if tables.parts(each.breakdown)]
    count = f"{len(known):,} devices" + " whose load is known" * (len(known) < len(summary.devices))
    if not known:
        return [DeviceRow(f"{len(summary.devices):,} devices", Breakdown())]
    times = {name: [getattr(each.breakdown, name) for each in known] for name in tables.PARTS.values()}
    mean = Breakdown(
        **{name: None if None in each else sum(each) / len(each) for name, each in times.items()}
    )
    known.sort(key=_idle_share)
    return [
        DeviceRow(f"Mean of {count}", mean),
        _row(summary, known[0], "Least idle: "),
        _row(summary, known[-1], "Most idle: "),
    ]


def _idle_share(device: DeviceSummary) -> float:
    return sum(part.share for part in tables.parts(device.breakdown) if part.name == "idle")


def _row(summary: Summary, device: DeviceSummary, prefix: str = "") -> DeviceRow:
    # Not "GPU 0", which elsewhere is NVML's index.
    label = f"{prefix}Device {device.id}" + (f" ({device.model})" if device.model else "")
    return DeviceRow(label + tables.on_host(summary, device.host), device.breakdown, device.load)


def brief_warnings(warnings: Sequence[str]) -> list[str]:
    """One stands for many that differ only in their numbers and their hosts' numbered names."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for warning in warnings:
        alike[_NUMBERED_WORD.sub("", warning)].append(warning)
    shown = []
    for first, *rest in alike.values():
        is_many = len(rest) >= _MOST_ALIKE
        shown += [f"{first} `--json` has {len(rest):,} more like this."] if is_many else [first, *rest]
    if len(shown) > _MOST_WARNINGS:
        shown[_MOST_WARNINGS:] = ["`--json` has more warnings."]
    return shown
