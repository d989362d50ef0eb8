"""What a finished trace leaves of a job's speed. Needs a GPU, PyTorch and nvcc.

    python -m benchmarks.tracing_afterwards [--error 0.007] [--finalize never] [JOB ...]

A job's own speed drifts by more than the effect, so it takes short turns with a twin that is never traced,
before the trace and after it. The turns go on until the standard error is small enough.
"""

import argparse
import os
import signal
import tempfile
from contextlib import closing
from math import exp, hypot, log
from pathlib import Path
from statistics import mean, stdev

from tests.fakes.targets.build import fresh_agent
from tests.fakes.targets.fixtures import Program, Recorder, until
from tests.gpu.trace.workloads import build_native, command_for

TURN_SECONDS = 0.08
FEWEST_TURNS, MOST_TURNS = 40, 400
JOBS = ["training", "tiny-nccl", "native replay-tiny 2"]


def speed(job: Program) -> float:
    job.process.send_signal(signal.SIGCONT)
    state = job.do(f"speed {TURN_SECONDS / 4}", f"speed {TURN_SECONDS}")  # the first warms the caches
    job.process.send_signal(signal.SIGSTOP)
    return state["steps_per_second"]


def error(values: list[float]) -> float:
    return stdev(values) / len(values) ** 0.5


def logs_of_share(job: Program, twin: Program, wanted_error: float) -> list[float]:
    speed(job), speed(twin)
    logs: list[float] = []
    while len(logs) < FEWEST_TURNS or (error(logs) > wanted_error and len(logs) < MOST_TURNS):
        logs.append(log(speed(job) / speed(twin)))
    return logs


def measure(job: Program, twin: Program, recorder: Recorder, wanted_error: float, finalize: str) -> str:
    for each in (job, twin):
        each.answer()
        each.send("speed 2")  # a job gains speed for its first seconds
    for each in (job, twin):
        each.answer()
    before = logs_of_share(job, twin, wanted_error / 2**0.5)
    job.process.send_signal(signal.SIGCONT)
    assert recorder.record(job, finalize=finalize).finalized == (finalize != "never")
    until(lambda: not job.has_agent_thread())
    after = logs_of_share(job, twin, wanted_error / 2**0.5)
    return (
        f"{exp(mean(after) - mean(before)):.3f} of its speed before, with a standard error of "
        f"{hypot(error(before), error(after)):.3f} ({len(before)} and {len(after)} turns)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--error", type=float, default=0.007, help="the standard error to reach")
    parser.add_argument("--finalize", choices=["auto", "never"], default="auto")
    args = parser.parse_args()
    fresh_agent()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])  # the twins get the same cores
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            command = command_for(name, name.startswith("native") and build_native(Path(folder, "native")))
            with closing(Program(command)) as job, closing(Program(command)) as twin:
                result = measure(job, twin, Recorder(Path(folder)), args.error, args.finalize)
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
