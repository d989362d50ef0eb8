"""Whether a job's threads had the cores that they were ready to use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpumon.traces.model import Trace, TraceProcess
from gpumon.traces.sampled import CPU_LIMITS, THREADS

_THROTTLED_RATIO = 0.05
_FULL_RATIO = 0.7


class CpuUse(NamedTuple):
    """Each figure is a mean number of threads."""

    running: float
    waiting: float  # ready to run, with no core or no quota left
    in_io: float
    limit: str
    cure: str

    @property
    def starved_ratio(self) -> float:
        return self.waiting / (self.running + self.waiting or 1)


def cpu_use(trace: Trace, family: Sequence[TraceProcess]) -> CpuUse | None:
    ids = [process.id for process in family]
    threads, limits = (trace.samples[kind].where("process", *ids) for kind in (THREADS, CPU_LIMITS))
    if not len(threads) or not len(limits):
        return None
    window = max(int(limits["end_ns"].max() - limits["start_ns"].min()), 1)
    running, waiting, in_io = (  # -1 is unknown
        float(threads[column].clip(0).sum() / window) for column in ("cpu_ns", "wait_ns", "io_ns")
    )
    # The processes of one job share a cgroup, and each reports all of its throttling.
    _, places = np.unique(limits["process"], return_inverse=True)
    throttled = float(np.bincount(places, limits["throttled_ns"].clip(0)).max() / window)
    cores, host_cores = int(limits["cores"].max()), int(limits["host_cores"].max())
    quota = int(limits["quota_millicores"].max()) / 1000
    if quota > 0 and throttled > _THROTTLED_RATIO:
        limit = f"its cgroup's CPU quota of {_cores(quota)}"
        cure = "Raise the quota: the pod's `limits.cpu`, Docker's `--cpus` or systemd's `CPUQuota`."
    elif cores > 0 and running < _FULL_RATIO * cores:
        limit = f"other programs on the {_cores(cores)} that it may use"
        cure = "See with `top` what else runs there, and give the job cores of its own."
    elif 0 < cores < host_cores:
        limit = f"its CPU affinity of {_cores(cores)}, of the machine's {host_cores}"
        cure = "Ask for more cores (Slurm's `--cpus-per-task`), and check `taskset` and `mpirun --bind-to`."
    else:
        limit = f"the machine's {_cores(host_cores)}" if host_cores > 0 else "the cores that it may use"
        cure = "Do less on the CPU for each batch, by caching its results or moving it to the GPU."
    return CpuUse(running, max(waiting, throttled), in_io, limit, cure)


def _cores(count: float) -> str:
    return f"{count:g} core{'s' * (count != 1)}"
