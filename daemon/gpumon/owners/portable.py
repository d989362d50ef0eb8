"""The process table where there is no procfs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from gpumon.owners.procfs import Details
from gpumon.owners.titles import LONGEST_NAME


class PortableTable:
    """Answers as `Procfs` does, with births counted from 1970."""

    def birth(self, pid: int) -> float:
        with _process(pid) as process:
            return process.create_time()

    def mark(self, pid: int) -> object:
        return self.birth(pid)

    def age(self, birth: float) -> float:
        return time.time() - birth

    def start(self, birth: float) -> tuple[float, float | None]:
        """These systems note the Unix time as a process begins, and never change it."""
        return round(birth, 2), None

    def details(self, pid: int, before: Details | None = None) -> Details:
        with _process(pid) as process, process.oneshot():
            # Here the name is the program's file, which the process can't retitle.
            name, cpu = process.name()[:LONGEST_NAME], sum(process.cpu_times()[:2])
            return Details(name, cpu, process.memory_info().rss, None, process.username())

    def arguments(self, pid: int) -> list[str]:
        with _process(pid) as process:
            return process.cmdline()

    def maps_driver(self, pid: int) -> bool:
        return True


@contextmanager
def _process(pid: int) -> Iterator[psutil.Process]:
    try:
        yield psutil.Process(pid)
    except (psutil.Error, OverflowError) as error:
        raise ProcessLookupError(pid) from error
