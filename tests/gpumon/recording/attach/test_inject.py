"""The fake driver's sleeping thread checks its registers, red zone, signal mask and stack after each poll."""

import ctypes
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from gpumon.errors import GpumonError, NotFoundError, NotPermittedError, UnavailableError
from gpumon.recording.options import Options
from gpumon.recording.targets.attach.call import signal_frame_state
from gpumon.recording.targets.attach.client import load_agent, request_for
from gpumon.recording.targets.attach.inject import driver_threads
from gpumon.recording.targets.libraries import agent_path
from gpumon.recording.targets.preflight import preflight
from gpumon.recording.targets.target import read_status, read_text
from tests.fakes.targets.build import sanitized_agent
from tests.fakes.targets.fixtures import Program, needs_root, until

MEMFD_CREATE, PIPE2, REBOOT = 319, 293, 169


def tracer_of(target):
    return int(read_status(target.pid, f"task/{driver_threads(target.pid)[0]}/status")["TracerPid"])


def test_repeated_attaching_leaves_registers_threads_and_descriptors_as_they_were(cuda_process, recorder):
    target = cuda_process("work 2")
    before = target.descriptors()
    for _ in range(5):
        assert recorder.record(target).finalized
    until(lambda: not target.has_agent_thread())
    assert target.state() == {"signals": 0, "subscribed": 0, "attached": 0, "finalized": 5, "kinds": 0}
    assert target.descriptors() == before
    assert (
        len({line.split()[4] for line in read_text(target.pid, "maps").splitlines() if "gpumon-a" in line})
        == 1
    )


def test_the_target_is_unharmed_whichever_step_the_helper_is_killed_at(cuda_process):
    helper = Program([sys.executable, Path(__file__).with_name("dying_helper.py")])
    try:
        for step in itertools.count(1):
            target = cuda_process()
            request = json.loads(request_for(preflight(target.pid, Options()), Options(), None))
            code = helper.do(json.dumps([step, request]))
            assert target.state()["subscribed"] == 0
            target.close()
            if code != -signal.SIGKILL:
                break
    finally:
        helper.close()
    assert code == 0
    assert step > 50


def test_no_signal_is_lost_or_invented_during_the_load(cuda_process, recorder):
    target = cuda_process("work 1")
    libc, done, sent = ctypes.CDLL(None), threading.Event(), itertools.count()

    def pester(tid):
        while not done.wait(0.001):
            assert libc.syscall(234, target.pid, tid, signal.SIGRTMIN) == 0  # tgkill
            next(sent)

    thread = threading.Thread(target=pester, args=driver_threads(target.pid))
    thread.start()
    try:
        assert all(recorder.record(target).records for _ in range(3))
    finally:
        done.set()
        thread.join()
    count = next(sent)
    until(lambda: target.state()["signals"] >= count)
    assert target.state()["signals"] == count > 0


@pytest.fixture
def stuck_load(cuda_process, tmp_path):
    """A load that waits for the loader's lock, which one of the target's threads holds until released."""
    os.mkfifo(fifo := tmp_path / "library")
    target = cuda_process("work 1")
    target.send(f"hold-loader {fifo}")
    outcome = []

    def load(checked):
        try:
            outcome.append([os.close(fd) for fd in load_agent(checked, Options(), None)])
        except GpumonError as error:
            outcome.append(error)

    with open(fifo, "wb") as holding:
        thread = threading.Thread(target=load, args=[preflight(target.pid, Options())])
        thread.start()
        tid = driver_threads(target.pid)[0]
        until(lambda: tracer_of(target) and "futex" in read_text(target.pid, f"task/{tid}/wchan"))
        yield target, holding.close, lambda: until(lambda: outcome)[0]
    thread.join()


def test_a_thread_abandoned_inside_dlopen_restores_itself_later(stuck_load, recorder):
    target, release, outcome = stuck_load
    os.kill(tracer_of(target), signal.SIGKILL)
    assert "helper" in str(outcome())
    release()
    target.answer()
    target.state()
    assert recorder.record(target).finalized


def test_a_helper_that_is_stopped_lets_go_by_itself(stuck_load):
    target, release, outcome = stuck_load
    os.kill(tracer_of(target), signal.SIGSTOP)
    release()
    target.answer()
    until(lambda: not tracer_of(target), seconds=20)  # gpumon itself would kill it after 30
    assert "helper" in str(outcome())
    target.state()


def test_a_stop_during_the_load_is_kept_until_the_process_is_continued(stuck_load):
    target, release, outcome = stuck_load
    os.kill(target.pid, signal.SIGSTOP)
    until(lambda: read_status(target.pid)["State"][0] == "T")
    release()
    os.kill(target.pid, signal.SIGCONT)
    assert not isinstance(outcome(), GpumonError)
    target.answer()
    target.state()


def test_a_target_killed_during_the_load_is_reported_and_can_be_reaped(stuck_load):
    target, _, outcome = stuck_load
    target.process.kill()
    assert isinstance(outcome(), NotFoundError)
    assert target.process.wait(30) == -signal.SIGKILL


def test_the_helper_holds_no_capability_but_ptrace(stuck_load):
    status = read_status(tracer_of(stuck_load[0]))
    assert int(status["CapPrm"], 16) & ~(1 << 19) == 0
    assert status["NoNewPrivs"] == "1"


def test_a_target_stopped_after_the_check_stays_stopped_and_can_be_traced_afterwards(cuda_process, recorder):
    target = cuda_process("work 1")
    checked = preflight(target.pid, Options())
    os.kill(target.pid, signal.SIGSTOP)
    with pytest.raises(UnavailableError, match="stopped"):
        load_agent(checked, Options(), None)
    until(lambda: read_status(target.pid, f"task/{driver_threads(target.pid)[0]}/status")["State"][0] == "T")
    os.kill(target.pid, signal.SIGCONT)
    assert recorder.record(target).records


def test_a_running_thread_is_never_borrowed(cuda_process):
    target = cuda_process(env={"FAKE_DRIVER_SPINS": "1"})
    with pytest.raises(UnavailableError, match="asleep"):
        load_agent(preflight(target.pid, Options()), Options(), None)
    assert "gpumon" not in read_text(target.pid, "maps")


def test_a_process_that_holds_another_build_of_the_agent_is_refused(cuda_process, recorder, monkeypatch):
    target = cuda_process("work 1")
    recorder.record(target, finalize="never")
    other_build, _ = sanitized_agent()  # compiling it can take longer than the recorder waits
    monkeypatch.setattr("gpumon.recording.targets.attach.client.agent_path", lambda: other_build)
    with pytest.raises(UnavailableError, match=r"another version of gpumon.*restart it"):
        recorder.record(target)
    assert target.state()["finalized"] == 0


def test_a_launched_commands_own_agent_serves_a_later_attach(cuda_process, recorder):
    """A second copy would not know if the first had stopped CUPTI without finalizing it."""
    target = cuda_process("replay 1", env={"CUDA_INJECTION64_PATH": str(agent_path())})
    assert "libgpumon-agent.so" in read_text(target.pid, "maps")
    assert recorder.record(target).finalized
    assert "memfd:gpumon-agent" not in read_text(target.pid, "maps")


def test_another_process_under_the_checked_pid_is_left_alone(cuda_process):
    target = cuda_process()
    checked = preflight(target.pid, Options())
    older = replace(checked, identity=checked.identity._replace(start_ticks=1))
    with pytest.raises(NotPermittedError, match="no longer the process"):
        load_agent(older, Options(), None)


@pytest.mark.parametrize("rule", [f"kill-on {MEMFD_CREATE}", f"kill-on {PIPE2}", f"trap-on {MEMFD_CREATE}"])
def test_a_seccomp_filter_that_would_kill_is_refused(cuda_process, recorder, rule):
    target = cuda_process(rule)
    with pytest.raises(NotPermittedError, match="seccomp"):
        recorder.record(target)
    target.state()
    assert "gpumon" not in read_text(target.pid, "maps")


def test_a_seccomp_filter_that_returns_an_error_gives_a_message(cuda_process, recorder):
    target = cuda_process(f"fail-on {MEMFD_CREATE}")
    with pytest.raises(UnavailableError, match="memfd_create failed"):
        recorder.record(target, trust_seccomp=True)
    target.state()


def test_a_harmless_seccomp_filter_is_no_obstacle(cuda_process, recorder):
    readable = os.geteuid() == 0 and read_status(os.getpid())["Seccomp"] == "0"
    assert recorder.record(cuda_process(f"kill-on {REBOOT}", "work 1"), trust_seccomp=not readable).records


@needs_root
def test_a_container_that_sees_none_of_our_files_is_traced(cuda_fakes, cuda_process, recorder, program):
    unshare = [program("unshare"), "--pid", "--mount-proc", "--net", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs leave to make namespaces")
    (cupti := recorder.folder / "libcupti.so.13").write_bytes((cuda_fakes / "libcupti.so.13").read_bytes())
    hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
    package = Path(sys.modules["gpumon"].__file__).parent
    wrapper = [*unshare, "sh", "-c", hide, "sh", package, recorder.folder]
    target = cuda_process("work 1", name="bare", wrapper=wrapper, env={"PATH": os.environ["PATH"]})
    target.pid = psutil.Process(target.pid).children()[0].pid
    assert all(recorder.record(target, cupti=cupti).finalized for _ in range(2))
    assert target.state()["finalized"] == 2


@pytest.mark.parametrize(("tiles_in_use", "size"), [(False, 2816), (True, 11008)])
def test_the_signal_frame_covers_amx_tiles_only_for_a_thread_that_has_them(tiles_in_use, size):
    state = bytearray(11008)
    state[464:472] = (0x602E7).to_bytes(8, "little")
    state[512:520] = (0xE7 | tiles_in_use << 18).to_bytes(8, "little")
    marked = signal_frame_state(bytes(state))
    assert int.from_bytes(marked[480:484], "little") == size
    assert marked[size : size + 4] == marked[-4:] == b"EXPF"
