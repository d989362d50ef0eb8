"""What the schedulers say that they gave out, and which GPU each of their device ids means."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from gpumon.model import Allocation, Gpu, Process
from gpumon.model.owners import SchedulerName

TRUSTED_SECONDS = 60.0  # pods outlive a restart of the kubelet, so a last answer stands this long

_BY_MINOR = re.compile(r"(nvidia\d+)(?:/gi(\d+))?(?:/vgpu\d+)?")  # GKE's ids
_OLD_MIG = re.compile(r"MIG-(GPU-[^/]+)/(\d+)/\d+")  # drivers before 470
_WELL_FORMED = re.compile(r"nvidia\d+|GPU-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

Place = tuple[str | None, int | None]  # a GPU's UUID, and a MIG GPU instance


class Failure(NamedTuple):
    state: Literal["starting", "forbidden", "error"]
    reason: str
    action: str | None = None


class Grants(NamedTuple):
    """One scheduler's answer. With no `uptime_seconds` it is absent, or did not answer."""

    scheduler: SchedulerName
    uptime_seconds: float | None = None
    devices: tuple[tuple[str, Allocation], ...] = ()  # the oldest first
    unclear: tuple[Allocation, ...] = ()  # workloads that may have been given a GPU that we can't name
    job_numbers: Mapping[str, str] = {}  # by SLUID
    job_uids: Mapping[str, int] = {}
    sharing_jobs: frozenset[str] = frozenset()  # given shards or MPS shares, and not whole GPUs
    failure: Failure | None = None


class Devices:
    """The names that schedulers have for this node's GPUs and MIG instances."""

    def __init__(self, gpus: Iterable[Gpu]) -> None:
        self._places: dict[object, Place] = {}
        for gpu in gpus:
            device = gpu.readings.get("device")
            self._places |= dict.fromkeys((gpu.uuid, device), (gpu.uuid, None))
            self._places |= {instance.uuid: (gpu.uuid, instance.gpu_instance) for instance in gpu.mig}
            # NVIDIA's DRA driver counts by index or by minor, depending on its version.
            if device == f"nvidia{gpu.index}":
                self._places[f"gpu-{gpu.index}"] = (gpu.uuid, None)

    def place(self, device: str) -> Place | None:
        name, instance = _split(device)
        place = self._places.get(name)
        return place and (place[0], place[1] if instance is None else instance)

    def is_unreadable(self, device: str) -> bool:
        """True if it may be one of ours. A well-formed id that is not ours is a GPU hidden from gpumon."""
        name = _split(device)[0]
        return name not in self._places and not _WELL_FORMED.fullmatch(name)


def allocations(gpus: Iterable[Gpu], schedulers: Iterable[Grants]) -> dict[str | None, list[Allocation]]:
    """By the GPU's UUID. Several replicas of a shared GPU in one container are one allocation."""
    devices = Devices(gpus)
    found: dict[str | None, dict[Allocation, None]] = {}
    for grants in schedulers:
        for device, allocation in grants.devices:
            if place := devices.place(device):
                found.setdefault(place[0], {})[allocation._replace(gpu_instance=place[1])] = None
    return {uuid: list(given) for uuid, given in found.items()}


def belongs_to(process: Process, allocation: Allocation) -> bool:
    if allocation.slurm_job:
        return process.slurm_job == allocation.slurm_job
    return (process.pod, process.namespace) == (allocation.pod, allocation.namespace)


def is_identified(process: Process) -> bool:
    """Whether enough is known of it to say that an allocation is not its own."""
    return process.name is not None and (process.pod is None or process.namespace is not None)


def _split(device: str) -> tuple[str, int | None]:
    name = device.partition("::")[0]
    if match := _BY_MINOR.fullmatch(name) or _OLD_MIG.fullmatch(name):
        return match[1], int(match[2]) if match[2] else None
    return name, None
