"""What the schedulers say that they gave out, and which GPU each of their device ids means."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from gpumon.model import Allocation, Gpu, Process

_BY_MINOR = re.compile(r"(nvidia\d+)(?:/gi(\d+))?(?:/vgpu\d+)?")  # GKE's ids
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/(\d+)/\d+")  # drivers before 470


class Grants(NamedTuple):
    """One scheduler's answer. With no `uptime_seconds` it is absent, or did not answer."""

    scheduler: Literal["kubelet", "slurm"]
    uptime_seconds: float | None = None
    devices: tuple[tuple[str, Allocation], ...] = ()
    unclear: tuple[Allocation, ...] = ()  # workloads that may have been given a GPU that we can't name
    job_numbers: Mapping[str, str] = {}  # by SLUID
    job_uids: Mapping[str, int] = {}


def allocations(gpus: Iterable[Gpu], schedulers: Iterable[Grants]) -> dict[str | None, list[Allocation]]:
    """By the GPU's UUID. Several replicas of a shared GPU in one container are one allocation."""
    places: dict[object, tuple[str | None, int | None]] = {}
    for gpu in gpus:
        places |= dict.fromkeys((gpu.uuid, gpu.readings.get("device")), (gpu.uuid, None))
        places |= {instance.uuid: (gpu.uuid, instance.gpu_instance) for instance in gpu.mig}
    found: dict[str | None, dict[Allocation, None]] = {}
    for grants in schedulers:
        for device, allocation in grants.devices:
            name, instance = device.partition("::")[0], None
            if match := _BY_MINOR.fullmatch(name) or _OLD_MIG.fullmatch(name):
                name, instance = match[1], int(match[2]) if match[2] else None
            if place := places.get(name):
                given = allocation._replace(gpu_instance=place[1] if instance is None else instance)
                found.setdefault(place[0], {})[given] = None
    return {uuid: list(given) for uuid, given in found.items()}


def belongs_to(process: Process, allocation: Allocation) -> bool:
    if allocation.slurm_job:
        return process.slurm_job == allocation.slurm_job
    return (process.pod, process.namespace) == (allocation.pod, allocation.namespace)


def is_identified(process: Process) -> bool:
    """Whether enough is known of it to say that an allocation is not its own."""
    return process.name is not None and (process.pod is None or process.namespace is not None)
