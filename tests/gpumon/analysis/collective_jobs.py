"""Plays out ranks that compute and meet, so that each one's true waiting is known. Times are microseconds."""

from collections import Counter, defaultdict

import numpy as np

from gpumon.traces.builder import TraceBuilder
from gpumon.traces.model import Lane, RecordArrays, TraceProcess
from gpumon.traces.operations import Collective, Operation, OperationKind
from gpumon.traces.schema import Device

_FUNCTIONS = {"allreduce": "AllReduce_Sum_f32_RING_LL", "broadcast": "Broadcast_RING_LL"}
_FUNCTIONS |= {
    "_allgather_base": "AllGather_RING_LL",
    "_reduce_scatter_base": "ReduceScatter_Sum_f32_RING_LL",
}


class PlayedJob:
    """`says` is what the profiler gives of a call: nothing, its "group", or also its "sequence"."""

    def __init__(self, ranks, *, per_host=1, says=None, seed=0):
        self.ranks, self._per_host, self._says = range(ranks), per_host, says
        self._now, self._random = np.zeros(ranks), np.random.default_rng(seed)
        self._kernels, self._counts = [], Counter()

    def compute(self, length, slow=None):
        self._now += length * self._random.normal(1, 0.02, len(self.ranks))
        for rank, delay in (slow or {}).items():
            self._now[rank] += delay

    def meet(self, group, transfer, name="allreduce", *, stream=20, grid=8, sizes=(2**20, 2**20)):
        group = tuple(group)
        last = self._now[list(group)].max()
        self._counts[group] += 1
        for place, rank in enumerate(group):
            # A broadcast runs down the ranks, and each waits only for those before it.
            came = self._now[list(group[: place + 1])].max() if name == "broadcast" else last
            call = Collective(name, "float32", *sizes, str(group), len(group), group)
            if self._says == "sequence":
                call = call._replace(sequence=self._counts[group])
            if name == "send":
                everyone = {"group": "0", "group_size": len(self.ranks), "group_ranks": tuple(self.ranks)}
                call = call._replace(name=("send", "recv")[place], peer=group[1 - place], **everyone)
            function = f"ncclDevKernel_{_FUNCTIONS.get(name, 'SendRecv')}(ncclDevKernelArgsStorage<4096ul>)"
            operation = Operation(
                OperationKind.KERNEL, function, (grid, 1, 1), collective=self._says and call
            )
            end = came + transfer + self._random.uniform(0, 3)
            self._kernels.append((rank, stream, operation, self._now[rank], end, came - self._now[rank]))
        for rank, *_, end, _ in self._kernels[-len(group) :]:
            self._now[rank] = end

    def trace(self, *, skews=(), begins=(), lost_ratio=0, only=None):
        """Each rank's recording `begins` at its own time. Sets `waits` to its true seconds."""
        builder, rows, self.waits = TraceBuilder(), [], defaultdict(float)
        skews, begins = dict(enumerate(skews)), dict(enumerate(begins))
        ranks = only or self.ranks
        for rank, stream, operation, start, end, wait in self._kernels:
            if rank in ranks and start >= begins.get(rank, 0) and self._random.random() >= lost_ratio:
                origin = 10**18 + round(1000 * skews.get(rank // self._per_host, 0))
                lane = builder.lanes[Lane(process=rank + 1, device=rank, number=stream)]
                times = (origin + round(1000 * time) for time in (start, end))
                rows.append((*times, builder.operations[operation], lane, 0, 0, 0, -1))
                self.waits[rank] += wait / 1e6
        builder.add(RecordArrays(*np.array(rows).T), on_gpu=True)
        hosts = {rank: rank // self._per_host for rank in ranks}
        return builder.finish(
            source="pytorch" if self._says else "gpumon",
            hosts={0: "node0"} | {host: f"node{host}" for host in hosts.values()},
            recorded=frozenset({"kernels", "copies"}),
            window=[],
            processes=[
                TraceProcess(rank + 1, 100 + rank, "train", host, "job", rank, world_size=len(self.ranks))
                for rank, host in hosts.items()
            ],
            devices=[Device(rank, host=host) for rank, host in hosts.items()],
            readings={},
        )


def data_parallel(ranks=4, steps=30, culprit=2, **options):
    job = PlayedJob(ranks, **options)
    for _ in range(steps):
        job.compute(20_000, slow={culprit: 15_000})
        for bucket in range(3):
            job.compute(3000)
            job.meet(job.ranks, 1000 * (bucket + 1), sizes=(10**7 * (bucket + 1),) * 2)
    return job
