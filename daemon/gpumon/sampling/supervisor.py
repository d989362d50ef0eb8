"""Gives a snapshot each interval, whatever the driver and its GPUs do to the worker."""

import os
import sys
import threading
import time
from collections.abc import Collection
from typing import Self

from gpumon import clock
from gpumon.errors import UnavailableError
from gpumon.model import Driver, Snapshot
from gpumon.sampling import HUNG_SECONDS, START_SECONDS
from gpumon.sampling.head_start import HeadStart
from gpumon.sampling.link import WorkerDied
from gpumon.sampling.messages import STUCK, Down, Hello, Reply, Request
from gpumon.sampling.quarantine import Quarantine
from gpumon.sampling.roster import Roster
from gpumon.sampling.schedule import EVERYTHING, SHORTEST_WINDOW_SECONDS, Plan, Ticker
from gpumon.sampling.tally import Tally
from gpumon.sampling.workers import MOST_ABANDONED, Workers

PATIENCE_SECONDS = 1.0  # or the interval: how long the other GPUs' readings wait for a slow one's
SUSPECT_SECONDS = 1.5  # for each GPU, while looking for the one that took a worker down
MOST_HANGS = 3  # in one read
LONGEST_RETRY_SECONDS = 15.0
TEND_SECONDS = 0.25

_HUNG = Down("stale", "a call to the driver does not return")
_STARTING = Driver("starting", "NVML is starting")
_RELEASED = Driver("released", "an operator has had gpumon let go of the driver")


def _host_name() -> str:
    # Importing `platform` or `socket` for this would be a twentieth of a one-shot command's time.
    return os.environ.get("COMPUTERNAME", "") if sys.platform == "win32" else os.uname().nodename


class Supervisor:
    """`read` is for one thread. `close`, `release` and `acquire` may come from any."""

    def __init__(
        self,
        interval: float,
        names: Collection[str] = EVERYTHING,
        window: float = 0,
        procfs: str = "/proc",
        head_start: HeadStart | None = None,
    ) -> None:
        self._plan = Plan(interval, max(window, interval, SHORTEST_WINDOW_SECONDS), frozenset(names))
        self._ticker = Ticker(interval)
        self._gpu_folder = os.path.join(procfs, "driver/nvidia/gpus")
        self._kernel_gpus = self._list_kernel_gpus()
        self._host, self._boot_id = _host_name(), clock.boot_id(procfs)
        self._driver = _STARTING
        self._hello: Hello | None = None
        self._roster = Roster()
        self.workers = Workers(self._plan)
        self._quarantine = Quarantine(self.workers)
        self._asked_at: dict[int, float] = {}  # the GPUs that owe an answer
        self._retry_at, self._retry_delay = 0.0, 0.5
        self._lock = threading.RLock()
        self._closed, self._wake = threading.Event(), threading.Event()
        self._ready = self._suspicious = self._acquiring = False
        self.tally = Tally()
        self._worker = self.workers.spawn(head_start)  # now, so that it starts while the caller imports

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self) -> Snapshot:
        while wait := self._ticker.remaining():
            if self._wake.wait(min(wait, TEND_SECONDS) if self._quarantine else wait):
                break
            if self._quarantine:
                self._tend()
        if not self._closed.is_set():
            self._wake.clear()
        self._ticker.beat()
        self._tend()
        with self._lock:
            if self._driver != _RELEASED:
                self._sample()
            if self._closed.is_set():
                raise UnavailableError("sampling has stopped")
            if self._acquiring and self._ready:
                self._acquiring = False
                self._roster.forget_gone()
            self._quarantine.look_out(self._ready and self._roster.misses_gpus)
            snapshot = Snapshot(time.time(), self._host, self._driver, self._roster.gpus())
            return snapshot._replace(uptime_seconds=clock.uptime(), boot_id=self._boot_id)

    def release(self) -> None:
        """Ends every worker, so that a GPU can be reset or the driver unloaded."""
        with self._lock:
            self._driver = _RELEASED
            self._end_workers()
            self._roster.withhold_all(Down("stale", _RELEASED.error or ""))
        self._wake.set()

    def acquire(self) -> None:
        """Takes the driver again, with the GPUs that it then lists."""
        with self._lock:
            if self._driver == _RELEASED:
                self._driver, self._retry_at, self._acquiring = _STARTING, 0.0, True
        self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if worker := self._worker:
            worker.kill()  # ends any wait that holds the lock
        with self._lock:
            self._end_workers()

    def _tend(self) -> None:
        with self._lock:
            kernel_gpus = self._list_kernel_gpus()
            if (self._hello and self._quarantine.tend(self._hello)) or kernel_gpus != self._kernel_gpus:
                self._kernel_gpus = kernel_gpus
                self._drop_worker()  # NVML lists the GPUs only when it starts

    def _list_kernel_gpus(self) -> set[str]:
        return set(os.listdir(self._gpu_folder)) if os.path.isdir(self._gpu_folder) else set()

    def _sample(self) -> None:
        # Each round that fails puts a GPU in quarantine or leads to one that does, so this ends.
        hangs = 0
        while not self._closed.is_set() and (hello := self._start()):
            indexes = [index for index in range(hello.gpu_count) if index not in self._quarantine]
            fault, culprits = self._ask_in_turn(indexes) if self._suspicious else self._ask_together(indexes)
            self._suspicious = fault is not None
            if fault is None or self._closed.is_set():
                return
            hangs += fault == _HUNG
            if hangs == MOST_HANGS and culprits:  # the whole driver hangs; trials will clear any that is well
                culprits = indexes[indexes.index(culprits[0]) :]
            for index in culprits:
                self._condemn(index, fault)
            self.tally.add("worker", 0, 1)
            self._drop_worker()

    def _ask_together(self, indexes: list[int]) -> tuple[Down | None, list[int]]:
        """A crash, or a call that holds a lock that all GPUs need, does not say which GPU is at fault."""
        patience = min(max(self._plan.interval, PATIENCE_SECONDS), HUNG_SECONDS)
        fault = self._ask(indexes, patience if all(map(self._roster.knows, indexes)) else HUNG_SECONDS)
        return fault, indexes if fault == _HUNG and len(indexes) == 1 else []

    def _ask_in_turn(self, indexes: list[int]) -> tuple[Down | None, list[int]]:
        for index in indexes:
            if fault := self._ask([index], SUSPECT_SECONDS, hung_after=SUSPECT_SECONDS):
                return fault, [index]
        return None, []

    def _ask(self, indexes: list[int], patience: float, hung_after: float = HUNG_SECONDS) -> Down | None:
        """Records the answers. Gives the fault, if one has made the whole worker useless."""
        assert self._worker
        now = time.monotonic()
        for index in indexes:
            self._asked_at.setdefault(index, now)
        self._worker.send(Request(tuple(indexes), patience))
        try:
            reply = self._worker.receive(patience + hung_after)
        except WorkerDied as death:
            return Down("lost", f"NVML crashed while reading it ({death})")
        if not isinstance(reply, Reply):
            return _HUNG
        self._record(reply)
        hung = [index for index, since in self._asked_at.items() if time.monotonic() - since >= hung_after]
        if hung and len(self._asked_at) == len(indexes):
            return _HUNG
        for index in hung:
            del self._asked_at[index]
            self._condemn(index, _HUNG)
        return None

    def _record(self, reply: Reply) -> None:
        self.tally.merge(reply.tally)
        for index, result in reply.gpus.items():
            if self._asked_at.pop(index, None) is None:
                continue  # a call that came back after its GPU was given up
            if isinstance(result, Down):
                self._condemn(index, result)
            else:
                self._roster.record(index, result)
        self._record_xids()

    def _record_xids(self) -> None:
        while self._worker and not self._worker.xids.empty():
            self._roster.record_xid(*self._worker.xids.get())

    def _condemn(self, index: int, down: Down) -> None:
        self._roster.record(index, down)
        self._quarantine.admit(index, down.state == "forbidden" and not self._roster.has_answered(index))

    def _start(self) -> Hello | None:
        """The greeting of a worker that is ready, if one can be had."""
        if self._ready:
            return self._hello
        if time.monotonic() < self._retry_at:
            return None
        self._worker = self._worker or self.workers.spawn()
        hello = self._greeting()
        if self._hello and hello.driver.state == "up" and hello != self._hello:
            self._quarantine.clear()
            if hello.gpu_count != self._hello.gpu_count:
                self._roster.renumber()
        self._driver = hello.driver
        if hello.driver.state != "up":
            self._end_workers()
            self._roster.withhold_all(Down("stale", "the driver can't be read"))
            self._retry_delay = min(2 * self._retry_delay, LONGEST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_delay
            return None
        self._hello, self._retry_delay = hello, 0.5
        self._ready = True
        return hello

    def _greeting(self) -> Hello:
        if self._worker is None:
            error = f"{MOST_ABANDONED} workers are stuck in the driver and can't be killed: reboot the node"
            return Hello(Driver("error", error), 0)
        try:
            hello = self._worker.receive(START_SECONDS)
            if not isinstance(hello, Hello):
                return Hello(Driver("error", f"NVML did not start in {START_SECONDS:.0f} s"), 0)
            if hello != STUCK:
                return hello
        except WorkerDied as death:
            if not self._worker.had_head_start or self._closed.is_set():
                return Hello(Driver("error", f"NVML crashed as it started ({death})"), 0)
        # A head start calls the GPUs before it greets, so one of them may be at fault and not the driver.
        self._drop_worker()
        self._worker, self._suspicious = self.workers.spawn(), True
        return self._greeting()

    def _drop_worker(self) -> None:
        self._record_xids()
        if self._worker:
            self.workers.dismiss(self._worker)
        self._worker, self._ready = None, False
        self._asked_at.clear()

    def _end_workers(self) -> None:
        self._drop_worker()
        self._quarantine.clear()
        self.workers.await_exits()
