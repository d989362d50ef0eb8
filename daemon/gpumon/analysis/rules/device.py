"""Rules about what lies outside the program: other processes, links, power and cooling."""

import numpy as np

from gpumon.analysis.intervals import Spans, busy, merge
from gpumon.analysis.rules.rule import LONG_GAP_NS, Activity, Hit, Rule
from gpumon.traces.model import ReadingSeries, Trace, seconds
from gpumon.traces.schema import Device

_SLOWDOWNS = {
    "power_cap": "its power cap",
    "software_thermal": "heat",
    "hardware_thermal": "heat, in hardware",
    "power_brake": "the power brake",
    "hardware_slowdown": "a hardware slowdown",
}
_MORE_USED = 0.2  # far more than NVML and the records differ by on a GPU that is not shared
_FOR_DROPPED = "Records were dropped, so the GPU may have been running work that the trace lacks."
_FOR_SHARING = (
    "See who else is on the GPU (`gpumon`), and give the job a GPU or a MIG slice of its own. Check that "
    "each rank calls `torch.cuda.set_device` with its own GPU, and that no worker process uses CUDA."
)
_FOR_WAITING = (
    "Overlap can't hide this much. If one rank's collectives are much shorter, the others wait for it: run "
    "`gpumon why` on that one. If not, check the links, or communicate less often, with `no_sync()` or "
    "larger batches."
)


def _lost_records(activity: Activity) -> bool:
    return any(each.dropped for each in activity.trace.users_of(activity.device))


def _sign_of_sharing(activity: Activity) -> str | None:
    trace, device = activity.trace, activity.device
    if others := trace.others_on(device):
        return f"Other processes were on this GPU, and take turns with the job: {others}."
    series = trace.readings.get((device.id, "utilization_ratio"))
    own = 1 - activity.idle.total / activity.span
    if series and not _lost_records(activity) and series.value.min() > own + _MORE_USED:
        return (
            f"NVML had the GPU {series.value.mean():.0%} busy, and this job's work only {own:.0%}, so "
            "another process takes turns with it."
        )
    return None


def _held_back(activity: Activity) -> Hit | None:
    held = activity.launched_ahead & (activity.gap >= LONG_GAP_NS)
    if not held.any():
        return None
    places, sharing = activity.gaps(held), _sign_of_sharing(activity)
    return Hit(
        places.total,
        places,
        {"gaps": int(held.sum()), "idle_seconds": seconds(places.total)},
        sharing
        or (_FOR_DROPPED if _lost_records(activity) else "The trace does not show what it waited for."),
        frames=activity.time_before_frames(held),
        cure=_FOR_SHARING if sharing else None,
    )


WORK_HELD_BACK = Rule(
    id="work-held-back",
    title="Launched work waits for its turn on the GPU",
    check=_held_back,
    sentence="Gaps in which work had been launched but did not start: {gaps}, for {idle_seconds} in all. "
    "{subject}",
    fix_cuda="See whether its stream waits for another GPU or a host function, whether the GPU is shared "
    "(`gpumon`), and whether the trace lacks some of the work.",
    fix_pytorch="See whether its stream waits for another GPU (`wait_stream`, `wait_event`), whether the GPU "
    "is shared (`gpumon`), and whether the trace lacks some of the work.",
    section="multiple-contexts",
    needs=("kernels", "launches"),
)


def _exposed_communication(activity: Activity) -> Hit | None:
    collectives = activity.doing(lambda op: op.communicates)
    places = busy(activity.work, collectives)
    if not places.total:
        return None
    exposed = places.outside(activity.computing)
    evidence = {"communication_seconds": seconds(places.total), "exposed_seconds": seconds(exposed)}
    # It can hide only behind compute that has no communication beside it yet.
    cure = _FOR_WAITING if exposed > activity.computing.outside(places) else None
    return Hit(exposed, places.without(activity.computing), evidence, culprits=collectives, cure=cure)


EXPOSED_COMMUNICATION = Rule(
    id="exposed-communication",
    title="Communication does not overlap compute",
    check=_exposed_communication,
    sentence="Collectives ran for {communication_seconds}, and for {exposed_seconds} of that nothing was "
    "computed. Time in a collective includes waiting for the slowest rank.",
    fix_cuda="Run NCCL calls on a stream of their own, each as soon as its data is ready, and balance the "
    "ranks' work.",
    fix_pytorch="Use DDP or FSDP with prefetching and tune `bucket_cap_mb`; pass `async_op=True` to your own "
    "collectives; use `no_sync()` while accumulating gradients.",
    section="concurrent-kernel-execution",
)


def throttling(trace: Trace, gpu: Device, working: Spans) -> Hit | None:
    readings = trace.readings_of(gpu)
    flags = {
        cause: readings[key]
        for name, cause in _SLOWDOWNS.items()
        if (key := f"clock_event_active.{name}") in readings
    }
    if not any(series.value.any() for series in flags.values()):
        return None
    # A sample stands for the time that is nearer to it than to any other.
    times = np.unique(np.concatenate([series.time for series in flags.values()]))
    edges = np.concatenate(([trace.start], (times[1:] + times[:-1]) // 2, [trace.end]))
    edges = edges.clip(trace.start, trace.end)

    def sampled(series: ReadingSeries) -> np.typing.NDArray[np.float64]:
        return np.asarray(np.interp(times, series.time, series.value))

    active = {cause: sampled(series) > 0.5 for cause, series in flags.items()}
    slowed = np.any(list(active.values()), axis=0)
    worked = working.covered(edges[:-1], edges[1:]) * slowed
    if not worked.any():
        return None
    evidence = {"throttled_seconds": seconds(worked.sum())}
    saving = float(worked.sum())
    subject = max(active, key=lambda cause: int(worked[active[cause]].sum()))
    if "clock_hertz.sm" in readings:
        clock = sampled(readings["clock_hertz.sm"])
        mean = float(np.average(clock, weights=worked))
        limit = readings.get("clock_max_hertz.sm")
        full = float(limit.value.max() if limit else clock[~slowed].max(initial=0))
        evidence["clock_hertz"] = mean
        subject += f", at a mean SM clock of {mean / 1e6:,.0f} MHz"
        # With no sample at full speed, the loss is unknown and the bound stays at all of the time.
        if full >= mean > 0:
            evidence["full_clock_hertz"] = full
            subject += f" against {full / 1e6:,.0f} MHz"
            saving *= 1 - mean / full
    return Hit(saving, merge(edges[:-1][worked > 0], edges[1:][worked > 0]), evidence, subject)


THROTTLING = Rule(
    id="throttling",
    title="The GPU lowered its clock",
    check=lambda activity: throttling(activity.trace, activity.device, activity.computing),
    sentence="Kernels ran for {throttled_seconds} while the GPU was slowed by {subject}.",
    fix_cuda="Check the cooling, the power supply and the power limit (`gpumon -q`). Moving less data draws "
    "less power.",
    fix_pytorch="Use lower precision (`torch.autocast`) and fused kernels (`torch.compile`), which do more "
    "for each joule.",
    section="nvidia-smi",
    needs=("kernels", "readings"),
    proven=False,
)
