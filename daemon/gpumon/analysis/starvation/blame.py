"""Shares a GPU's idle time among the stacks of the threads that should have been feeding it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from gpumon.analysis.load import Floats, GpuLoad
from gpumon.analysis.sites import Doing, Site, shares_package
from gpumon.analysis.starvation.timeline import PythonThread, StackTimeline, timeline_of
from gpumon.traces.model import Integers, Mask, Trace, TraceProcess

_EMPTY_RATIO = 0.98  # a bin that is this idle is part of a gap
_GAP_NS = 2_000_000
# A sampled stack is known to within a few milliseconds, so a gap's ends go by what was seen inside it.
_BLUR_NS = 4_000_000
# No line waits this long for a GPU that has no work: it does work of its own, whatever its text suggests.
_NO_WAIT_NS = 10_000_000
_FEEDER_RATIO = 0.2  # of the time that the busiest feeder spends with the GPU


class Cause(StrEnum):
    GAP = "gpu-gaps"
    LAUNCH = "launch-bound"
    SYNC = "blocking-sync"


class IdleShare(NamedTuple):
    """The idle time that goes to one stack for one cause."""

    cause: Cause
    site: Site | None  # None where no stack was seen
    process: int | None
    bins: Integers
    idle: Floats  # in each of those bins
    total: float
    waiter: Site | None = None  # the feeder that waited for this stack, in another thread or process


def _bins_by_frame(frames: Integers, idle: Floats) -> Iterator[tuple[int, Integers, Floats, float]]:
    """Each frame of the bins that have idle time, with those bins, their times and the sum of these."""
    if len(bins := (idle > 0).nonzero()[0]):
        bins = bins[frames[bins].argsort(kind="stable")]
        frames, idle = frames[bins], idle[bins]
        starts = [0, *((frames[1:] != frames[:-1]).nonzero()[0] + 1).tolist()]
        totals = np.add.reduceat(idle, starts).tolist()
        parts = map(slice, starts, [*starts[1:], None])
        for frame, part, total in zip(frames[starts].tolist(), parts, totals, strict=True):
            yield frame, bins[part], idle[part], total


def feeders_among(threads: Sequence[PythonThread]) -> list[PythonThread]:
    """In each process, the threads that work with the GPU, and the main one while there are none.

    A process that never works with the GPU, beside one that does, only holds a context.
    """
    feeders = []
    by_process: defaultdict[int, list[PythonThread]] = defaultdict(list)
    for thread in threads:
        by_process[thread.process].append(thread)
    working = [own for own in by_process.values() if any(thread.with_gpu.any() for thread in own)]
    for own in working or by_process.values():
        times = [each.with_gpu.sum() for each in own]
        chosen = [each for each, time in zip(own, times, strict=True) if time > _FEEDER_RATIO * max(times)]
        main = next((each for each in own if each.name == "MainThread"), own[0])
        if chosen and not any(main is each for each in chosen):  # as with a thread for each request
            alone = ~np.any([each.doing for each in chosen], axis=0)
            chosen.append(main._replace(frames=main.frames * alone, doing=main.doing * alone))
        feeders += chosen or [main]
    return feeders


def job_of(trace: Trace, processes: Sequence[TraceProcess], apart: Collection[int]) -> list[TraceProcess]:
    """With their descendants, but for those that are `apart` and theirs."""
    family, own = trace.family_of(processes), {each.id for each in processes}
    left_out = {
        each.id for each in trace.family_of([it for it in family if it.id in apart and it.id not in own])
    }
    return [each for each in family if each.id in own or each.id not in left_out]


def blame(
    trace: Trace, load: GpuLoad, users: Sequence[TraceProcess], family: Sequence[TraceProcess]
) -> list[IdleShare]:
    """The shares add up to the idle time. `users` are the processes of `family` that are on the GPU."""
    timeline = timeline_of(trace)
    threads = timeline.threads(family)
    on_gpu = {process.id for process in users}
    feeders = feeders_among([thread for thread in threads if thread.process in on_gpu])
    feeding = {feeder.process for feeder in feeders}
    rest = [thread for thread in threads if not any(thread is feeder for feeder in feeders)]
    # One job never waits for the threads and workers of another.
    jobs = {it.id: {each.id for each in job_of(trace, [it], feeding)} for it in users if it.id in feeding}
    helpers = {}
    for process, own in jobs.items():
        foreign = set().union(*jobs.values()) - own
        helpers[process] = [thread for thread in rest if thread.process not in foreign]
    return list(_Blame(load, timeline, feeders, helpers, blur_ns=_BLUR_NS * trace.is_sampled).shares())


def _may_be_awaited(site: Site, waiter: Site) -> bool:
    """Nobody waits for the threads that libraries keep to log or to poll, and a server only for its pools."""
    if site.doing is Doing.PARKED or (waiter.awaits_requests and not site.is_pooled):
        return False
    return site.has_users_code or site.is_loader_worker or shares_package(site, waiter)


def _at(thread: PythonThread, bins: Integers, test: Callable[[int], bool]) -> Mask:
    """Those of the bins in which the thread's frame passes the test."""
    frames, places = np.unique(thread.frames[bins], return_inverse=True)
    mask = np.zeros(len(thread.frames), bool)
    mask[bins] = np.fromiter(map(test, frames.tolist()), bool)[places]
    return mask


class _Blame:
    def __init__(
        self,
        load: GpuLoad,
        timeline: StackTimeline,
        feeders: Sequence[PythonThread],
        helpers: dict[int, list[PythonThread]],  # by the process that may wait for them
        *,
        blur_ns: int,
    ) -> None:
        self._load, self._site, self._bins = load, timeline.site, np.arange(len(load.idle))
        gap_ns, look = self._gaps(blur_ns)
        self._in_gap, self._may_wait = gap_ns > 0, gap_ns < _NO_WAIT_NS
        self._feeders = [each._replace(frames=each.frames[look], doing=each.doing[look]) for each in feeders]
        self._helpers = helpers
        self._hides_gaps = load.is_estimate or load.resolution_ns > _GAP_NS

    def shares(self) -> Iterator[IdleShare]:
        nobody = np.zeros(len(self._bins), int)
        active = [(each.doing != Doing.UNSEEN) & (each.doing != Doing.PARKED) for each in self._feeders]
        # One thread stands for all of a process's that wait, or each of a pool would blame every helper.
        unclaimed = dict.fromkeys(self._helpers, sum(active, nobody) == 0)
        parked = []
        for each in self._feeders:
            parked.append((each.doing == Doing.PARKED) & unclaimed[each.process])
            unclaimed[each.process] = unclaimed[each.process] & ~parked[-1]
        blamed = sum(active + parked, nobody)
        idle = self._estimate(blamed) if self._load.is_estimate else self._load.idle
        for cause, chosen in ((Cause.GAP, self._in_gap), (Cause.LAUNCH, ~self._in_gap)):
            bins = self._bins[chosen & (blamed == 0) & (idle > 0)]
            known = Cause.GAP if self._load.is_estimate else cause
            yield IdleShare(known, None, None, bins, idle[bins], float(idle[bins].sum()))
        each_idle = idle / np.maximum(blamed, 1)
        for feeder, is_active, is_parked in zip(self._feeders, active, parked, strict=True):
            yield from self._of_feeder(feeder, each_idle * is_active)
            yield from self._of_helpers(feeder, each_idle * is_parked)

    def _gaps(self, blur_ns: int) -> tuple[Integers, Integers]:
        """For each bin, the length of the long gap that it lies in or 0, and the bin whose stack counts."""
        load, look = self._load, self._bins.copy()
        gap_ns = np.zeros(len(look), int)
        if not load.is_estimate:
            bin_ns = max(int(load.edges[1] - load.edges[0]), 1)
            empty = (load.seen > 0) & (load.idle >= _EMPTY_RATIO * load.seen)
            runs = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2)
            start, end = np.repeat(runs, runs[:, 1] - runs[:, 0], axis=0).T  # of each empty bin's run
            is_long = end - start >= round(_GAP_NS / bin_ns)
            margin = np.minimum(blur_ns // bin_ns, (end - start - 1) // 2) * is_long
            gap_ns[empty] = (end - start) * bin_ns * is_long
            look[empty] = look[empty].clip(start + margin, end - 1 - margin)
        return gap_ns, look

    def _estimate(self, blamed: Integers) -> Floats:
        """NVML gives only the total. Work on the host takes it first, and launches and waits the rest."""
        seen, total = self._load.seen, self._load.idle.sum()
        with_gpu = np.zeros(len(seen), bool)
        for feeder in self._feeders:
            with_gpu |= feeder.with_gpu
        on_host, idle = (blamed > 0) & ~with_gpu, self._load.idle.copy()
        total -= idle[blamed == 0].sum()
        for chosen in (on_host, with_gpu):
            ratio = min(total / max(seen[chosen].sum(), 1), 1)
            idle[chosen] = seen[chosen] * ratio
            total -= idle[chosen].sum()
        return idle

    def _of_feeder(self, feeder: PythonThread, idle: Floats) -> Iterator[IdleShare]:
        waiting = (feeder.doing == Doing.SYNCHRONISING) & self._may_wait
        # Where a gap can't be seen, being shorter than a bin, only the stack tells it from late launches.
        gap = ~waiting & (self._in_gap | ((feeder.doing == Doing.WORKING) & self._hides_gaps))
        last_wait = np.maximum.accumulate(np.where(waiting, self._bins, 0))
        # Without that wait the host would have been ahead by its length, and no further.
        length = last_wait - np.maximum.accumulate(np.where(waiting, -1, self._bins))[last_wait]
        after_wait = ~gap & (self._bins - last_wait < length) & (not self._load.is_estimate)
        synced = waiting | after_wait
        yield from self._by_stack(Cause.GAP, feeder, feeder.frames, idle * gap)
        yield from self._by_stack(Cause.SYNC, feeder, feeder.frames[last_wait], idle * synced)
        yield from self._by_stack(Cause.LAUNCH, feeder, feeder.frames, idle * ~(gap | synced))

    def _of_helpers(self, feeder: PythonThread, idle: Floats) -> Iterator[IdleShare]:
        """A feeder that waits for others passes its blame to those that run the job's code."""
        if not idle.any():
            return
        own = list(self._by_stack(Cause.GAP, feeder, feeder.frames, idle))
        waiter = max(own, key=lambda share: share.total).site
        assert waiter
        is_awaited = cache(lambda frame: _may_be_awaited(self._site(frame), waiter))
        # A thread whose stack never changes may be a heartbeat that sleeps, so it comes second.
        for changing in (True, False):
            bins = self._bins[idle > 0]
            helpers = [each for each in self._helpers[feeder.process] if each.changes == changing]
            working = [_at(each, bins, is_awaited) for each in helpers]
            count = sum(working, np.zeros(len(idle), int))
            each_idle = idle / np.maximum(count, 1)
            for helper, chosen in zip(helpers, working, strict=True):
                for share in self._by_stack(Cause.GAP, helper, helper.frames, each_idle * chosen):
                    assert share.site
                    # A library's dataset has no line of the user's but the one that waits for it.
                    is_foreign = waiter.has_users_code and not share.site.has_users_code
                    site = replace(share.site, own=waiter.own) if is_foreign else share.site
                    yield share._replace(site=site, waiter=waiter)
            idle = idle * (count == 0)
        yield from self._by_stack(Cause.GAP, feeder, feeder.frames, idle)

    def _by_stack(
        self, cause: Cause, thread: PythonThread, frames: Integers, idle: Floats
    ) -> Iterator[IdleShare]:
        for frame, bins, times, total in _bins_by_frame(frames, idle):
            yield IdleShare(cause, self._site(frame), thread.process, bins, times, total)
