"""A forked process that holds NVML for a query. Forking spares the start of a second interpreter."""

import gc
import marshal
import os
import signal
import time
from contextlib import suppress
from typing import Any, NoReturn

_LENGTH_BYTES = 4
_EXIT_SECONDS = 1.0


def send(pipe: int, message: Any) -> None:
    body = marshal.dumps(message)
    with open(pipe, "wb", closefd=False) as output:
        output.write(len(body).to_bytes(_LENGTH_BYTES) + body)


def receive(pipe: int) -> Any:
    """Raises EOFError once the other end has gone."""
    return marshal.loads(_read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES))))


def _read(pipe: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(pipe, size - len(data))):
            raise EOFError
        data += more
    return data


class Forked:
    """The parent's end. The child says which driver it found, and then answers for each GPU asked."""

    def __init__(self) -> None:
        (requests, self._requests), (self._answers, answers) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            _be_child(requests, answers)
        os.close(requests)
        os.close(answers)
        self.started = False
        self.owed: set[int] = set()

    def fileno(self) -> int:
        return self._answers

    def ask(self, index: int, keys: list[str], seconds: float) -> None:
        self.owed.add(index)
        with suppress(BrokenPipeError):  # the next `receive` tells of its death
            send(self._requests, (index, keys, seconds))

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.close(self._requests)
        os.close(self._answers)
        # A container's first process may never reap an orphan. But a stuck call can outlast a kill.
        deadline = time.monotonic() + _EXIT_SECONDS
        with suppress(ChildProcessError):  # our caller ignores SIGCHLD
            while not os.waitpid(self._pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.0003)


def _be_child(requests: int, answers: int) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # Stuck in the driver, it must hold nothing whose end our caller waits for.
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {requests, answers}:
            with suppress(OSError):  # the listing's own
                os.close(descriptor)
        while os.open(os.devnull, os.O_RDWR) < 2:  # NVML's files must not become stdout or stderr
            pass
        gc.disable()  # imports make many objects and no garbage
        from gpumon.nvml.early import EarlyStart

        early = EarlyStart(gpm=False)
        from gpumon.sampling.answering import answer_requests

        early.join()
        gc.freeze()
        gc.enable()
        answer_requests(requests, answers)
    finally:
        os._exit(0)
