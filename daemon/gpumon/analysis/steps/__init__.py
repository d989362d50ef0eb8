"""A job's steps: where each begins and ends on the GPU, and how long they take."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpumon.analysis.breakdown import Breakdown, divide
from gpumon.analysis.intervals import Spans
from gpumon.analysis.memo import once_per_trace
from gpumon.analysis.steps.marks import MarkedSteps, is_inside_a_step, marked_steps
from gpumon.analysis.steps.period import periodic_steps
from gpumon.traces.model import Integers, RecordArrays, Trace, seconds
from gpumon.traces.schema import Device

StepSource = Literal["marks", "period"]
Average = Literal["median", "mean"]
SLOW_RATIO = 1.2  # of the median, from which a step stands out
_SLOWEST = 5
_WARM_UP_RATIO = 0.2  # of the steps if the first is slow, or more for as long as they stay slow
_ONE_OFF_RATIO = 3  # of the longest stall that recurs, since a loader's stalls vary in length
_LEAST_PROCESS_RATIO = 0.1  # of the busiest process's GPU time; a helper's loop is not the job's step
_LONGER_PERIOD_RATIO = 1.5


class DeviceSteps(NamedTuple):
    """Step `i` runs from `edges[i]` to `edges[i + 1]`: from when the GPU is free for it until it is done."""

    edges: Integers
    source: StepSource
    marks: MarkedSteps | None = None

    @property
    def spans(self) -> Spans:
        return Spans(self.edges[:-1], self.edges[1:])

    @property
    def median_ns(self) -> float:
        return float(np.median(np.diff(self.edges)))


@dataclass(frozen=True)
class StepInstance:
    number: int  # among the trace's whole steps, from 1
    name: str | None  # of its mark
    start_seconds: float
    duration_seconds: float
    breakdown: Breakdown


@dataclass(frozen=True)
class Steps:
    """The whole steps of the busiest device that has any."""

    device: int
    source: StepSource
    name: str | None  # of the marks, with N for their number
    count: int
    median_seconds: float
    mean_seconds: float
    warm_mean_seconds: float  # of all steps after any warm-up
    steady_mean_seconds: float  # without one-off steps, such as a warm-up
    steady_error_seconds: float  # the standard error of that mean
    min_seconds: float
    max_seconds: float
    p10_seconds: float
    p90_seconds: float
    spread_seconds: float | None  # between the quartiles; one step has none
    breakdown: Breakdown  # of the median step
    steady_mean_breakdown: Breakdown
    slowest: list[StepInstance]

    def breakdown_by(self, average: Average | None) -> Breakdown:
        return self.steady_mean_breakdown if average == "mean" else self.breakdown


@once_per_trace
def steps_on(trace: Trace, device: Device) -> DeviceSteps | None:
    return _search(trace, trace.work_on(device))


def _search(trace: Trace, work: RecordArrays) -> DeviceSteps | None:
    """Processes that share a GPU keep no common time, so each is searched alone, the busiest first."""
    time: dict[int, float] = {}
    by_lane = np.bincount(work.lane, work.duration)
    for number in np.flatnonzero(by_lane).tolist():
        process = trace.lanes[number].process
        time[process] = time.get(process, 0) + by_lane[number]
    for process in sorted(time, key=lambda each: -time[each]):
        if time[process] >= _LEAST_PROCESS_RATIO * max(time.values()) and (
            steps := _of_process(trace, work.only(trace.lane_processes[work.lane] == process), process)
        ):
            return steps
    return None


def _of_process(trace: Trace, work: RecordArrays, process: int) -> DeviceSteps | None:
    window = trace.processes_by_id[process].window
    start, end = np.clip(window or (trace.start, trace.end), trace.start, trace.end).tolist()
    start, end = min(start, int(work.start[0])), max(end, int(work.end.max()))
    marks = marked_steps(trace, work, process, end)
    marked = marks and DeviceSteps(marks.edges, "marks", marks)
    if marks and marks.is_certain:
        return marked
    edges = periodic_steps(
        trace, work, start=start, end=end, is_inside_a_step=is_inside_a_step(trace, process)
    )
    periodic = None if edges is None else DeviceSteps(edges, "period")
    # A range that comes several times in the kernels' period is a layer or a micro-batch.
    if marked and not (periodic and periodic.median_ns > _LONGER_PERIOD_RATIO * marked.median_ns):
        return marked
    return periodic


def summarise_steps(trace: Trace) -> Steps | None:
    by_lane = np.bincount(trace.gpu.lane, trace.gpu.duration, len(trace.lanes))
    times: Counter[int | None] = Counter()
    for lane, time in zip(trace.lanes, by_lane.tolist(), strict=True):
        times[lane.device] += time
    for device in sorted(trace.devices, key=lambda each: -times[each.id]) if len(trace.gpu) else ():
        if steps := steps_on(trace, device):
            return _summary(trace, device, steps)
    return None


def _usual(lengths: Integers) -> int:
    return int(np.percentile(lengths, 50, method="higher"))


def _after_warm_up(lengths: Integers) -> Integers:
    first_usual = int(np.argmax(lengths <= SLOW_RATIO * _usual(lengths)))
    return lengths[max(first_usual, int(_WARM_UP_RATIO * len(lengths))) if first_usual else 0 :]


def _steady(lengths: Integers) -> Integers:
    """The steps whose length recurs after any warm-up, so that a loader's stalls are among them."""
    count, usual, later = len(lengths), _usual(lengths), np.sort(_after_warm_up(lengths))
    recurring = later[1:-1] if len(later) > 2 else later
    stall = min(recurring[-1], lengths[count // 2 :].max()) - usual  # recompiles end, but a period goes on
    longest = max(SLOW_RATIO * usual, usual + _ONE_OFF_RATIO * stall)
    return np.flatnonzero((recurring[0] / SLOW_RATIO <= lengths) & (lengths <= longest))


def _summary(trace: Trace, device: Device, steps: DeviceSteps) -> Steps:
    lengths, parts = np.diff(steps.edges), divide(trace, device, steps.spans)
    order, count = np.argsort(-lengths, kind="stable"), len(lengths)
    p10, p25, p75, p90 = np.percentile(lengths, (10, 25, 75, 90))
    steady = _steady(lengths)

    def breakdown(chosen: Integers | int) -> Breakdown:
        return Breakdown(**{name: seconds(np.mean(times[chosen])) for name, times in parts.items()})

    return Steps(
        device=device.id,
        source=steps.source,
        name=steps.marks.name if steps.marks else None,
        count=count,
        median_seconds=seconds(steps.median_ns),
        mean_seconds=seconds(lengths.mean()),
        warm_mean_seconds=seconds(_after_warm_up(lengths).mean()),
        steady_mean_seconds=seconds(lengths[steady].mean()),
        steady_error_seconds=seconds(lengths[steady].std() / len(steady) ** 0.5),
        min_seconds=seconds(lengths.min()),
        max_seconds=seconds(lengths.max()),
        p10_seconds=seconds(p10),
        p90_seconds=seconds(p90),
        spread_seconds=seconds(p75 - p25) if count > 1 else None,
        breakdown=breakdown(order[(count - 1) // 2 : count // 2 + 1]),
        steady_mean_breakdown=breakdown(steady),
        slowest=[
            StepInstance(
                number=at + 1,
                name=trace.operations[steps.marks.operations[at]].name if steps.marks else None,
                start_seconds=seconds(steps.edges[at]),
                duration_seconds=seconds(lengths[at]),
                breakdown=breakdown(at),
            )
            for at in order[:_SLOWEST].tolist()
        ],
    )
