"""What a supervisor and its worker say to each other, as pickles over the worker's stdin and stdout.

The supervisor sends a Plan and gets a Hello. After that it gets one Reply for each Request.
"""

from typing import NamedTuple

from gpumon.model import Driver, Gpu, GpuState
from gpumon.sampling.tally import Tally


class Hello(NamedTuple):
    driver: Driver
    gpu_count: int


# From a worker with a head start: NVML has started, but an early call to some GPU blocks all others.
STUCK = Hello(Driver("starting"), 0)


class Request(NamedTuple):
    indexes: tuple[int, ...]
    patience: float  # seconds to wait for them; a GPU that is slower comes with a later reply


class Down(NamedTuple):
    state: GpuState
    reason: str


class XidSeen(NamedTuple):
    """Sent at once and unasked, because the next call for that GPU may crash the worker."""

    gpu: int
    code: int
    timestamp: float
    uptime: float


class Reply(NamedTuple):
    gpus: dict[int, Gpu | Down]
    tally: Tally
