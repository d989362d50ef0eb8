"""Finds Slurm's jobs in the cgroup tree, and the GPUs that each was given.

Slurm confines a job with an eBPF program or a deny list, and neither can be read back. What the node does
show is the environment that Slurm gave each task, so that names the devices. It never names the job.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from glob import escape, glob

from gpumon import clock
from gpumon.model import Allocation
from gpumon.owners.cgroups import place
from gpumon.owners.grants import Grants
from gpumon.owners.procfs import Procfs, read

# The hierarchy, where Slurm's tree is in it, and where the jobs are in that: cgroup v2, then v1.
_TREES = (
    ("", "*.slice/*slurmstepd*.scope", "*"),
    ("freezer", "slurm*", "uid_*/job_*"),
    ("devices", "slurm*", "uid_*/job_*"),
)
_STEPD_TITLE = re.compile(r"slurmstepd: \[(\d+)\.")


class _Job:
    def __init__(self, number: str) -> None:
        self.number = number
        self.uid: int | None = None  # until one of its tasks has been read
        self.devices: dict[str, None] = {}


class Slurm:
    def __init__(self, cgroupfs: str, procfs: str) -> None:
        self._cgroupfs, self._procfs = cgroupfs, procfs
        self._jobs: dict[str, _Job] = {}  # a job keeps its GPUs between its steps

    def grants(self) -> Grants:
        asked, present, jobs = clock.uptime(), False, {}
        for hierarchy, tree_pattern, job_pattern in _TREES:
            root = os.path.join(self._cgroupfs, hierarchy).rstrip("/")
            for tree in glob(f"{escape(root)}/{tree_pattern}"):
                present = True
                for folder in glob(os.path.join(escape(tree), job_pattern)):
                    name = place(folder.removeprefix(root)).slurm_job
                    if name and name not in jobs:
                        job = self._jobs.get(name) or _Job(name)
                        if self._inspect(job, folder):
                            jobs[name] = job
        self._jobs = jobs
        return Grants(
            "slurm",
            asked if present else None,
            tuple((each, Allocation(slurm_job=job.number)) for job in jobs.values() for each in job.devices),
            tuple(Allocation(slurm_job=job.number) for job in jobs.values() if job.uid is None),
            {name: job.number for name, job in jobs.items()},
            {job.number: job.uid for job in jobs.values() if job.uid is not None},
        )

    def _inspect(self, job: _Job, folder: str) -> bool:
        """False for an empty folder that an ended job left behind."""
        table, alive = Procfs(self._procfs), False
        for pids in _members(folder):
            alive = True
            # The oldest process of a task is the one that Slurm started.
            for pid in sorted(pids, key=partial(_birth, table)):
                with suppress(OSError):
                    uid = table.uid(pid)
                    if uid == 0 and (title := _STEPD_TITLE.match(table.arguments(pid)[0])):
                        job.number = job.number if job.number.isdecimal() else title[1]
                        continue
                    environment = table.environment(pid)
                    if "SLURM_JOB_ID" in environment:
                        job.uid = job.uid or uid
                        job.devices |= dict.fromkeys(_devices(environment))
                    break
        return alive


def _members(folder: str) -> Iterator[list[int]]:
    for path, _, _ in os.walk(folder):
        with suppress(OSError):
            if pids := [int(pid) for pid in read(f"{path}/cgroup.procs").split()]:
                yield pids


def _birth(table: Procfs, pid: int) -> float:
    try:
        return table.birth(pid)
    except OSError:
        return float("inf")


def _devices(environment: dict[str, str]) -> list[str]:
    """Slurm numbers GPUs as their device files do. CUDA's numbers start at 0 in each job; its UUIDs help."""
    numbers = environment.get("SLURM_JOB_GPUS") or environment.get("SLURM_STEP_GPUS")
    if not numbers:
        return []
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    uuids = [device for device in visible if device.startswith(("GPU-", "MIG-"))]
    return uuids or [f"nvidia{number}" for number in numbers.split(",") if number.isdecimal()]
