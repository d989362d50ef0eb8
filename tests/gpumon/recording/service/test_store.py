import os
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from gpumon.errors import LimitError
from gpumon.recording.options import Caller, Options
from gpumon.recording.service.model import Requester, StoredTrace, TracedProcess
from gpumon.recording.service.store import TraceMetadata, TraceStore
from gpumon.recording.service.tracer import MIB, TraceLimits, Tracer
from gpumon.recording.sources.catalog import KINDS
from gpumon.traces.loading import load
from tests.gpumon.analysis.traces import Writer

TRACE = StoredTrace("a1", "done", "uid 7", 1.0, 5.0, ("kernels",), (TracedProcess(9, "job"),), 5.0, 1)
VERSION_1 = Path(__file__).parents[3] / "data/traces/stored-version-1.tar.gz"
ADMIN = Requester("admin", None)


@pytest.fixture
def store(tmp_path):
    store = TraceStore(tmp_path / "traces")
    store.save(TraceMetadata(TRACE, Caller(7, 8), by_admin=False))
    store.path(TRACE.id).write_bytes(b"x")
    return store


def reopened(store, disk_bytes=100 * MIB):
    return Tracer(store.folder, TraceLimits(10, 2, MIB, disk_bytes), offered=KINDS, feed=None)


def test_a_finished_trace_comes_back_as_it_was_and_to_its_owner_only(store):
    traces = reopened(store)
    assert traces.all(Requester("owner", Caller(7, 8))) == traces.all(ADMIN) == [TRACE]
    assert traces.all(Requester("stranger", Caller(6, 8))) == []


@pytest.mark.parametrize("note", ["", "[]", '{"trace": {"processes": []}}'])
def test_damaged_metadata_hides_its_own_trace_and_deletes_nothing(store, note, caplog):
    (store.folder / "b2.json").write_text(note)
    store.path("b2").write_bytes(b"x")
    assert reopened(store).all(ADMIN) == [TRACE]
    assert ("b2.json is damaged" in caplog.text, store.path("b2").exists()) == (True, True)


def test_a_full_store_or_disk_refuses_before_anything_starts(store, monkeypatch):
    with pytest.raises(LimitError, match="limit of 1 MiB: delete some"):
        reopened(store, MIB).start([os.getpid()], Options(), ADMIN)
    usage = shutil.disk_usage(store.folder)._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LimitError, match=r"disk .* is full"):
        reopened(store).start([os.getpid()], Options(), ADMIN)


def test_what_a_killed_recorder_left_in_its_log_is_in_the_file_served(store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "live")) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n); INSERT INTO t VALUES (42);")
        for suffix in ("", "-wal"):
            shutil.copy(tmp_path / f"live{suffix}", f"{store.path(TRACE.id)}{suffix}")
    download = shutil.copy(reopened(store).file(TRACE.id, ADMIN), tmp_path / "download")
    with closing(sqlite3.connect(download)) as reader:
        assert reader.execute("SELECT n FROM t").fetchall() == [(42,)]


def test_traces_stored_by_the_first_release_become_private_and_open_whole(tmp_path):
    with tarfile.open(VERSION_1) as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "traces"
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    traces = Tracer(folder, TraceLimits(10, 2, MIB, 100 * MIB), offered=KINDS, feed=None)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    killed, finished = traces.all(Requester("owner", Caller(61001, 61001)))
    assert (killed.error, finished.error) == ("the daemon died as it recorded", None)
    for trace, records in ((killed, 300), (finished, 500)):
        assert (trace.state, [each.records for each in trace.processes]) == ("done", [records])
        assert len(load(traces.file(trace.id, ADMIN)).gpu) == records


def test_metadata_is_private(store):
    assert (store.folder / "a1.json").stat().st_mode & 0o777 == 0o600


def test_an_unfinished_trace_is_counted_again_while_its_recorder_writes(store):
    unfinished, writer = TRACE._replace(id="b2", error="the daemon died"), Writer(store.path("b2"))
    writer.database.commit()
    writer.database.execute("PRAGMA journal_mode = WAL")
    for expected in (2, 4):
        writer.kernel(0, 10)
        writer.copy(10, 10)
        writer.database.commit()
        assert {each.pid: each.records for each in store.measured(unfinished).processes} == {
            9: 0,
            100: expected,
        }
    writer.close()
