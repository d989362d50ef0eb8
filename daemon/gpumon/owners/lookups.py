"""Answers that may be slow to come, fetched off the sampling thread."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Answer = TypeVar("Answer")

RETRY_SECONDS = 10.0  # after a lookup that found nothing

log = logging.getLogger(__name__)


class Lookups(Generic[Key, Answer]):
    """A cache that one thread fills. The thread lives only while there are questions."""

    def __init__(self, find: Callable[[Key], Answer | None], lifetime: float) -> None:
        self._find, self._lifetime = find, lifetime
        self._changed = threading.Condition()
        self._answers: dict[Key, tuple[Answer | None, float]] = {}  # each with the time that it expires
        self._waiting: dict[Key, None] = {}

    def get(self, keys: Iterable[Key], deadline: float) -> dict[Key, Answer | None]:
        """The latest answers. Only a key not asked before is waited for, and only until the deadline."""
        now = time.monotonic()
        with self._changed:
            working = bool(self._waiting)
            wanted = set(keys)
            new = wanted - self._answers.keys()
            self._answers = {
                key: entry for key, entry in self._answers.items() if key in wanted or entry[1] > now
            } | dict.fromkeys(new, (None, now))
            running = list(self._waiting)[:1]
            self._waiting = dict.fromkeys(running + [key for key in wanted if self._answers[key][1] <= now])
            if self._waiting and not working:
                threading.Thread(target=self._work, name="gpumon-lookup", daemon=True).start()
            if new:
                self._changed.wait_for(lambda: new.isdisjoint(self._waiting), deadline - now)
            return {key: self._answers[key][0] for key in wanted}

    def _work(self) -> None:
        with self._changed:
            key = next(iter(self._waiting))
        while True:
            try:
                answer = self._find(key)
            except Exception:
                log.exception("a lookup of %r failed", key)
                answer = None
            lifetime = min(self._lifetime, RETRY_SECONDS) if answer is None else self._lifetime
            with self._changed:
                if answer is None and key in self._answers:  # a directory's outage renames nobody
                    answer = self._answers[key][0]
                self._answers[key] = (answer, time.monotonic() + lifetime)
                del self._waiting[key]
                self._changed.notify_all()
                if not self._waiting:
                    return
                key = next(iter(self._waiting))
