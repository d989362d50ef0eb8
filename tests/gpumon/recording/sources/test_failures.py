"""A trace says which process ended or could not run, and which GPU failed."""

import os
import signal
import subprocess
import time

import pytest

from gpumon.errors import NotFoundError
from gpumon.health.judge import Judge
from gpumon.model import Allocation, Driver, Gpu, Process, Snapshot, Xid
from gpumon.recording.options import Options
from gpumon.recording.session import Session
from gpumon.recording.sources import states
from gpumon.recording.targets.target import read_state
from gpumon.traces.loading import load
from gpumon.traces.sampled import PROCESS_STATES, STATES
from gpumon.traces.writer import TraceFile
from tests.fakes.targets.fixtures import until

HOST = frozenset({"host"})


@pytest.fixture
def sleepers():
    started = [subprocess.Popen(["sleep", "100"]) for _ in range(3)]
    yield started
    for each in started:
        each.kill()
        each.wait()


@pytest.fixture
def wait_for_looks(monkeypatch):
    """Waits until a process has been seen in a state that many times."""
    seen = []
    monkeypatch.setattr(states, "read_state", lambda pid, ticks: note(pid, read_state(pid, ticks)))

    def note(pid, state):
        seen.append((pid, state))
        return state

    return lambda process, state, times: until(lambda: seen.count((process.pid, state)) >= times)


def by_pid(trace, processes):
    rows = {each.pid: each for each in trace.processes}
    return [rows[each.pid] for each in processes]


def states_of(trace, process):
    return [PROCESS_STATES[each] for each in trace.samples[STATES].where("process", process.id)["state"]]


def test_a_death_and_a_stop_are_timed_and_the_others_go_on(sleepers, recorder, wait_for_looks):
    recorder.start(*sleepers, kinds=HOST)
    before = time.time_ns()
    sleepers[0].kill()
    sleepers[1].send_signal(signal.SIGSTOP)
    wait_for_looks(sleepers[0], "Z", 3)
    after = time.time_ns()
    wait_for_looks(sleepers[1], "T", 3)
    recorder.finish()
    trace = load(recorder.path)
    killed, stopped, sound = by_pid(trace, sleepers)
    assert before < trace.origin_ns + killed.ended < after
    assert (stopped.ended, sound.ended, sound.cut_short) == (None, None, None)
    assert "zombie" in states_of(trace, killed) and "stopped" in states_of(trace, stopped)
    assert not {"zombie", "stopped"}.intersection(states_of(trace, sound))


def test_uninterruptible_sleep_counts_only_if_it_lasts(sleepers, recorder, monkeypatch):
    letters = list("SDSDDDDSDS")
    monkeypatch.setattr(states, "read_state", lambda *_: letters.pop() if letters else "S")
    recorder.start(sleepers[0], kinds=HOST)
    until(lambda: not letters)
    recorder.finish()
    [(state, length)] = recorder.rows("SELECT state, end_ns - start_ns FROM states")
    assert PROCESS_STATES[state] == "uninterruptible" and length >= 3e8


def test_the_end_of_the_only_process_is_recorded(sleepers, recorder):
    session = recorder.start(sleepers[0], kinds=HOST)
    sleepers[0].kill()
    assert session.result().processes[0].ended_ns


def test_a_pid_that_has_gone_gets_a_row_and_stops_no_other(sleepers, tmp_path):
    gone, zombie, _ = sleepers
    for each in gone, zombie:
        each.kill()
    gone.wait()
    os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
    pids, path, options = [each.pid for each in sleepers], tmp_path / "t.gpumon", Options(0.1, HOST)
    session = Session(options, lambda: TraceFile(path, HOST), pids=pids[1:], may_have_ended=pids)
    session.start()
    session.result()
    *dead, alive = by_pid(load(path), sleepers)
    assert all(each.ended <= 0 and not each.window and "had ended" in each.cut_short for each in dead)
    assert alive.window and alive.ended is None
    with pytest.raises(NotFoundError):
        Session(options, lambda: None, pids=pids[:1], may_have_ended=pids)


def gpu(index, *processes, readings=None, **facts):
    listed = tuple(Process(each.pid, index, slurm_job="81") for each in processes)
    return Gpu(index, f"GPU-{index}", readings or {}, processes=listed, **facts)


def lost(index, **facts):
    return gpu(index, state="lost", error="off the bus", absent={"processes": "error"}, **facts)


def recorded(recorder, processes, *moments, judge=lambda snapshot: snapshot):
    """Each moment is the node's GPUs in one snapshot."""
    now = time.time()
    snapshots = [
        judge(Snapshot(now + at / 8, "n", Driver("up"), tuple(gpus))) for at, gpus in enumerate(moments)
    ]

    def feed():
        return snapshots.pop(0) if snapshots else None

    recorder.start(*processes, kinds=HOST, feed=feed)
    until(lambda: not snapshots)
    recorder.finish()
    return load(recorder.path)


def failures(trace):
    indexes = {device.id: device.nvml_index for device in trace.devices}
    return [(indexes[each.device], each.cause) for each in trace.gpu_failures]


def test_a_gpu_that_is_lost_in_the_window_is_recorded_once(sleepers, recorder):
    one, two, _ = sleepers
    later = [gpu(4, one), lost(5)]
    trace = recorded(recorder, [one, two], [gpu(4, one), gpu(5, two)], later, later)
    assert failures(trace) == [(5, "gpu-lost")]
    assert "off the bus" in trace.gpu_failures[0].reason and "reboot" in trace.gpu_failures[0].action


def test_a_gpu_that_was_lost_before_counts_only_if_it_may_be_the_jobs(sleepers, recorder):
    one, two, _ = sleepers
    ours, anothers = ({"allocations": (Allocation(slurm_job=job),)} for job in ("81", "82"))
    node = [gpu(0, one), lost(1), lost(2, **anothers)]
    assert failures(recorded(recorder, [one], node)) == []
    assert failures(recorded(recorder, [one, two], node)) == [(1, "gpu-lost")]
    assert failures(recorded(recorder, [one], [*node, lost(3, **ours)])) == [(3, "gpu-lost")]


def test_a_daemons_verdict_is_kept_and_a_mere_warning_is_no_failure(sleepers, recorder):
    one, two, _ = sleepers
    xids = (Xid(119, 1, time.time()),)
    node = [gpu(0, one, xids=xids), gpu(1, two, readings={"row_remap_pending": True}), gpu(2, xids=xids)]
    assert failures(recorded(recorder, [one, two], node, judge=Judge())) == [(0, "xid-119")]


def test_links_are_written_when_they_change_and_clocks_always(sleepers, recorder):
    moments = [
        [gpu(0, sleepers[0], readings={"nvlink_up": {"0": up}, "pcie_lanes": 8, "clock_hertz": {"sm": 1e9}})]
        for up in (True, True, False, False)
    ]
    readings = recorded(recorder, sleepers[:1], *moments).readings
    assert {name: series.value.tolist() for (_, name), series in readings.items()} == {
        "nvlink_up.0": [1, 0],
        "pcie_lanes": [8, 8],
        "clock_hertz.sm": [1e9] * 4,
    }
