"""A source whose snapshots are there for the asking: a daemon's, or a recording's."""

from collections.abc import Callable

from gpumon.model import Snapshot
from gpumon.sampling.schedule import Ticker
from gpumon.sampling.wakeup import Wakeup


class PolledSource:
    """`read` raises what `fetch` does, and may be called again. `client` is that of the daemon, if any."""

    def __init__(self, fetch: Callable[[], Snapshot], interval: float, client: object = None) -> None:
        self._fetch, self._ticker, self.client = fetch, Ticker(interval), client
        self._closed = Wakeup()

    def read(self) -> Snapshot:
        self._closed.wait(self._ticker.remaining())
        self._ticker.beat()
        return self._fetch()

    def close(self) -> None:
        self._closed.set()
