"""How soon a large job's slow or stuck rank is named: python -m benchmarks.ranks [--ranks 128 1024]

This process replays a daemon for every 8 ranks, and the real `gpumon why --job --hosts` asks them. Its time
runs from the first request to stop recording until the command has ended. `gpumon report` reads the same
files from a folder. The peer fetches them too, where gpumon does, and only reads their rows with sqlite3.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.replayed_nodes import replayed
from benchmarks.rig import with_byte_code
from gpumon.recording.sources.counters.averaging import LONG_SAMPLE_NS, MOST_GPUS_IN_FULL
from tests.fakes.ranks import SyntheticJob

RANKS_A_NODE, WORKERS_A_RANK = 8, 4
LIMIT_SECONDS, LIMIT_MEBIBYTES = 5, 1024
RULES = {"loader": "straggler", "stuck": "hung"}  # by the fault
PEER = """
import shutil, sqlite3, sys, tempfile, urllib.request
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
for place in sys.argv[1:]:
    with tempfile.NamedTemporaryFile() as copy:
        if place.startswith("http:"):
            shutil.copyfileobj(fetch(place), copy)
            copy.flush()
            place = copy.name
        database = sqlite3.connect(place)
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'packed'")
        for (table,) in tables.fetchall():
            database.execute(f"SELECT * FROM {table}").fetchall()
        database.close()
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float


def measure(*arguments, since=None):
    """A Python command's cost and output. `since` gives the time from which its wait counts."""
    started = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=with_byte_code(None)) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command[1:4]}")
    seconds = time.monotonic() - (since() if since else started)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024), output


def make_job(ranks, fault, args):
    draw, hosts = random.Random(f"{ranks} {fault}"), ranks // RANKS_A_NODE
    is_averaged = ranks > MOST_GPUS_IN_FULL and not (args.kernels or args.full_counters)
    return SyntheticJob(
        ranks=ranks,
        hosts=hosts,
        fault=fault,
        culprit=draw.randrange(ranks),
        workers=WORKERS_A_RANK,
        kernels=args.kernels,
        counter_seconds=LONG_SAMPLE_NS / 1e9 if is_averaged else 0.001,
        reading_seconds=1.0,
        clock_offsets_ns=tuple(draw.randrange(-(10**7), 10**7) for _ in range(hosts)),
    )


def check(job, output):
    answer = json.loads(output)
    first = answer["findings"][0] if answer["findings"] else {}
    named = [first.get(field) for field in ("rule", "ranks", "hosts")]
    planted = [RULES[job.fault], [job.culprit], [job.host_name(job.host_of(job.culprit))]]
    if named != planted or (first["location"] or {}).get("line") != job.planted.line:
        sys.exit(f"the answer is wrong: {named} at {first.get('location')}, for {planted}")
    if len(answer["ranks"]) != job.ranks:
        sys.exit(f"the answer has {len(answer['ranks'])} ranks of {job.ranks}")


def ask_nodes(job, nodes, token):
    addresses, now = [f"127.0.0.1:{node.server_port}" for node in nodes], time.time()
    for node in nodes:
        node.set_clock(now)
    flags = ["--job", job.job, "--hosts", ",".join(addresses), "--token-file", token, "--json"]
    cost, output = measure(
        *("-m", "gpumon_cli", "why", *flags, *["--kernels"] * job.kernels),
        since=lambda: min(node.stopped for node in nodes),
    )
    check(job, output)
    return cost, measure("-c", PEER, *(f"http://{each}/api/v1/traces/1/file" for each in addresses))[0]


def read_folder(job, paths):
    cost, output = measure("-m", "gpumon_cli", "report", paths[0].parent, "--json")
    check(job, output)
    return cost, measure("-c", PEER, *paths)[0]


def show(label, rounds):
    """Prints the medians, with the ranges of the times and of the ratios, and returns the medians."""
    ours = [cost for cost, _ in rounds]
    median = Cost(*map(statistics.median, zip(*ours, strict=True)))
    ratios = [cost.cpu_seconds / peer.cpu_seconds for cost, peer in rounds]
    print(
        f"{label:<42} {median.seconds:5.2f} s ({min(ours).seconds:.2f} to {max(ours).seconds:.2f}), "
        f"{median.mebibytes:4.0f} MiB, {median.cpu_seconds:5.2f} s of CPU, "
        f"{statistics.median(ratios):.2f} times the peer's ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )
    return median


def run(job, rounds):
    with tempfile.TemporaryDirectory() as name:
        folder, token = Path(name, "traces"), Path(name, "token")
        folder.mkdir()
        token.write_text(os.urandom(16).hex())
        paths = job.write(folder)
        os.sync()  # or the files would go to the disk during the first round
        size = sum(path.stat().st_size for path in paths) / 2**20
        label = f"{job.ranks:>5,} ranks, {RULES[job.fault]}, {size:.0f} MiB:"
        with replayed(job, paths) as nodes:
            asked = show(f"{label} why", [ask_nodes(job, nodes, token) for _ in range(rounds)])
        return {
            "why": asked,
            "report": show(f"{label} report", [read_folder(job, paths) for _ in range(rounds)]),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024], help="multiples of 8")
    parser.add_argument("--faults", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--full-counters", action="store_true", help="as from ranks with no world size")
    parser.add_argument("--kernels", action="store_true", help="about 26 kernels a step, too")
    args = parser.parse_args()
    fewest, most, is_within = min(args.ranks), max(args.ranks), True
    for fault in args.faults:
        costs = {ranks: run(make_job(ranks, fault, args), args.rounds) for ranks in args.ranks}
        for command, largest in costs[most].items():
            is_within &= largest.seconds <= LIMIT_SECONDS and largest.mebibytes <= LIMIT_MEBIBYTES
            growth = largest.cpu_seconds / costs[fewest][command].cpu_seconds
            print(f"{command}: {most / fewest:g} times the ranks take {growth:.1f} times the CPU")
    if not is_within:
        sys.exit(f"over the limit of {LIMIT_SECONDS} s and {LIMIT_MEBIBYTES:,} MiB")


if __name__ == "__main__":
    main()
