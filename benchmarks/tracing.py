"""What tracing costs a target, beside bare CUPTI and torch.profiler. Needs a GPU, PyTorch and a C compiler.

    python -m benchmarks.tracing [--seconds 0.5] [--rounds 5] [JOB ...]
    python -m benchmarks.tracing --added [JOB ...]

Each figure is the job's speed as a share of its speed before, as a median over the rounds. With `--added`, it
is what `sync` and `launches` each cost beyond the kernels, in points: hundredths of the job's untraced speed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from itertools import cycle, permutations
from pathlib import Path
from statistics import mean, median, stdev

from gpumon.recording.targets.target import read_target
from gpumon.traces.sink import Sink
from tests.fakes.targets.build import ROOT, build_hook, fresh_agent
from tests.fakes.targets.fixtures import Program, Recorder

WORK = frozenset({"kernels", "copies", "memsets"})
LIMITS = {"sync": 3, "launches": 4}  # in points
ADDED_SECONDS = 45  # with the job's start, that is under a minute
ADDED_WINDOW_SECONDS = 0.25
BARE_CUPTI = """
#include <cupti.h>
#include <stdlib.h>
static CUpti_ActivityKind kinds[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET};
static void lend(uint8_t **into, size_t *size, size_t *most) { *into = malloc(*size = 1 << 20), *most = 0; }
static void discard(CUcontext c, uint32_t s, uint8_t *buffer, size_t size, size_t used) { free(buffer); }
int start(void) {
    int error = cuptiActivityRegisterCallbacks(lend, discard);
    for (int i = 0; i < 3; i++) error |= cuptiActivityEnable(kinds[i]);
    return error;
}
int stop(void) {
    for (int i = 0; i < 3; i++) cuptiActivityDisable(kinds[i]);
    return cuptiActivityFlushAll(1) | cuptiFinalize();
}
"""


def build_bare(folder: Path, cupti: str) -> Path:
    library = folder / "bare.so"
    command = [
        "cc",
        "-shared",
        "-fPIC",
        *build_hook()["include_flags"](),
        "-xc",
        "-",
        "-xnone",
        cupti,
        "-o",
        library,
    ]
    subprocess.run(command, input=BARE_CUPTI.encode(), check=True)
    return library


def measure(job: Program, folder: Path, seconds: float, rounds: int) -> dict[str, float]:
    recorder, bare = Recorder(folder), build_bare(folder, read_target(job.pid).library("libcupti"))
    speeds = defaultdict(list)

    def note(case: str, times: int = 1) -> None:
        speeds[case] += [job.do(f"speed {seconds}")["steps_per_second"] for _ in range(times)]

    job.do("speed 4")  # a job gains speed for its first seconds
    note("before", rounds)
    for _ in range(rounds):
        recorder.start(job, kinds=WORK)
        note("gpumon, with the same kinds as bare CUPTI")
        recorder.finish()
        recorder.start(job)
        note("gpumon")
        traced = recorder.finish()
        assert traced.finalized and not traced.dropped, traced
        note("after gpumon")
        job.do(f"call {bare} start")
        note("bare CUPTI")
        job.do(f"call {bare} stop")
    recorder.record(job, finalize="never")
    note("after gpumon, not finalized", rounds)
    job.do("profile")
    note("torch.profiler", 2)
    job.do("unprofile")
    note("after torch.profiler", 2)
    return {
        case: median(values) / median(speeds["before"]) for case, values in speeds.items() if case != "before"
    }


def measure_added(job: Program, folder: Path) -> dict[str, list[float]]:
    """Each word's cost in each round. A round has one window of each kind, in an order that changes."""
    recorder, costs = Recorder(folder), defaultdict(list)
    cases = {"work": WORK} | {word: WORK | {word} for word in LIMITS}

    def speed(kinds: frozenset[str]) -> float:
        recorder.start(job, kinds=kinds, sink=Sink())
        job.do("speed 0.4")  # the agent's memory is touched for the first time
        steps_per_second: float = job.do(f"speed {ADDED_WINDOW_SECONDS}")["steps_per_second"]
        traced = recorder.finish()
        assert traced.records and traced.finalized and not (traced.dropped or traced.note), traced
        return steps_per_second

    untraced = job.do("speed 3", "speed 1")["steps_per_second"]  # a job gains speed for its first seconds
    deadline, orders = time.monotonic() + ADDED_SECONDS, cycle(permutations(cases))
    while time.monotonic() < deadline or len(costs["sync"]) < 2:
        speeds = {case: speed(cases[case]) for case in next(orders)}
        for word in LIMITS:
            costs[word].append(100 * (speeds["work"] - speeds[word]) / untraced)
    return costs


def added_text(costs: dict[str, list[float]]) -> str:
    return "; ".join(
        f"{word} {mean(points):.1f} points (standard error {stdev(points) / len(points) ** 0.5:.1f}, "
        f"{len(points)} rounds, limit {LIMITS[word]})"
        for word, points in costs.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*")
    parser.add_argument("--added", action="store_true")
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    fresh_agent()
    for name in args.jobs or (["tiny"] if args.added else ["training", "tiny", "graph"]):
        command = [sys.executable, ROOT / "tests/gpu/trace/workloads/jobs.py", name]
        with closing(Program(command)) as job, tempfile.TemporaryDirectory() as folder:
            job.answer()
            if args.added:
                text = added_text(measure_added(job, Path(folder)))
            else:
                shares = measure(job, Path(folder), args.seconds, args.rounds)
                text = "; ".join(f"{case} {share:.3f}" for case, share in shares.items())
        print(f"{name}: {text}", flush=True)


if __name__ == "__main__":
    main()
