"""The stage that says whose each process is, and who was given each GPU."""

import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpumon.model import Gpu, Process, Snapshot
from gpumon.owners.activity import is_mps_server
from gpumon.owners.cgroups import SHORT_ID
from gpumon.owners.flags import IDLE_SECONDS, Flags
from gpumon.owners.grants import Grants, allocations
from gpumon.owners.host import HostProcess, HostProcesses
from gpumon.owners.lookups import Lookups
from gpumon.owners.names import HostPaths, container_name, pod_named, user_name
from gpumon.owners.slurm import Slurm

NAME_SECONDS = 600.0
GRANT_SECONDS = 10.0


class Owners:
    """`patience` is the longest that a snapshot waits for names never asked before. Then ids stand in."""

    def __init__(
        self, paths: HostPaths | None = None, patience: float = 0.25, idle_seconds: float = IDLE_SECONDS
    ) -> None:
        paths = paths or HostPaths()
        self._patience = patience
        self._host = HostProcesses(paths.procfs)
        self._users = Lookups(partial(user_name, paths), NAME_SECONDS)
        self._pods = Lookups(partial(pod_named, paths), NAME_SECONDS)
        self._containers = Lookups(partial(container_name, paths), NAME_SECONDS)
        self._flags = Flags(idle_seconds)
        self._schedulers: list[Lookups[None, Grants]] = []
        if sys.platform == "linux":
            self._ask_regularly(Slurm(paths.cgroupfs, paths.procfs).grants)
        if paths.kubelet_socket:
            from gpumon.owners.kubelet import Kubelet

            self._ask_regularly(Kubelet(paths.kubelet_socket).grants)

    def __call__(self, snapshot: Snapshot) -> Snapshot:
        known = self._host.resolve(snapshot)
        now = time.monotonic()
        deadline = now + self._patience
        answers = (lookups.get([None], now + self._patience / 2)[None] for lookups in self._schedulers)
        schedulers = [grants for grants in answers if grants and grants.uptime_seconds]
        job_uids = {job: uid for grants in schedulers for job, uid in grants.job_uids.items()}
        uids = {process.facts["uid"] for process in known.values()} | {*job_uids.values()}
        found = self._users.get(uids - {None}, deadline)
        users = {uid: name or str(uid) for uid, name in found.items()}
        facts = self._facts(known, users, schedulers, deadline)
        given = allocations(snapshot.gpus, schedulers) if schedulers else {}

        def describe(gpu: Gpu) -> Gpu:
            return gpu._replace(
                processes=tuple(_with(process, facts.get(process.pid)) for process in gpu.processes),
                allocations=tuple(
                    each._replace(user=users.get(job_uids.get(each.slurm_job or "", -1)))
                    for each in given.get(gpu.uuid, ())
                ),
            )

        return snapshot._replace(gpus=self._flags([*map(describe, snapshot.gpus)], schedulers, now))

    def _ask_regularly(self, ask: Callable[[], Grants]) -> None:
        self._schedulers.append(Lookups(lambda _: ask(), GRANT_SECONDS))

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
