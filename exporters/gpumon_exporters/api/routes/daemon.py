"""What the daemon says of itself."""

import socket
import time

from fastapi import APIRouter, Response

from gpumon.clock import boot_id
from gpumon.model.daemon import DaemonInfo
from gpumon.version import VERSION
from gpumon.visibility import own_visibility
from gpumon_exporters.api.transport.replies import NO_STORE, json_reply
from gpumon_exporters.schema import model_for


def daemon_router(interval: float, offered_kinds: tuple[str, ...]) -> APIRouter:
    router = APIRouter(tags=["daemon"])
    boot = boot_id()

    @router.get("/daemon", response_model=model_for(DaemonInfo))
    async def get_daemon() -> Response:
        """The daemon's version, interval and time, which processes and GPUs it sees, and what it records."""
        info = DaemonInfo(VERSION, interval, own_visibility(), offered_kinds, socket.gethostname(), boot)
        return json_reply(info._replace(timestamp_seconds=time.time()), headers=NO_STORE)

    return router
