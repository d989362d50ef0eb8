import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest

from gpumon.history.files import open_to_read
from gpumon.history.schema import FILE_NAME
from gpumon.history.usage import read_usage
from gpumon_cli.settings import size
from tests.fakes.nvml.scenario import FakeProcess
from tests.harness import eventually, gpumon_after, run_gpumon

# The real daemon, but it writes and compacts at every sample.
HURRY = """
import gpumon_cli.commands.serve
from gpumon.history import recorder, writer
from gpumon_cli.main import main
recorder.BATCH_SECONDS = writer.COMPACTION_SECONDS = 0
"""
HURRIED = gpumon_after(HURRY)
# Forks one for each line that it reads, which spares fifty starts of Python.
NURSERY = f"""{HURRY}
import os, sys
for _ in sys.stdin:
    pid = os.fork()
    if pid == 0:
        os._exit(main())
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@pytest.fixture
def busy(driver, spawn):
    with driver.edit() as scenario:
        scenario.gpus[0].processes += [
            FakeProcess(spawn("--token=hunter2").pid, sm=80),
            FakeProcess(spawn().pid),
        ]
    return driver


def held(daemon):
    return daemon.http.get("/api/v1/usage").raise_for_status().json()["total"]["gpu_seconds"]


def test_readings_usage_and_events_outlast_a_restart_and_arguments_are_never_stored(busy, serve):
    first = serve(env=busy.env).ready()
    eventually(lambda: busy.xid(0, 63) or first.http.get("/api/v1/events").json())
    counted = eventually(lambda: first.metrics().value("gpumon_workload_gpu_seconds_total"))
    events = first.http.get("/api/v1/events").json()
    refused = run_gpumon("serve", "--listen", "127.0.0.1:0", "--socket", "none", "--kubelet-socket", "none",
                         "--state-dir", first.folder / "state", env=busy.env)  # fmt: skip
    assert refused.returncode == 3
    assert "another gpumon daemon" in refused.stderr
    assert first.stop() == 0
    stored = (first.folder / "state" / FILE_NAME).read_bytes()
    assert b"trainer" in stored
    assert b"hunter2" not in stored

    second = serve(env=busy.env, folder=first.folder)
    assert held(second) >= counted
    assert events[0] in second.http.get("/api/v1/events").json()
    (card,) = second.http.get("/api/v1/history?since=10m&step=5&gpu=0").json()["gpus"]
    assert card["points"][0]["utilization_ratio"] == pytest.approx(0.88)
    assert card["points"][0]["timestamp_seconds"] % 5 == 0
    through_daemon = run_gpumon("usage", "--url", second.url, "--by", "process", "--since", "100y")
    assert through_daemon.stdout.count("trainer") == 2, through_daemon.stderr
    refusals = {"history?step=0": 400, "history?since=7": 400, "history?gpu=9": 404, "usage?since=now": 400}
    assert {path: second.http.get(f"/api/v1/{path}").status_code for path in refusals} == refusals


def test_a_full_disk_stops_history_alone_and_loses_nothing(busy, serve):
    daemon = serve(env=busy.env, command=HURRIED).ready()
    eventually(lambda: held(daemon))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, usual[1]))
    eventually(lambda: daemon.metrics().value("gpumon_history_up") == 0)
    assert "has stopped" in daemon.http.get("/api/v1/events").text
    stopped_at = daemon.metrics().value("gpumon_workload_gpu_seconds_total")
    eventually(lambda: daemon.metrics().value("gpumon_workload_gpu_seconds_total") > stopped_at + 0.5)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, usual)
    eventually(lambda: daemon.metrics().value("gpumon_history_up") == 1)
    eventually(lambda: abs(held(daemon) - daemon.metrics().value("gpumon_workload_gpu_seconds_total")) < 1e-6)
    assert not list((daemon.folder / "state").glob("*damaged*"))


def test_a_history_that_never_began_says_why(driver, serve, tmp_path):
    (tmp_path / "file").touch()
    daemon = serve("--state-dir", tmp_path / "file" / "state", env=driver.env).ready()
    assert daemon.http.get("/api/v1/usage").json()["detail"] == "history has stopped: Not a directory"


@pytest.mark.parametrize("flag", ["--demo", "--no-history"])
def test_workloads_are_counted_where_nothing_is_stored(busy, serve, flag):
    daemon = serve(flag, env=busy.env).ready()
    eventually(lambda: daemon.metrics().find("gpumon_workload_energy_joules_total"))
    reply = daemon.http.get("/api/v1/usage").json()
    assert reply["demo"] if flag == "--demo" else "--no-history" in reply["detail"]
    daemon.stop()
    assert not list(daemon.folder.rglob("history*"))


@pytest.mark.slow
def test_fifty_kills_each_leave_a_whole_file(busy, tmp_path):
    rng, path, kept = random.Random(1), tmp_path / "state" / FILE_NAME, 0.0

    def stored():
        with open_to_read(path) as db:
            return read_usage(db, 0, 1e10, "user").total.gpu_seconds

    flags = ["--listen=127.0.0.1:0", "--socket=none", "--kubelet-socket=none", "--interval=0.01"]
    command = [sys.executable, "-c", NURSERY, "serve", *flags, f"--state-dir={path.parent}"]
    with subprocess.Popen(command, env=busy.env, stdin=-1, stdout=-1, text=True) as nursery:
        for round in range(50):
            print(file=nursery.stdin, flush=True)
            pid = int(nursery.stdout.readline())
            try:
                if round == 0:
                    eventually(lambda: run_gpumon("usage", "--state-dir", path.parent).returncode == 0)
                if round % 3 != 1:  # these die in the midst of writing, and the others as they start
                    kept = eventually(lambda kept=kept: stored() > kept and stored())
                time.sleep(rng.uniform(0, 0.1))
            finally:
                os.kill(pid, signal.SIGKILL)
            assert int(nursery.stdout.readline()) == -signal.SIGKILL
            with open_to_read(path) as db:
                assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                usage = read_usage(db, 0, 1e10, "process")
            assert usage.total.gpu_seconds >= kept - 1e-9
            kept = usage.total.gpu_seconds
            assert sum(row.gpu_seconds for row in usage.rows) == pytest.approx(kept)
    assert not list(path.parent.glob("*damaged*"))


def test_sizes_are_read_with_their_units():
    assert [size(text) for text in ("2GB", "1.5 MiB", "512m", "2000000")] == [2e9, 1.5 * 2**20, 512e6, 2e6]
    for text in ("512", "big", "-1G"):
        with pytest.raises(ValueError, match=text):
            size(text)
