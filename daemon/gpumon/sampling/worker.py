"""The process that holds NVML, with a thread for each GPU.

Its main thread never calls the driver, so it always notices the end of its input. That is how it
dies with its supervisor, however that ends.
"""

import os
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

from gpumon import clock
from gpumon.model import Gpu
from gpumon.nvml.device import GpuDown
from gpumon.nvml.driver import open_driver
from gpumon.nvml.early import EarlyStart, FirstSample
from gpumon.sampling import HUNG_SECONDS
from gpumon.sampling.head_start import take_stdout
from gpumon.sampling.messages import STUCK, Down, Hello, Reply, Request, XidSeen
from gpumon.sampling.reader import GpuReader
from gpumon.sampling.schedule import Plan
from gpumon.sampling.tally import Tally

_ORPHAN_CHECK_SECONDS = 0.25


class Crew:
    """The threads of the GPUs asked for so far."""

    def __init__(self, plan: Plan, send: Callable[[XidSeen], None], first: dict[int, FirstSample]) -> None:
        self._plan, self._send, self._first = plan, send, first
        self._parent = os.getppid()
        self._orders: dict[int, SimpleQueue[None]] = {}
        self._results: SimpleQueue[tuple[int, Gpu | Down, Tally]] = SimpleQueue()
        self._busy: set[int] = set()

    def answer(self, request: Request) -> Reply:
        reply = Reply({}, Tally())
        self._collect(reply, set(), 0)
        ordered = set(request.indexes) - self._busy
        for index in ordered:
            if index not in self._orders:
                self._orders[index] = SimpleQueue()
                threading.Thread(target=self._serve, args=(index,), daemon=True).start()
            self._busy.add(index)
            self._orders[index].put(None)
        self._collect(reply, ordered, request.patience)
        return reply

    def _collect(self, reply: Reply, awaited: set[int], patience: float) -> None:
        deadline = time.monotonic() + patience
        while awaited & self._busy or not self._results.empty():
            remaining = max(0, deadline - time.monotonic())
            try:
                index, reply_part, tally = self._results.get(timeout=min(remaining, _ORPHAN_CHECK_SECONDS))
            except Empty:
                if not remaining or os.getppid() != self._parent:
                    return
                continue
            self._busy.remove(index)
            reply.gpus[index] = reply_part
            reply.tally.merge(tally)

    def _serve(self, index: int) -> None:
        reader = None
        while True:
            self._orders[index].get()
            tally = Tally()
            result: Gpu | Down
            try:
                reader = reader or GpuReader(
                    index, self._plan, partial(self._report_xid, index), self._first.pop(index, None)
                )
                result = reader.sample(tally)
            except GpuDown as down:
                result = Down(down.state, str(down))
            except Exception as error:
                result = Down("lost", f"its answers can't be understood: {error!r}")
            self._results.put((index, result, tally))

    def _report_xid(self, index: int, code: int) -> None:
        self._send(XidSeen(index, code, time.time(), clock.uptime()))


def _greet(send: Callable[[Hello], None], early: EarlyStart | None) -> None:
    watchdog = threading.Timer(HUNG_SECONDS, send, [STUCK])
    if early:
        early.join()
        watchdog.start()
    hello = Hello(*open_driver())
    if early:
        watchdog.cancel()
        watchdog.join()  # STUCK must never follow the greeting
    send(hello)


def main(answers: int, early: EarlyStart | None = None) -> None:
    requests, output = os.fdopen(0, "rb"), os.fdopen(answers, "wb")

    def send(message: Hello | Reply | XidSeen) -> None:
        try:
            output.write(pickle.dumps(message))  # a buffered file's own lock keeps each message whole
            output.flush()
        except BrokenPipeError:  # in any thread
            os._exit(0)

    try:
        crew = Crew(pickle.load(requests), send, early.samples if early else {})
        threading.Thread(target=_greet, args=(send, early), daemon=True).start()
        while True:
            send(crew.answer(pickle.load(requests)))
    except (EOFError, KeyboardInterrupt):
        os._exit(0)  # an orderly exit would wait for NVML, which may be hung


if __name__ == "__main__":
    main(take_stdout())
