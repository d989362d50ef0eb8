"""Made-up recordings of a data-parallel job, one GPU a rank, as `gpumon why` writes them on each host.

    job = SyntheticJob(ranks=16, hosts=2, fault="loader", culprit=11)
    paths = job.write(folder)  # node000.gpumon and node001.gpumon

The rates and the numbers of frames, threads and readings follow the recordings in tests/data/why.
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpumon.traces.kinds import KERNELS, SYNC_KINDS, SYNCS
from gpumon.traces.sampled import COUNTERS, CPU_LIMITS, MILLION, PLACEMENTS, SAMPLED_KINDS, STACKS, THREADS
from gpumon.traces.schema import OWN_HOST, Device, TraceHost
from gpumon.traces.sink import RecordBatch, Traced
from gpumon.traces.writer import TraceFile
from tests.fakes import rank_stacks as stacks

EPOCH_NS = 1_790_000_000_000_000_000
MS = 1_000_000
SLOW_FAULTS = ("loader", "forward", "backward", "starved_cpu", "slow_gpu", "checkpoint")
HANGS = ("stuck", "other_collective", "killed", "all_waiting")
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
# A sound step, in milliseconds. The host launches ahead of the GPU, and then waits for it at `loss.item()`.
_HOST_MS = {"load": 2, "forward": 15, "backward": 20, "optimizer": 3}
_FORWARD_MS, _BACKWARD_MS, _TRANSFER_MS, _OPTIMIZER_MS = 30, 60, 6, 4
_KERNELS_A_PASS = 12
_STACK_NS, _WORKER_STACK_NS, _POLL_NS = 5 * MS, 40 * MS, 100 * MS
_CLOCK_EVENTS = (
    *("applications_clocks", "display_clocks", "hardware_slowdown", "hardware_thermal", "idle"),
    *("power_brake", "power_cap", "software_thermal", "sync_boost"),
)


class Steps(NamedTuple):
    """What one rank did. Each stretch is a row of start and end, in nanoseconds from the window's start."""

    host: list  # of (start, what), in order
    compute: np.ndarray
    collectives: np.ndarray


@dataclass(frozen=True)
class SyntheticJob:
    """`fault` is None, or one of SLOW_FAULTS or HANGS. A hang, or a death, came before the window."""

    ranks: int = 4
    hosts: int = 1
    fault: str | None = None
    culprit: int = 0
    delay_seconds: float = 0.1  # that a slow fault adds to a step; a checkpoint takes ten at once
    seconds: float = 5.0
    counters: bool = True
    kernels: bool = False
    counter_seconds: float = 0.001
    reading_seconds: float = 0.1  # a daemon reads NVML once a second
    workers: int = 0  # a loader's processes, for each rank
    job: str = "4242"
    start_ns: int = EPOCH_NS
    clock_offsets_ns: tuple[int, ...] = ()  # how far ahead the first hosts' clocks are
    seed: int = 0

    def __post_init__(self):
        assert self.fault in (None, *SLOW_FAULTS, *HANGS)
        assert self.ranks % self.hosts == 0

    @property
    def planted(self):
        """The frame that the culprit is to be blamed for, as a `rank_stacks.Line`, if there is one."""
        return stacks.PLANTED.get(self.fault)

    def host_name(self, host):
        return f"node{host:03}"

    def host_of(self, rank):
        return rank // (self.ranks // self.hosts)

    def ranks_on(self, host):
        """Those that are alive."""
        each = self.ranks // self.hosts
        return [rank for rank in range(host * each, (host + 1) * each) if not self.has("killed", rank)]

    def gpu_of(self, rank):
        """Its index on its host, and its device's id in that host's file."""
        return rank % (self.ranks // self.hosts)

    def pid_of(self, rank):
        """The same PIDs come on every host."""
        return 5000 + 100 * self.gpu_of(rank)

    def uuid_of(self, rank):
        return f"GPU-{rank:08x}-0000-4000-8000-000000000000"

    def has(self, fault, rank):
        return self.fault == fault and rank == self.culprit

    def write(self, folder):
        return [
            self.write_host(host, folder / f"{self.host_name(host)}.gpumon") for host in range(self.hosts)
        ]

    def write_host(self, host, path):
        kinds = {"stacks", "host"} | ({"counters"} if self.counters else set())
        kinds |= {"kernels", "copies", "memsets", "sync", "launches"} if self.kernels else set()
        file = TraceFile(path, frozenset(kinds))
        file.host(TraceHost(OWN_HOST, self.host_name(host), f"boot-{host}", 0, 0))
        for kind in SAMPLED_KINDS:
            if kind is not COUNTERS or self.counters:
                file.declare(kind)
        origin = self.start_ns + (self.clock_offsets_ns[host] if host < len(self.clock_offsets_ns) else 0)
        frames = stacks.FrameTable()
        processes = [
            process
            for rank in self.ranks_on(host)
            for process in _RankRecorder(self, rank, file, frames, origin).record()
        ]
        file.frames(frames.rows)
        file.close(processes)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE trace SET host = ?", [self.host_name(host)])
        return path

    @property
    def window_ns(self):
        return round(self.seconds * 1e9)

    def steps_of(self, rank):
        if self.fault in HANGS:
            what = self.fault if rank == self.culprit and self.planted else "item"
            waits = np.array([[0, self.window_ns]] * (what != "stuck"), np.int64).reshape(-1, 2)
            return Steps([(0, what)], waits[:0], waits)
        host, compute, collectives = self._schedule
        return Steps(
            [(times[rank], what) for times, what in host],
            compute[:, :, rank].astype(np.int64),
            collectives[:, :, rank].astype(np.int64),
        )

    @cached_property
    def _schedule(self):
        """Every rank's steps at once. All leave a step's collective together, once the last has come."""
        random = np.random.default_rng(self.seed)
        host, compute, collectives = [], [], []

        def delay(fault):
            return (np.arange(self.ranks) == self.culprit) * (self.fault == fault) * self.delay_seconds * 1e9

        def about(milliseconds):
            return milliseconds * MS * random.normal(1, 0.01, self.ranks)

        host_slowness = 1 + delay("starved_cpu") / MS / 20
        gpu_slowness = 1 + delay("slow_gpu") / MS / (_FORWARD_MS + _BACKWARD_MS)
        now, step = np.full(self.ranks, -37.0 * MS), 0
        while now.min() < self.window_ns:
            gpu_free = now
            for what, gpu_ms in ("load", 0), ("forward", _FORWARD_MS), ("backward", _BACKWARD_MS):
                fault = "loader" if what == "load" else what
                host.append((now, f"slow_{fault}"))
                now = now + delay(fault)
                host.append((now, what))
                start, now = np.maximum(now, gpu_free), now + about(_HOST_MS[what]) * host_slowness
                if gpu_ms:
                    length = about(gpu_ms) * gpu_slowness
                    gpu_free = np.maximum(start + length, now)
                    pitch = (gpu_free - start) / _KERNELS_A_PASS
                    for kernel in range(_KERNELS_A_PASS):
                        at = start + kernel * pitch
                        compute.append((at, at + 0.99 * length / _KERNELS_A_PASS))
            together = np.full(self.ranks, gpu_free.max() + _TRANSFER_MS * MS)
            collectives.append((gpu_free, together))
            host.append((now, "optimizer"))
            now = now + about(_HOST_MS["optimizer"]) * host_slowness
            host.append((now, "item"))
            done = np.maximum(together + about(_OPTIMIZER_MS), now)
            compute.append((together, done))
            host.append((done, "checkpoint"))
            step += 1
            now = done + 10 * delay("checkpoint") * (step % 10 == 0)
        return host, np.array(compute), np.array(collectives)


class _RankRecorder:
    def __init__(self, job, rank, file, frames, origin):
        self._job, self._rank, self._file, self._frames, self._origin = job, rank, file, frames, origin
        self._pid, self._device, self._end = job.pid_of(rank), job.gpu_of(rank), job.window_ns
        self._steps = job.steps_of(rank)
        self._random = np.random.default_rng([job.seed, rank])
        self._polls = np.arange(0, self._end + 1, _POLL_NS)
        self._reads = np.arange(0, self._end + 1, round(job.reading_seconds * 1e9))

    def record(self):
        job, pid = self._job, self._pid
        window = {"start_ns": self._origin, "end_ns": self._origin + self._end}
        identity = {
            "job": job.job,
            "launch": f"launch of {job.job}",
            "rank": self._rank,
            "world_size": job.ranks,
            "local_ranks": len(job.ranks_on(job.host_of(self._rank))),
        }
        processes = [Traced(pid, "python3", start_ticks=pid, **identity, **window)]
        processes += [
            Traced(worker, "pt_data_worker", start_ticks=worker, parent_pid=pid, **window)
            for worker in range(pid + 1, pid + 1 + job.workers)
        ]
        self._file.device(Device(self._device, job.uuid_of(self._rank), "NVIDIA H100 80GB HBM3"))
        for process in processes:
            self._file.process(process)
        self._main_process()
        for process in processes[1:]:
            self._worker(process.pid)
        self._rows(PLACEMENTS, pid, self._reads[:-1], self._reads[:-1], device=self._device, others=0)
        self._readings()
        if job.counters:
            self._counters()
        if job.kernels and job.fault not in HANGS:  # CUPTI gives a kernel only once it has ended
            self._kernels()
        return processes

    def _rows(self, kind, pid, start, end, names=(), /, **columns):
        columns = {"start_ns": start + self._origin, "end_ns": end + self._origin} | columns
        columns = {name: np.broadcast_to(each, len(start)).astype(np.int64) for name, each in columns.items()}
        if len(start):
            self._file.batch(RecordBatch(pid, kind.table, columns, names))

    def _thread(self, pid, number, name, doings):
        """Samples a thread, which does each of `doings` from its time on. Those that say None are unseen."""
        every = _STACK_NS if pid == self._pid else _WORKER_STACK_NS
        times = np.arange(self._random.integers(every), self._end, every)
        places = np.searchsorted([start for start, _ in doings], times, "right") - 1
        draws = self._random.random(len(times))
        frames = np.array(
            [
                self._frames.id_of(stacks.choose(what, draw)) if (what := doings[place][1]) else 0
                for place, draw in zip(places.tolist(), draws.tolist(), strict=True)
            ]
        )
        first = np.flatnonzero(np.diff(frames, prepend=-1))
        start, end, seen = times[first], np.append(times[first[1:]], self._end), frames[first] > 0
        columns = {"thread": pid * 100 + number, "name": 0, "frame": frames[first][seen]}
        self._rows(STACKS, pid, start[seen], end[seen], [name], **columns)

    def _cpu(self, pid, threads):
        """`threads` has each one's name, and the share of a core that it wants."""
        start, end = self._polls[:-1], self._polls[1:]
        starved = self._job.has("starved_cpu", self._rank)
        for number, (name, share) in enumerate(threads):
            wanted = share * _POLL_NS * self._random.uniform(0.95, 1, len(start))
            waiting = wanted * (0.8 if starved else 0.001)
            times = {"cpu_ns": wanted - waiting, "wait_ns": waiting, "io_ns": 0}
            self._rows(THREADS, pid, start, end, [name], thread=pid * 100 + number, name=0, **times)
        limits = {"cores": 1 if starved else 16, "host_cores": 128, "quota_millicores": 0, "throttled_ns": 0}
        if pid == self._pid:
            self._rows(CPU_LIMITS, pid, start, end, **limits)

    def _main_process(self):
        pid, host = self._pid, self._steps.host
        # A delay inside backward is on autograd's thread, while the main one waits for that.
        main = [(start, "backward" if what == "slow_backward" else what) for start, what in host]
        self._thread(pid, 0, "MainThread", main)
        if self._job.has("backward", self._rank):
            self._thread(pid, 1, "Dummy-1", [(at, what * (what == "slow_backward")) for at, what in host])
        for number in range(self._job.workers):
            self._thread(pid, 10 + number, "QueueFeederThread", [(0, "feeder")])
        # A thread that waits for the GPU spins.
        spinning = [("python3", 1.0)] * (not self._job.has("stuck", self._rank))
        launching = [("pt_autograd_0", 0.2)] * (self._job.fault not in HANGS)
        polling = ["cuda-EvtHandlr", *["pt_nccl_watchdg"] * 2, *["python3"] * 4]
        self._cpu(pid, [*spinning, *launching, *((name, 0.001) for name in polling)])

    def _worker(self, pid):
        hangs = self._job.fault in HANGS
        batches = [] if hangs else range(0, self._end, 400 * MS)
        work = [each for at in batches for each in ((at, "decode"), (at + 60 * MS, "worker"))]
        self._thread(pid, 0, "MainThread", work or [(0, "worker")])
        self._thread(pid, 1, "QueueFeederThread", [(0, "feeder")])
        self._cpu(pid, [] if hangs else [("pt_data_worker", share) for share in (0.15, 0.001, 0.001)])

    def _shares(self, edges):
        """Of each bin, the shares in which the GPU computed and in which it ran a collective."""
        for stretches in self._steps.compute, self._steps.collectives:
            after = np.cumsum(lengths := stretches[:, 1] - stretches[:, 0])
            totals = np.column_stack((after - lengths, after)).ravel()
            covered = np.interp(edges, stretches.ravel(), totals) if len(after) else np.zeros(len(edges))
            yield np.diff(covered) / np.diff(edges)

    def _counters(self):
        every = round(self._job.counter_seconds * 1e9)
        edges = np.arange(self._random.integers(every), self._end, every)
        compute, collective = self._shares(edges)
        work = compute * self._random.uniform(0.9, 1, len(compute))
        shares = {
            "engine_ppm": (compute + collective).clip(0, 1),
            "sm_ppm": 0.9 * work + 0.015 * collective,
            "tensor_ppm": 0.55 * work,
            "dram_read_ppm": 0.25 * work,
            "dram_write_ppm": 0.1 * work,
        }
        columns = {name: (share * MILLION).round() for name, share in shares.items()}
        for name in "pcie_read_bytes", "pcie_write_bytes":
            columns[name] = 512 * self._random.integers(30, 150, len(work))
        self._rows(COUNTERS, 0, edges[:-1], edges[1:], device=self._device, **columns)

    def _readings(self):
        job = self._job
        is_slow = job.has("slow_gpu", self._rank)
        clock = 1980e6 / (1 + is_slow * job.delay_seconds * 1000 / (_FORWARD_MS + _BACKWARD_MS))
        fixed = {f"clock_event_active.{name}": 0.0 for name in _CLOCK_EVENTS}
        for name, hertz in {"graphics": 1980e6, "sm": 1980e6, "memory": 2619e6, "video": 1545e6}.items():
            fixed |= {f"clock_hertz.{name}": hertz, f"clock_max_hertz.{name}": hertz}
        fixed |= {
            "clock_hertz.graphics": clock,
            "clock_hertz.sm": clock,
            "clock_event_active.software_thermal": float(is_slow),
            "temperature_celsius": 88.0 if is_slow else 55.0,
            "memory_total_bytes": 85_520_809_984.0,
            "memory_used_bytes": 14_041_284_608.0,
            "power_limit_watts": 700.0,
        }
        for time, compute, collective in zip(self._reads.tolist(), *self._shares(self._reads), strict=False):
            changing = {
                "utilization_ratio": round(compute + collective, 2),
                "memory_utilization_ratio": round(0.5 * compute, 2),
                "engine_active_ratio": compute + collective,
                "sm_active_ratio": 0.86 * compute + 0.015 * collective,
                "sm_occupancy_ratio": 0.5 * compute,
                "tensor_active_ratio": 0.52 * compute,
                "dram_active_ratio": 0.33 * compute,
                "power_watts": 125 + 500 * compute,
            }
            self._file.readings(self._origin + time, self._device, fixed | changing)

    def _kernels(self):
        pid, steps = self._pid, self._steps
        names = [f"sm90_xmma_gemm_bf16_layer{number}" for number in range(2 * _KERNELS_A_PASS)]
        names += ["multi_tensor_apply_kernel", ALL_REDUCE]
        doings = ["forward"] * _KERNELS_A_PASS + ["backward"] * _KERNELS_A_PASS + ["optimizer", "backward"]
        frames = np.array([self._frames.id_of(stacks.choose(what, 0)) for what in doings])
        start, end = np.concatenate((steps.compute, steps.collectives)).T
        name = np.append(np.arange(len(steps.compute)) % (len(names) - 1), [-1] * len(steps.collectives))
        whole = (start >= 0) & (end <= self._end)
        start, end, name = start[whole], end[whole], name[whole] % len(names)
        is_collective = name == len(names) - 1
        columns = dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1) | {
            "device": self._device,
            "stream": np.where(is_collective, 20, 7),
            "correlation": start.argsort().argsort() + 1,
            "name": name,
            "grid_x": np.where(is_collective, 2, 4096),
            "block_x": 256,
            "registers": 32,
            "shared_bytes": 0,
            "graph": 0,
            "frame": frames[name],
            "launch_ns": start + self._origin - 20_000,
        }
        self._rows(KERNELS, pid, start, end, names, **columns)
        times = np.array([start for start, _ in steps.host], np.int64)
        at = np.flatnonzero([what == "item" for _, what in steps.host])
        at = at[(times[at] >= 0) & (times[at + 1] <= self._end)]
        wait = {
            "kind": SYNC_KINDS.index("stream"),
            "frame": self._frames.id_of(stacks.choose("item", 0)),
        }
        self._rows(SYNCS, pid, times[at], times[at + 1], stream=7, correlation=0, **wait)
