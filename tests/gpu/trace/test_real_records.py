import subprocess
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

import pytest

from tests.fakes.targets.build import fresh_agent
from tests.fakes.targets.fixtures import Program, query, until
from tests.gpu.trace.workloads import command_for

pytestmark = pytest.mark.gpu

JOBS = Path(__file__).with_name("workloads") / "jobs.py"
KERNELS = "SELECT text, count(*) FROM kernels JOIN names ON name = names.id GROUP BY text"


def test_counts_and_bytes_are_exact(workload, recorder):
    target = workload("native")
    recorder.start(target)
    target.do("launch 12345", "copy 1000", "copy 234567", "sync")
    recorder.finish()
    assert recorder.rows(KERNELS) == [("increment(int*)", 12345)]
    assert recorder.rows("SELECT direction, sum(bytes) FROM copies GROUP BY 1") == [(1, 235567), (2, 4)]
    assert recorder.rows("SELECT bytes FROM memsets") == [(4,)]
    assert recorder.rows("SELECT DISTINCT warp_size FROM devices JOIN kernels ON id = device") == [(32,)]


def test_durations_agree_with_torch_profiler_alone(workload, recorder):
    """Another process's time slices stretch some launches, and so does a clock that has yet to rise."""
    target = workload("matmul")
    target.do("speed 0.5")
    recorder.start(target)
    target.do("speed 0.5")
    assert recorder.finish().finalized
    times = recorder.rows("SELECT text, end_ns - start_ns FROM kernels JOIN names ON name = names.id")
    [(name, launches)] = recorder.rows(f"{KERNELS} ORDER BY sum(end_ns - start_ns) DESC LIMIT 1")
    ours = median(ns for text, ns in times if text == name)
    assert launches > 100
    assert ours > 20_000  # long enough for the timer's steps not to count
    theirs = target.do("profile", "speed 0.5", "unprofile", "profiled")["median_ns"][name]
    print(f"{name}: median {ours:.0f} ns over {launches} launches, and {theirs:.0f} ns by torch.profiler")
    assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("flags", [[], ["--delay", "3", "-d", "600"]])
def test_a_launched_program_is_recorded_with_ranges_calls_and_readings(tmp_path, flags):
    fresh_agent()
    path = tmp_path / "run.gpumon"
    trace = [sys.executable, "-m", "gpumon_cli", "trace", "-o", path, "--record", "all", *flags, "--"]
    subprocess.run([*trace, sys.executable, JOBS, "training", "speed 4"], input=b"", check=True)
    assert query(path, "SELECT dropped, cut_short FROM processes") == [(0, None)]
    assert ("backward",) in query(path, "SELECT text FROM ranges JOIN names ON name = names.id")
    assert query(path, "SELECT count(*) > 0 FROM kernels JOIN calls USING (correlation)") == [(1,)]
    assert query(path, "SELECT min(value) > 0 FROM readings WHERE reading = 'power_watts'") == [(1,)]


def test_a_launched_program_has_its_graphs_recorded_whole(tmp_path, native):
    fresh_agent()
    path = tmp_path / "run.gpumon"
    trace = [sys.executable, "-m", "gpumon_cli", "trace", "-o", path, "--graphs", "whole", "--"]
    subprocess.run([*trace, native, "begin-capture", "add 50", "end-capture 50"], input=b"", check=True)
    assert query(path, "SELECT count(*) FROM graphs") == [(1,)]
    assert query(path, "SELECT count(*) FROM kernels WHERE graph") == [(0,)]


@pytest.mark.parametrize("name", ["tiny-nccl", "native replay 3", "native build 2"])
def test_a_launched_program_is_finalized_after_its_window(tmp_path, native, name):
    fresh_agent()
    path, seconds = tmp_path / "run.gpumon", "2" if name.startswith("native") else "8"
    trace = [sys.executable, "-m", "gpumon_cli", "trace", "-o", path, "--quiet", "-d", seconds, "--"]
    with closing(Program([*trace, *command_for(name, native)])) as run:
        run.answer()
        until(lambda: query(path, "SELECT end_ns FROM processes WHERE end_ns"))
        assert run.do("speed 0.3")["wrong"] == 0
        run.process.stdin.close()
        assert run.process.wait(60) == 0
    assert query(path, "SELECT cut_short, note FROM processes") == [(None, None)]
    assert query(path, "SELECT count(*) > 100 FROM kernels") == [(1,)]
