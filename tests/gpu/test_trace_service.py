import os

import pytest

from tests.exporters.api.callers import open_folder, running
from tests.exporters.api.tracing import ended
from tests.fakes.targets.build import fresh_agent
from tests.fakes.targets.fixtures import query
from tests.harness import eventually

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def daemon():
    fresh_agent()
    with open_folder() as folder, running(folder, "--tracing", env=os.environ) as daemon:
        yield daemon.ready()
        print(daemon.log)


def assert_still_training(job):
    steps, _ = job.progress()
    eventually(lambda: job.progress()[0] > steps)


def test_a_trace_started_over_rest_downloads(daemon, training, tmp_path):
    # The job has only just begun, so the readings may still be those of another test's.
    request = {"pids": [training.pid], "duration_seconds": 1}
    reply = daemon.admin.post("/traces", json=request)
    assert reply.status_code == 201, reply.text
    route = f"/traces/{reply.json()['id']}"
    trace = ended(daemon.admin, route)
    assert (trace["state"], trace["processes"][0]["cut_short"]) == ("done", None), trace

    path = tmp_path / "trace.gpumon"
    path.write_bytes(daemon.admin.get(f"{route}/file").raise_for_status().content)
    summary = daemon.admin.get(f"{route}/summary").raise_for_status().json()
    ((kernels,),) = query(path, "SELECT count(*) FROM kernels")
    assert kernels == sum(row["calls"] for row in summary["kernels"]) > 100
    assert query(path, "SELECT value FROM readings WHERE reading = 'power_watts'")
    assert_still_training(training)


def test_a_watchs_kernels_show_in_the_metrics(daemon, training):
    request = {"pid": training.pid, "interval_seconds": 0.5}
    reply = daemon.admin.post("/watches", json=request)
    assert reply.status_code == 201, reply.text
    route = f"/watches/{training.pid}"
    watch = eventually(
        lambda: ((now := daemon.admin.get(route).json())["windows"] > 1 or now["error"]) and now
    )
    metrics = daemon.metrics()
    daemon.admin.delete(route).raise_for_status()

    assert watch["error"] is None
    seconds = {
        each.labels["kernel"]: each.value
        for each in metrics.find("gpumon_kernel_seconds_total", pid=training.pid)
    }
    print(watch, seconds)
    assert 3 < len(seconds) <= 21
    assert 0.05 < sum(seconds.values()) / metrics.value("gpumon_watch_seconds_total", pid=training.pid) < 1.5
    assert sum(each.value for each in metrics.find("gpumon_kernel_launches_total", pid=training.pid)) > 100
    assert_still_training(training)
