"""The processes of a job, of pods or under a launcher, for a caller that is about to record them."""

from collections.abc import Callable
from typing import Annotated, Self

from fastapi import APIRouter, Depends, Response
from pydantic import Field, model_validator

from gpumon.model import Snapshot
from gpumon.owners.names import HostPaths
from gpumon.recording.service.model import Requester
from gpumon.recording.service.selection import Selection, Selector, select
from gpumon_exporters.api.access import Access
from gpumon_exporters.api.routes.tracing import MAX_PIDS, Pid, StrictBody
from gpumon_exporters.api.transport.replies import NO_STORE, json_reply, refusals
from gpumon_exporters.schema import model_for

MAX_PODS = 1024
Name = Annotated[str, Field(max_length=320)]  # Kubernetes allows 63 characters and 253


class SelectionRequest(StrictBody):
    """At most one of these. With none, every process that computes on a GPU is meant."""

    pids: list[Pid] = Field([], max_length=MAX_PIDS, description="A launcher stands for its ranks.")
    job: Name | None = Field(None, description="A Slurm job, such as 81234, 81234_7, 81234+1 or 81234.0.")
    pods: list[Name] = Field([], max_length=MAX_PODS, description="Each NAMESPACE/NAME, or a shell pattern.")
    gpus: list[Name] = Field([], max_length=MAX_PIDS, description="Indexes, UUIDs, serials or bus ids.")
    uid: int | None = Field(None, description="The user whose processes are meant.")

    @model_validator(mode="after")
    def _require_one_at_most(self) -> Self:
        if sum(value not in (None, []) for value in self.model_dump().values()) > 1:
            raise ValueError("give only one of pids, job, pods, gpus and uid")
        return self


def selection_router(latest: Callable[[], Snapshot], access: Access, paths: HostPaths) -> APIRouter:
    """It answers without --stacks too, so that such a node is known to hold no rank of another node's job."""
    router = APIRouter(tags=["tracing"])

    @router.post("/selection", response_model=model_for(Selection), responses=refusals(400, 404, 413))
    def select_processes(
        body: SelectionRequest, by: Annotated[Requester, Depends(access.identify)]
    ) -> Response:
        """The PIDs that `gpumon why` would record, with ranks that the driver does not list."""
        only_uid = by.caller.uid if by.caller else None
        selection = select(Selector(**body.model_dump()), latest(), paths, only_uid=only_uid)
        return json_reply(selection, headers=NO_STORE)

    return router
