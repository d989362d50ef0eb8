"""What py-spy and the reader of source lines may do, and what they may not."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from gpumon.errors import NotPermittedError, UnavailableError
from gpumon.recording import session
from gpumon.recording.options import Caller
from gpumon.recording.sources.stacks import source
from gpumon.recording.sources.stacks.files import LARGEST_FILE_BYTES, LONGEST_LINE
from gpumon.recording.targets import linux, preflight
from gpumon.recording.targets.target import read_status
from tests.fakes.targets.fixtures import NOBODY, needs_root, until
from tests.gpumon.recording.sources.stacks.recording import (
    PLANTED,
    WAITING,
    await_samples,
    py_spies,
    sampling_py_spy,
)
from tests.harness import is_gone

SOME_GROUP = 4321
# The container sees the machine's programs, and of the job's folder only what is in `inside`.
CONTAINER = """
    set -e; PATH=/usr/sbin:/usr/bin:/sbin:/bin
    mkdir root; mount -t tmpfs none root; mkdir -p root/proc root/old root/work "root$PWD"
    for each in /usr /lib /lib64 /bin "${1%/bin/*}"; do
        if [ -d "$each" ]; then mkdir -p "root$each"; mount --rbind -o ro "$each" "root$each"; fi
    done
    mount -t tmpfs none root/work; cp -a inside/. root/work; cp job.py "root$PWD"
    mount -t proc none root/proc
    cd root; pivot_root . old; cd /work; umount -l /old
    exec "$@"
"""


def naming_files(names):
    """A script with a thread for each name, whose frame says that it is on that file's first line."""
    return f"""
        import threading, time
        arrived = threading.Semaphore(0)
        for name in {list(map(str, names))!r}:
            code = compile("arrived.release(); time.sleep(100)", name, "exec")
            threading.Thread(target=exec, args=(code, globals())).start()
            arrived.acquire()
        {PLANTED}
    """


def texts_by_file(stacks):
    return {each.file: each.text for each in stacks.stretches()}


@pytest.fixture
def container_job(python_job, job_folder, program):
    unshare = [program("unshare"), "--mount", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    (job_folder / "inside").mkdir()

    def start(script):
        job = python_job(script, wrapper=[*unshare, program("sh"), "-c", CONTAINER, "sh"])
        [python] = psutil.Process(job.pid).children()
        return python

    return start


@pytest.fixture
def yama(tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "YAMA_SCOPE", tmp_path / "ptrace_scope")
    return lambda scope: preflight.YAMA_SCOPE.write_text(f"{scope}\n")


@needs_root
def test_py_spy_can_read_its_target_and_do_nothing_else(python_job, stacks, fake_py_spy):
    probe, job = fake_py_spy("probe"), python_job(WAITING)
    running = stacks.start(job)
    until(lambda: running.progress().processes[0].cut_short)
    with pytest.raises(UnavailableError, match=r"\(worked: read\)"):
        stacks.recorder.finish()
    assert not probe.with_name("created").exists()
    free = subprocess.run([probe, "--pid", str(job.pid)], cwd=probe.parent, capture_output=True, text=True)
    everything = "read read-another write ptrace socket unix-socket signal create fork gibibyte"
    assert free.stderr == f"Error: worked: {everything}\n"


@needs_root
@pytest.mark.parametrize(("user", "dumpable"), [(NOBODY, True), (NOBODY, False), (0, True)])
def test_py_spy_has_the_targets_ids_and_a_capability_only_if_it_must(python_job, stacks, user, dumpable):
    script = f"\n    import ctypes; ctypes.CDLL(None).prctl(4, {int(dumpable)}, 0, 0, 0){WAITING}"
    job = python_job(script, user=user, groups=[SOME_GROUP])
    stacks.start(job)
    py_spy = await_samples(job.pid)
    is_needed = not dumpable or user == 0 or preflight.yama_scope()
    for status in map(read_status, (py_spy.pid, py_spy.ppid())):
        assert {*status["Uid"].split(), *status["Gid"].split()} == {str(user)}
        assert (status["Groups"], status["NoNewPrivs"]) == (str(SOME_GROUP), "1")
        assert int(status["CapPrm"], 16) == bool(is_needed) << linux.CAP_SYS_PTRACE
    assert "--nonblocking" in py_spy.cmdline() and "--locals" not in py_spy.cmdline()
    assert read_status(job.pid)["TracerPid"] == "0"
    stacks.recorder.finish()
    assert stacks.main_line(job.pid) == PLANTED


@needs_root
@pytest.mark.parametrize(
    "setup",
    [
        # CAP_DAC_READ_SEARCH, CAP_SETGID, CAP_SETUID and CAP_SYS_PTRACE, but not CAP_KILL.
        "mask = 1 << 2 | 1 << 6 | 1 << 7 | 1 << 19; linux.set_capabilities(effective=mask, permitted=mask)",
        f"linux.become(({NOBODY},) * 3, ({NOBODY},) * 3)"
        + ("" if preflight.yama_scope() else "; linux.set_capabilities()"),
    ],
    ids=["the daemon's capabilities", "the same user"],
)
def test_stacks_need_no_more_rights_than_these(python_job, job_folder, stacks, monkeypatch, setup):
    imports = "from gpumon.recording.sources.stacks.reader import linux, main"
    monkeypatch.setattr(source, "READERS", (sys.executable, "-c", f"{imports}; {setup}; main()"))
    py_spy = shutil.copy(source.find_py_spy(), job_folder)
    monkeypatch.setattr(source, "find_py_spy", lambda: py_spy)
    job = python_job(WAITING, user=NOBODY)
    assert stacks.record(job, caller=Caller(NOBODY, NOBODY)).cut_short is None
    assert stacks.main_line(job.pid) == PLANTED and not py_spies(job.pid)


def test_a_file_that_does_not_answer_costs_only_the_lines(python_job, stacks, monkeypatch):
    hanging = (
        "import time; from gpumon.recording.sources.stacks import files, reader; "
        "files.TargetFiles._read = lambda *_: time.sleep(100); files._READ_SECONDS = 0.1; reader.main()"
    )
    monkeypatch.setattr(source, "READERS", (sys.executable, "-c", hanging))
    assert "slow to read" in stacks.record(python_job(WAITING)).note
    assert [(each.line, each.text, each.synchronises) for each in stacks.stretches()] == [(4, None, None)]


def test_no_value_is_kept_and_no_text_is_stored(python_job, stacks):
    script = """
        import os, time
        def load(token):
            print(0, flush=True); time.sleep(100)  # planted
        load(os.environ["TOKEN"])
    """
    stacks.record(python_job(script, env={"TOKEN": "a-secret-value"}))
    stored = stacks.recorder.path.read_bytes()
    assert b"job.py" in stored and b"planted" not in stored and b"a-secret-value" not in stored
    assert "planted" in repr(stacks.quotable()) and "a-secret-value" not in repr(stacks.quotable())


def test_py_spy_dies_with_its_reader(python_job, stacks):
    job = python_job(WAITING)
    running = stacks.start(job)
    py_spy = sampling_py_spy(job.pid)
    py_spy.parent().kill()
    until(lambda: is_gone(py_spy.pid) and running.progress().processes[0].cut_short)
    with pytest.raises(UnavailableError, match="died"):
        stacks.recorder.finish()


def test_a_py_spy_that_hangs_is_killed_and_the_trace_ends(python_job, stacks, monkeypatch):
    impatient = (
        "from gpumon.recording.sources.stacks import reader; reader.FINISH_SECONDS = 0.1; reader.main()"
    )
    monkeypatch.setattr(source, "READERS", (sys.executable, "-c", impatient))
    job = python_job(WAITING)
    stacks.start(job)
    (py_spy := sampling_py_spy(job.pid)).suspend()
    until(lambda: py_spy.status() == psutil.STATUS_STOPPED)
    with pytest.raises(UnavailableError, match="py-spy did not finish"):
        stacks.recorder.finish()
    assert is_gone(py_spy.pid) and read_status(job.pid)["State"][0] == "S"


def test_py_spy_and_its_reader_die_with_gpumon(python_job):
    job = python_job(WAITING)
    script = f"""if True:
        from gpumon.recording import options, session
        from gpumon.traces.sink import Sink
        recording = session.Session(options.Options(100, frozenset(["stacks"])), Sink, pids=[{job.pid}])
        recording.start()
        recording.wait()
    """
    with subprocess.Popen([sys.executable, "-c", script]) as gpumon:
        try:
            sampling_py_spy(job.pid)
            started = psutil.Process(gpumon.pid).children(recursive=True)
        finally:
            gpumon.kill()
    assert len(started) == 3
    until(lambda: all(is_gone(each.pid) for each in started))


@needs_root
def test_a_root_process_in_a_container_gets_its_own_files_and_none_of_the_hosts(
    container_job, job_folder, stacks
):
    inside, host_file = job_folder / "inside", job_folder / "host.py"
    host_file.write_text("on the host")
    (inside / "own.py").write_text("  in the container  ")
    (inside / "own-link.py").symlink_to("/work/own.py")
    (inside / "host-link.py").symlink_to(host_file)
    (inside / "closed.py").write_text("another user's")
    (inside / "closed.py").chmod(0o600)
    os.chown(inside / "closed.py", NOBODY, NOBODY)
    os.mkfifo(inside / "pipe.py")
    readable = ["/work/own.py", "own.py", "own-link.py", "../../../work/own.py"]
    refused = [host_file, f"../../../..{host_file}", "host-link.py", "pipe.py", "closed.py"]
    refused += ["/proc/1/root/work/own.py", "/proc/1/cwd/own.py", "/proc/1/environ", "/work"]
    python = container_job(naming_files([*readable, *refused]))
    assert read_status(python.pid)["NSpid"].split()[-1] == "1"
    running = stacks.start(python)
    await_samples(python.pid)
    python.kill()  # the lines are read after the container has gone
    assert running.result().processes[0].note is None
    texts = texts_by_file(stacks)
    assert [texts[name] for name in readable] == ["in the container"] * len(readable)
    assert [texts[str(name)] for name in refused] == [None] * len(refused)
    assert stacks.main_line(python.pid) == PLANTED
    assert {each.thread for each in stacks.stretches() if each.name == "MainThread"} == {python.pid}


@needs_root
def test_lines_come_only_from_small_regular_files_that_the_user_may_read(python_job, job_folder, stacks):
    for name, mode in {"roots.py": 0o600, "groups.py": 0o640}.items():
        (job_folder / name).write_text(name)
        (job_folder / name).chmod(mode)
        os.chown(job_folder / name, 0, SOME_GROUP)
    (job_folder / "long.py").write_text("\x1b" + "x" * 5000)
    (job_folder / "large.py").write_text("x\n" * (LARGEST_FILE_BYTES // 2 + 1))
    os.mkfifo(job_folder / "pipe.py")
    refused = ["roots.py", "large.py", "pipe.py", "/dev/zero", "/sys/devices/system/cpu/online", "absent.py"]
    job = python_job(naming_files(["groups.py", "long.py", *refused]), user=NOBODY, groups=[SOME_GROUP])
    assert stacks.record(job, caller=Caller(NOBODY, NOBODY)).note is None
    texts = texts_by_file(stacks)
    assert (texts["groups.py"], texts["long.py"]) == ("groups.py", "\ufffd" + "x" * (LONGEST_LINE - 1))
    assert [texts[name] for name in refused] == [None] * len(refused)
    assert {each.synchronises for each in stacks.stretches() if each.file in refused} == {None}


def test_a_child_that_has_opted_out_is_not_read(python_job, stacks):
    script = """
        import subprocess, sys, time
        command = [sys.executable, "-S", "-c", "import time; print(flush=True); time.sleep(100)"]
        children = [subprocess.Popen(command, env={"GPUMON_NO_TRACE": each}, stdout=-1) for each in "01"]
        [child.stdout.readline() for child in children]
        print([child.pid for child in children], flush=True); time.sleep(100)
    """
    job = python_job(script)
    accepted, _ = job.ready
    assert "opted out" in stacks.record(job, children=[accepted]).note
    assert {each.pid for each in stacks.stretches()} == {job.pid, accepted}


@needs_root
@pytest.mark.parametrize("caller", [None, Caller(NOBODY, NOBODY)])
def test_another_users_child_is_read_only_for_an_admin(python_job, stacks, caller):
    script = f"""
        import os, subprocess, sys
        command = [sys.executable, "-S", "-c", "import time; print(flush=True); time.sleep(100)"]
        child = subprocess.Popen(command, user={NOBODY - 1}, group={NOBODY - 1}, stdout=-1)
        child.stdout.readline()
        os.setgid({NOBODY}); os.setuid({NOBODY})
        os.execv(sys.executable, [*command[:3], command[3].replace("print(", f"print({{child.pid}}, ")])
    """
    job = python_job(script, user=0)
    children = [] if caller else [job.ready]
    note = stacks.record(job, children=children, caller=caller).note
    assert {each.pid for each in stacks.stretches()} == {job.pid, *children}
    assert "does not run wholly as your user" in note if caller else note is None


@needs_root
def test_nothing_is_kept_from_after_a_change_of_user(python_job, stacks):
    script = f"""
        import os, sys, time
        def as_another_user():
            print(0, flush=True); time.sleep(100)
        print(0, flush=True); sys.stdin.readline(); os.setuid({NOBODY})
        as_another_user()
    """
    job = python_job(script)
    running = stacks.start(job)
    await_samples(job.pid)
    job.do("change")
    changed_ns = time.time_ns()
    assert "no longer the process" in until(lambda: running.progress().processes[0].cut_short)
    assert not py_spies(job.pid)
    stacks.recorder.finish()
    assert stacks.recorder.rows("SELECT DISTINCT function FROM frames") == [("<module>",)]
    assert stacks.stretches()[-1].end_ns < changed_ns


def test_nothing_is_kept_from_after_an_exec_that_opts_out(python_job, stacks, program):
    script = """
        import os, sys, time
        def opted_out():
            print(0, flush=True); time.sleep(100)
        if "GPUMON_NO_TRACE" in os.environ:
            opted_out()
        print(0, flush=True); sys.stdin.readline()
        os.execve(sys.executable, sys.orig_argv, {"GPUMON_NO_TRACE": "1"})
    """
    job = python_job(script, wrapper=[program("setarch"), "--addr-no-randomize"])
    running = stacks.start(job)
    await_samples(job.pid)
    job.do("exec")
    assert "opted out" in until(lambda: running.progress().processes[0].cut_short, seconds=8)
    stacks.recorder.finish()
    assert not stacks.recorder.rows("SELECT 1 FROM frames WHERE function = 'opted_out'")


def test_a_reused_pid_is_not_read(python_job, stacks, monkeypatch):
    job = python_job(WAITING)
    target = preflight.inspect(job.pid, None)
    earlier = replace(target, identity=target.identity._replace(start_ticks=target.identity.start_ticks - 1))
    monkeypatch.setattr(session, "preflight", lambda *_: earlier)
    with pytest.raises(NotPermittedError, match="no longer the process"):
        stacks.start(job).result()
    assert not stacks.recorder.session.progress().records and not stacks.quotable()


@pytest.mark.parametrize(
    ("scope", "is_admin", "is_allowed"),
    [(1, False, True), (2, False, False), (2, True, True), (3, True, False)],
)
def test_yama_is_honoured(python_job, yama, scope, is_admin, is_allowed):
    target = preflight.inspect(python_job(WAITING).pid, None)
    trace = SimpleNamespace(child=None, caller=None if is_admin else Caller(os.getuid(), os.getgid()))
    yama(scope)
    if is_allowed:
        source.StackSource(trace).check(target)
    else:
        with pytest.raises(NotPermittedError, match=f"ptrace_scope is {scope}"):
            source.StackSource(trace).check(target)


@needs_root
def test_a_user_whom_yama_refuses_is_told_both_cures(python_job, stacks, yama, monkeypatch):
    job = python_job(WAITING, user=NOBODY)
    yama(1)
    for name in ("getuid", "geteuid", "getgid"):
        monkeypatch.setattr(os, name, lambda: NOBODY)
    for name in ("may_attach", "has_capability"):
        monkeypatch.setattr(linux, name, lambda _: False)
    with pytest.raises(NotPermittedError, match=r"ptrace_scope is 1: use sudo.*serve --stacks"):
        stacks.start(job)


@pytest.mark.parametrize(("scope", "is_capable"), [(0, False), (1, True), (1, False)])
def test_under_yama_the_stacks_of_a_launched_command_take_the_capability(
    yama, monkeypatch, scope, is_capable
):
    yama(scope)
    monkeypatch.setattr(linux, "has_capability", lambda _: is_capable)
    if scope and not is_capable:
        with pytest.raises(NotPermittedError, match="ptrace_scope is 1: use sudo"):
            source.StackSource(None).prepare_launch()
    else:
        assert source.StackSource(None).prepare_launch() == {}
