"""What a finished trace leaves of a job's speed. Needs a GPU, PyTorch and nvcc.

    python -m benchmarks.tracing_afterwards [--error 0.007] [--pairs 1] [--finalize never] [JOB ...]

A job's own speed drifts by more than the effect, so it takes short turns with a twin that is never traced,
before the trace and after it. The turns go on until the standard error is small enough.

Threads that contend for the driver's lock also shift to another speed now and then, and keep it, which the
turns of one pair can't average out. With --pairs, that many fresh pairs take a few turns each, and the error
is that between the pairs.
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
TURNS_OF_ONE_PAIR, TURNS_OF_EACH_PAIR = range(40, 400), range(6, 6)
JOBS = ["training", "tiny-nccl", "native replay-tiny 2"]


def speed(job: Program) -> float:
    job.process.send_signal(signal.SIGCONT)
    state = job.do(f"speed {TURN_SECONDS / 4}", f"speed {TURN_SECONDS}")  # the first warms the caches
    job.process.send_signal(signal.SIGSTOP)
    return state["steps_per_second"]


def error(values: list[float]) -> float:
    return stdev(values) / len(values) ** 0.5


def logs_of_share(job: Program, twin: Program, turns: range, wanted_error: float) -> list[float]:
    speed(job), speed(twin)
    logs: list[float] = []
    while len(logs) < turns.start or (error(logs) > wanted_error and len(logs) < turns.stop):
        logs.append(log(speed(job) / speed(twin)))
    return logs


def measure(command: list[str], recorder: Recorder, args: argparse.Namespace) -> tuple[float, float]:
    """The logarithm of the speed after over the speed before, and its standard error."""
    turns = TURNS_OF_ONE_PAIR if args.pairs == 1 else TURNS_OF_EACH_PAIR
    with closing(Program(command)) as job, closing(Program(command)) as twin:
        for each in (job, twin):
            each.answer()
            each.send(f"speed {turns.start / 20}")  # a job gains speed at first
        for each in (job, twin):
            each.answer()
        before = logs_of_share(job, twin, turns, args.error / 2**0.5)
        job.process.send_signal(signal.SIGCONT)
        assert recorder.record(job, finalize=args.finalize).finalized == (args.finalize != "never")
        until(lambda: not job.has_agent_thread())
        after = logs_of_share(job, twin, turns, args.error / 2**0.5)
    return mean(after) - mean(before), hypot(error(before), error(after))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--error", type=float, default=0.007, help="the standard error for one pair to reach")
    parser.add_argument("--pairs", type=int, default=1)
    parser.add_argument("--finalize", choices=["auto", "never"], default="auto")
    args = parser.parse_args()
    fresh_agent()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])  # the twins get the same cores
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            command = command_for(name, name.startswith("native") and build_native(Path(folder, "native")))
            recorder = Recorder(Path(folder))
            logs, errors = zip(*(measure(command, recorder, args) for _ in range(args.pairs)), strict=True)
        spread = error(list(logs)) if args.pairs > 1 else errors[0]
        each = " ".join(f"{exp(value):.3f}" for value in logs)
        print(
            f"{name}: {exp(mean(logs)):.3f} of its speed before, standard error {spread:.3f} (pairs: {each})"
        )


if __name__ == "__main__":
    main()
