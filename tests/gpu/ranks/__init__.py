"""Real NCCL ranks on one GPU. Each claims a host of its own, so NCCL lets them share it, over loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.gpu.ranks.orders import CULPRIT, FAULT, FAULTS, FIRST_STEP, LAST_STEP, STEPS
from tests.harness import eventually

SCRIPT = Path(__file__).with_name("job.py")
LAST_FAULTS = ("mismatch", "killed", "pipeline")
_LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}
# A rank that has timed out would otherwise wait a minute for its peers to dump their state.
_PROMPT_EXIT = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}


class Ranks:
    """They load their libraries at once, and touch the GPU only on `begin`."""

    def __init__(self, folder, count=4, timeout_seconds=10):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.timeout_seconds, self.log = timeout_seconds, folder / f"ranks-{port}.log"
        self.orders = np.memmap(folder / f"orders-{port}", np.int64, "w+", shape=STEPS + count)
        self.orders[LAST_STEP] = -1
        common = os.environ | _LOOPBACK | _PROMPT_EXIT | {"MASTER_PORT": port, "WORLD_SIZE": count}
        common |= {"OMP_NUM_THREADS": 1, "COLLECTIVE_TIMEOUT_SECONDS": timeout_seconds}
        self.processes = [
            self._start(common | {"RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": f"host{rank}"})
            for rank in range(count)
        ]
        self.pids = [process.pid for process in self.processes]

    def _start(self, environment):
        with self.log.open("a") as log:
            return subprocess.Popen(
                [sys.executable, SCRIPT, self.orders.filename],
                env={name: str(value) for name, value in environment.items()},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def begin(self):
        for process in self.processes:
            process.stdin.write(b"\n")
            process.stdin.close()
        self.await_step(5)

    @property
    def step(self):
        return int(self.orders[STEPS:].max())

    def await_step(self, step):
        def has_come():
            assert all(process.poll() is None for process in self.processes), self.log.read_text()[-3000:]
            return self.orders[STEPS:].min() >= step

        eventually(has_come, timeout=60)

    def plant(self, fault, culprit=0):
        """Returns when the fault is at work. Another may follow, except after those of LAST_FAULTS."""
        if fault == "killed":
            self.plant("stuck", culprit)  # so that it has no kernel on the GPU
            self.processes[culprit].kill()
            return
        first = self.step + 3  # which no rank has reached, so that all agree on it
        self.orders[FIRST_STEP], self.orders[CULPRIT] = first, culprit
        self.orders[FAULT] = FAULTS.index(fault)
        self.await_step(first + (5 if fault == "loader" else 0))  # a loader has batches in store
        time.sleep(0.2)

    def close(self):
        """A kernel that waits for a rank is left to give up by itself."""
        self.orders[LAST_STEP] = self.step + 3
        deadline = time.monotonic() + self.timeout_seconds + 10
        for process in self.processes:
            process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
