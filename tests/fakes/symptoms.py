"""Snapshots of GPUs that stall, work or lag."""

from gpumon.model import Driver, Gpu, Process, Snapshot

GPM = tuple(f"{it}_active_ratio" for it in ("engine", "sm", "tensor", "fp16", "fp32", "fp64", "dram"))
NO_GPM = dict.fromkeys(GPM)
HUNG = dict.fromkeys(GPM, 0.0) | {
    "model": "NVIDIA H100 80GB HBM3",
    "compute_capability": "9.0",
    "utilization_ratio": 1.0,
    "memory_utilization_ratio": 0.0,
    "engine_active_ratio": 1.0,
    "sm_active_ratio": 0.016,
    "power_watts": 125.0,
    "power_limit_watts": 700.0,
    "power_default_limit_watts": 700.0,
    "clock_hertz": {"sm": 1980e6, "memory": 2619e6},
    "clock_max_hertz": {"sm": 1980e6, "memory": 2619e6},
    "temperature_celsius": 55,
}
WORKING = HUNG | {
    "memory_utilization_ratio": 0.5,
    "sm_active_ratio": 0.8,
    "tensor_active_ratio": 0.3,
    "dram_active_ratio": 0.4,
    "power_watts": 560.0,
}
RANK = Process(7, 0, name="python", user="ada", slurm_job="7", utilization_ratio=1.0, start_uptime_seconds=0)


def card(index=0, process=RANK, **readings):
    """A hung one, unless the readings say otherwise."""
    processes = (process._replace(pid=process.pid + index, gpu=index),)
    return Gpu(index, f"GPU-{index}", HUNG | readings, processes=processes)


def node(*gpus, at):
    return Snapshot(1_800_000_000 + at, "node", Driver("up"), gpus, uptime_seconds=at)


def without_gpm(snapshot):
    """As a GPU before Hopper would give it."""
    hidden = NO_GPM | {"sm_occupancy_ratio": None}
    return snapshot._replace(
        gpus=tuple(gpu._replace(readings=gpu.readings | hidden) for gpu in snapshot.gpus)
    )
