"""The stage that says whose each process is, and who was given each GPU."""

import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from gpumon.model import Process, Snapshot
from gpumon.owners.activity import is_mps_server
from gpumon.owners.allocating import Allocator, describe_scheduler, with_unreadable_ids
from gpumon.owners.cgroups import SHORT_ID
from gpumon.owners.flags import IDLE_SECONDS, Flags
from gpumon.owners.grants import Grants
from gpumon.owners.host import HostProcess, HostProcesses
from gpumon.owners.lookups import Lookups
from gpumon.owners.names import HostPaths, container_name, pod_named, user_name
from gpumon.owners.polling import Poller
from gpumon.owners.slurm import Slurm

NAME_SECONDS = 600.0


class Owners:
    """Waits up to `patience` seconds for the schedulers and for uncached names, then uses numeric ids."""

    def __init__(
        self, paths: HostPaths | None = None, patience: float = 0.25, idle_seconds: float = IDLE_SECONDS
    ) -> None:
        paths = paths or HostPaths()
        self._patience = patience
        self._host = HostProcesses(paths.procfs)
        self._users = Lookups(partial(user_name, paths), NAME_SECONDS)
        self._pods = Lookups(partial(pod_named, paths), NAME_SECONDS)
        self._containers = Lookups(partial(container_name, paths), NAME_SECONDS)
        self._allocator, self._flags = Allocator(), Flags(idle_seconds)
        self._pollers = [Poller(Slurm(paths.cgroupfs, paths.procfs))] if sys.platform == "linux" else []
        if paths.kubelet_socket:
            from gpumon.owners.kubelet import Kubelet

            self._pollers.append(Poller(Kubelet(paths.kubelet_socket, paths.cgroupfs)))

    def __call__(self, snapshot: Snapshot) -> Snapshot:
        known = self._host.resolve(snapshot)
        now = time.monotonic()
        deadline = now + self._patience
        schedulers = [with_unreadable_ids(grants, snapshot.gpus) for grants in self._poll(known)]
        job_uids = {job: uid for grants in schedulers for job, uid in grants.job_uids.items()}
        uids = {process.facts["uid"] for process in known.values()} | {*job_uids.values()}
        found = self._users.get(uids - {None}, deadline)
        users = {uid: name or str(uid) for uid, name in found.items()}
        facts = self._facts(known, users, schedulers, deadline)
        gpus = [
            gpu._replace(processes=tuple(_with(process, facts.get(process.pid)) for process in gpu.processes))
            for gpu in snapshot.gpus
        ]
        gpus = self._allocator(gpus, schedulers, {job: users[uid] for job, uid in job_uids.items()})
        answered = [grants for grants in schedulers if grants.uptime_seconds]
        return snapshot._replace(
            gpus=self._flags(gpus, answered, now), schedulers=tuple(map(describe_scheduler, schedulers))
        )

    def _poll(self, known: Mapping[int, HostProcess]) -> Iterator[Grants]:
        """After the driver has listed the processes, so that no ended job shows beside its successor."""
        expected = {
            "slurm": any(process.placement.slurm_job for process in known.values()),
            "kubelet": any(process.placement.pod_uid for process in known.values()),
        }
        for poller in self._pollers:
            if grants := poller.poll(self._patience / 2, expected=expected[poller.name]):
                yield grants

    def _facts(
        self,
        known: Mapping[int, HostProcess],
        users: Mapping[int, str],
        schedulers: list[Grants],
        until: float,
    ) -> dict[int, dict[str, Any]]:
        placements = {process.placement for process in known.values()}
        pods = self._pods.get((each.pod_uid for each in placements if each.pod_uid), until)
        names = self._containers.get((each.container_id for each in placements if each.container_id), until)
        numbers = {name: number for grants in schedulers for name, number in grants.job_numbers.items()}
        workloads = {}
        for placement in placements:
            container, uid, job = placement
            pod = pods.get(uid or "")
            workloads[placement] = {
                "container": container
                and (names[container] or (pod and pod.only_container) or container[:SHORT_ID]),
                "pod": pod.name if pod else uid,
                "namespace": pod.namespace if pod else None,
                "slurm_job": job and numbers.get(job, job),
            }
        return {
            pid: {
                **process.facts,
                **workloads[process.placement],
                "user": users.get(process.facts["uid"], process.facts["user"]),
            }
            for pid, process in known.items()
        }


def _with(process: Process, facts: dict[str, Any] | None) -> Process:
    if facts is None:
        return process
    if is_mps_server(facts["name"]):  # the driver reports its clients' work as its own
        process = process._replace(utilization_ratio=None, memory_utilization_ratio=None)
    return process._replace(**facts)
