"""This node's daemon, which may know and read what its users can't."""

import os
from contextlib import suppress
from typing import NamedTuple

from gpumon.clock import boot_id
from gpumon.errors import GpumonError, NotFoundError, UnavailableError
from gpumon.model import Snapshot
from gpumon.visibility import own_visibility
from gpumon_cli.client import Client
from gpumon_cli.places import daemon_socket_paths

_TIMEOUT_SECONDS = 2.0


class AnsweringDaemon(NamedTuple):
    client: Client
    snapshot: Snapshot
    offered: tuple[str, ...]
    is_here: bool  # its PIDs are this process's too

    @classmethod
    def of(cls, client: Client) -> "AnsweringDaemon":
        snapshot = client.snapshot()
        try:
            info = client.info()
        except NotFoundError:
            raise UnavailableError(
                "its gpumon is too old for this", "upgrade it", subject=client.url
            ) from None
        # Every machine gives its first PID namespace the same number.
        is_here = (
            not snapshot.demo
            and snapshot.boot_id == boot_id()
            and info.visibility.pid_namespace == own_visibility().pid_namespace
        )
        return cls(client, snapshot, offered=info.record, is_here=is_here)


def node_daemon(offering: str | None = None) -> AnsweringDaemon | None:
    """The first on the usual sockets that shares this process's PIDs, and offers that kind of record."""
    for path in filter(os.path.exists, daemon_socket_paths()):
        with suppress(GpumonError):
            daemon = AnsweringDaemon.of(Client(f"unix:{path}", timeout=_TIMEOUT_SECONDS))
            if daemon.is_here and offering in (None, *daemon.offered):
                return daemon._replace(client=Client(daemon.client.url))
    return None
