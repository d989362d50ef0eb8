"""Loopback servers that stand for nodes: sound ones, and every kind of bad one."""

import socketserver
import threading
from contextlib import contextmanager, suppress

from gpumon_exporters.documents import to_json


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 1024


def reply(body, status="200 OK"):
    """It says that it will hang up, or a client that keeps its connection would race with that."""
    content = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    return lambda connection, ended: connection.sendall(content)


def answer(snapshot):
    return reply(to_json(snapshot).encode())


def hang(connection, ended):
    ended.wait()


def drip(connection, ended):
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    while not ended.wait(0.1):
        connection.sendall(b" ")


def flood(connection, ended):
    connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    while not ended.is_set():
        connection.sendall(bytes(2**20))


@contextmanager
def node(behave):
    """Gives its address. `behave(connection, ended)` answers each request."""
    ended = threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                while self.rfile.readline().strip():
                    pass
                behave(self.connection, ended)

    with Server(("127.0.0.1", 0), Handler) as server:

        def accept():
            while not ended.is_set():
                with suppress(OSError):
                    server.process_request(*server.get_request())

        accepting = threading.Thread(target=accept, daemon=True)
        accepting.start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            ended.set()
            server.socket.shutdown(2)
            accepting.join()
