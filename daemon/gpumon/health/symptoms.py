"""The stage that flags a GPU which is stalled, or slower than its peers."""

from gpumon.clock import longest_step
from gpumon.health.jobs import command_for, jobs_of
from gpumon.health.peers import PeerTracker, compare_with_peers
from gpumon.health.stalls import STALLED_SECONDS, StallTracker
from gpumon.model import Gpu, Snapshot, number
from gpumon.model.health import SLOWER, STALLED, Symptom
from gpumon.times import rough_duration


class SymptomDetector:
    """Runs after the owners' stage, which says whose job each GPU works for."""

    def __init__(self, interval: float, stalled_after: float = STALLED_SECONDS) -> None:
        self._interval, self._stalled_after = interval, stalled_after
        self._stalls: dict[str, StallTracker] = {}
        self._peers: dict[str, PeerTracker] = {}
        self._shown: dict[tuple[str, str], Symptom] = {}  # by UUID and flag
        self._last = 0.0

    def __call__(self, snapshot: Snapshot) -> Snapshot:
        now = snapshot.timestamp_seconds if snapshot.uptime_seconds is None else snapshot.uptime_seconds
        step, self._last = now - self._last, now
        seen = step if 0 <= step <= longest_step(self._interval) else 0.0
        compared = {gpu.uuid: found for gpu, found in compare_with_peers(snapshot.gpus)}
        before, self._shown = self._shown, {}
        commands: dict[str | None, str] = {}

        def command(gpu: Gpu, earlier: Symptom | None) -> str:
            if not commands:
                commands.update(
                    (each.uuid, job.command) for job in jobs_of(snapshot.gpus) for each in job.gpus
                )
            return commands.get(gpu.uuid) or (earlier.command if earlier else command_for([gpu]))

        def examine(gpu: Gpu, uuid: str) -> Gpu:
            if uuid not in self._stalls:
                self._stalls[uuid] = StallTracker(self._stalled_after, self._interval)
                self._peers[uuid] = PeerTracker(self._stalled_after)
            stall, peers, symptoms = self._stalls[uuid], self._peers[uuid], []
            seconds = stall.update(gpu, now)
            peers.update(compared.get(uuid), seen, compared=uuid in compared)
            if stall.flagged:
                reason = _UNSEEN if seconds is None else _stall_reason(gpu, seconds)
                symptoms.append(Symptom(STALLED, reason, command(gpu, before.get((uuid, STALLED)))))
            if found := peers.shortfall:
                reason = f"It is slower than its peers: {found.reason}."
                to_run = command(gpu, before.get((uuid, SLOWER)))
                symptoms.append(Symptom(SLOWER, reason, to_run, found.reading, found.ratio))
            self._shown.update(((uuid, each.flag), each) for each in symptoms)
            flags = tuple(sorted({*gpu.flags, *(each.flag for each in symptoms)})) if symptoms else gpu.flags
            return gpu._replace(stalled_seconds=seconds, symptoms=tuple(symptoms), flags=flags)

        return snapshot._replace(
            gpus=tuple(examine(gpu, gpu.uuid) if gpu.uuid else gpu for gpu in snapshot.gpus)
        )


_UNSEEN = "It was busy but stalled when its readings went missing."


def _stall_reason(gpu: Gpu, seconds: float) -> str:
    shown = (
        ("{:.0%} utilized", "utilization_ratio"),
        ("SM {:.0%}", "sm_active_ratio"),
        ("memory traffic {:.0%}", "memory_utilization_ratio"),
        ("{:.0f} W", "power_watts"),
    )
    values = (form.format(value) for form, name in shown if (value := number(gpu.readings, name)) is not None)
    return f"It is busy but stalled, for {rough_duration(seconds)} ({', '.join(values)})."
