"""Reads a fleet by asking every daemon at once."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpumon.errors import GpumonError
from gpumon.model import Gpu, Process, Snapshot, number, text
from gpumon.model.owners import Allocation
from gpumon_cli.client import Client
from gpumon_cli.client.transport import NoAnswerError, allow_sockets
from gpumon_cli.cluster import model
from gpumon_cli.cluster.model import (
    READINGS,
    FleetGpu,
    FleetSymptom,
    Holder,
    Node,
    Survey,
    Trouble,
    unreachable,
)


class Daemons:
    """A thread for each node, so that none waits behind one that hangs, in the resolver or after it."""

    def __init__(
        self, addresses: Sequence[str], token: str | None, ca_file: str | None, timeout: float
    ) -> None:
        self._clients = {address: Client(address, token, ca_file, timeout) for address in addresses}
        self._timeout, self._silence = timeout, f"no answer in {timeout:g} s"
        self._asking: dict[str, threading.Thread] = {}
        allow_sockets(len(addresses))

    def read(self) -> Survey:
        replies: queue.SimpleQueue[Node] = queue.SimpleQueue()
        for address in self._clients:
            # A node that still drips its last reply is not asked again, so threads don't pile up.
            if address not in self._asking or not self._asking[address].is_alive():
                self._asking[address] = threading.Thread(
                    target=self._ask, args=(address, replies), daemon=True
                )
                self._asking[address].start()
        deadline = time.monotonic() + self._timeout
        nodes: dict[str, Node] = {}
        with suppress(queue.Empty):
            while len(nodes) < len(self._clients):
                reply = replies.get(timeout=max(0, deadline - time.monotonic()))
                nodes[reply.address] = reply
        return Survey([nodes.get(each) or unreachable(each, self._silence) for each in self._clients])

    def _ask(self, address: str, replies: "queue.SimpleQueue[Node]") -> None:
        try:
            replies.put(node_of(address, self._clients[address].snapshot()))
        except NoAnswerError:
            replies.put(unreachable(address, self._silence))
        except GpumonError as error:
            replies.put(unreachable(address, error.reason[:300]))


def node_of(address: str, snapshot: Snapshot) -> Node:
    warnings = (f"{each.error} {each.action or ''}".strip() for each in snapshot.schedulers if each.error)
    return model.node(address, _problems(snapshot), map(_gpu, snapshot.gpus), snapshot.demo, warnings)


def _gpu(gpu: Gpu) -> FleetGpu:
    status = "failed" if gpu.state != "up" else gpu.health.status if gpu.health else "ok"
    computing = (process for process in gpu.processes if process.kinds != ("graphics",))
    holders: list[Process | Allocation] = [*computing, *gpu.allocations]
    return model.fleet_gpu(
        index=gpu.index,
        uuid=gpu.uuid,
        model=text(gpu.readings, "model"),
        status=status,
        holders=[Holder(each.user, each.namespace) for each in holders],
        flags=gpu.flags,
        readings={name: number(gpu.readings, name) for name in READINGS},
        mig=bool(gpu.mig or number(gpu.readings, "mig_enabled")),
        holders_unknown=gpu.holders_unknown,
        symptoms=[FleetSymptom(it.flag, it.command, it.reading, it.clock_ratio) for it in gpu.symptoms],
    )


def _problems(snapshot: Snapshot) -> Iterator[Trouble]:
    own = snapshot.health.problems if snapshot.health else ()
    if snapshot.driver.state != "up" and not own:
        yield Trouble("driver-down", "failed", reason=snapshot.driver.error)
    for index, health in ((None, snapshot.health), *((gpu.index, gpu.health) for gpu in snapshot.gpus)):
        for problem in health.problems if health else ():
            yield Trouble(problem.cause, problem.status, index, f"{problem.reason} {problem.action}")
