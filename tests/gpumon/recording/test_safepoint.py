"""When CUPTI may start and be finalized, with the agent under the sanitizers.

The fake driver and CUPTI end the target wherever the real ones would harm it, so each command is a check.
"""

import itertools
import os
import signal

import psutil
import pytest

from gpumon.errors import GpumonError, UnavailableError
from gpumon.recording.targets.target import read_status
from tests.fakes.targets.fixtures import NOBODY, needs_root, until

SABOTEUR = {"FAKE_SABOTEUR": "1"}


def assert_as_it_was(target, finalized):
    until(lambda: not target.has_agent_thread())
    state = target.do("progress", "check")
    assert [state[key] for key in ("subscribed", "attached", "kinds", "finalized")] == [0, 0, 0, finalized]
    assert "gpumon-holder" not in [child.name() for child in psutil.Process(target.pid).children()]


def assert_traced(target, recorder, times=3):
    for _ in range(times):
        traced = recorder.record(target)
        assert (traced.records > 0, traced.finalized, traced.note) == (True, True, None)
    assert_as_it_was(target, finalized=times)


@pytest.mark.parametrize(
    "commands",
    [
        ["build 1"],
        ["build 3"],
        ["replay 3"],
        ["spawn 2", "work 1"],
        ["epoll 2", "epoll-for-ever 1", "receive 1", "timer 1", "replay 1"],
        ["allocate 3", "work 1"],
        ["signals 1"],
        ["timer-thread 1", "list-libraries 1", "replay 1"],
        ["transfer 1", "work 1"],
        ["proxy 1", "collective 1"],
        ["name-thread pt_nccl_watchdg", "work 1"],
    ],
    ids=", ".join,
)
def test_a_busy_program_is_recorded_and_finalized(sanitized_process, recorder, commands):
    assert_traced(sanitized_process(*commands), recorder)


def test_no_thread_is_held_with_a_lock_of_glibcs_malloc(cuda_process, recorder):
    assert_traced(cuda_process("allocate 3", "forks 1", "replay 1"), recorder, times=8)


@pytest.mark.parametrize(
    "commands", [["queue-deep 1"], ["pace 1"], ["wait-long 1", "replay 1"]], ids=", ".join
)
def test_a_program_whose_gpu_is_far_behind_is_waited_for(sanitized_process, recorder, commands):
    target = sanitized_process(*commands)
    assert recorder.record(target).records
    assert_as_it_was(target, finalized=1)


def test_an_idle_program_is_finalized_at_once(sanitized_process, recorder):
    target = sanitized_process()
    recorder.start(target)
    assert recorder.finish().finalized
    assert_as_it_was(target, finalized=1)


@pytest.mark.parametrize(
    ("obstacle", "gone", "why"),
    [
        ("kernel-waits 1", "kernel-waits 0", "was never idle"),
        ("kernel-waits 2", "kernel-waits 0", "was never idle"),  # in a context from cuCtxCreate
        ("capture 1", "capture 0", "stream capture"),
        ("stay-in-driver", "leave-driver", "stayed inside the CUDA driver"),
    ],
)
def test_a_program_with_no_safepoint_is_refused_and_left_as_it_was(
    sanitized_process, recorder, obstacle, gone, why
):
    target = sanitized_process(obstacle, "replay 1")
    with pytest.raises(UnavailableError, match=why):
        recorder.record(target)
    assert not recorder.path.exists()
    assert_as_it_was(target, finalized=0)
    target.do(gone)
    assert_traced(target, recorder, times=1)


@pytest.mark.parametrize(
    ("obstacle", "gone", "why"),
    [
        ("kernel-waits 1", "kernel-waits 0", "was never idle"),
        ("capture 1", "capture 0", "stream capture"),
        ("stay-in-driver", "leave-driver", "stayed inside the CUDA driver"),
    ],
)
def test_finalizing_waits_for_as_long_as_it_takes(sanitized_process, recorder, obstacle, gone, why):
    target = sanitized_process("replay 1")
    recorder.start(target)
    target.do("progress", obstacle)
    traced = recorder.finish()
    assert (why in traced.note, traced.finalized, traced.left_loaded) == (True, False, False)
    assert target.do("progress")["finalized"] == 0
    target.do(gone)
    assert_as_it_was(target, finalized=1)


def test_a_new_trace_takes_over_from_one_that_has_yet_to_finalize(sanitized_process, recorder):
    target = sanitized_process("work 1")
    recorder.start(target)
    target.do("kernel-waits 1")
    assert "keeps trying" in recorder.finish().note
    session = recorder.begin(target)
    until(lambda: "gpumon-agent" in target.threads().values())
    target.do("kernel-waits 0")
    until(lambda: session.progress().records)
    assert recorder.finish().finalized
    assert_as_it_was(target, finalized=1)


def test_a_marker_that_is_never_reached_is_not_followed_by_more(sanitized_process, recorder):
    target = sanitized_process("kernel-waits 1", "work 1")
    for _ in range(3):
        session = recorder.begin(target)
        until(lambda s=session: s.progress().processes and s.progress().processes[0].cupti_version)
        until(lambda: target.do("counts")["markers"])
        session.stop()
        with pytest.raises(UnavailableError, match="before recording began"):
            session.result()
    assert target.do("counts")["markers"] == 1


def test_the_window_is_the_time_that_was_recorded(sanitized_process, recorder):
    target = sanitized_process("work 1", "capture 1")
    session = recorder.begin(target, duration_seconds=0.3)
    until(lambda: "gpumon-agent" in target.threads().values())
    target.do(*["progress"] * 100, "capture 0")
    until(lambda: session.progress().records)
    session.result()
    [(start, end)] = recorder.rows("SELECT start_ns, end_ns FROM processes")
    assert recorder.rows("SELECT start_ns, end_ns FROM trace") == [(start, end)]
    assert start > target.time_ns


def test_nothing_is_recorded_while_the_last_safepoint_is_sought(sanitized_process, recorder):
    target = sanitized_process()
    session = recorder.start(target)
    target.do("launch 3", "kernel-waits 1")
    markers = target.do("counts")["markers"]
    session.stop()
    until(lambda: target.do("counts")["markers"] > markers)
    closed_ns = target.time_ns
    target.do("launch 100", "kernel-waits 0")
    [traced] = session.result().processes
    assert (traced.records, traced.finalized, traced.end_ns < closed_ns) == (3, True, True)


def test_a_driver_that_hides_its_captures_is_refused_unless_allowed(sanitized_process, recorder):
    target = sanitized_process("replay 1", env={"FAKE_HIDDEN_CAPTURES": "1"})
    with pytest.raises(UnavailableError, match="can't show whether"):
        recorder.record(target)
    assert recorder.record(target, allow_spinning=True).finalized
    assert target.do("counts")["markers"] == 0


def test_traces_never_take_the_last_of_a_gpus_memory(sanitized_process, recorder):
    target = sanitized_process("work 1", "free-memory 40")
    assert_traced(target, recorder, times=2)
    with pytest.raises(UnavailableError, match="GPU memory"):
        recorder.record(target)
    assert_as_it_was(target, finalized=2)


@needs_root
@pytest.mark.parametrize("command", ["dumpable 0", "fail-on 101"])
def test_a_program_whose_threads_cannot_be_held_is_refused(cuda_process, recorder, command):
    target = cuda_process(command, "replay 1", user=NOBODY)
    with pytest.raises(UnavailableError, match="can't be held"):
        recorder.record(target, trust_seccomp=True)
    assert_as_it_was(target, finalized=0)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("victim", "number", "first", "stride"),
    [
        ("holder", signal.SIGKILL, 1, 1),
        *(pytest.param("holder", signal.SIGSTOP, first, 3, marks=pytest.mark.slow) for first in (1, 2, 3)),
        ("program", signal.SIGSTOP, 1, 1),
    ],
)
def test_every_thread_goes_on_whichever_step_the_hold_is_struck_at(
    sanitized_process, recorder, victim, number, first, stride
):
    target = sanitized_process("replay 1", env=SABOTEUR)
    for traces, step in enumerate(itertools.count(first, stride), 1):
        target.do(f"sabotage {step} {number:d} {victim}")
        assert recorder.record(target, trust_seccomp=True).records
        assert_as_it_was(target, finalized=traces)
        if not target.do("counts")["sabotaged"]:
            break
    assert step > 20


def test_a_program_that_is_killed_while_it_is_held_can_be_reaped(sanitized_process, recorder):
    target = sanitized_process("replay 1", f"sabotage 10 {signal.SIGKILL:d} program", env=SABOTEUR)
    with pytest.raises(GpumonError, match="ended"):
        recorder.record(target, trust_seccomp=True)
    assert target.process.wait(30) == -signal.SIGKILL


def test_no_signal_is_lost_or_invented_by_a_hold(sanitized_process, recorder):
    target = sanitized_process("replay 2")
    session, sent = recorder.begin(target, duration_seconds=0.05), 0
    while not session.wait(0.0002):
        os.kill(target.pid, signal.SIGRTMIN)
        sent += 1
    assert session.result().processes[0].finalized
    until(lambda: target.state()["signals"] >= sent)
    assert target.state()["signals"] == sent


def test_a_first_thread_that_has_ended_is_not_waited_for(sanitized_process, recorder):
    target = sanitized_process("replay 1")
    recorder.start(target)
    target.send("end-main-thread")
    until(lambda: read_status(target.pid)["State"][0] == "Z")
    assert recorder.finish().finalized
