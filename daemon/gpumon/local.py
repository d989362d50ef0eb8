"""This machine's GPUs, read with no daemon."""

from collections.abc import Collection, Iterator
from contextlib import closing

from gpumon import errors
from gpumon.model import Driver, DriverState, Snapshot
from gpumon.sampling.schedule import EVERYTHING
from gpumon.sampling.supervisor import Supervisor

_DRIVER_ERRORS: dict[DriverState, type[errors.GpumonError]] = {
    "no_library": errors.LibraryNotFoundError,
    "not_loaded": errors.DriverNotLoadedError,
    "forbidden": errors.NotPermittedError,
}


def require_driver(driver: Driver) -> None:
    if driver.state != "up":
        raise _DRIVER_ERRORS.get(driver.state, errors.UnavailableError)(driver.error)


class LocalSource:
    """`fork` starts the first worker by a fork, which is faster. It is for commands, never for a library."""

    def __init__(
        self,
        interval: float,
        names: Collection[str] = EVERYTHING,
        window: float = 0,
        *,
        fork: bool = False,
    ) -> None:
        if not interval > 0:
            raise errors.InvalidInputError(f"the interval must be above 0, not {interval}")
        self._supervisor = Supervisor(interval, names, window, fork=fork)
        # These load while the worker starts.
        from gpumon.health.judge import Judge
        from gpumon.health.symptoms import SymptomDetector
        from gpumon.owners.stage import Owners

        self._owners, self._symptoms, self._judge = Owners(), SymptomDetector(interval), Judge()

    def read(self) -> Snapshot:
        return self._judge(self._symptoms(self._owners(self._supervisor.read())))

    def close(self) -> None:
        self._supervisor.close()


def snapshot() -> Snapshot:
    """Reads every GPU of this machine once. Raises a GpumonError if the driver can't be read."""
    with closing(LocalSource(1.0)) as source:
        first = source.read()
    require_driver(first.driver)
    return first


def snapshots(interval: float = 1.0) -> Iterator[Snapshot]:
    """Yields a snapshot every `interval` seconds, for ever. A failing driver shows in its `driver`."""
    with closing(LocalSource(interval)) as source:
        while True:
            yield source.read()
