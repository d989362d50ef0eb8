"""The moments at which attaching or detaching could break a program.

Tests whose names end in `alone` need the GPU to themselves.
"""

import pytest

from gpumon.errors import UnavailableError
from gpumon.recording.options import DEFAULT_KINDS
from tests.fakes.targets.fixtures import until

pytestmark = pytest.mark.gpu


def assert_lets_go_and_can_be_traced_again(target, recorder):
    until(lambda: target.do("launch 10") and not target.has_agent_thread())
    recorder.start(target)
    assert target.do("launch 10")["wrong"] == 0
    assert recorder.finish().finalized
    assert recorder.rows("SELECT count(*) FROM kernels WHERE NOT graph") == [(10,)]


def test_an_idle_program_is_finalized_at_once(workload, recorder):
    target = workload("native")
    recorder.start(target)
    traced = recorder.finish()
    assert (traced.records, traced.cut_short, traced.finalized) == (0, None, True)
    assert_lets_go_and_can_be_traced_again(target, recorder)


def test_a_capture_in_a_green_context_survives_a_trace(workload, recorder):
    target = workload("native")
    target.do("green", "replay 1", "speed 0.1", "begin-capture", "add 2")
    assert recorder.record(target).finalized
    assert target.do("add 3", "end-capture 5")["wrong"] == 0


def test_a_silent_capture_survives_a_refusal(workload, recorder):
    target = workload("native")
    target.do("replay 1", "speed 0.1", "begin-capture", "add 2")
    with pytest.raises(UnavailableError, match="stream capture"):
        recorder.record(target)
    assert target.do("add 3", "end-capture 5")["wrong"] == 0
    assert_lets_go_and_can_be_traced_again(target, recorder)


def test_a_capture_survives_the_end_of_the_window(workload, recorder):
    target = workload("native replay 2")
    recorder.start(target)
    target.do("speed 0.1", "begin-capture", "add 2")
    assert "stream capture" in recorder.finish().note
    assert target.do("speed 0.1", "add 3", "end-capture 5")["wrong"] == 0
    assert_lets_go_and_can_be_traced_again(target, recorder)


@pytest.mark.parametrize(
    ("moves_data", "env"),
    [(0, {}), (1, {}), (0, {"OWN_CONTEXT": "1"})],
    ids=["still", "moving", "own context"],
)
def test_a_kernel_that_already_waits_for_a_later_launch_is_refused(workload, recorder, moves_data, env):
    """The recorder has no NVML."""
    target = workload("native work 2", **env)
    usual = target.do("speed 0.1", f"await {moves_data}", "forget", "speed 0.5")["longest_seconds"]
    with pytest.raises(UnavailableError, match="persistent kernel"):
        recorder.record(target)
    state = target.do("launch-everywhere", "raise")
    print(f"the longest step took {state['longest_seconds']} s, and {usual} s before")
    assert state["wrong"] == 0
    assert state["longest_seconds"] < usual + 0.5
    assert recorder.record(target).finalized


def test_detaching_does_not_deadlock_a_kernel_that_waits_for_a_later_launch(workload, recorder):
    target = workload("native replay 2")
    recorder.start(target)
    target.do("speed 0.1", "await")
    assert "persistent kernel" in recorder.finish().note
    assert target.do("speed 0.1", "launch 1", "raise")["wrong"] == 0
    assert_lets_go_and_can_be_traced_again(target, recorder)


def test_a_program_that_runs_a_second_ahead_of_its_gpu_is_traced_alone(workload, recorder):
    target = workload("native run-ahead")
    target.do("speed 0.5")
    assert recorder.record(target).finalized
    print(target.state())


@pytest.mark.parametrize("outlasts", [False, True])
def test_torch_profiler_starting_in_the_window_does_not_break_the_work(workload, recorder, outlasts):
    target = workload("tiny")
    recorder.start(target)
    target.do("check", "profile", "speed 0.2", *([] if outlasts else ["unprofile"]))
    print(recorder.finish())
    assert target.do("speed 0.2", *(["unprofile"] if outlasts else []), "speed 0.2")["wrong"] == 0
    assert target.do("profile", "speed 0.1", "unprofile", "speed 0.1")["wrong"] == 0


def test_a_running_torch_profiler_is_not_disturbed(workload, recorder):
    target = workload("tiny")
    target.do("profile")
    with pytest.raises(UnavailableError, match="another profiler"):
        recorder.record(target)
    assert target.do("speed 0.05", "unprofile", "profiled")["median_ns"]


@pytest.mark.parametrize("kinds", [DEFAULT_KINDS, DEFAULT_KINDS | {"api"}], ids=["default", "api"])
def test_a_child_that_is_forked_in_the_window_gets_its_usual_answer_from_cuda(workload, recorder, kinds):
    """The window is long, so that some of the forks come while the agent flushes."""
    target = workload("native fork")
    untraced = target.do("speed 2")
    assert untraced["wrong"] == 0
    recorder.start(target, kinds=kinds)
    traced = target.do("speed 12")
    print(f"untraced: {untraced}, traced: {traced}")
    assert recorder.finish().finalized
    assert traced["steps"] > untraced["steps"]
    assert target.do("speed 1")["wrong"] == 0


def test_a_program_that_exits_in_the_window_exits_cleanly(workload, recorder):
    target = workload("tiny")
    session = recorder.start(target)
    target.do("speed 0.1")
    target.send("exit")
    assert target.process.wait(60) == 0
    assert session.result().records
    assert "ended" in session.result().processes[0].cut_short
