"""A query server that answers 200 with warnings and part of the fleet, as Thanos does."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fakes.prometheus import Prometheus, backfill
from tests.harness import run_gpumon

WARNING = "receive series from Addr: store-2: connection refused"
AT = 1_800_000_000


@pytest.fixture(scope="module")
def prometheus(program, tmp_path_factory):
    """Two nodes, each with a free GPU and one that is allocated and idle."""
    lines = []
    for node in ("whole", "cut"):
        here = f'job="gpumon",instance="{node}"'
        lines += [f"{name}{{{here}}} 1" for name in ("up", "gpumon_sample_interval_seconds")]
        lines.append(f'gpumon_gpu_allocation_info{{{here},gpu="1",uuid="{node}1",user="ada"}} 1')
        values = {"info": 1, "utilization_ratio": 0, "memory_used_bytes": 0, "memory_total_bytes": 80}
        for index in (0, 1):
            labels = f'{here},gpu="{index}",uuid="{node}{index}"'
            lines += [f"gpumon_gpu_{name}{{{labels}}} {value}" for name, value in values.items()]
    folder = tmp_path_factory.mktemp("prometheus")
    backfill(program("promtool"), folder, (f"{line} {AT}" for line in lines))
    with Prometheus(program("prometheus"), folder, {}) as server:
        yield server


@pytest.fixture
def cluster(prometheus):
    """Runs the command against a proxy that loses the node `cut` from the queries that name `lost`."""

    def run(lost, warnings, *flags):
        class Proxy(BaseHTTPRequestHandler):
            def do_GET(self):
                reply = prometheus.http.get(f"{self.path}&time={AT}").json()
                if any(name in self.path for name in lost):
                    kept = [it for it in reply["data"]["result"] if it["metric"]["instance"] != "cut"]
                    reply["data"]["result"], reply["warnings"] = kept, warnings
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        with Server(("127.0.0.1", 0), Proxy) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            try:
                return run_gpumon("cluster", "--prometheus", f"127.0.0.1:{server.server_port}", *flags).stdout
            finally:
                server.shutdown()

    return run


@pytest.mark.parametrize(
    ("lost", "warnings", "status"),
    [
        (["allocation_info"], [WARNING], "ok"),
        (["utilization_ratio"], [WARNING], "ok"),
        (["utilization_ratio"], [], "ok"),
        (["memory_"], [WARNING], "ok"),
        (["gpu_problem"], [WARNING], "unknown"),
        (["utilization_ratio", "memory_"], [WARNING], "unknown"),
        (["gpu_info"], [WARNING], "unknown"),
    ],
)
def test_a_gpu_with_missing_series_is_never_free(cluster, lost, warnings, status):
    found = json.loads(cluster(lost, warnings, "--json"))
    assert [gpu["uuid"] for node in found["nodes"] for gpu in node["gpus"] if gpu["free"]] == ["whole0"]
    assert {node["address"]: node["status"] for node in found["nodes"]} == {"whole": "ok", "cut": status}
    assert found["warnings"] == warnings


def test_the_warning_shows_once_and_as_text(cluster):
    shown = " ".join(cluster(["gpumon"], [f"{WARNING}\x1b[2J"]).split())
    assert (shown.count(WARNING), "\x1b" in shown) == (1, False)
    assert "1 node 2 GPUs 1 free" in shown
