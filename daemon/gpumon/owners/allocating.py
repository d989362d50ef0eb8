"""Puts the schedulers' answers on the GPUs, and says where they can't be relied on."""

from collections.abc import Iterator, Mapping, Sequence

from gpumon import clock
from gpumon.model import Absence, Allocation, Gpu, Scheduler
from gpumon.owners.grants import Devices, Grants, allocations, belongs_to

_WHOSE = {"kubelet": "The kubelet's", "slurm": "Slurm's"}


def with_unreadable_ids(grants: Grants, gpus: Sequence[Gpu]) -> Grants:
    """A pod whose device id can't be placed may hold any GPU. A job's ids are only its own word."""
    if grants.scheduler != "kubelet":
        return grants
    devices = Devices(gpus)
    unplaced = (given for device, given in grants.devices if devices.is_unreadable(device))
    return grants._replace(unclear=(*grants.unclear, *unplaced))


def describe_scheduler(grants: Grants) -> Scheduler:
    if failure := grants.failure:
        error = f"{_WHOSE[grants.scheduler]} allocations can't be read: {failure.reason}."
        return Scheduler(grants.scheduler, failure.state, error, failure.action)
    if grants.unclear:
        first = grants.unclear[0]
        who = f"job {first.slurm_job}" if first.slurm_job else f"pod {first.namespace}/{first.pod}"
        why = "none of its tasks here says" if first.slurm_job else "its device ids do not say"
        return Scheduler(grants.scheduler, "partial", f"The GPUs of {who} are unknown: {why} which they are.")
    return Scheduler(grants.scheduler, "up")


class Allocator:
    def __init__(self) -> None:
        self._used_at: dict[tuple[str | None, Allocation], float] = {}

    def __call__(
        self, gpus: Sequence[Gpu], schedulers: Sequence[Grants], job_users: Mapping[str, str]
    ) -> list[Gpu]:
        """The GPUs' processes must already have their owners."""
        if not schedulers:
            return list(gpus)
        given, now = allocations(gpus, schedulers), clock.uptime()
        asked = {grants.scheduler: grants.uptime_seconds or 0 for grants in schedulers}
        sharing = {job for grants in schedulers for job in grants.sharing_jobs}
        doubt = next(_doubts(schedulers), None)
        before, self._used_at, described = self._used_at, {}, []
        for gpu in gpus:
            held, used = [], set()
            for each in given.get(gpu.uuid, ()):
                key = (gpu.uuid, each)
                if _is_used(gpu, each):
                    used.add(each)
                self._used_at[key] = now if each in used else before.get(key, 0)
                # An answer from before a workload left the GPU does not show that it still holds it.
                if each in used or self._used_at[key] <= asked["slurm" if each.slurm_job else "kubelet"]:
                    held.append(each)
            named = tuple(
                each._replace(user=job_users.get(each.slurm_job or ""))
                for each in held
                if not _is_contradicted(each, held, used, sharing)
            )
            absent = {**gpu.absent, "allocations": doubt} if doubt else gpu.absent
            described.append(gpu._replace(allocations=named, absent=absent))
        return described


def _doubts(schedulers: Sequence[Grants]) -> Iterator[Absence]:
    for grants in schedulers:
        # Slurm's tree shows that there is no job even to a daemon that could not read one.
        if grants.failure and (
            grants.failure.state == "error" or grants.unclear or not grants.uptime_seconds
        ):
            yield "forbidden" if grants.failure.state == "forbidden" else "error"
        elif grants.unclear:
            yield "unsupported"


def _is_used(gpu: Gpu, allocation: Allocation) -> bool:
    return any(
        belongs_to(process, allocation) and allocation.gpu_instance in (None, process.gpu_instance)
        for process in gpu.processes
    )


def _is_contradicted(
    claim: Allocation, claims: Sequence[Allocation], used: set[Allocation], sharing: set[str]
) -> bool:
    """A task can name any GPU, but a whole one has one job: that which runs on it, or else the oldest."""
    if not claim.slurm_job or claim in used:
        return False
    rivals = [
        each
        for each in claims
        if each.slurm_job
        and (each.gpu_instance == claim.gpu_instance or None in (each.gpu_instance, claim.gpu_instance))
    ]
    holder = next((each for each in rivals if each in used), rivals[0])
    return holder.slurm_job != claim.slurm_job and not {holder.slurm_job, claim.slurm_job} <= sharing
