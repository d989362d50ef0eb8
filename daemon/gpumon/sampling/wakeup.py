"""An event that one thread waits for, where Ctrl-C may interrupt it.

A KeyboardInterrupt inside `threading.Event.wait` can leave the event's lock held, so that the `set` of the
clean-up hangs, or release it twice. `SimpleQueue` is written in C, and has no such moment.
"""

from contextlib import suppress
from queue import Empty, SimpleQueue


class Wakeup:
    def __init__(self) -> None:
        self._is_set = False
        self._calls: SimpleQueue[None] = SimpleQueue()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._calls.put(None)

    def clear(self) -> None:
        self._is_set = False
        while not self._calls.empty():
            self._calls.get()

    def wait(self, seconds: float) -> bool:
        """Whether it is set. After a `set` that raced with `clear`, it may return early all the same."""
        if not self._is_set:
            with suppress(Empty):
                self._calls.get(timeout=max(seconds, 0))
        return self._is_set
