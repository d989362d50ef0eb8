"""A session with a source that only reads: alone, beside CUPTI, and where either of them can't run."""

import shutil
import subprocess
import sys
import threading
import time
from unittest.mock import Mock

import pytest

from gpumon.errors import InvalidInputError, NotPermittedError, UnavailableError
from gpumon.model import Driver, Gpu, Process, Snapshot
from gpumon.recording.options import Options
from gpumon.recording.session import Session
from gpumon.recording.sources import catalog
from gpumon.recording.sources.cupti import agents
from gpumon.recording.targets import target as targets
from gpumon.traces.loading import load
from gpumon.traces.sink import Traced
from gpumon.traces.writer import TraceFile
from tests.fakes.nvml.scenario import FakeProcess
from tests.fakes.targets import ticks
from tests.fakes.targets.fixtures import query, until
from tests.harness import copy_library

TICKS, BOTH = frozenset({"ticks"}), frozenset({"ticks", "kernels"})
BROKEN = "the clock is broken: wind it"


@pytest.fixture(autouse=True)
def tick_source(monkeypatch):
    monkeypatch.setattr(catalog, "SOURCES", [ticks.TickSource, *catalog.SOURCES])


@pytest.fixture
def plain_process(cuda_fakes):
    """Starts a process with no CUDA, with these variables."""
    started = []

    def start(**environment):
        started.append(subprocess.Popen([shutil.which("sleep"), "100"], env=environment))
        until(lambda: targets.read_status(started[-1].pid)["State"][0] == "S")
        return started[-1]

    yield start
    for each in started:
        each.kill()
        each.wait()


def launch(path, command, **settings):
    options = Options(**settings)
    session = Session(options, lambda: TraceFile(path, options.kinds), command=command)
    session.start()
    return session


def test_without_cupti_the_session_has_its_own_window_and_rows(plain_process, recorder):
    process, asked = plain_process(), time.time_ns()
    result = recorder.begin(process, kinds=TICKS, delay_seconds=0.2, duration_seconds=0.3).result()
    [(pid, name, start, end, cut_short, note)] = recorder.rows(
        "SELECT pid, name, start_ns, end_ns, cut_short, note FROM processes"
    )
    assert (pid, name, cut_short, note) == (process.pid, "sleep", None, None)
    assert start - asked >= 2e8 and end - start >= 3e8
    assert recorder.rows("SELECT recorded, start_ns, end_ns FROM trace") == [("ticks", start, end)]
    inside = f"SELECT count(*) FROM ticks WHERE threads = 1 AND start_ns BETWEEN {start} AND {end}"
    assert recorder.rows(inside) == [(result.records,)] != [(0,)]
    load(recorder.path)


def test_without_cupti_a_cuda_process_is_not_touched(cuda_process, recorder):
    target = cuda_process("work 1")
    assert recorder.record(target, kinds=TICKS).records
    assert "gpumon" not in targets.read_text(target.pid, "maps")


def test_without_cupti_the_readings_are_of_the_gpus_that_list_the_process(plain_process, recorder):
    process = plain_process()
    used = Gpu(1, "GPU-used", {"power_watts": 70}, processes=(Process(process.pid, 1),))
    snapshot = Snapshot(1, "node", Driver("up"), (Gpu(0, "GPU-other", {"power_watts": 1}), used))
    recorder.begin(process, kinds=TICKS, duration_seconds=0.2, feed=lambda: snapshot).result()
    assert recorder.rows("SELECT uuid, value FROM readings JOIN devices ON device = id") == [("GPU-used", 70)]


def test_without_cupti_the_trace_ends_with_its_process(plain_process, recorder):
    session = recorder.start(process := plain_process(), kinds=TICKS)
    process.kill()
    assert session.wait(30)
    assert session.result().processes[0].cut_short == "the process ended"


def test_without_cupti_a_command_is_recorded_with_no_agent(cuda_fakes, tmp_path):
    command = ["sh", "-c", 'sleep 0.5; test -z "$CUDA_INJECTION64_PATH"']
    session = launch(tmp_path / "t.gpumon", command, kinds=TICKS, duration_seconds=None)
    assert session.child.wait(30) == 0
    [process] = session.result().processes
    assert (process.pid, process.cut_short, process.records > 0) == (session.child.pid, None, True)


def test_the_opt_out_covers_every_source(plain_process, recorder):
    with pytest.raises(NotPermittedError, match="opted out"):
        recorder.begin(plain_process(GPUMON_NO_TRACE="1"), kinds=TICKS)


def test_two_sources_share_one_window_and_one_row(cuda_process, recorder):
    result = recorder.begin(cuda_process("work 1"), kinds=BOTH, duration_seconds=0.3).result()
    [process] = result.processes
    assert (process.finalized, process.cut_short, process.note) == (True, None, None)
    [(kernels, polls)] = recorder.rows("SELECT count(*), (SELECT count(*) FROM ticks) FROM kernels")
    assert kernels and polls and process.records == kernels + polls
    assert recorder.rows("SELECT cupti_version IS NOT NULL FROM processes") == [(1,)]


@pytest.mark.parametrize(
    ("step", "cut_short", "note"),
    [
        ("refuse", None, f"ticker could not record it: {BROKEN}"),
        ("start", None, f"ticker could not record it: {BROKEN}"),
        ("poll", f"ticker: {BROKEN}", None),
    ],
)
def test_a_source_that_fails_says_why_and_cupti_goes_on(cuda_process, recorder, step, cut_short, note):
    target = cuda_process("work 1", env={"FAKE_TICKS": step})
    [process] = recorder.begin(target, kinds=BOTH, duration_seconds=0.3).result().processes
    assert recorder.rows("SELECT cut_short, note FROM processes") == [(cut_short, note)]
    assert process.finalized and recorder.rows("SELECT 1 FROM kernels")


@pytest.mark.parametrize("why", ["not a CUDA process", "another profiler"])
def test_where_cupti_refuses_it_says_why_and_the_other_goes_on(plain_process, cuda_process, recorder, why):
    target = cuda_process("profile") if why == "another profiler" else plain_process()
    assert recorder.begin(target, kinds=BOTH, duration_seconds=0.2).result().records
    [(cut_short, note)] = recorder.rows("SELECT cut_short, note FROM processes")
    assert cut_short is None and note.startswith("cupti could not record it: ") and why in note
    assert str(target.pid) not in note


@pytest.mark.parametrize(("kinds", "why"), [(BOTH, "no process used CUDA"), (TICKS, "the process ended")])
def test_a_command_that_ends_before_its_window_is_not_called_unknown(cuda_fakes, tmp_path, kinds, why):
    session = launch(tmp_path / "t.gpumon", ["true"], kinds=kinds, delay_seconds=0.3)
    session.child.wait()
    with pytest.raises(UnavailableError, match=why):
        session.result()


def test_where_cupti_fails_its_hold_is_reported_and_its_helpers_hold_nobody_up(
    cuda_process, recorder, monkeypatch
):
    quick, slow, released, load_agent = (
        cuda_process("work 1"),
        cuda_process(),
        threading.Event(),
        agents.load_agent,
    )

    def load_slowly(target, *arguments):
        if target.pid == slow.pid:
            released.wait(60)
        return load_agent(target, *arguments)

    def row():
        return next((each for each in session.progress().processes if each.pid == quick.pid), Traced(0, ""))

    monkeypatch.setattr(agents, "load_agent", load_slowly)
    session = recorder.begin(quick, slow, kinds=BOTH)
    try:
        until(lambda: row().cupti_version and row().start_ns)
        monkeypatch.setattr(agents.AgentLoader, "arrivals", Mock(side_effect=UnavailableError("it broke")))
        assert until(lambda: row().cut_short) == "cupti: it broke"
        assert row().held_seconds > 0
        session.stop()
        assert not session.wait(0.2)
    finally:
        released.set()
    session.result()
    until(lambda: not slow.has_agent_thread())


def test_a_command_that_cupti_refuses_is_recorded_by_the_other(cuda_fakes, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_INJECTION64_PATH", "/another/profiler.so")
    with pytest.raises(UnavailableError, match="unset it"):
        launch(tmp_path / "t.gpumon", ["true"])
    launch(tmp_path / "t.gpumon", ["sleep", "1"], kinds=BOTH, duration_seconds=0.1).result()
    [(name, note)] = query(tmp_path / "t.gpumon", "SELECT name, note FROM processes")
    assert name == "sleep" and "CUDA_INJECTION64_PATH is set" in note


@pytest.mark.parametrize("step", ["refuse", "start"])
def test_where_no_source_can_run_the_refusal_is_raised_with_its_fields(plain_process, recorder, step):
    with pytest.raises(UnavailableError) as caught:
        recorder.begin(plain_process(FAKE_TICKS=step), kinds=TICKS).result()
    assert (caught.value.reason, caught.value.action) == ("the clock is broken", "wind it")
    assert not recorder.path.exists()


def test_a_kind_that_no_source_declares_is_refused(recorder):
    with pytest.raises(InvalidInputError, match="can't record 'tocks': choose from kernels"):
        recorder.begin(kinds=frozenset({"tocks"}))


@pytest.mark.parametrize(
    ("environment", "rank"),
    [
        ({}, None),
        ({"RANK": "0", "WORLD_SIZE": "4", "SLURM_PROCID": "2"}, 0),
        ({"RANK": "16", "SLURM_PROCID": "2"}, 2),
        ({"SLURM_PROCID": "2"}, 2),
        ({"OMPI_COMM_WORLD_RANK": "3"}, 3),
        ({"LOCAL_RANK": "1", "PMI_RANK": "4"}, 4),
        ({"RANK": "captain"}, None),
        ({"RANK": "-1"}, None),
        ({"RANK": "9" * 30}, None),
    ],
)
def test_a_rank_is_a_number_in_the_environment(plain_process, environment, rank):
    assert targets.read_target(plain_process(**environment).pid).rank == rank


@pytest.mark.parametrize(
    ("cgroup", "job"),
    [
        ("/system.slice/slurmstepd.scope/job_81/step_0", "81"),
        ("/kubepods/pod0a1b2c3d-0000-1111-2222-333344445555/c", "0a1b2c3d-0000-1111-2222-333344445555"),
        ("/user.slice", None),
    ],
)
def test_a_row_holds_the_identity_of_its_process(cuda_process, recorder, monkeypatch, cgroup, job):
    read = targets.read_text
    monkeypatch.setattr(
        targets, "read_text", lambda pid, name: f"0::{cgroup}\n" if name == "cgroup" else read(pid, name)
    )
    target = cuda_process("work 1", env={"RANK": "5", "WORLD_SIZE": "8"})
    recorder.record(target)
    started = targets.read_identity(target.pid).start_ticks
    assert recorder.rows("SELECT start_ticks, job, rank FROM processes") == [(started, job, 5)]


def test_a_new_source_takes_one_file_and_one_line(plain_process, driver, tmp_path):
    sources = copy_library(tmp_path) / "recording/sources"
    shutil.copy(ticks.__file__, sources)
    listed = (
        (sources / "catalog.py")
        .read_text()
        .replace("    NvmlSource,\n", "    NvmlSource,\n    TickSource,\n")
    )
    (sources / "catalog.py").write_text(f"from gpumon.recording.sources.ticks import TickSource\n{listed}")

    def run(*arguments):
        environment = driver.env | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-X", "importtime", "-m", "gpumon_cli", "trace", *map(str, arguments)]
        return subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True
        )

    helped = run("--help")
    assert ",ticks" in helped.stdout and "numpy" not in helped.stderr
    process = plain_process()
    with driver.edit() as scenario:
        scenario.gpus[0].processes.append(FakeProcess(process.pid))
    run("-p", process.pid, "-d", 3, "--record", "ticks", "-o", "t.gpumon")
    assert all(query(tmp_path / "t.gpumon", f"SELECT 1 FROM {table}") for table in ("ticks", "readings"))
