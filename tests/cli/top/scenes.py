"""Snapshots that never change."""

import psutil

from gpumon.model import Allocation, Driver, Gpu, Health, MigInstance, Process, Snapshot
from gpumon.model.health import SLOWER, STALLED, Event, Problem, Symptom

GIB = 2**30
NOW = 1_800_000_000
HOST = {"cpu_ratio": 0.25, "load": 3.5, "memory_used_bytes": 96 * GIB, "memory_total_bytes": 512 * GIB}


def process(pid, gpu=0, **facts):
    usual = {
        "name": "python",
        "user": "research",
        "memory_used_bytes": 4 * GIB,
        "utilization_ratio": 0.4,
        "cpu_cores": 1.0,
        "resident_memory_bytes": 2 * GIB,
        "start_timestamp_seconds": NOW - 7200 + pid,
    }
    return Process(pid, gpu, **usual | facts)


def listed_child(child, **facts):
    """A real process, as the driver would list it."""
    started = round(psutil.Process(child.pid).create_time(), 2)
    return process(child.pid, **{"start_timestamp_seconds": started} | facts)


def gpu(index, *processes, busy=0.8, **facts):
    readings = {
        "model": "NVIDIA H100 80GB HBM3",
        "pci_bus_id": f"00000000:{index:02X}:06.0",
        "utilization_ratio": busy,
        "sm_active_ratio": busy * 0.75,
        "tensor_active_ratio": busy / 2,
        "memory_used_bytes": sum(each.memory_used_bytes or 0 for each in processes),
        "memory_total_bytes": 80 * GIB,
        "power_watts": 100 + 600 * busy,
        "power_limit_watts": 700,
        "temperature_celsius": 35 + 40 * busy,
        "clock_event_active": {"power_cap": busy == 1},
    }
    return Gpu(index, f"GPU-{index}", readings, processes=processes, **facts)


def node(*gpus):
    return Snapshot(NOW, "node1", Driver("up", version="580.178.04", cuda_version="13.0"), gpus)


def split(index, count=3):
    readings = {
        "engine_active_ratio": 0.9,
        "sm_active_ratio": 0.7,
        "memory_used_bytes": 4 * GIB,
        "memory_total_bytes": 10 * GIB,
    }
    instances = tuple(MigInstance(number, 0, None, "1g.10gb", readings) for number in range(1, count + 1))
    whole = gpu(index, process(100 + index, index, gpu_instance=2, utilization_ratio=None), mig=instances)
    return whole._replace(readings=whole.readings | {"utilization_ratio": None})


def many(count):
    return node(*(gpu(index, process(100 + index, index), busy=index % 6 / 5) for index in range(count)))


SHARED = node(
    gpu(
        0,
        process(11, slurm_job="77", memory_used_bytes=30 * GIB, utilization_ratio=0.1),
        process(
            12, user="serving", name="tritonserver", pod="web-0", namespace="prod", utilization_ratio=0.7
        ),
        allocations=(Allocation(user="research", slurm_job="77"),),
    ),
    gpu(
        1,
        process(11, 1, slurm_job="77", memory_used_bytes=20 * GIB, utilization_ratio=0.2),
        process(
            13, 1, user="ci", name="pytest", memory_used_bytes=GIB, utilization_ratio=None, cpu_cores=3.0
        ),
        busy=1,
    ),
)
_FALLEN = Problem("gpu-lost", "failed", "It has fallen off the bus.", "Drain the node and reboot it.")
FAILED = node(
    gpu(0, process(11)),
    Gpu(
        1,
        "GPU-1",
        {"model": "NVIDIA H100 80GB HBM3"},
        "lost",
        "it is lost",
        health=Health("failed", (_FALLEN,)),
    ),
    gpu(2, process(12, 2, utilization_ratio=0), busy=0, flags=("holds_memory_but_idle",)),
)
_WHY = "gpumon why --job 77"
_HOT = "It is slower than its peers: SM clock 1200 MHz against 1980 MHz, at 88 C against 55 C."
_WAITS = Symptom(STALLED, "It is busy but stalled, for 5m (100% utilized, SM 1%, 125 W).", _WHY)
WAITING = node(
    gpu(0, process(11), busy=1, flags=(SLOWER,), symptoms=(Symptom(SLOWER, _HOT, _WHY),)),
    *(
        gpu(it, process(11 + it, it), busy=1, flags=(STALLED,), symptoms=(_WAITS,), stalled_seconds=300)
        for it in (1, 2)
    ),
)
EVENTS = [Event(NOW - 60, "gpu-lost", "error", _FALLEN.reason, _FALLEN.action, 1, "GPU-1")]
