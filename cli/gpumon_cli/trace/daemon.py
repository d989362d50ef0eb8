"""A trace that a daemon records for us."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpumon.draft import Draft
from gpumon.errors import GpumonError, UnavailableError
from gpumon.recording.options import Options
from gpumon.recording.service.model import TEMPORARY_SECONDS
from gpumon.recording.session import Progress, TraceRun
from gpumon.traces.sink import Traced
from gpumon_cli.client import Client


class DaemonTrace(TraceRun):
    """Its result is moved into the draft. The daemon keeps a trace that could not be downloaded."""

    def __init__(
        self,
        client: Client,
        pids: Sequence[int],
        options: Options,
        draft: Draft,
        on_left_out: Callable[[str], None] | None = None,
        *,
        temporary: bool = False,
    ) -> None:
        self._client, self._pids, self._options, self._draft = client, pids, options, draft
        self._on_left_out, self._temporary = on_left_out, temporary
        self._stopping = False

    def start(self) -> None:
        self._stored = self._client.start_trace(
            self._pids, self._options, skip_refused=bool(self._on_left_out), temporary=self._temporary
        )
        if self._on_left_out:
            for refusal in self._stored.left_out:
                self._on_left_out(refusal)

    def progress(self) -> Progress:
        processes = tuple(
            Traced(
                pid=each.pid,
                name=each.name,
                start_ns=int(start * 1e9) if (start := each.start_timestamp_seconds) else None,
                records=each.records,
                dropped=each.dropped_records,
                cut_short=each.cut_short,
                note=each.note,
            )
            for each in self._stored.processes
        )
        return Progress(self._stored.state, self._stored.recorded_seconds, processes)

    def stop(self) -> None:
        self._stopping = True

    def wait(self, timeout: float) -> bool:
        if self._stored.running:
            time.sleep(timeout)
            if self._stopping and self._stored.state != "detaching":
                self._client.stop_trace(self._stored.id)
            self._stored = self._client.trace(self._stored.id)
        return not self._stored.running

    def result(self) -> Progress:
        for _ in self.updates():
            pass
        if self._stored.state == "failed":
            self._delete()
            raise UnavailableError(self._stored.error or "the trace failed")
        try:
            with self._draft.open() as file:
                file.writelines(self._client.trace_file(self._stored.id))
            self._draft.keep()
        except GpumonError as error:
            route = f"/api/v1/traces/{self._stored.id}/file"
            how_long = f" for {TEMPORARY_SECONDS // 60} minutes" if self._temporary else ""
            raise UnavailableError(f"{error}; the daemon keeps the trace{how_long} at {route}") from None
        self._delete()
        return self.progress()

    def _delete(self) -> None:
        with suppress(GpumonError):  # the caller has its trace, or a failure that matters more
            self._client.delete_trace(self._stored.id)
