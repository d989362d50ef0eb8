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
    least = max(each.read_ns - each.received_ns for each in probes)
    most = min(each.read_ns - each.sent_ns for each in probes)
    moved = min(each.received_ns - each.sent_ns for each in probes) if least > most else 0
    return HostClock(offset_ns=(least + most) // 2, error_ns=abs(most - least) // 2 + moved + _ROUNDING_NS)
