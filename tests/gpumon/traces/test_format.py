"""Format 2 as the real writer makes it, and format 1 as it was released."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from gpumon.analysis.advice import advise, analyse
from gpumon.analysis.summary import summarise
from gpumon.clock import boot_id
from gpumon.errors import NotFoundError
from gpumon.traces.kinds import CUPTI_KINDS, SYNCS, RecordColumn, RecordKind
from gpumon.traces.loading import load, select
from gpumon.traces.sampled import Frame
from gpumon.traces.schema import Device, TraceHost, record_tables
from gpumon.traces.sink import RecordBatch, Traced
from gpumon.traces.writer import TraceFile
from gpumon_exporters.report import chrome, timeline
from tests.fakes.targets.fixtures import query
from tests.gpumon.analysis.traces import REAL, nanoseconds
from tests.harness import contents, run_gpumon

FORMAT_1 = REAL / "blocking-sync.gpumon"
KINDS = frozenset({"kernels", "copies", "api"})
STACKS = RecordKind(
    "stacks", "events", "sampled events", (RecordColumn("name"), RecordColumn("line", "from 1"))
)


def add(file, table, name, start, length, host=0, **values):
    """One record of process 7. Times are microseconds."""
    values |= {"start_ns": nanoseconds(start), "end_ns": nanoseconds(start + length), "name": 0}
    columns = {column: np.array([value]) for column, value in values.items()}
    file.batch(RecordBatch(pid=7, table=table, columns=columns, names=[name], host=host))


def process(start, end, name="train", **identity):
    return Traced(pid=7, name=name, start_ns=nanoseconds(start), end_ns=nanoseconds(end), **identity)


def write_two_hosts(path):
    """Each host has a process 7, with the same stream, thread and correlation. The second begins later."""
    file = TraceFile(path, KINDS)
    file.host(
        TraceHost(id=1, name="node2", boot_id="boot2", clock_offset_ns=-2_500_000, clock_error_ns=40_000)
    )
    ranks = [
        process(0, 1000, start_ticks=500, job="81", rank=0),
        process(600, 1000, start_ticks=500, job="81", rank=1, host=1, dropped=3),
    ]
    for host, (start, kernel) in enumerate([(100, "first"), (700, "second")]):
        file.device(Device(id=host, model="H100", host=host))
        file.process(ranks[host])
        add(file, "calls", "cudaLaunchKernel", start - 20, 10, host, thread=7, correlation=1)
        add(file, "kernels", kernel, start, 100, host, device=host, stream=7, correlation=1)
    file.close(ranks)
    return path


@pytest.fixture(params=["written", "stored"])
def two_hosts(request, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    return REAL / "two-hosts.gpumon" if request.param == "stored" else write_two_hosts(tmp_path / "t.gpumon")


def test_hosts_and_identities_are_stored(tmp_path):
    path = write_two_hosts(tmp_path / "t.gpumon")
    assert query(path, "PRAGMA user_version") == [(2,)]
    assert query(path, "SELECT * FROM hosts") == [
        (0, socket.gethostname(), boot_id(), 0, 0),
        (1, "node2", "boot2", -2_500_000, 40_000),
    ]
    assert query(
        path,
        "SELECT kernels.pid, processes.host, devices.host, start_ticks, job, rank FROM kernels "
        "JOIN processes ON process = processes.id JOIN devices ON device = devices.id",
    ) == [(7, 0, 0, 500, "81", 0), (7, 1, 1, 500, "81", 1)]


def test_every_column_of_format_1_keeps_its_name_type_and_position(two_hosts):
    def columns(path, table):
        return query(path, f"SELECT name, type FROM pragma_table_info('{table}')")

    for (table,) in query(FORMAT_1, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        released = columns(FORMAT_1, table)
        assert columns(two_hosts, table)[: len(released)] == released


def test_one_pid_on_two_hosts_has_two_windows_and_its_own_launches(two_hosts):
    trace = load(two_hosts)
    summary = summarise(trace)
    assert [device.breakdown.idle_seconds for device in summary.devices] == [900e-6, 300e-6]
    assert trace.launchers(trace.gpu).tolist() == [0, 1]
    assert [warning.partition(":")[0] for warning in summary.warnings] == ["Process 7 on node2"]


def test_a_pid_selects_every_process_that_has_it_and_a_device_only_its_own(two_hosts):
    trace = load(two_hosts)
    assert [each.host for each in summarise(select(trace, pids=[7])).processes] == ["node1", "node2"]
    second = summarise(select(trace, devices=[1]))
    assert ([each.rank for each in second.processes], second.api_calls[0].calls) == ([1], 1)
    with pytest.raises(NotFoundError, match=r"no process 8; it has 7$"):
        select(trace, pids=[8])


def test_the_report_names_the_hosts(two_hosts):
    text = " ".join(run_gpumon("report", two_hosts).stdout.split())
    assert "2 ranks of train on 2 hosts" in text and "Device 1 (H100) on node2" in text
    assert "node1" not in run_gpumon("report", two_hosts, "--device", 1).stdout
    assert json.loads(run_gpumon("report", two_hosts, "--json").stdout)["processes"][1] == {
        "parent_pid": None,
        "pid": 7,
        "name": "train",
        "dropped_records": 3,
        "cut_short": None,
        "note": None,
        "host": "node2",
        "job": "81",
        "rank": 1,
    }


def test_the_timeline_and_the_export_keep_the_two_processes_apart(two_hosts):
    trace = load(two_hosts)
    groups = timeline.pack(trace, trace, analyse(trace), [])["groups"]
    assert {group["label"]: [row["label"] for row in group["rows"]] for group in groups} == {
        "Rank 0: train (7 on node1)": ["Thread 7"],
        "Rank 1: train (7 on node2)": ["Thread 7"],
        "Rank 0: Device 0 H100 on node1": ["Stream 7 (rank 0)"],
        "Rank 1: Device 1 H100 on node2": ["Stream 7 (rank 1)"],
    }
    events = json.loads("".join(chrome.render(trace)))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(names[event["pid"]], event["ts"]) for event in events if event["ph"] == "s"] == [
        ("Rank 0: train (7 on node1)", 80),
        ("Rank 1: train (7 on node2)", 680),
    ]


def test_a_pid_that_is_used_again_is_another_process(tmp_path):
    file = TraceFile(tmp_path / "t.gpumon", KINDS)
    old, new = process(0, 100, "old", start_ticks=1), process(5000, 5100, "new", start_ticks=2)
    add(file, "kernels", "before its description", 0, 100)
    file.process(old)
    file.process(new)
    add(file, "kernels", "later", 5000, 100)
    file.close([old, new])
    owners = "SELECT processes.name FROM kernels JOIN processes ON process = id ORDER BY kernels.start_ns"
    assert query(file.path, owners) == [("old",), ("new",)]
    assert advise(load(file.path)).findings == []


def test_records_of_a_process_that_was_never_described_keep_their_pid(tmp_path):
    file = TraceFile(tmp_path / "t.gpumon", KINDS)
    add(file, "kernels", "gemm", 0, 100)
    file.flush()
    assert [each.pid for each in load(file.path).processes] == [7]
    file.close([])


def test_work_and_waits_are_read_with_their_frames_and_the_delay_after_their_launch(tmp_path):
    file = TraceFile(tmp_path / "t.gpumon", KINDS)
    file.frames([Frame(1, 0, "train.py", "<module>", 9), Frame(2, 1, "train.py", "step", 4)])
    add(file, "kernels", "known", 100, 10, frame=2, launch_ns=nanoseconds(70))
    add(file, "kernels", "unknown", 200, 10, frame=0, launch_ns=0)
    add(file, "kernels", "before its launch", 300, 10, frame=1, launch_ns=nanoseconds(301))
    add(file, "kernels", "no such frame", 400, 10, frame=2**32 + 1)
    wait = {"start_ns": nanoseconds(500), "end_ns": nanoseconds(600), "stream": 7, "correlation": 1}
    file.batch(RecordBatch.of(7, SYNCS, [wait | {"kind": 3, "frame": 2}]))
    file.close([process(0, 1000)])
    trace = load(file.path)
    assert (trace.gpu.frame.tolist(), trace.gpu.queued.tolist()) == ([2, 0, 1, 0], [30_000, -1, 0, -1])
    assert [frame.line for frame in trace.samples.stack(trace.cpu.frame[0])] == [9, 4]


@pytest.mark.parametrize("path", [FORMAT_1, REAL / "two-hosts.gpumon"])
def test_a_file_from_before_launches_were_recorded_has_neither_frames_nor_delays(path):
    work = load(path).gpu
    assert (set(work.frame.tolist()), set(work.queued.tolist())) == ({0}, {-1})


def test_a_source_declares_its_own_kind_and_the_reader_skips_it(tmp_path):
    file = TraceFile(tmp_path / "t.gpumon", frozenset({"stacks", "kernels"}))
    file.declare(STACKS)
    add(file, "events", "main", 0, 10, line=12)
    file.declare(STACKS)
    add(file, "kernels", "gemm", 0, 100)
    file.close([process(0, 100)])
    assert query(file.path, "SELECT pid, text, line, process FROM events JOIN names ON name = id") == [
        (7, "main", 12, 1)
    ]
    assert query(file.path, "SELECT recorded FROM trace") == [("kernels,stacks",)]
    assert summarise(load(file.path)).records == 1
    for path, further in (file.path, ["events"]), (FORMAT_1, []):
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            assert record_tables(database) == [kind.table for kind in CUPTI_KINDS] + further


def test_a_format_1_file_is_reported_on_and_never_rewritten(tmp_path):
    (folder := tmp_path / "traces").mkdir()
    path = shutil.copy(FORMAT_1, folder / "old.gpumon")
    done = run_gpumon(
        "report", path, "--json", "--html", tmp_path / "page.html", "--chrome", tmp_path / "out"
    )
    document = json.loads(done.stdout)
    assert [(each["pid"], each["host"], each["job"], each["rank"]) for each in document["processes"]] == [
        (*row, None, None) for row in query(FORMAT_1, "SELECT pid, host FROM processes, trace")
    ]
    assert query(FORMAT_1, "PRAGMA user_version") == [(1,)]
    assert contents(folder) == {path.name: FORMAT_1.read_bytes()}


def test_the_kinds_load_no_numpy_or_dataclasses():
    code = "import sys, gpumon.traces.kinds; sys.exit(bool({'numpy', 'dataclasses'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
