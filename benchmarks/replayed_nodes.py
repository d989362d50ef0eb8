"""Many nodes' daemons in one process, on loopback, which answer `gpumon why --hosts` with finished files."""

import json
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpumon.model.daemon import DaemonInfo
from gpumon.recording.service.model import StoredTrace, TracedProcess
from gpumon.recording.service.offer import offered_kinds
from gpumon.recording.service.selection import Selection
from gpumon.version import VERSION
from gpumon.visibility import Visibility
from gpumon_exporters.documents import to_json


class ReplayedNode(ThreadingHTTPServer):
    """Its clock reads what its recording's did when the window began, as of the time when it was made."""

    def __init__(self, job, host, path):
        super().__init__(("127.0.0.1", 0), _Requests)
        self.job, self.host, self.path = job, host, path
        self.pids = tuple(map(job.pid_of, job.ranks_on(host)))
        self.ahead_seconds = self.began = self.stopped = None

    def set_clock(self, now):
        self.ahead_seconds = (self.job.start_ns + self.job.clock_offsets_ns[self.host]) / 1e9 - now
        self.began = self.stopped = None

    def info(self):
        return DaemonInfo(
            VERSION,
            interval_seconds=self.job.reading_seconds,
            visibility=Visibility(pid_namespace=1, device_files=()),
            record=offered_kinds(tracing=True, stacks=True),
            host=self.job.host_name(self.host),
            boot_id=f"boot-{self.host}",
            timestamp_seconds=time.time() + self.ahead_seconds,
        )

    def trace(self):
        pids = (pid + worker for pid in self.pids for worker in range(1 + self.job.workers))
        return StoredTrace(
            "1",
            "done" if self.stopped else "recording",
            requested_by="admin",
            start_timestamp_seconds=time.time() + self.ahead_seconds,
            duration_seconds=self.job.seconds,
            record=(),
            processes=tuple(TracedProcess(pid, "python3") for pid in pids),
            recorded_seconds=time.monotonic() - self.began,
            size_bytes=self.path.stat().st_size,
        )


class _Requests(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        node, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.command, self.path.removeprefix("/api/v1/"):
            case "GET", "daemon":
                self.send(node.info())
            case "POST", "selection":
                self.send(Selection(node.pids if json.loads(body)["job"] == node.job.job else ()))
            case "POST", "traces":
                node.began = time.monotonic()
                self.send(node.trace())
            case "POST", "traces/1/stop":
                node.stopped = time.monotonic()
                self.send(node.trace())
            case (("GET" | "DELETE"), "traces/1"):
                self.send(node.trace())
            case "GET", "traces/1/file":
                self.begin("application/vnd.sqlite3", node.path.stat().st_size)
                with node.path.open("rb") as file:
                    self.connection.sendfile(file)
            case _:
                self.send_error(404)

    do_GET = do_POST = do_DELETE = answer

    def begin(self, content_type, length):
        self.send_response_only(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", length)
        self.end_headers()

    def send(self, record):
        self.begin("application/json", len(body := to_json(record).encode()))
        self.wfile.write(body)


@contextmanager
def replayed(job, paths):
    """The nodes, whose threads wait for connections until the process ends."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(ReplayedNode(job, host, path)) for host, path in enumerate(paths)]
        for node in nodes:
            threading.Thread(target=node.serve_forever, args=(None,), daemon=True).start()
        yield nodes
