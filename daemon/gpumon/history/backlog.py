"""The batches that wait for the disk."""

import threading
from collections import deque
from collections.abc import Iterable

from gpumon.accounting.ledger import Entries
from gpumon.history.batches import Batch
from gpumon.history.schema import STEPS
from gpumon.history.spans import joined

RECENT_BATCHES = 120  # about ten minutes
MOST_ROWS = 100_000  # about 40 MiB
_STEP = STEPS[-1]
_SAMPLE_SECONDS = 300


class Backlog:
    """For any thread. Past the latest batches it merges them by the hour, so a long outage loses no use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: deque[Batch] = deque()
        self._merged: deque[Batch] = deque()

    def __len__(self) -> int:
        return len(self._recent)

    def add(self, batch: Batch) -> None:
        with self._lock:
            self._recent.append(batch)
            self._shrink()

    def take(self) -> list[Batch]:
        with self._lock:
            return self._take()

    def put_back(self, batches: Iterable[Batch]) -> None:
        with self._lock:
            self._recent.extend([*batches, *self._take()])
            self._shrink()

    def _take(self) -> list[Batch]:
        batches = [*self._merged, *self._recent]
        self._merged.clear()
        self._recent.clear()
        return batches

    def _shrink(self) -> None:
        if len(self._recent) <= RECENT_BATCHES:
            return
        while len(self._recent) > RECENT_BATCHES:
            batch = self._recent.popleft()._replace(step=_STEP)
            if self._merged and _same_hour(self._merged[-1], batch):
                batch = _merge(self._merged.pop(), batch)
            self._merged.append(batch)
        rows = sum(map(_rows, self._merged))
        while rows > MOST_ROWS:
            rows -= _rows(self._merged.popleft())


def _rows(batch: Batch) -> int:
    return 1 + len(batch.usage) + len(batch.samples) + len(batch.spans)


def _same_hour(first: Batch, second: Batch) -> bool:
    same_clock = first.boot == second.boot and abs((first.boot_time or 0) - (second.boot_time or 0)) < 0.5
    return same_clock and first.time // _STEP == second.time // _STEP


def _merge(earlier: Batch, later: Batch) -> Batch:
    usage = Entries()
    usage.add(earlier.usage)
    usage.add(later.usage)
    due = later.time // _SAMPLE_SECONDS != earlier.time // _SAMPLE_SECONDS
    samples = [*earlier.samples, *{sample.gpu: sample for sample in later.samples if due}.values()]
    return later._replace(samples=samples, usage=usage, spans=list(joined([*earlier.spans, *later.spans])))
