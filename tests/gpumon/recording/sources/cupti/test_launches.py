"""Real Pythons launch on the fake driver. Each `conda-python3.N` on the path is tried, and CI has two."""

import shutil
import subprocess
from contextlib import ExitStack, closing

import psutil
import pytest

from gpumon.analysis import advice
from gpumon.errors import InvalidInputError
from gpumon.recording.options import DEFAULT_KINDS, Options
from gpumon.recording.session import Session
from gpumon.recording.sources.stacks import chrometrace
from gpumon.traces.kinds import SYNC_KINDS
from gpumon.traces.loading import load
from gpumon.traces.operations import OperationKind
from gpumon.traces.writer import TraceFile
from tests.fakes.pythons import OWN_PYTHON, VERSIONS, job_folder  # noqa: F401
from tests.fakes.targets.build import HERE, sanitized_agent
from tests.fakes.targets.fixtures import NOBODY, Program, needs_root, query, until
from tests.gpumon.recording.sources.stacks.recording import await_samples

RUNNER, JOB = HERE / "python_cuda.py", HERE / "launching.py"
REBOOT, PROCESS_VM_READV = 169, 310
OTHERS = ["3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t", "3.15t"]
PYTHONS = ["own", VERSIONS[-1], *(each for each in OTHERS if shutil.which(f"conda-python{each}"))]


@pytest.fixture(params=PYTHONS)
def python(request, program):
    return OWN_PYTHON if request.param == "own" else program(f"conda-python{request.param}")


@pytest.fixture
def start(cuda_fakes):
    with ExitStack() as started:

        def start(python=OWN_PYTHON, *, runner=RUNNER, script=JOB, env=None, **popen):
            job = Program([python, "-S", runner, cuda_fakes, script], env=env or {}, **popen)
            started.enter_context(closing(job)).answer()
            return job

        yield start


def kernels(path):
    """Each kernel's name, and its stack as `here` writes one."""
    trace = load(path)
    work = trace.gpu[trace.doing(trace.gpu, lambda operation: operation.kind is OperationKind.KERNEL)]
    return [
        (
            trace.operations[operation].name,
            " ".join(f"{each.file}:{each.function}:{each.line}" for each in trace.samples.stack(frame)),
        )
        for operation, frame in zip(work.operation.tolist(), work.frame.tolist(), strict=True)
    ]


def rightly_placed(path):
    """How many launches named their own stack. Each of them must have been given it."""
    named = [(name, stack) for name, stack in kernels(path) if name.startswith("line ")]
    assert [f"line {stack}" for _, stack in named] == [name for name, _ in named]
    return len(named)


def stacks_of(path, label):
    return [stack for name, stack in kernels(path) if name.startswith(label)]


def comments(path, table):
    """The comment on the line of each record, in order."""
    lines = JOB.read_text().splitlines()
    rows = query(path, f"SELECT line FROM {table} LEFT JOIN frames ON id = frame ORDER BY start_ns")
    return [line and lines[line - 1].partition("# ")[2] for (line,) in rows]


def test_every_launch_and_wait_gets_the_stack_that_python_itself_gives(start, recorder, python):
    job = start(python)
    recorder.start(job)
    began = job.do("time.time_ns()")
    launches = job.do("every_call()", "every_shape()") + job.do("short_lived_code() + random_programs()")
    assert job.do("fork()") == 0
    ended = job.do("time.time_ns()")
    traced = recorder.finish()
    assert (traced.note, traced.dropped, traced.finalized) == (None, 0, True)
    assert rightly_placed(recorder.path) == 4 + launches + 1
    assert comments(recorder.path, "(SELECT * FROM kernels WHERE graph)") == ["graph"] * 3
    assert comments(recorder.path, "copies") == ["copy", "blocking copy"]
    assert comments(recorder.path, "memsets") == ["memset"]
    assert comments(recorder.path, "syncs") == ["context", "stream", "event"]
    for table in "kernels", "copies", "memsets":
        assert not recorder.rows(f"SELECT * FROM {table} WHERE launch_ns NOT BETWEEN {began} AND {ended}")


def test_the_time_in_which_a_launch_loads_its_module_is_not_time_in_the_queue(start, recorder):
    job = start()
    recorder.start(job)
    job.do("[cuda.fake_launch_loading(kernel('loading')) for _ in range(3)]")
    recorder.finish()
    # A record that is delivered before its call returns keeps the call's start, so one of three may.
    assert load(recorder.path).gpu.queued.min() == 0


def test_a_bad_pointer_gives_no_stack_and_no_fault(start, recorder, python):
    job = start(python)
    recorder.start(job)
    spoiled = job.do("bad_pointers()")
    assert recorder.finish().finalized
    assert stacks_of(recorder.path, "bad") == [""] * spoiled
    assert rightly_placed(recorder.path) == 1
    assert not recorder.rows("SELECT * FROM kernels WHERE NOT launch_ns")


def test_a_backward_pass_goes_to_the_line_that_waits_or_else_to_none(start, recorder, python):
    job = start(python)
    recorder.start(job)
    job.do("backward_passes()", "unknown_waiters()")
    recorder.finish()
    path = recorder.path
    assert rightly_placed(path) >= 103
    [outer] = set(stacks_of(path, "outer"))
    [(name, custom)] = [each for each in kernels(path) if each[0].startswith("custom")]
    assert custom == f"{outer} {name.removeprefix('custom ')}" and "backward_passes" in outer
    assert stacks_of(path, ("no waiter", "another library", "first")) == [""] * 3
    # The first pass's thread may or may not have left by the time that the second launches.
    [(name, second)] = [each for each in kernels(path) if each[0].startswith("second")]
    assert second in ("", name.removeprefix("second "))


def test_a_waiter_whose_frames_or_code_are_freed_does_no_harm_and_gets_no_stale_line(start, recorder, python):
    job = start(python)
    recorder.start(job)
    passes = job.do("vanishing_waiter()", "passes_from_short_lived_code()")
    assert recorder.finish().finalized
    assert "vanishing_waiter" in stacks_of(recorder.path, "mapped")[0]
    assert stacks_of(recorder.path, "unmapped") == [""]
    assert rightly_placed(recorder.path) == passes


def test_a_filter_that_comes_during_the_trace_does_not_kill_a_thread_for_its_own_stack(start, recorder):
    job = start()
    recorder.start(job)
    job.do(f"forbid({PROCESS_VM_READV})", "every_call()")
    assert recorder.finish().finalized
    assert rightly_placed(recorder.path) == 4


@pytest.mark.parametrize("trusted", [False, True])
def test_a_thread_with_a_filter_of_its_own_takes_no_stack_unless_that_is_trusted(start, recorder, trusted):
    job = start()
    job.do(f"forbid({REBOOT if trusted else PROCESS_VM_READV})")
    recorder.start(job, trust_seccomp=trusted)
    job.do("_engine_run_backward('line')")
    assert ("--trust-seccomp" in (recorder.finish().note or "")) != trusted
    assert recorder.rows("SELECT frame > 0 FROM kernels") == [(trusted,)]


def test_a_launched_command_with_a_filter_of_its_own_is_not_killed(cuda_fakes, tmp_path):
    script, path = tmp_path / "job.py", tmp_path / "t.gpumon"
    script.write_text(f"{JOB.read_text()}\n_engine_run_backward('line'); sys.exit(7)")
    command = [OWN_PYTHON, "-S", str(RUNNER), str(cuda_fakes), str(script)]
    sandbox = (
        f"exec(open({str(JOB)!r}).read()); forbid({PROCESS_VM_READV}); os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [OWN_PYTHON, "-S", "-c", sandbox, *command]
    session = Session(Options(duration_seconds=None), lambda: TraceFile(path, DEFAULT_KINDS), command=command)
    session.start()
    assert session.child.wait(60) == 7
    assert "--trust-seccomp" in session.result().processes[0].note
    assert query(path, "SELECT frame FROM kernels") == [(0,)]


@pytest.mark.parametrize("kinds", [DEFAULT_KINDS, frozenset({"sync"})], ids=["default", "sync alone"])
def test_a_query_is_not_recorded_as_a_wait(cuda_process, recorder, kinds):
    target = cuda_process()
    recorder.start(target, kinds=kinds)
    target.do("poll", "wait", "poll", "sync", "poll")
    assert recorder.finish().dropped == 0
    waits = recorder.rows("SELECT kind, stream FROM syncs ORDER BY start_ns")
    assert [(SYNC_KINDS[kind], stream) for kind, stream in waits] == [
        ("stream", 7),
        ("event", 0),
        ("context", 0),
    ]


def test_a_wait_keeps_its_line_and_stream_however_many_calls_overtake_it(start, recorder):
    job = start()
    recorder.start(job)
    job.do("cuda.fake_wait_overtaken(2**20)", "cuda.fake_make_stream_wait()")
    recorder.finish()
    waits = recorder.rows("SELECT kind, stream, frame > 0 FROM syncs ORDER BY start_ns")
    assert waits == [(SYNC_KINDS.index("stream"), 7, 1), (SYNC_KINDS.index("stream wait"), 7, 1)]


def test_each_wait_of_several_threads_is_recorded_once_or_counted_as_dropped(start, recorder):
    job = start()
    recorder.start(job)
    pool = "__import__('multiprocessing.pool').pool.ThreadPool(4)"
    job.do(f"len({pool}.map(cuda.fake_wait_often, [50_000] * 4))")
    dropped = recorder.finish().dropped
    ((count, different),) = recorder.rows("SELECT count(*), count(DISTINCT correlation) FROM syncs")
    assert count == different == 200_000 - dropped and count >= 2**17


def test_a_wait_that_outlasts_the_window_keeps_its_line(start, recorder):
    job = start()
    recorder.start(job)
    job.send("cuda.fake_launch_long(700, 0), cuda.cuCtxSynchronize()")
    until(lambda: recorder.session.progress().records)
    recorder.finish()
    assert recorder.rows("SELECT frame > 0 FROM syncs") == [(1,)]


def test_a_sub_interpreter_gets_its_own_line_or_the_line_that_entered_it(start, recorder, python, cuda_fakes):
    job = start(python)
    if not job.do("bool(__import__('importlib.util').util.find_spec('_testcapi'))"):
        pytest.skip("this Python has no _testcapi")
    recorder.start(job)
    job.do(f"in_sub_interpreters({str(cuda_fakes)!r})")
    recorder.finish()
    innermost = [stack.rpartition(" ")[2].rpartition(":")[0] for stack in stacks_of(recorder.path, "sub")]
    own = [f"sub{number}.py:<module>" for number in range(3)]
    assert innermost == (own if job.do("sys.version_info >= (3, 12)") else [f"{JOB}:in_sub_interpreters"] * 3)


def test_a_launched_command_has_its_lines_and_ends_well_while_its_threads_launch(
    cuda_fakes, tmp_path, python
):
    script, path = tmp_path / "job.py", tmp_path / "t.gpumon"
    script.write_text(f"{JOB.read_text()}\nlaunch_until_the_end(4); every_call(); sys.exit(7)")
    command = [python, "-S", RUNNER, cuda_fakes, script]
    session = Session(Options(duration_seconds=None), lambda: TraceFile(path, DEFAULT_KINDS), command=command)
    session.start()
    assert session.child.wait(60) == 7
    assert session.result().processes[0].cut_short is None
    assert rightly_placed(path) == 4


def test_the_sanitizers_find_nothing_in_traces_of_busy_threads(start, recorder, monkeypatch, capfd):
    agent, environment = sanitized_agent()
    monkeypatch.setattr("gpumon.recording.targets.attach.client.agent_path", lambda: agent)
    job = start(env=environment)
    job.do("launch_until_the_end(3)")
    for _ in range(2):
        recorder.start(job)
        job.do("every_shape()", "backward_passes()")
        assert recorder.finish().finalized
        assert rightly_placed(recorder.path) > 300
    assert job.do("cupti.fake_callbacks_enabled()") == 0
    assert not capfd.readouterr().err


def test_a_greenlet_has_its_own_stack(start, recorder):
    greenlet = pytest.importorskip("greenlet")
    job = start(env={"PYTHONPATH": greenlet.__path__[0] + "/.."})
    recorder.start(job)
    job.do("in_greenlets()")
    recorder.finish()
    assert rightly_placed(recorder.path) == 6


def test_an_old_python_gets_launch_times_and_a_note(start, recorder, program):
    job = start(program(f"conda-python{VERSIONS[0]}"))
    recorder.start(job)
    job.do("every_call()")
    assert "CPython 3.10 to 3.15" in recorder.finish().note
    assert recorder.rows("SELECT DISTINCT frame, launch_ns > 0 FROM kernels") == [(0, 1)]


def test_a_debug_build_gets_no_stack(start, recorder, program, tmp_path):
    marker = tmp_path / "debug.so"
    source = b"void _Py_NegativeRefcount(void) {}"
    subprocess.run([program("cc"), "-shared", "-xc", "-", "-o", marker], input=source, check=True)
    job = start(env={"LD_PRELOAD": str(marker)})
    recorder.start(job)
    job.do("every_call()")
    assert "no debug build" in recorder.finish().note
    assert recorder.rows("SELECT count(*) FROM frames") == [(0,)]


def test_a_program_that_is_not_python_gets_launch_times(cuda_process, recorder):
    target = cuda_process()
    recorder.start(target)
    target.do("launch 3", "graph")
    assert recorder.finish().note is None
    work = load(recorder.path).gpu
    assert (work.frame.tolist(), (work.queued >= 0).tolist()) == ([0] * 6, [True] * 6)


def test_without_the_word_only_waits_have_callbacks_and_nothing_is_left_from_an_earlier_trace(
    start, recorder
):
    job = start()
    for kinds, callbacks in (
        (DEFAULT_KINDS, 12),
        (frozenset({"kernels"}), 0),
        (DEFAULT_KINDS - {"launches"}, 4),
    ):
        recorder.start(job, kinds=kinds)
        assert job.do("every_call()", "cupti.fake_callbacks_enabled()") == callbacks
        recorder.finish()
    assert recorder.rows("SELECT DISTINCT frame, launch_ns FROM kernels") == [(0, 0)]
    assert recorder.rows("SELECT frame FROM syncs") == [(0,)] * 3
    assert recorder.rows("SELECT count(*) FROM frames") == [(0,)]


def test_launches_alone_are_refused():
    with pytest.raises(InvalidInputError, match="add kernels"):
        Options(kinds=frozenset({"launches", "stacks"}))


def test_a_record_that_comes_after_its_note_is_overwritten_gets_nothing(start, recorder):
    job = start()
    recorder.start(job)
    job.do(
        "cuda.fake_launch_overtaken(kernel('lost'), 2**20)", "cuda.fake_launch_overtaken(here(), 2**20 - 1)"
    )
    recorder.finish()
    assert recorder.rows("SELECT frame > 0, launch_ns > 0 FROM kernels") == [(0, 0), (1, 1)]


def test_ever_new_stacks_take_bounded_memory_and_rows(start, recorder, monkeypatch):
    monkeypatch.setattr(chrometrace, "MOST_FRAMES", 100)
    job = start()
    recorder.start(job)
    before = psutil.Process(job.pid).memory_info().rss
    job.do("ever_new_stacks(20_000)")
    traced = recorder.finish()
    assert psutil.Process(job.pid).memory_info().rss < before + (16 << 20)
    assert ("too many different stacks" in traced.note, traced.records) == (True, 20_000)
    assert recorder.rows("SELECT count(*) FROM frames") == [(100,)]
    assert not recorder.rows(
        "SELECT * FROM kernels JOIN frames ON id = frame WHERE file NOT GLOB '[0-9]*.py'"
    )


def test_launches_and_samples_share_one_table_of_frames(start, recorder):
    job = start()
    recorder.start(job, kinds=DEFAULT_KINDS | {"stacks"})
    await_samples(job.pid)
    launches = job.do("every_shape()")
    recorder.finish()
    assert rightly_placed(recorder.path) == launches
    assert (str(RUNNER), "main") in recorder.rows(
        "SELECT file, function FROM stacks JOIN frames ON id = frame"
    )


def test_only_a_blamed_line_keeps_its_text_though_the_process_has_ended(start, recorder):
    job = start()
    session = recorder.start(job)
    job.do("stall()")
    job.process.stdin.close()
    session.result()
    quoted = {each.location.text for each in advice.advise(load(recorder.path)).findings if each.location}
    assert 'cuda.fake_launch(kernel("late"))  # planted' in quoted
    assert {text for (text,) in recorder.rows("SELECT text FROM frames WHERE text IS NOT NULL")} == quoted


@needs_root
def test_a_line_is_read_with_the_rights_of_the_process(start, recorder, program, job_folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(advice, "blamed_frames", lambda trace: set(trace.samples.frames))
    for name, mode in ("open.py", 0o644), ("closed.py", 0o640):
        (job_folder / name).write_text(f"the text of {name}\n")
        (job_folder / name).chmod(mode)
    runner, script = (shutil.copy(each, job_folder) for each in (RUNNER, JOB))
    ids = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    job = start(program(f"conda-python{VERSIONS[-1]}"), runner=runner, script=script, cwd=job_folder, **ids)
    recorder.start(job)
    for name in "open.py", "closed.py":
        job.do(f"exec(compile('cuda.fake_launch(here())', {name!r}, 'exec'))")
    recorder.finish()
    assert recorder.rows("SELECT file, text FROM kernels JOIN frames ON id = frame") == [
        ("open.py", "the text of open.py"),
        ("closed.py", None),
    ]
