"""What the rules about slow kernels share: how much of a kernel's time the job would really save."""

import re

import numpy as np

from gpumon.analysis.intervals import busy
from gpumon.analysis.rules.rule import LONG_GAP_NS, Activity
from gpumon.traces.kernel_names import LONGEST_NAME, function_of
from gpumon.traces.model import Mask
from gpumon.traces.operations import Operation, OperationKind

# A shorter kernel is mostly launch overhead, whatever its shape.
WORTHWHILE_NS = 20_000
_FULL_QUEUE = 500  # a launch blocks once about twice as many are waiting
# More than tracing adds to a job's launches, so the untraced job waits for its host there too.
_HOST_PACED_RATIO = 0.25


def costliest(activity: Activity, chosen: Mask) -> Operation:
    work = activity.work
    return activity.trace.operations[int(np.bincount(work.operation[chosen], work.duration[chosen]).argmax())]


def functions_like(activity: Activity, pattern: re.Pattern[str]) -> Mask:
    """The kernels in whose function's name the pattern is found."""
    operations = activity.trace.operations_in(activity.work).values()
    names = {op.name for op in operations if op.kind is OperationKind.KERNEL}
    found = {name for name in names if pattern.search(function_of(name))}
    return activity.doing(lambda op: op.kind is OperationKind.KERNEL and op.name in found)


def names_like(activity: Activity, pattern: re.Pattern[str]) -> Mask:
    """The kernels in whose whole name the pattern is found."""
    return activity.doing(
        lambda op: op.kind is OperationKind.KERNEL and bool(pattern.search(op.name, endpos=LONGEST_NAME))
    )


def exposed_time(activity: Activity, chosen: Mask) -> int:
    """The time in which the chosen records ran and no other kernel computed."""
    others = activity.doing(lambda op: op.computes) & ~chosen
    return busy(activity.work, chosen).outside(busy(activity.work, others))


def awaited(activity: Activity, chosen: Mask) -> Mask:
    """Those of the chosen records that would shorten the job if they were faster.

    Where the GPU often waits for the host, faster work only makes it wait longer, unless the host in turn
    waited for that work. All of them count if waits are unknown.
    """
    work, late = activity.work, activity.launched_late
    if not late.any() or not {"sync", "api"} & activity.trace.recorded:
        return chosen
    # A host that stopped launching long before the GPU ran dry may have waited in a way that is not recorded.
    caught_up = activity.after_wait | (late & (activity.lead >= LONG_GAP_NS))
    waited = np.append(activity.lead * caught_up, work.end.max() - work.start[-1] + activity.queued[-1])
    # Any kernel since the GPU last ran dry would have shortened the wait, but together only by its length.
    ends = np.flatnonzero(np.append(late | activity.after_wait, True))
    end = np.repeat(ends, np.diff(ends, prepend=-1))
    elapsed = np.cumsum(work.duration * chosen)
    counts = elapsed[end] - elapsed < waited[end]
    counts |= busy(activity.waits).covered(work.start, work.end) > 0
    counts |= np.arange(len(work)) - np.searchsorted(work.start, work.start - activity.queued) >= _FULL_QUEUE
    stretch = np.append(0, np.cumsum(activity.after_wait))
    gap_before = np.append(0, activity.gap)
    idle = np.bincount(stretch, gap_before * np.append(False, late))
    is_starved = idle > _HOST_PACED_RATIO * np.bincount(stretch, gap_before + work.duration)
    kept: Mask = chosen & (counts | ~is_starved[stretch])
    return kept
