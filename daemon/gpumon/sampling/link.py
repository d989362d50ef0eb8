"""A supervisor's end of one worker process."""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from gpumon.sampling.head_start import HeadStart
from gpumon.sampling.messages import Hello, Reply, Request, XidSeen
from gpumon.sampling.schedule import Plan


class WorkerDied(Exception):
    """The worker has exited. The message says how."""


class _Child(Protocol):
    def kill(self) -> None: ...
    def wait(self) -> int: ...


def _start() -> tuple[_Child, int, int]:
    """A new interpreter, and the descriptors of its requests and its answers."""
    import subprocess

    # -P: never import from the current folder. Its own session: Ctrl-C is for the parent to handle.
    command = [sys.executable, "-P", "-m", "gpumon.sampling.worker"]
    (stdin, requests), (answers, stdout) = os.pipe(), os.pipe()
    try:
        return (
            subprocess.Popen(command, stdin=stdin, stdout=stdout, start_new_session=True),
            requests,
            answers,
        )
    except BaseException:
        os.close(requests)
        os.close(answers)
        raise
    finally:
        os.close(stdin)
        os.close(stdout)


class Link:
    def __init__(self, plan: Plan, head_start: HeadStart | None = None) -> None:
        self.had_head_start = head_start is not None
        self._child, requests, answers = (
            (head_start, head_start.requests, head_start.answers) if head_start else _start()
        )
        self._requests, self._answers = os.fdopen(requests, "wb", buffering=0), os.fdopen(answers, "rb")
        self._messages: SimpleQueue[Hello | Reply | int] = SimpleQueue()  # the last is its exit code
        self.xids: SimpleQueue[XidSeen] = SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="gpumon-link", daemon=True)
        self._listener.start()
        self.send(plan)

    @property
    def alive(self) -> bool:
        return self._listener.is_alive()

    def send(self, message: Plan | Request) -> None:
        with suppress(OSError, ValueError):  # `receive` tells of a worker that died or was killed
            self._requests.write(pickle.dumps(message))

    def receive(self, timeout: float) -> Hello | Reply | None:
        """The next message, or None if there is none in time."""
        try:
            message = self._messages.get(timeout=max(0, timeout))
        except Empty:
            return None
        if isinstance(message, int):
            self._messages.put(message)
            raise WorkerDied(signal.strsignal(-message) if message < 0 else f"exit code {message}")
        return message

    def kill(self) -> None:
        self._child.kill()
        self._requests.close()

    def join(self, timeout: float) -> None:
        self._listener.join(timeout)

    def _listen(self) -> None:
        with self._answers, suppress(EOFError, pickle.PickleError):
            while True:
                message = pickle.load(self._answers)
                (self.xids if isinstance(message, XidSeen) else self._messages).put(message)
        self._messages.put(self._child.wait())
