"""The time that two traces took for the same thing: a step, or else the same work."""

from collections.abc import Iterator, Sequence
from math import hypot, inf, log
from typing import Literal, NamedTuple

from gpumon.analysis.steps import Average, Steps
from gpumon.analysis.summary import Summary, Totals
from gpumon.analysis.units import duration, percent, size

Basis = Literal["steps", "work"]
Outcome = Literal["faster", "slower", "same", "unknown"]
_LEAST_CHANGE_RATIO = 0.01
_UNREPEATED_NOISE_RATIO = 0.03  # for a time that was measured once, and so has no spread
_CHANCE_ERRORS = 3  # about two standard errors of the difference between two means
_SAME_COUNT_RATIO = 1.1
_OTHER_STEP_RATIO = 1.5
_LEAST_SHARED_RATIO = 0.05
_MANY_KERNELS = 10
_LEAST_SCALED_CALLS = 30
_LEAST_SCALED_STEPS = 2
_LEAST_BATCH_BYTES = 1024


class Pace(NamedTuple):
    outcome: Outcome
    verdict: str
    doubts: Sequence[str] = ()
    basis: Basis | None = None
    baseline_seconds: float | None = None
    current_seconds: float | None = None
    average: Average | None = None  # of the steps
    scale: float = 1  # turns the current trace's totals into those for as much work as the baseline did

    @property
    def speedup(self) -> float | None:
        if self.baseline_seconds and self.current_seconds:
            return self.baseline_seconds / self.current_seconds
        return None


class _Match(NamedTuple):
    ratio: float  # of the current trace's calls to the baseline's
    share: float  # of the kernels' time that has this ratio, in the trace where that is less
    calls: int = 0  # of the commonest such kernel, in the trace where that is less


def pace_of(current: Summary, baseline: Summary) -> Pace:
    if not (current.work_seconds and baseline.work_seconds):
        return _without_work(current, baseline)
    doubts = list(_other_conditions(current, baseline))
    work = _match(current, baseline, "calls")
    if current.steps and baseline.steps and _are_unrelated(current, baseline):
        times = (duration(each.median_seconds) for each in (baseline.steps, current.steps))
        return Pace(
            "unknown",
            "The traces can't be compared: they have next to no kernel in common, so they seem to be of "
            "different jobs.",
            ["A step took {} in the baseline, and takes {} now.".format(*times), *doubts],
        )
    if current.steps and baseline.steps:
        steps = _match(current, baseline, "calls_per_step")
        is_named = current.steps.name and current.steps.name == baseline.steps.name
        if is_named or steps.share < 0.9 or _are_near(steps.ratio, 1, _OTHER_STEP_RATIO):
            return _by_steps(current.steps, baseline.steps, [*doubts, *_other_work(current, baseline, steps)])
        doubts.append("The two traces' steps hold different amounts of work, so they are not compared.")
    # Unless the same work was shared out anew, it counts for each device, as a step does.
    is_shared_out = _are_near(work.ratio, 1, _SAME_COUNT_RATIO)
    ratio = work.ratio * (1 if is_shared_out else len(baseline.devices) / len(current.devices))
    if work.share >= 0.5 and (ratio == 1 or _can_scale(current, baseline, work.calls, ratio)):
        return _by_work(current.work_seconds, baseline.work_seconds, ratio, doubts)
    lacking = (
        "they have unlike" if current.steps and baseline.steps else _who_lacks(current.steps, baseline.steps)
    )
    return Pace(
        "unknown",
        f"The traces can't be compared: {lacking} steps, and their kernels don't show that they did the "
        "same work.",
        [
            f"From first to last, the work took {duration(baseline.work_seconds)} in the baseline and "
            f"{duration(current.work_seconds)} now. Record several steps of each, or mark them with NVTX.",
            *doubts,
        ],
    )


def _who_lacks(current: object, baseline: object) -> str:
    """Of something that at most one of the traces has."""
    return "the baseline has no" if current else "this trace has no" if baseline else "neither has"


def _can_scale(current: Summary, baseline: Summary, calls: int, ratio: float) -> bool:
    """A few calls, or a part of a step, lack the pauses around them and so would always seem faster."""
    longer = baseline if ratio < 1 else current
    steps_in_shorter = longer.steps.count * min(ratio, 1 / ratio) if longer.steps else inf
    return calls >= _LEAST_SCALED_CALLS and steps_in_shorter >= _LEAST_SCALED_STEPS


def _without_work(current: Summary, baseline: Summary) -> Pace:
    lacking = _who_lacks(current.work_seconds, baseline.work_seconds)
    doubts = []
    if None not in (shares := [_idle_share(each) for each in (baseline, current)]):
        before, now = (percent(share or 0) for share in shares)
        doubts.append(f"The GPU was idle for {before} of the baseline's window, and for {now} of this one.")
    doubts.append("`gpumon trace` and `gpumon why --kernels` record kernels.")
    return Pace("unknown", f"The traces' speed can't be compared: {lacking} kernels.", doubts)


def _idle_share(summary: Summary) -> float | None:
    whole, idle = sum(filter(None, vars(summary.breakdown).values())), summary.breakdown.idle_seconds
    return idle / whole if whole and idle is not None else None


def _other_conditions(current: Summary, baseline: Summary) -> Iterator[str]:
    before, now = (
        sorted({each.model for each in side.devices if each.model}) for side in (baseline, current)
    )
    if before and now and before != now:
        yield f"The baseline ran on {', '.join(before)}, and this trace on {', '.join(now)}."
    if len(baseline.devices) != len(current.devices):
        yield f"The number of devices went from {len(baseline.devices)} to {len(current.devices)}."
    if baseline.source != current.source:
        yield "The traces are from different profilers, which slow a job by different amounts."


def _other_work(current: Summary, baseline: Summary, calls: _Match) -> Iterator[str]:
    """A step that does less is shorter, though the job may be no faster."""
    before, now = _upload_bytes(baseline), _upload_bytes(current)
    if _shared(current, baseline) < _LEAST_SHARED_RATIO:
        yield "The traces have next to no kernel in common, so check that they are of one job."
    elif calls.share >= 0.5 and not _are_near(calls.ratio, 1, _OTHER_STEP_RATIO):
        yield (
            f"A step calls most kernels {calls.ratio:.3g} times as often as in the baseline, so check that "
            "it does the same work."
        )
    elif min(before, now) >= _LEAST_BATCH_BYTES and not _are_near(before, now, _OTHER_STEP_RATIO):
        yield f"A step's uploads went from {size(before)} to {size(now)}, so check the batch's size."


def _upload_bytes(summary: Summary) -> float:
    """In a step."""
    uploads = (row for row in summary.copies if "HtoD" in row.name)
    return sum((row.total_bytes or 0) / row.calls * (row.calls_per_step or 0) for row in uploads)


def _are_near(one: float, other: float, ratio: float) -> bool:
    return max(one, other) <= ratio * min(one, other)


def _work_of(summary: Summary) -> list[Totals]:
    return summary.kernels or summary.copies


def _pairs(current: Summary, baseline: Summary) -> list[tuple[Totals, Totals]]:
    before = {row.name: row for row in _work_of(baseline)}
    return [(row, before[row.name]) for row in _work_of(current) if row.name in before]


def _share(pairs: Sequence[tuple[Totals, Totals]]) -> float:
    return min(sum(now.share_ratio for now, _ in pairs), sum(before.share_ratio for _, before in pairs))


def _shared(current: Summary, baseline: Summary) -> float:
    return _share(_pairs(current, baseline))


def _are_unrelated(current: Summary, baseline: Summary) -> bool:
    """A fix may replace all of a few kernels, or the costliest of many, but it leaves some small ones."""
    names = min(len(current.kernels), len(baseline.kernels))
    is_apart = (
        len(_pairs(current, baseline)) < names / 10 and _shared(current, baseline) < _LEAST_SHARED_RATIO
    )
    return names >= _MANY_KERNELS and is_apart


def _match(current: Summary, baseline: Summary, field: str) -> _Match:
    """Kernels that both traces ran count the work done, if they agree on how much more of it there was."""
    ratios = sorted(
        (
            (getattr(now, field) / getattr(before, field), (now, before))
            for now, before in _pairs(current, baseline)
            if getattr(now, field) and getattr(before, field)
        ),
        key=lambda each: each[0],
    )
    left = sum(before.total_seconds for _, (_, before) in ratios) / 2
    for median, (_, before) in ratios:
        if (left := left - before.total_seconds) <= 0:
            # Fewer calls that each take far longer are larger batches, and no less work.
            agreeing = [
                pair
                for ratio, pair in ratios
                if _are_near(ratio, median, _SAME_COUNT_RATIO)
                and (median == 1 or _are_near(pair[0].mean_seconds, pair[1].mean_seconds, _OTHER_STEP_RATIO))
            ]
            calls = max((min(each.calls for each in pair) for pair in agreeing), default=0)
            return _Match(median, _share(agreeing), calls)
    return _Match(ratio=1, share=0)


def _sentence(subject: str, before: float, now: float, *, noise: float, why: str) -> tuple[Outcome, str]:
    times = f"from {duration(before)} to {duration(now)}"
    if abs(now - before) <= noise:
        return "same", f"No clear change: {subject} went {times}, which is {why}."
    if now < before:
        return "faster", f"{before / now:.2f}× faster: {subject} fell {times}."
    return "slower", f"{now / before:.2f}× slower: {subject} rose {times}."


def _by_steps(current: Steps, baseline: Steps, doubts: list[str]) -> Pace:
    pace = _by_usual_step(current, baseline, doubts)
    faster, slower = (current, baseline) if pace.outcome == "faster" else (baseline, current)
    if pace.outcome == "same" or not _depends_on_one_offs(faster, slower):
        return pace
    before, now = (
        [duration(time) for time in (each.median_seconds, each.warm_mean_seconds, each.steady_mean_seconds)]
        for each in (baseline, current)
    )
    return Pace(
        "unknown",
        "The traces are too short to tell: which is faster depends on whether a few unusual steps recur.",
        [
            f"The median step went from {before[0]} to {now[0]}. The mean after any warm-up went from "
            f"{before[1]} to {now[1]}, and without one-off steps from {before[2]} to {now[2]}.",
            "Record long enough for a stall to come several times, or skip a late warm-up with `--from`.",
            *doubts,
        ],
        basis="steps",
        average="median",
    )


def _depends_on_one_offs(faster: Steps, slower: Steps) -> bool:
    """A stall that came once may recur or not, so the order of the two must hold either way."""
    warm_gain = slower.warm_mean_seconds - faster.warm_mean_seconds
    steady_gain = slower.steady_mean_seconds - faster.steady_mean_seconds
    return (
        warm_gain < -_UNREPEATED_NOISE_RATIO * slower.warm_mean_seconds
        or faster.steady_mean_seconds > _SAME_COUNT_RATIO * slower.steady_mean_seconds
        # The same stall came twice in one window, where it counts, and once in the other.
        or (faster.median_seconds > slower.median_seconds and warm_gain < steady_gain / 2)
    )


def _by_usual_step(current: Steps, baseline: Steps, doubts: list[str]) -> Pace:
    before, now = baseline.median_seconds, current.median_seconds
    spread = max(each.spread_seconds or 0 for each in (current, baseline))
    is_single = min(current.count, baseline.count) == 1
    least = min(before, now) * (_UNREPEATED_NOISE_RATIO if is_single else _LEAST_CHANGE_RATIO)
    why = f"within the steps' spread of {duration(spread)}" if spread > least else "too little to tell"
    outcome, verdict = _sentence("the step", before, now, noise=max(spread, least), why=why)
    if not is_single and (pace := _by_mean_step(current, baseline, instead_of=outcome, doubts=doubts)):
        return pace
    if means := _all_steps(current, baseline, unless_near=before / now):
        doubts = [*doubts, "The step times are medians.", *means]
    if is_single:
        doubts = [*doubts, "One step says nothing of how steps vary, so record several."]
    return Pace(
        outcome,
        verdict,
        doubts,
        basis="steps",
        baseline_seconds=before,
        current_seconds=now,
        average="median",
    )


def _by_mean_step(current: Steps, baseline: Steps, *, instead_of: Outcome, doubts: list[str]) -> Pace | None:
    """Where slow steps recur, as when a loader's workers run dry together, the medians may mislead."""
    before, now = baseline.steady_mean_seconds, current.steady_mean_seconds
    error = hypot(*((each.spread_seconds or 0) / each.count**0.5 for each in (baseline, current)))
    noise = max(2 * error, min(before, now) * _UNREPEATED_NOISE_RATIO)
    if instead_of != ("faster" if now < before else "slower"):
        # An unchanged job stalls alike in both traces, so the calmer one says how far chance moves the mean.
        noise = max(noise, _CHANCE_ERRORS * min(baseline.steady_error_seconds, current.steady_error_seconds))
    outcome, verdict = _sentence("the mean step", before, now, noise=noise, why="too little to tell")
    by_medians = 1 if instead_of == "same" else baseline.median_seconds / current.median_seconds
    if outcome == instead_of == "same" or _are_near(before / now, by_medians, _SAME_COUNT_RATIO):
        return None
    by_all = baseline.mean_seconds / current.mean_seconds
    if abs(log(by_all / by_medians)) < abs(log(by_all * now / before)):
        return None  # the change may lie only in which stalls were taken for one-offs
    medians = (
        "The times are means without one-off steps, since slow steps recur. The median went from "
        f"{duration(baseline.median_seconds)} to {duration(current.median_seconds)}."
    )
    return Pace(
        outcome,
        verdict,
        [*doubts, medians, *_all_steps(current, baseline, unless_near=before / now)],
        basis="steps",
        baseline_seconds=before,
        current_seconds=now,
        average="mean",
    )


def _all_steps(current: Steps, baseline: Steps, *, unless_near: float) -> list[str]:
    before, now = baseline.mean_seconds, current.mean_seconds
    if _are_near(before / now, unless_near, _SAME_COUNT_RATIO):
        return []
    return [f"The mean of all steps went from {duration(before)} to {duration(now)}."]


def _by_work(whole: float, before: float, ratio: float, doubts: list[str]) -> Pace:
    now, noise = whole / ratio, before * _UNREPEATED_NOISE_RATIO
    subject = "the work" if ratio == 1 else "the time for the same work"
    outcome, verdict = _sentence(subject, before, now, noise=noise, why="too little to tell from one run")
    if ratio != 1:
        doubts.append(
            f"By its kernels' calls, a device did {ratio:.3g} times the baseline's work. Its time is scaled "
            "by that, which is fair only if both runs were in their steady state."
        )
    return Pace(
        outcome, verdict, doubts, basis="work", baseline_seconds=before, current_seconds=now, scale=1 / ratio
    )
