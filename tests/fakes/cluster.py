"""Real daemons with real Python ranks. Import the fixtures into a conftest.py.

Each daemon has a host name, a boot id, a clock and a view of /proc of its own, which has only its own ranks,
and puts them in a Slurm job. All listen on loopback, and the last has TLS.
"""

import os
import shlex
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.exporters.api.callers import SocketDaemon, open_folder
from tests.fakes.daemons import certificate
from tests.fakes.host import SLURM_SCOPE
from tests.fakes.nvml.driver import FakeDriver
from tests.fakes.nvml.profiles import h100
from tests.fakes.nvml.scenario import FakeProcess
from tests.fakes.pythons import OWN_PYTHON
from tests.harness import GPUMON, eventually, run_gpumon

JOB = "4242"
SLOW, STUCK = "time.sleep(0.1)  # a slow disk", "lock.acquire()  # never released"
# Outside the host's PID namespace, a listed PID counts only if its process has mapped a libcuda.
TRAINING = f"""\
import mmap, os, socket, sys, threading, time
library = mmap.mmap(os.open("libcuda.so.1", os.O_RDONLY), 1, prot=mmap.PROT_READ)
peers, lock = socket.socket(fileno=int(sys.argv[1])), threading.Lock()
lock.acquire()

def all_reduce():
    peers.send(b".")
    return peers.recv(1) or sys.exit()

def load_batch(fate):
    if fate == b"s":
        {SLOW}
    if fate == b"h":
        {STUCK}

def forward():
    time.sleep(0.03)

fate = all_reduce()
while True:
    load_batch(fate)
    forward()
    fate = all_reduce()
"""
# A GPU's utilization, SM activity and memory activity. A kernel that waits for a peer keeps its GPU busy.
_WORKING = (100, 85, 40)
_CULPRITS = {"slow": (23, 20, 9), "hang": (0, 0, 0)}
_PEERS = {"slow": (100, 21, 9), "hang": (100, 1, 0)}


def _load(busy, sm, memory):
    counters = {"gpm:1": busy, "gpm:2": sm, "gpm:5": memory, "gpm:10": memory}
    return {"UtilizationRates": (busy, memory)} | {key: float(value) for key, value in counters.items()}


class Ranks:
    """They meet in a blocking collective after every step, whose result tells each what befalls it next."""

    def __init__(self, folder, count, stack):
        (folder / "libcuda.so.1").write_bytes(b"\0")
        (folder / "train.py").write_text(TRAINING)
        self.fates, self._told, self.processes, self._links = {}, None, [], []
        # The name keeps these ranks apart from those of a test that runs at the same time.
        world = {"WORLD_SIZE": str(count), "MASTER_ADDR": folder.name, "MASTER_PORT": "29500"}
        for rank in range(count):
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [OWN_PYTHON, "-S", folder / "train.py", str(theirs.fileno())],
                    cwd=folder,
                    env=world | {"RANK": str(rank), "SLURM_JOB_ID": JOB},
                    pass_fds=[theirs.fileno()],
                )
            self._links.append(stack.enter_context(ours))
            self.processes.append(process)
            stack.callback(self.kill, rank)
        threading.Thread(target=self._reduce, daemon=True).start()
        self.befall()

    def befall(self, rank=None, fate=None):
        """Returns once all have been told."""
        self.fates = {rank: fate[0].encode()} if fate else {}
        eventually(lambda: self._told == self.fates)

    def kill(self, rank):
        self.processes[rank].kill()
        self.processes[rank].wait()

    def _reduce(self):
        with suppress(OSError):
            while all(link.recv(1) for link in self._links):
                fates = self.fates
                for rank, link in enumerate(self._links):
                    link.send(fates.get(rank, b"."))
                self._told = fates


class Cluster:
    def __init__(self, folder, stack, clock_library, *, skews_seconds, ranks_per_node=2):
        """The skews are from the caller's clock. py-spy keeps the true one, which no other may be behind."""
        self.folder, self.skews_seconds, self._each = folder, skews_seconds, ranks_per_node
        self._clock_library = clock_library
        self.env = os.environ | self._clock(0)
        self.ranks = Ranks(folder, len(skews_seconds) * ranks_per_node, stack)
        self.names = [f"node{number}" for number in range(len(skews_seconds))]

        self._certificate, key = certificate(folder, "IP:127.0.0.1")
        tls = ("--tls-cert-file", self._certificate, "--tls-key-file", key)

        def start(number):
            daemon = self._start(number, tls if number == len(skews_seconds) - 1 else ())
            stack.callback(daemon.stop)
            eventually(lambda: self._jobs_on(daemon) == [JOB] * ranks_per_node and self._shows_load(daemon))
            return daemon

        with ThreadPoolExecutor() as pool:
            self.nodes = list(pool.map(start, range(len(skews_seconds))))
        self.addresses = [node.url.removeprefix("http://") for node in self.nodes]

    def command(self, *arguments, hosts=None, seconds=1.5):
        """The time limit is generous, because only a node that hangs makes anybody wait for it."""
        return [
            *("why", "--hosts", ",".join(hosts or self.addresses), "--token-file", self.nodes[0].token_file),
            *("-d", seconds, "--no-counters", "--timeout", 25, "--ca-file", self._certificate, *arguments),
        ]

    def why(self, *arguments, **options):
        return run_gpumon(*self.command(*arguments, **options), env=self.env)

    def befall(self, culprit=None, fate=None):
        """`fate` is "slow" or "hang". Returns once the ranks and the daemons' readings show it."""
        self.ranks.befall(culprit, fate)
        for number, node in enumerate(self.nodes):
            with node.driver.edit() as scenario:
                for rank, gpu in enumerate(scenario.gpus, number * self._each):
                    gpu.values |= _load(*(_CULPRITS if rank == culprit else _PEERS).get(fate, _WORKING))
        for node in self.nodes:
            eventually(lambda node=node: node.process.poll() is not None or self._shows_load(node))

    def unlist(self, rank):
        """The driver no longer lists it."""
        node = self.nodes[rank // self._each]
        with node.driver.edit() as scenario:
            scenario.gpus[rank % self._each].processes.clear()
        pid = self.ranks.processes[rank].pid
        eventually(lambda: pid not in [each["pid"] for each in node.admin.get("/processes").json()])

    def stored_traces(self):
        return [path for name in self.names for path in (self.folder / name / "state/traces").iterdir()]

    def _start(self, number, flags):
        folder, gpus = self.folder / self.names[number], []
        folder.mkdir()
        (folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        (folder / "cgroup").write_text(f"0::{SLURM_SCOPE}/job_{JOB}/step_0/user/task_0\n")
        (folder / "empty").mkdir()
        others = (each for rank, each in enumerate(self.ranks.processes) if rank // self._each != number)
        views = {f"/proc/{each.pid}": folder / "empty" for each in others}
        views["/proc/sys/kernel/random/boot_id"] = folder / "boot_id"
        for index in range(self._each):
            rank = number * self._each + index
            gpus.append(gpu := h100(index))
            gpu.values |= _load(*_WORKING) | {"UUID": f"GPU-{uuid.UUID(int=rank + 1)}"}
            gpu.processes.append(FakeProcess(pid := self.ranks.processes[rank].pid, sm=100))
            views[f"/proc/{pid}/cgroup"] = folder / "cgroup"
        setup = [f"mount --bind {shlex.quote(str(file))} {place}" for place, file in views.items()]
        script = " && ".join([*setup, f"echo {self.names[number]} > /proc/sys/kernel/hostname", 'exec "$@"'])
        driver = FakeDriver(folder, gpus)
        clock = self._clock(self.skews_seconds[number])
        command = ["unshare", "--mount", "--uts", "sh", "-c", script, "sh", *GPUMON]
        daemon = SocketDaemon(folder, "--stacks", *flags, env=driver.env | clock, command=command)
        daemon.driver = driver
        return daemon

    def _clock(self, skew_seconds):
        ahead_ns = round((skew_seconds - min(0, *self.skews_seconds)) * 1e9)
        return {"LD_PRELOAD": str(self._clock_library), "SKEW_NS": str(ahead_ns)}

    @staticmethod
    def _shows_load(node):
        shown = (gpu["readings"] for gpu in node.admin.get("/gpus").json())
        return [
            [round(100 * (each[name] or 0)) for name in ("utilization_ratio", "sm_active_ratio")]
            for each in shown
        ] == [[gpu.values["gpm:1"], gpu.values["gpm:2"]] for gpu in node.driver.scenario.gpus]

    @staticmethod
    def _jobs_on(daemon):
        return [each["slurm_job"] for each in daemon.admin.get("/processes").json()]


@pytest.fixture(scope="session")
def clock_library(program, tmp_path_factory):
    library = tmp_path_factory.mktemp("clock") / "libskewed.so"
    source = Path(__file__).with_name("skewed_clock.c")
    subprocess.run([program("cc"), "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture
def start_cluster(clock_library, program):
    if subprocess.run([program("unshare"), "--mount", "--uts", "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the right to make namespaces")
    with open_folder() as folder, ExitStack() as stack:
        yield lambda **options: Cluster(folder, stack, clock_library, **options)
