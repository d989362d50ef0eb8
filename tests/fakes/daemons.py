"""Loopback servers that answer `gpumon why --hosts` as daemons do, or misbehave at one route."""

import json
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpumon.model.daemon import DaemonInfo
from gpumon.recording.service.model import StoredTrace
from gpumon.recording.service.offer import offered_kinds
from gpumon.recording.service.selection import Selection
from gpumon.version import VERSION
from gpumon.visibility import Visibility
from gpumon_exporters.documents import to_json

INFO, SELECT, START = "GET daemon", "POST selection", "POST traces"
POLL, STOP, FILE, DELETE = "GET traces/1", "POST traces/1/stop", "GET traces/1/file", "DELETE traces/1"


def certificate(folder, name):
    """The files of a self-signed certificate and its key, for a name such as DNS:gpu1 or IP:127.0.0.1."""
    bare = name.partition(":")[2]
    cert, key = folder / f"{bare}.pem", folder / f"{bare}.key"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={bare} -addext"
    command = ["openssl", *request.split(), f"subjectAltName={name}", "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


class ScriptedDaemon(ThreadingHTTPServer):
    """One host of a `SyntheticJob`, whose clock reads the start of its recording as it is made.

    `faults` gives, by route, a behaviour from nodes.py in place of the answer.
    """

    def __init__(self, job, host, path, *, faults=(), info=(), selection=None, certificate=None):
        super().__init__(("127.0.0.1", 0), _Requests)
        self.job, self.host, self.path, self.faults, self.info = job, host, path, dict(faults), dict(info)
        self.selection = selection or Selection(tuple(map(job.pid_of, job.ranks_on(host))))
        self.ahead_seconds = job.start_ns / 1e9 - time.time()
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests, self.tokens, self.bodies, self.ended = [], set(), {}, threading.Event()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def answer(self, route):
        if route == INFO:
            own = {"host": self.job.host_name(self.host), "boot_id": f"boot-{self.host}"}
            info = DaemonInfo(
                VERSION, 1.0, Visibility(1, ()), offered_kinds(tracing=False, stacks=True), **own
            )
            return to_json(
                info._replace(timestamp_seconds=time.time() + self.ahead_seconds)._replace(**self.info)
            )
        if route == SELECT:
            return to_json(self.selection)
        state = "done" if STOP in self.requests else "recording"
        return to_json(StoredTrace("1", state, "admin", time.time(), self.job.seconds, record=()))

    def handle_error(self, request, client_address):
        """A client that hangs up, or refuses the certificate, is what some tests are about."""


class _Requests(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        daemon, route = self.server, f"{self.command} {self.path.removeprefix('/api/v1/')}"
        daemon.bodies[route] = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        daemon.requests.append(route)
        daemon.tokens.add(self.headers["Authorization"])
        if fault := daemon.faults.get(route):
            self.close_connection = True
            fault(self.connection, daemon.ended)
            return
        body = daemon.path.read_bytes() if route == FILE else daemon.answer(route).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@contextmanager
def scripted(*arguments, **options):
    with ScriptedDaemon(*arguments, **options) as daemon:

        def accept():
            while not daemon.ended.is_set():
                with suppress(OSError):
                    daemon.process_request(*daemon.get_request())

        threading.Thread(target=accept, daemon=True).start()
        try:
            yield daemon
        finally:
            daemon.ended.set()
            daemon.socket.shutdown(2)
