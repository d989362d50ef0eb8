"""How `gpumon report` and its page scale: python benchmarks/report.py [--records N] [--api] [--no-page]

The peer is the plain way to get the same tables: SQL aggregates over the same file, with no breakdown
and no advice, steps or lines. The page needs playwright and a chromium on PATH.
"""

import argparse
import json
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from gpumon.traces import schema

EPOCH_NS = 1_790_000_000_000_000_000
STEP = 500  # launches
PAUSE_NS = 2_000_000  # before each step, the first too
LINES = 80
PEER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
for table, key in ("kernels", "name"), ("copies", "direction"), ("calls", "name"):
    totals = ", ".join(f"{function}(end_ns - start_ns)" for function in ("sum", "count", "avg", "min", "max"))
    database.execute(f"SELECT {key}, {totals} FROM {table} GROUP BY {key}").fetchall()
"""
# Zooms in and out again, a step a frame, and returns the time between frames.
ZOOM = """async () => {
  const plot = document.getElementById("plot"), box = plot.getBoundingClientRect(), frames = [];
  let last = await new Promise(requestAnimationFrame);
  for (let step = 0; step < 120; step++) {
    const wheel = { deltaY: step < 60 ? -60 : 60, clientX: box.x + box.width * 0.6, cancelable: true };
    plot.dispatchEvent(new WheelEvent("wheel", wheel));
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""


def write_trace(path: Path, count: int, *, api: bool) -> None:
    """That many launches of 300 kernels in 1,200 shapes, and of copies. With `api`, their calls too.

    No mark names its steps. Each launch of a step has its own stack, under a line of the user's.
    """
    # Each launch is shifted by a scattered amount, so that records are uneven and out of order.
    launches = f"""
        WITH RECURSIVE counter(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM counter LIMIT {count}),
        launch AS (SELECT i, i % {STEP} AS place, i * 48271 % 65537 * 75 % 65537 AS noise,
                   {EPOCH_NS} + i * 20000 + i / {STEP} * {PAUSE_NS} AS t FROM counter)"""
    work = "4242, t + 9000 + noise / 2, t + 11000 + noise / 2 + noise % 30000, 0, 7 + i % 4, i + 1"
    origin = f"{LINES} + 2 + place, t, 1"  # the frame, the time of the launch and the process
    recorded = f"kernels,copies,memsets,{'api' if api else 'sync'}"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {schema.FORMAT_VERSION};
            PRAGMA synchronous = OFF; {schema.SCHEMA};
            INSERT INTO trace (host, gpumon_version, recorded, start_ns)
                VALUES ('host', '0', '{recorded}', {EPOCH_NS - PAUSE_NS});
            INSERT INTO processes (id, pid, name) VALUES (1, 4242, 'train');
            INSERT INTO devices (id, model, compute_major, compute_minor, sm_count, warp_size,
                    max_threads_per_sm, max_blocks_per_sm, registers_per_sm, shared_bytes_per_sm,
                    reserved_shared_bytes_per_block)
                VALUES (0, 'H100', 9, 0, 132, 32, 2048, 32, 65536, 233472, 1024);
            INSERT INTO names VALUES (300, 'cudaLaunchKernel'), (301, 'cudaMemcpyAsync'),
                (302, 'cudaStreamSynchronize');
            {launches} INSERT INTO names SELECT i, 'void ops::kernel<float, ops::Op' || i || '>(float*)'
                FROM launch LIMIT 300;
            INSERT INTO frames VALUES (1, 0, '/job/train.py', 'main', 9, 0, NULL);
            {launches} INSERT INTO frames SELECT 2 + i, 1, '/job/model.py', 'forward', 10 + i, 0, NULL
                FROM launch LIMIT {LINES};
            {launches} INSERT INTO frames SELECT {LINES} + 2 + i, 2 + i % {LINES},
                '/venv/site-packages/torch/nn/functional.py', 'call', 1 + i, 0, NULL FROM launch LIMIT {STEP};
            {launches} INSERT INTO kernels SELECT {work}, place % 300, 16 << (i / {STEP} % 4 * 3), 1, 1,
                256, 1, 1, 32 + place % 3 * 48, 0, 0, {origin} FROM launch WHERE place % 23;
            {launches} INSERT INTO copies SELECT {work}, noise * 4, 1, 1 + i % 2, 3, 1, {origin}
                FROM launch WHERE place % 23 = 0;
            {launches} INSERT INTO calls SELECT 4242, t, t + 3000 + noise % 3000, 4242, i + 1,
                iif(place = {STEP} - 1, 302, 300 + (place % 23 = 0)), 1 FROM launch WHERE {int(api)};
        """)


def measure(*arguments: str | Path, output: Path = Path(os.devnull)) -> tuple[float, float, float]:
    """A Python command's wall seconds, CPU seconds and peak MiB."""
    started = time.perf_counter()
    with output.open("w") as file, subprocess.Popen([sys.executable, *arguments], stdout=file) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_page(trace: Path) -> None:
    from playwright.sync_api import sync_playwright

    path = trace.with_suffix(".html")
    wall, _, memory = measure("-m", "gpumon_cli", "report", trace, "--html", path)
    print(f"page: written in {wall:.1f} s and {memory:.0f} MiB; {path.stat().st_size / 2**20:.1f} MiB")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        opened = time.perf_counter() - started
        page.locator("#plot").scroll_into_view_if_needed()
        frames = page.evaluate(ZOOM)
    median, slow = statistics.median(frames), statistics.quantiles(frames, n=20)[-1]
    print(f"page: opens in {opened:.1f} s; a zoom frame takes {median:.0f} ms, 95% under {slow:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--records", type=int, default=1_000_000, help="the smaller trace; the other is ten times it"
    )
    parser.add_argument("--api", action="store_true", help="half of the records are API calls")
    parser.add_argument("--no-page", action="store_true")
    args = parser.parse_args()
    cpu_seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for records in (args.records, args.records * 10):
            path = Path(folder) / f"{records}.gpumon"
            answer = path.with_suffix(".json")
            launches = records // 2 if args.api else records
            write_trace(path, launches, api=args.api)
            wall, cpu, memory = measure("-m", "gpumon_cli", "report", path, "--json", output=answer)
            report = json.loads(answer.read_text())
            steps, lines = report["steps"] and report["steps"]["count"], len(report["lines"])
            if (steps, lines) != (launches // STEP, LINES):
                sys.exit(f"the report is wrong: it has {steps} steps and {lines} lines")
            peer = measure("-c", PEER, path)[1]
            print(
                f"{records:,} records in {steps:,} steps, from {lines} lines: "
                f"{wall:.1f} s and {memory:.0f} MiB; "
                f"{cpu:.1f} s of CPU, {cpu / peer:.1f} times the peer's"
            )
            cpu_seconds.append(cpu)
            if records == args.records and not args.no_page:
                measure_page(path)
    print(f"ten times the records take {cpu_seconds[1] / cpu_seconds[0]:.1f} times the CPU")


if __name__ == "__main__":
    main()
