"""What `gpumon why` costs a job on a real GPU, and how soon it answers: `python -m benchmarks.why`.

Each run of the whole command is set against the two stretches around it, so that a drift cancels.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time

from tests.gpu.job import Job
from tests.harness import GPUMON

LEAST_RUNS = 8


def speed(job, meanwhile):
    steps, start = job.progress()
    result = meanwhile()
    later, end = job.progress()
    return (later - steps) / (end - start), result


def ask(job, seconds, flags):
    """The seconds from the window's end to the answer."""
    command = [*GPUMON, "why", "-p", str(job.pid), "-d", str(seconds), "--json", *flags]
    output = subprocess.check_output(command)
    answered, report = time.time(), json.loads(output)
    assert report["lines"] and all("power cap" in each for each in report["warnings"]), report["warnings"]
    return answered - report["start_timestamp_seconds"] - report["window_seconds"]


def record(job, seconds, words):
    """One source alone, to see which of them costs the job most."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-p", str(job.pid), "-d", str(seconds), "--record", words, "-o", f"{folder}/t.gpumon"]
        subprocess.run([*GPUMON, "trace", *flags], check=True, capture_output=True)


def measure(kind, args, flags):
    with Job(kind) as job:
        # Cores differ in speed, so a thread that moves between them adds noise.
        os.sched_setaffinity(job.pid, {max(os.sched_getaffinity(0))})

        def alone():
            return speed(job, lambda: time.sleep(args.seconds / 2))[0]

        def watch():
            return record(job, args.seconds, args.record) if args.record else ask(job, args.seconds, flags)

        alone()  # until the GPU is warm
        before, ratios, delays, error = alone(), [], [], 1.0
        while len(ratios) < LEAST_RUNS or (error >= 0.005 and len(ratios) < args.most_runs):
            watched, delay = speed(job, watch)
            after = alone()
            ratios.append(watched / statistics.mean((before, after)))
            delays.append(delay)
            before, error = after, statistics.stdev(ratios) / len(ratios) ** 0.5 if ratios[1:] else 1.0
    print(
        f"{kind} {args.record or ' '.join(flags)}: speed {statistics.mean(ratios):.4f}, "
        f"standard error {error:.4f}, {len(ratios)} runs",
        flush=True,
    )
    if not args.record:
        median, worst = statistics.median(delays), max(delays)
        print(f"The answer came {median:.2f} s after the window, and {worst:.2f} s at worst.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", default=["train", "launches", "products"], help="of tests/gpu/jobs/training.py"
    )
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--most-runs", type=int, default=60)
    parser.add_argument("--no-counters", action="store_true")
    parser.add_argument("--record", help="run `gpumon trace` with these words instead, such as stacks")
    args = parser.parse_args()
    for kind in args.jobs:
        measure(kind, args, ["--no-counters"] * args.no_counters)


if __name__ == "__main__":
    main()
