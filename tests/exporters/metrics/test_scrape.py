"""/metrics of the real daemon."""

import subprocess

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as parse_openmetrics

from tests.fakes.nvml.driver import FakeDriver
from tests.fakes.nvml.profiles import gb10, h100_mig, h100_nvlink, rtx2080, t4
from tests.fakes.nvml.scenario import FakeProcess
from tests.fakes.prometheus import Prometheus
from tests.harness import eventually


@pytest.fixture
def node(tmp_path, spawn):
    gpus = [h100_nvlink(0), h100_mig(1), rtx2080(2), t4(3), gb10(4)]
    gpus[2].values["Name"] = b'odd "name" \\ 100% \n \xff 0.0'
    wide = spawn("--password=hunter2", name=b'a"\\\xff\x1bc').pid
    for gpu in (gpus[0], gpus[2]):
        gpu.processes.append(FakeProcess(wide, sm=30))
    gpus[1].processes.append(FakeProcess(spawn().pid, gpu_instance=2))
    return FakeDriver(tmp_path, gpus)


def test_promtool_finds_nothing_to_say(node, serve, program):
    daemon = serve(env=node.env).ready()
    eventually(lambda: node.xid(0, 79) or daemon.metrics().find("gpumon_gpu_xid_errors_total"))
    check = [program("promtool"), "check", "metrics"]
    result = subprocess.run(check, input=daemon.metrics().text, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_real_prometheus_scrapes_the_daemon_with_its_token(node, serve, program, tmp_path):
    binary = program("prometheus")
    (tmp_path / "token").write_text("s3cret\n")
    daemon = serve("--read-token-file", tmp_path / "token", env=node.env).ready()
    job = {
        "job_name": "gpumon",
        "scrape_interval": "1s",
        "authorization": {"credentials_file": str(tmp_path / "token")},
        "static_configs": [{"targets": [daemon.url.removeprefix("http://")]}],
    }
    with Prometheus(binary, tmp_path / "prometheus", {"scrape_configs": [job]}) as prometheus:
        assert eventually(lambda: prometheus.query("sum(gpumon_gpu_up)"), 60) == [({}, 5)]
        assert prometheus.query('sum(gpumon_gpu_power_watts{gpu="1"})') == [({}, 561.46)]
        assert prometheus.query("sum(gpumon_mig_memory_used_bytes) / 2^20") == [({}, 3072 + 1024 + 16)]


def test_openmetrics_and_gzip_come_when_asked_for(node, serve):
    daemon = serve(env=node.env).ready()
    reply = daemon.http.get("/metrics", headers={"Accept": "application/openmetrics-text;version=1.0.0"})
    assert reply.headers["content-encoding"] == "gzip"
    assert reply.headers["content-type"].startswith("application/openmetrics-text")
    assert {family.name: family.type for family in parse_openmetrics(reply.text)}[
        "gpumon_gpu_energy_joules"
    ] == "counter"
    plain = daemon.http.get("/metrics", headers={"Accept-Encoding": "identity"})
    assert "content-encoding" not in plain.headers
    assert plain.headers["content-type"].startswith("text/plain")


def test_labels_follow_the_conventions_and_keep_names_as_text(node, serve):
    metrics = serve(env=node.env).ready().metrics()
    assert "hunter2" not in metrics.text
    assert len({(sample.name, *sorted(sample.labels.items())) for sample in metrics.samples}) == len(
        metrics.samples
    )
    for sample in metrics.samples:
        assert not {"job", "instance", "name", "host"} & set(sample.labels)
        if sample.name.startswith(("gpumon_gpu_", "gpumon_mig_")):
            assert {"gpu", "uuid"} <= set(sample.labels)
    assert metrics.value("gpumon_gpu_info", gpu=2, model='odd "name" \\ 100% \ufffd \ufffd 0.0') == 1
    assert metrics.value("gpumon_process_info", gpu=0, process='a"\\\ufffd\ufffdc') == 1
    assert len(metrics.find("gpumon_process_info")) == 3
    assert len(metrics.find("gpumon_process_resident_memory_bytes")) == 2


def test_a_process_that_ends_leaves_no_series(driver, serve, spawn):
    daemon, pid = serve(env=driver.env).ready(), spawn().pid
    with driver.edit() as scenario:
        scenario.gpus[0].processes.append(FakeProcess(pid, 2**30, sm=25))
    eventually(lambda: daemon.metrics().value("gpumon_process_utilization_ratio", pid=pid) == 0.25)
    assert daemon.metrics().value("gpumon_process_memory_used_bytes", pid=pid) == 2**30
    with driver.edit() as scenario:
        scenario.gpus[0].processes.clear()
    eventually(lambda: f'pid="{pid}"' not in daemon.metrics().text)
