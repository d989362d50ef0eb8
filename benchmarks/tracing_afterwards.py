"""What a finished trace leaves of a job's speed. Needs a GPU and PyTorch.

    python -m benchmarks.tracing_afterwards [--turns 40] [JOB ...]

A job's own speed drifts by more than the effect, so it takes short turns with a twin that is never traced.
"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import mean, stdev

from tests.fakes.targets.build import ROOT, fresh_agent
from tests.fakes.targets.fixtures import Program, Recorder, until

TURN_SECONDS = 0.2


def speed(job: Program) -> float:
    job.process.send_signal(signal.SIGCONT)
    state = job.do(f"speed {TURN_SECONDS / 4}", f"speed {TURN_SECONDS}")  # the first warms the caches
    job.process.send_signal(signal.SIGSTOP)
    return state["steps_per_second"]


def share_of_twin(job: Program, twin: Program, turns: int) -> tuple[float, float]:
    """The mean and its standard error."""
    shares = [speed(job) / speed(twin) for _ in range(turns + 1)][1:]
    return mean(shares), stdev(shares) / turns**0.5


def measure(job: Program, twin: Program, recorder: Recorder, turns: int) -> str:
    for each in (job, twin):
        each.answer()
        each.send("speed 4")  # a job gains speed for its first seconds
    for each in (job, twin):
        each.answer()
    before, before_error = share_of_twin(job, twin, turns)
    job.process.send_signal(signal.SIGCONT)
    assert recorder.record(job).finalized
    until(lambda: not job.has_agent_thread())
    after, after_error = share_of_twin(job, twin, turns)
    error = ((before_error / before) ** 2 + (after_error / after) ** 2) ** 0.5
    return f"{after / before:.3f} of its speed before, with a standard error of {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["training", "tiny"])
    parser.add_argument("--turns", type=int, default=40, help="before the trace, and again after it")
    args = parser.parse_args()
    fresh_agent()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])  # the twins get the same cores
    for name in args.jobs:
        command = [sys.executable, ROOT / "tests/gpu/trace/workloads/jobs.py", name]
        with (
            closing(Program(command)) as job,
            closing(Program(command)) as twin,
            tempfile.TemporaryDirectory() as folder,
        ):
            print(f"{name}: {measure(job, twin, Recorder(Path(folder)), args.turns)}", flush=True)


if __name__ == "__main__":
    main()
