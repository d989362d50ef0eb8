"""The processes and devices that own a timeline's lanes: their names and their order."""

from collections.abc import Sequence

from gpumon.traces.model import Trace, TraceProcess
from gpumon.traces.schema import Device

_MOST_NAMED_RANKS = 8


def owners_in_order(trace: Trace) -> list[TraceProcess | Device]:
    """Host by host. A rank stands with its workers, above its GPU, and other processes above theirs."""
    places: dict[TraceProcess | Device, tuple[int, bool, int]] = {}
    for process in sorted(trace.processes, key=lambda each: bool(each.parent_pid)):
        place = places.get(process) or (process.host, process.rank is None, process.rank or 0)
        places |= dict.fromkeys(trace.family_of([process]), place)
    for device in trace.devices:
        users = (places[each] for each in trace.users_of(device))
        places[device] = max(users, default=(device.host, True, 0))
    return sorted((*trace.processes, *trace.devices), key=places.__getitem__)


def rank_prefix(processes: Sequence[TraceProcess]) -> str:
    """Such as "Rank 3: ", or nothing if none of them is a rank."""
    ranks = sorted({each.rank for each in processes if each.rank is not None and not each.parent_pid})
    if not 0 < len(ranks) <= _MOST_NAMED_RANKS:
        return ""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: "


def process_label(trace: Trace, process: TraceProcess) -> str:
    return f"{rank_prefix([process])}{process.name or 'Process'} ({trace.pid_labels[process.id]})"


def device_label(trace: Trace, device: Device) -> str:
    name = f"Device {device.id} {device.model or ''}".strip()
    return rank_prefix(trace.users_of(device)) + name + trace.on_host(device.host)
