"""Every Python thread's stack, in the bins of the GPUs' load."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpumon.analysis.load import bin_edges
from gpumon.analysis.memo import once_per_trace
from gpumon.analysis.sites import Doing, Site, sites_of
from gpumon.traces.model import Integers, Mask, Trace, TraceProcess
from gpumon.traces.sampled import STACKS
from gpumon.traces.samples import Samples

_WITH_GPU = np.isin(list(Doing), (Doing.LAUNCHING, Doing.SYNCHRONISING))


class PythonThread(NamedTuple):
    process: int
    name: str
    frames: Integers  # its innermost frame in each bin, or 0
    doing: Integers
    changes: bool  # whether it had more than one stack

    @property
    def with_gpu(self) -> Mask:
        return _WITH_GPU.take(self.doing)


class StackTimeline:
    """Of the threads that are only ever parked, it has just the main ones."""

    def __init__(self, samples: Samples, edges: Integers, site: Callable[[int], Site]) -> None:
        self.site = site
        self._threads: defaultdict[int, list[PythonThread]] = defaultdict(list)
        stacks = samples[STACKS]
        order = np.lexsort((stacks["thread"], stacks["process"]))
        process, thread, frame = (stacks[name][order] for name in ("process", "thread", "frame"))
        frame = frame.astype(np.int32)
        self.frames = np.union1d(frame, [0])  # each innermost frame, in order
        if not len(stacks):
            return
        by_frame = np.array([self.site(each).doing for each in self.frames.tolist()], np.int8)
        doing = by_frame[np.searchsorted(self.frames, frame)]
        # A row has the bins whose middles it covers, until the thread's next row begins.
        middles = (edges[:-1] + edges[1:]) // 2
        begin, end = (np.searchsorted(middles, stacks[name])[order] for name in ("start_ns", "end_ns"))
        is_last = np.append((process[1:] != process[:-1]) | (thread[1:] != thread[:-1]), True)
        following = np.where(is_last, len(middles), np.roll(begin, -1))
        end = end.clip(begin, following)
        first = np.flatnonzero(np.roll(is_last, 1))
        names = [samples.names.get(each, "") for each in stacks["name"][order[first]].tolist()]
        kept = np.logical_or.reduceat(doing != Doing.PARKED, first) | [it == "MainThread" for it in names]
        changes = np.minimum.reduceat(frame, first) != np.maximum.reduceat(frame, first)
        # Each row gives three runs of bins: unseen ones before a thread's first, its own, and unseen ones.
        runs = np.column_stack((begin * np.roll(is_last, 1), end - begin, following - end))
        runs *= np.repeat(kept, np.diff(first, append=len(frame)))[:, None]
        frames, doings = (_in_bins(each, runs).reshape(-1, len(middles)) for each in (frame, doing))
        for row, at in enumerate(np.flatnonzero(kept).tolist()):
            owner = int(process[first[at]])
            self._threads[owner].append(
                PythonThread(owner, names[at], frames[row], doings[row], changes=bool(changes[at]))
            )

    def threads(self, processes: Iterable[TraceProcess]) -> list[PythonThread]:
        return [thread for process in processes for thread in self._threads.get(process.id, ())]


def _in_bins(values: Integers, runs: Integers) -> Integers:
    padded = np.zeros(runs.shape, values.dtype)
    padded[:, 1] = values
    return np.repeat(padded.ravel(), runs.ravel())


@once_per_trace
def timeline_of(trace: Trace) -> StackTimeline:
    return StackTimeline(trace.samples, bin_edges(trace), sites_of(trace))
