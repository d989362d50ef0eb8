"""Time by the user's own lines."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from gpumon.analysis.load import bin_edges
from gpumon.analysis.rules.rule import time_by_frame
from gpumon.analysis.sites import SourceLine, line_of
from gpumon.analysis.starvation.blame import feeders_among
from gpumon.analysis.starvation.causes import Starvation
from gpumon.analysis.starvation.timeline import PythonThread, StackTimeline, timeline_of
from gpumon.traces.model import Integers, Mask, Trace, seconds

MOST_LINES = 100
# Less than this is a few samples, which may have been read while their stack changed.
_LEAST_RATIO = 0.005


@dataclass(frozen=True)
class LineTime:
    file: str
    line: int
    function: str
    gpu_seconds: float | None  # of the work launched there; null if no launch has a stack
    idle_seconds: float | None  # of the GPUs while the host was there; null if that is unknown
    host_seconds: float | None  # for which at least one thread was there; null if no thread was sampled


def line_times(trace: Trace, starvations: Sequence[Starvation]) -> list[LineTime]:
    """The lines of the threads that feed a GPU, and of those they wait for, by the GPU's time there."""
    timeline, lengths = timeline_of(trace), np.diff(bin_edges(trace))
    threads = timeline.threads(trace.processes)
    users = {process.id for device in trace.devices for process in trace.users_of(device)}
    users = users or {each.id for each in trace.processes if not each.parent_pid}
    idle: Counter[SourceLine] = Counter()
    for share in (share for each in starvations for share in each.shares):
        if share.site and share.site.own:
            idle[share.site.own_lines[-1]] += int(share.total)
    feeders = feeders_among([each for each in threads if each.process in users])
    launched: Counter[SourceLine] = Counter()
    for frame, time in time_by_frame(trace.gpu.frame, trace.gpu.duration).items():
        if own := timeline.site(frame).own:
            launched[line_of(own[-1])] += int(time)
    host = _host_times(timeline, threads, feeders, lengths, also={*idle, *launched})
    sampled = (line for line, time in (host | idle).items() if time >= _LEAST_RATIO * lengths.sum())
    kept = sorted({*sampled, *launched}, key=lambda line: (-idle[line] - launched[line], -host[line], line))
    return [
        LineTime(
            **line._asdict(),
            gpu_seconds=seconds(launched[line]) if launched else None,
            idle_seconds=seconds(idle[line]) if starvations and threads else None,
            host_seconds=seconds(host[line]) if threads else None,
        )
        for line in kept[:MOST_LINES]
    ]


def _host_times(
    timeline: StackTimeline,
    threads: Sequence[PythonThread],
    feeders: Sequence[PythonThread],
    lengths: Integers,
    *,
    also: Collection[SourceLine],
) -> Counter[SourceLine]:
    """For the feeders' lines and those in `also`, the time for which at least one thread was there."""
    sites = {frame: timeline.site(frame) for frame in timeline.frames.tolist()}
    lines = {frame: site.own_lines[-1] for frame, site in sites.items() if frame and site.own}
    fed = {frame for each in feeders for frame in each.frames[_run_starts(each.frames)].tolist()}
    listed = list({*also, *(line for frame, line in lines.items() if frame in fed)})
    numbers: dict[SourceLine | None, int] = {line: number for number, line in enumerate(listed)}
    # A last, spare row takes the frames of all other lines.
    rows = np.array([numbers.get(lines.get(frame), len(listed)) for frame in sites])
    visited, bins = np.zeros((len(listed) + 1, len(lengths)), bool), np.arange(len(lengths))
    for thread in threads:
        visited[rows[timeline.frames.searchsorted(thread.frames)], bins] = True
    return Counter({line: int(lengths[mask].sum()) for line, mask in zip(listed, visited, strict=False)})


def _run_starts(values: Integers) -> Mask:
    return np.concatenate(([True], values[1:] != values[:-1]))
