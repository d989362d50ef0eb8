"""The real daemon, with a wrong clock, a damaged file, a stubborn reader, other users and a crowd."""

import json
import os
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from gpumon.history.files import open_to_write
from gpumon.history.schema import FILE_NAME
from tests.fakes.history import DAY, HOUR, hours, pages_of, write_version_1, zero
from tests.fakes.nvml.scenario import FakeProcess
from tests.harness import eventually, gpumon_after, run_gpumon

NOBODY = 65534
# It imports all that it needs first, since the interpreter may lie in root's own folder.
AS_NOBODY = f"""
import os, queue, _strptime, encodings.idna, encodings.utf_8_sig
import gpumon_cli.commands.usage, gpumon_cli.usage.daemons
from gpumon_cli.main import main
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
raise SystemExit(main())
"""


def with_clock_ahead(seconds):
    return gpumon_after(f"import time; real = time.time; time.time = lambda: real() + {seconds}")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / FILE_NAME


@pytest.fixture
def start(driver, spawn, serve, tmp_path):
    with driver.edit() as scenario:
        scenario.gpus[0].processes.append(FakeProcess(spawn().pid, sm=80))
    return lambda *args, **options: serve(*args, env=driver.env, folder=tmp_path, **options).ready()


def usage(daemon, query="since=0"):
    return daemon.http.get(f"/api/v1/usage?{query}").raise_for_status().json()


def held(report):
    return {row["user"]: row["gpu_seconds"] for row in report["rows"]}


def causes(daemon):
    return [event["cause"] for event in daemon.http.get("/api/v1/events").json()]


def run_briefly(daemon):
    """Gives the GPU time that it booked, at least."""
    booked = eventually(lambda: daemon.metrics().value("gpumon_workload_gpu_seconds_total"))
    assert daemon.stop() == 0
    return booked


@pytest.mark.parametrize("days", [365, -365])
def test_a_start_with_a_wrong_clock_deletes_nothing_and_its_own_use_is_found(start, file, days):
    write_version_1(file, hours(time.time(), 30 * 24))
    wrong = start(command=with_clock_ahead(days * DAY))
    eventually(lambda: wrong.http.get("/api/v1/history").json()["gpus"])  # compaction follows the first write
    booked = run_briefly(wrong)

    right = start()
    eventually(lambda: "clock-jumped" in causes(right))  # its first write finds that
    assert held(usage(right, "since=31d")).get("alice") == 30 * DAY
    recent = [row for row in usage(right, "since=5m&by=process")["rows"] if row["process"] == "trainer"]
    assert sum(row["gpu_seconds"] for row in recent) >= booked
    assert [row["last_seen_timestamp_seconds"] for row in recent] == [pytest.approx(time.time(), abs=300)]


def test_damage_to_an_empty_table_costs_no_use(start, file):
    write_version_1(file, hours(time.time(), 100))
    zero(file, pages_of(file, "events")[0])
    daemon = start()
    report = usage(daemon)
    assert held(report).get("alice") == 100 * HOUR
    assert "damaged" not in [gap["cause"] for gap in report["gaps"]]
    assert "history-damaged" in causes(daemon)


def test_damage_that_a_request_meets_is_repaired_and_named_as_a_gap(start, file):
    write_version_1(file, hours(time.time(), 1000))
    start().stop()
    daemon = start()
    zero(file, pages_of(file, "owner_usage")[3])
    assert "damaged" in daemon.http.get("/api/v1/usage?since=0").json()["detail"]
    eventually(lambda: "history-damaged" in causes(daemon))
    report = usage(daemon)
    (gap,) = [gap for gap in report["gaps"] if gap["cause"] == "damaged"]
    missing = 1000 * HOUR - held(report).get("alice", 0)
    assert 0 < missing <= gap["until_timestamp_seconds"] - gap["since_timestamp_seconds"] < 200 * HOUR


@pytest.mark.parametrize("written_by", ["the first release", "this version"])
def test_a_reader_that_outlasts_a_restart_stops_nothing(start, file, written_by):
    write_version_1(file, hours(time.time(), 10))
    if written_by == "this version":
        run_briefly(start())
    with closing(sqlite3.connect(file)) as reader:
        query = reader.execute("SELECT * FROM owner_usage")
        query.fetchone()
        daemon = start()
        assert daemon.metrics().value("gpumon_history_up") == 1
        before = usage(daemon)["total"]["gpu_seconds"]
        booked = run_briefly(daemon)
        assert len(query.fetchall()) >= 9
    after = json.loads(run_gpumon("usage", "--json", "--state-dir", file).stdout)
    assert after["total"]["gpu_seconds"] > before
    assert after["total"]["gpu_seconds"] >= 10 * HOUR + booked


@pytest.mark.parametrize("flag", ["--history", "--no-history"])
def test_the_files_of_an_earlier_version_become_private(start, file, flag):
    write_version_1(file, hours(time.time(), 1))
    write_version_1(file.with_name(f"{FILE_NAME}.damaged-20260101T000000Z-1"), [])
    start(flag, umask=0)
    assert [each.name for each in file.parent.iterdir() if each.stat().st_mode & 0o077] == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_an_ordinary_user_gets_a_root_daemons_history_only_through_it(start):
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        token, state, socket = (Path(name, part) for part in ("token", "state", "socket"))
        token.write_text("r" * 32)
        write_version_1(state / FILE_NAME, hours(time.time(), 2))
        daemon = start("--state-dir", state, "--socket", socket, "--read-token-file", token)

        def ask(*args, **settings):
            env = os.environ | {"XDG_STATE_HOME": name} | settings
            return run_gpumon("usage", "--json", *args, env=env, command=[sys.executable, "-c", AS_NOBODY])

        assert "not yours to read" in ask("--state-dir", state, GPUMON_SOCKET="none").stderr
        assert "--token-file" in ask(GPUMON_SOCKET=str(socket)).stderr
        for args in ((), ("--state-dir", state)):
            result = ask("--token-file", token, *args, GPUMON_SOCKET=str(socket))
            assert result.returncode == 0, result.stderr
            assert held(json.loads(result.stdout))["alice"] == 2 * HOUR
        daemon.stop()


@pytest.mark.parametrize(
    "title", ["serve:model=m,api_key=hunter2", "serve pw=hunter2 /" + "x" * 100_000], ids=len
)
def test_secrets_that_an_earlier_version_stored_are_neither_served_nor_kept(start, file, title):
    write_version_1(file, hours(time.time(), 2), process=title)
    offline = run_gpumon("usage", "--json", "--by", "process", "--state-dir", file)
    daemon = start()
    for report in (json.loads(offline.stdout), usage(daemon, "by=process")):
        assert [row["process"] for row in report["rows"] if row["user"] == "alice"] == ["serve"]
    assert [each.name for each in file.parent.iterdir() if b"hunter2" in each.read_bytes()] == []


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_a_crowd_of_large_reports_takes_little_memory_and_gives_it_back(start, file):
    write_version_1(file, hours(time.time() - 4 * DAY, 1))
    with closing(sqlite3.connect(file)) as db:
        db.executescript("""
            WITH RECURSIVE ids (id) AS (SELECT 2 UNION ALL SELECT id + 1 FROM ids WHERE id < 100000)
            INSERT INTO processes SELECT ids.id, ids.id, 1, 1, name, last_seen FROM ids, processes;
            INSERT INTO process_usage
            SELECT 3600, last_seen, id, 8, 4, 0, 0, 900, id FROM processes WHERE id > 1""")
    open_to_write(file).close()  # or a slow start would leave each request to migrate a copy
    daemon = start()
    memory = psutil.Process(daemon.process.pid).memory_info
    before = memory().rss

    def ask(_):
        reply = daemon.http.get("/api/v1/usage?since=30d&by=process", timeout=300).raise_for_status()
        return reply.content.count(b'"process":"')

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [100_000] * 8
    peak = Path(f"/proc/{daemon.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak) * 1024 < 300 * 2**20
    eventually(lambda: memory().rss < before + 40 * 2**20)
