"""The counters source and its real sampler, on a fake of CUPTI."""

import math
import random
import subprocess
import sys
import time

import psutil
import pytest

from gpumon.recording.sources import catalog
from gpumon.recording.sources.counters.process import SamplerProcess
from gpumon.recording.sources.counters.sampler import METRICS
from gpumon.recording.sources.counters.source import row_of
from gpumon.recording.sources.stacks.source import StackSource
from gpumon.traces.sampled import COUNTERS, MILLION
from tests.fakes.counters.fixtures import BUSY, IDLE
from tests.fakes.nvml.scenario import FakeProcess
from tests.fakes.targets.fixtures import query, until
from tests.gpumon.recording.sources.counters.counted import BUSY_ROW, VALUES, CountedJob
from tests.harness import is_gone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="tracing needs Linux")


def test_samples_follow_the_gpu_without_a_gap_and_inside_the_window(job, counters, recorder, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/another/profiler.so")
    counters.set(image_samples=7)
    job.start().wait_for_samples()
    idle_from = counters.show(IDLE)
    assert job.wait_for_samples("engine_ppm = 0").finish() is None
    assert job.values(f"end_ns < {idle_from}") == [BUSY_ROW]
    assert job.values(f"start_ns > {idle_from + 10**7}")[-1] == (0,) * 7
    [(first, last, count, pids)] = recorder.rows(
        "SELECT min(start_ns), max(end_ns), count(*), count(pid) FROM counters"
    )
    [(start, end)] = recorder.rows("SELECT start_ns, end_ns FROM processes")
    assert start < first < last <= end and last - first == count * 10**6 and not pids
    assert [call.what for call in counters.calls()] == ["init", "by-time", "start", "disable"]


@pytest.mark.parametrize(("world_size", "longest_ms"), [(100, 1), (101, 10)])
def test_a_large_job_gets_longer_samples_that_add_up_to_the_same(
    counters, sleeper, recorder, monkeypatch, world_size, longest_ms
):
    with monkeypatch.context() as environment:
        environment.setenv("RANK", "0")
        environment.setenv("WORLD_SIZE", str(world_size))
        job = CountedJob(sleeper(), recorder)
    assert job.start().wait_for_samples(f"end_ns - start_ns = {longest_ms * 10**6}").finish() is None
    rows = recorder.rows(f"SELECT (end_ns - start_ns) / 1000000, {VALUES} FROM counters")
    assert max(milliseconds for milliseconds, *_ in rows) == longest_ms
    assert {(*row[1:6], row[6] / row[0], row[7] / row[0]) for row in rows} == {BUSY_ROW}


@pytest.mark.parametrize(
    ("also", "utilization", "is_capped", "is_sampled"),
    [
        (["stacks"], 1, True, False),
        (["stacks"], 0.5, True, True),
        (["stacks"], 1, False, True),
        ([], 1, True, True),
    ],
)
def test_why_leaves_the_counters_of_a_gpu_that_is_busy_at_its_power_cap_alone(
    job, counters, monkeypatch, also, utilization, is_capped, is_sampled
):
    monkeypatch.setattr(catalog, "SOURCES", [*catalog.SOURCES, StackSource])
    readings = {"utilization_ratio": utilization, "clock_event_active": {"power_cap": is_capped}}
    job.node.place(job.process, readings=readings)
    job.start(also)
    until(lambda: job.session.wait(0.02) or "power cap" in (job.note() or "") or job.values())
    assert ("busy at its power cap" not in (job.finish() or "")) == is_sampled == bool(job.values())


def test_each_gpu_of_the_process_has_a_sampler_from_when_it_is_listed(job, counters, recorder, sleeper):
    job.node.frozen = True
    job.node.place(sleeper(), index=1)
    job.start().node.frozen = False
    job.wait_for_samples().node.place(job.process, index=2)
    assert job.wait_for_samples("device = 1").finish() is None
    assert [call.uuid for call in counters.calls("init")] == ["GPU-0", "GPU-2"]
    sampled = "SELECT DISTINCT uuid FROM counters JOIN devices ON device = devices.id ORDER BY 1"
    assert recorder.rows(sampled) == [("GPU-0",), ("GPU-2",)]


@pytest.mark.parametrize(
    ("settings", "trigger", "row"),
    [
        ({"capability": 75}, "by-cycles", BUSY_ROW),
        ({"capability": 80, "version": 24}, "by-cycles", BUSY_ROW),
        ({"capability": 86, "lacking": "pcie"}, "by-time", BUSY_ROW),
        ({"metrics_in_a_pass": 3}, "by-time", (*BUSY_ROW[:3], -1, -1, -1, -1)),
    ],
)
def test_each_gpu_and_cupti_is_asked_only_for_what_it_has(job, counters, settings, trigger, row):
    counters.set(**settings)
    lacking = "this GPU's counters leave out dram_read, dram_write, pcie_read, pcie_write"
    assert job.record() == (lacking if -1 in row else None)
    assert job.values() == [row] and counters.calls(trigger)


def test_the_command_records_them_from_the_installed_cupti(counters, driver, sleeper, tmp_path):
    process, path = sleeper(), tmp_path / "t.gpumon"
    with driver.edit() as scenario:
        scenario.gpus[0].processes.append(FakeProcess(process.pid))
    arguments = ["trace", "-p", str(process.pid), "-d", "100", "--record", "counters,host", "-o", path]
    command = [sys.executable, "-m", "gpumon_cli", *arguments]
    with subprocess.Popen(command, env=counters.environment(driver.env)) as gpumon:
        try:
            until(lambda: counters.calls("start") or gpumon.poll())
            time.sleep(0.05)
        finally:
            gpumon.terminate()
    assert query(path, f"SELECT DISTINCT {VALUES} FROM counters") == [BUSY_ROW]
    assert query(path, "SELECT uuid FROM devices") == [(counters.calls()[0].uuid,)]


def test_the_trigger_can_be_chosen(counters):
    child = SamplerProcess(counters.library, "GPU-0", trigger="cycles")
    assert until(lambda: list(child.read()))[-1]["sm"] == BUSY.sm
    child.close()
    assert counters.calls("by-cycles")


@pytest.mark.parametrize("call", ["cuInit", "cuptiPmSamplingDecodeData"])
def test_a_sampler_that_hangs_is_killed_and_the_trace_ends(job, counters, call):
    counters.set(**{call: "hang"})
    job.start()
    [hung] = until(lambda: counters.calls("fault"))
    until(lambda: job.session.progress().recorded_seconds > 0.6)
    assert "did not answer" in job.finish()
    until(lambda: not psutil.pid_exists(hung.pid))


def test_a_sampler_that_dies_leaves_its_samples(job, counters):
    job.start().wait_for_samples()
    counters.set(cuptiPmSamplingDecodeData="crash")
    until(job.note)
    assert job.finish().startswith("GPU 0's counters are incomplete: their sampler died")
    assert job.values() == [BUSY_ROW]


def test_a_hung_sampler_dies_with_gpumon(counters):
    counters.set(cuptiPmSamplingDecodeData="hang")
    script = (
        f"from {SamplerProcess.__module__} import *; it = SamplerProcess('{counters.library}', 'G'); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        [hung] = until(lambda: counters.calls("fault"))
        parent.kill()
    until(lambda: is_gone(hung.pid))


@pytest.mark.parametrize("offset_seconds", [-37, 37])
def test_samples_on_another_clock_are_dropped(job, counters, offset_seconds):
    counters.set(clock_offset_ns=offset_seconds * 10**9)
    job.start()
    until(lambda: counters.calls("start"))
    time.sleep(0.02)
    assert "samples made no sense" in job.finish() and not job.values()


def test_samples_that_are_no_numbers_are_dropped(job, counters):
    counters.show(BUSY._replace(sm=math.nan))
    job.start()
    until(lambda: counters.calls("start"))
    time.sleep(0.02)
    counters.show(BUSY)
    job.wait_for_samples().finish()
    assert job.values() == [BUSY_ROW]


def test_any_sample_is_dropped_or_within_bounds():
    chance, odd = random.Random(1), [math.nan, math.inf, -math.inf, -0.001, 1e30]
    for _ in range(2000):
        length = chance.choice([10**6] * 5 + [0, -1, 10**18])
        values = {
            key: chance.choice(odd) if chance.random() < 0.1 else chance.uniform(0, 105) for key in METRICS
        }
        row = row_of({"start_ns": 5, "end_ns": 5 + length, **values})
        assert (row is not None) == (length == 10**6 and not any(value in odd for value in values.values()))
        if row:
            assert all(0 <= row[each.name] <= MILLION for each in COUNTERS.columns if each.name != "device")
