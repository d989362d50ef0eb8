"""How far a node's clock is from this machine's, measured by asking it the time."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from gpumon.traces.schema import HostClock

_ROUNDING_NS = 1000  # of a Unix time in a float
# It runs on evenly even if this machine's clock is set meanwhile, so all nodes are set against the same one.
_BOOT_NS = time.time_ns() - time.perf_counter_ns()


class ClockProbe(NamedTuple):
    """The node read its clock at some moment between these two of ours."""

    sent_ns: int
    read_ns: int
    received_ns: int


def now_ns() -> int:
    return _BOOT_NS + time.perf_counter_ns()


def estimate(probes: Sequence[ClockProbe]) -> HostClock:
    """Each probe bounds the offset on both sides, however uneven the two ways were, so the error is a bound.

    Bounds that cross show that the clock moved meanwhile. The error then covers all that it may have been.
    """
    bounds = [(each.read_ns - each.received_ns, each.read_ns - each.sent_ns) for each in probes]
    lows, highs = zip(*bounds, strict=True)
    least, most = (max(lows), min(highs)) if max(lows) <= min(highs) else _spanning(bounds)
    return HostClock(offset_ns=(least + most) // 2, error_ns=(most - least) // 2 + _ROUNDING_NS)


def _spanning(bounds: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """From the probe that shows the clock furthest behind to the one that shows it furthest ahead."""
    return min(bounds, key=lambda each: each[1])[0], max(bounds)[1]
