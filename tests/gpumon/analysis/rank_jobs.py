"""Writes a job whose every rank is spelled out. Times are milliseconds from the window's start."""

from dataclasses import dataclass, field
from itertools import cycle

from gpumon.traces.loading import load, select
from gpumon.traces.sampled import PLACEMENTS, PROCESS_STATES, STATES, THREADS, Frame
from gpumon.traces.schema import Device
from gpumon.traces.sink import RecordBatch, Traced
from tests.exporters.report.sampled import PYTHON, TORCH, SampledWriter
from tests.gpumon.analysis.traces import nanoseconds

WINDOW = 3000
# NVML's readings of a GPU in each state.
SPINNING = {"utilization_ratio": 1, "memory_utilization_ratio": 0}
WORKING = {"utilization_ratio": 1, "memory_utilization_ratio": 0.5}
IDLE = {"utilization_ratio": 0, "memory_utilization_ratio": 0}


def at(line, *under):
    """A stack whose line of the training loop is that one."""
    return [("/job/train.py", "<module>", 90), ("/job/train.py", "train", line), *under]


def collective(line, name):
    return at(line, (f"{TORCH}/distributed/distributed_c10d.py", name, 100))


LAUNCH = at(
    20, (f"{TORCH}/nn/parallel/distributed.py", "forward", 1), (f"{TORCH}/nn/functional.py", "relu", 1)
)
ITEM = at(30, (f"{TORCH}/cuda/__init__.py", "synchronize", 1))
PLAIN = at(10)
SAVE = at(40, (f"{TORCH}/serialization.py", "save", 1))
PARKED = (f"{PYTHON}/threading.py", "wait", 359)
NEXT_BATCH = at(5, (f"{TORCH}/utils/data/dataloader.py", "__next__", 1), PARKED)
WORKER = [
    (f"{PYTHON}/multiprocessing/process.py", "_bootstrap", 314),
    (f"{TORCH}/utils/data/_utils/worker.py", "_worker_loop", 358),
]


@dataclass
class Rank:
    """`steps`, `worker` and each of `threads` is a stack, or a list of lengths and stacks that repeats."""

    steps: list | None
    gpu: dict | None = None
    cpu: float = 1.0
    ended: int | None = None
    is_stopped: bool = False
    worker: list | None = None
    threads: dict = field(default_factory=dict)  # by name
    identity: dict = field(default_factory=dict)  # fields of its process


def record(folder, *ranks, shared=False, texts=None, window=WINDOW):
    """The ranks' PIDs are 100, 110 and so on. Unless they share one, each has the device of its number."""
    path = folder / f"job-{len(list(folder.iterdir()))}.gpumon"
    writer, processes = SampledWriter(path, "stacks,host", devices=0), []
    writer.file.declare(STATES)
    for number, rank in enumerate(ranks):
        pid, device, end = 100 + 10 * number, 0 if shared else number, rank.ended or window
        times = {"start_ns": nanoseconds(0), "end_ns": nanoseconds(end * 1000)}
        identity = {"rank": number, "world_size": len(ranks), "launch": "run"} | rank.identity
        ended = rank.ended and times["end_ns"]
        processes.append(Traced(pid, "python", ended_ns=ended, **identity, **times))
        for thread, (name, steps) in enumerate({"MainThread": rank.steps, **rank.threads}.items(), 1):
            _walk(writer, steps, end, pid=pid, thread=thread, name=name)
        if rank.worker:
            processes.append(Traced(pid + 1, "pt_data_worker", parent_pid=pid, **times))
            _walk(writer, rank.worker, end, pid=pid + 1)
        if rank.cpu:
            writer.add(pid, THREADS, 0, end, thread=1, name="python", cpu_ns=round(rank.cpu * end * 1e6))
        if rank.is_stopped:
            writer.add(pid, STATES, 0, end, state=PROCESS_STATES.index("stopped"))
        writer.file.device(Device(device, f"GPU-{device}", "H100"))
        writer.add(pid, PLACEMENTS, 0, end, device=device)
        for time in range(0, window, 500) if rank.gpu and device == number else ():
            writer.file.readings(nanoseconds(time * 1000), device, rank.gpu)
    texts = texts or {}
    frames = writer.frames.items()
    writer.file.frames([Frame(id, parent, *line, text=texts.get(line[2])) for (parent, line), id in frames])
    for (pid, kind), rows in writer.rows.items():
        writer.file.batch(RecordBatch.of(pid, kind, rows))
    writer.file.close(processes)
    return select(load(path))


def _walk(writer, steps, end, **where):
    time = 0
    for length, stack in cycle(steps if isinstance(steps[0][0], int) else [(end, steps)]) if steps else ():
        if stack:
            writer.stack(time, min(time + length, end), stack, **where)
        if (time := time + length) >= end:
            break
