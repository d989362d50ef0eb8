"""Each GPU's idle time by stack, from which the page's script builds the flame graph."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpumon.analysis.starvation.causes import Starvation
from gpumon.traces.model import Trace
from gpumon_exporters.report.owners import rank_prefix
from gpumon_exporters.report.stacks import PackedFrames

MAX_STACKS = 5000  # of a device


def pack_flame(trace: Trace, starvations: Sequence[Starvation], tree: PackedFrames) -> list[dict[str, Any]]:
    shown = (each for each in starvations if each.device in trace.devices)
    return [_pack_device(trace, each, tree) for each in shown if each.load.idle.sum() > 0]


def _pack_device(trace: Trace, starvation: Starvation, tree: PackedFrames) -> dict[str, Any]:
    times: Counter[tuple[int, int, str]] = Counter()
    for share in starvation.shares:
        if share.site and share.site.stack:
            waiter = tree.node(share.waiter) if share.waiter else 0
            times[waiter, tree.node(share.site), share.cause] += round(share.total)
    largest, device = times.most_common(MAX_STACKS), starvation.device
    return {
        "label": f"{rank_prefix(trace.users_of(device))}Device {device.id}{trace.on_host(device.host)}",
        "estimate": starvation.load.is_estimate,
        "stacks": [
            {"waiter": waiter, "node": node, "cause": cause, "idle": idle}
            for (waiter, node, cause), idle in largest
        ],
        "smaller": times.total() - sum(idle for _, idle in largest),
        "unexplained": max(round(starvation.load.idle.sum()) - times.total(), 0),
    }
