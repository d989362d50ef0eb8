from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from gpumon.analysis.advice import advise
from gpumon.analysis.comparison import NamedReport, compare
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load, select
from tests.gpumon.analysis.traces import REAL, Writer

STEP = [("gemm", 4000), ("relu", 1000)]


def report(trace, name="run"):
    return NamedReport(name, summarise(trace), advise(trace))


def recorded(name):
    return report(load(REAL / f"{name}.gpumon"), name)


@pytest.fixture
def run(tmp_path):
    def write(lengths, kernels=STEP, mark="step"):
        """Steps of these lengths in microseconds, each of which runs the kernels and then idles."""
        trace, start = Writer(tmp_path / f"{len(list(tmp_path.iterdir()))}.gpumon"), 0
        for length in lengths:
            at = start + 10
            if mark:
                trace.range(start, length, mark)
            for name, time in kernels:
                trace.kernel(at, time, name)
                at += time
            start += length
        return report(trace.load(end=start))

    return write


def changes(comparison):
    return {row.name: row.change for row in comparison.kernels}


@pytest.mark.parametrize("mark", ["step", None])
def test_less_idle_time_is_a_faster_step_with_the_same_kernels(run, mark):
    slow, fast = run([20_000] * 5, mark=mark), run([8000] * 13, mark=mark)
    comparison = compare(fast, slow)
    assert (comparison.outcome, comparison.basis, comparison.speedup_ratio) == ("faster", "steps", 2.5)
    assert comparison.verdict == "2.50× faster: the step fell from 20.0 ms to 8.00 ms."
    assert (
        comparison.explanation == "Idle time fell from 15.0 ms to 3.00 ms a step. The kernels are the same."
    )
    assert changes(comparison) == {"gemm": "same", "relu": "same"}
    assert comparison.kernels[0].window_change_ratio == pytest.approx(0.3)
    backwards = compare(slow, fast)
    assert (backwards.outcome, backwards.speedup_ratio) == ("slower", 0.4)
    assert backwards.verdict == "2.50× slower: the step rose from 8.00 ms to 20.0 ms."


def test_kernels_are_ranked_by_their_change_a_step(run):
    before = [("steady", 500), ("slower", 500), ("faster", 900), ("old", 100), ("oftener", 200)]
    after = [("steady", 500), ("slower", 1500), ("faster", 400), ("fresh", 50), *[("oftener", 200)] * 2]
    comparison = compare(run([2900] * 12, after), run([2250] * 3, before))
    assert [(row.name, row.change, round(row.change_seconds * 1e6)) for row in comparison.kernels] == [
        ("slower", "grew", 1000),
        ("faster", "shrank", -500),
        ("oftener", "grew", 200),
        ("old", "gone", -100),
        ("fresh", "new", 50),
        ("steady", "same", 0),
    ]
    assert "The kernels take 650 µs more a step, and the largest change is +1.00 ms in slower." in (
        comparison.explanation
    )


def test_kernels_that_a_library_swapped_are_not_called_the_cause(run):
    before = run([20_000] * 3, [*STEP, ("algorithm_1", 900)])
    after = run([8000] * 3, [*STEP, ("algorithm_2", 910)])
    assert "Together the kernels take the same time as before" in compare(after, before).explanation


def test_a_difference_within_the_spread_is_no_change(run):
    comparison = compare(run([9500, 7500, 11_500] * 3), run([10_000, 8000, 12_000] * 3))
    assert comparison.outcome == "same" and "within the steps' spread of 4.00 ms" in comparison.verdict


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([6, 6, 46, 6, 6] * 2, [6] * 10, "2.33× faster: the mean step fell from 14.0 ms to 6.00 ms."),
        ([6, 46] * 12, [6] * 10, "4.33× faster: the mean step fell from 26.0 ms to 6.00 ms."),
        ([20] * 16, ([6] * 7 + [118]) * 3, "No clear change: the mean step went from 20.0 ms to 20.0 ms"),
        ([20] * 16, ([6] * 7 + [278]) * 3, "2.00× slower: the mean step rose from 20.0 ms to 40.0 ms."),
        ([60] * 16, ([6] * 7 + [38]) * 3, "6.00× faster: the mean step fell from 60.0 ms to 10.0 ms."),
        (([12] * 7 + [108]) * 3, [6] * 16, "4.00× faster: the mean step fell from 24.0 ms to 6.00 ms."),
        ([6] * 16, ([12] * 7 + [108]) * 3, "4.00× slower: the mean step rose from 6.00 ms to 24.0 ms."),
        ([60] * 16, ([118] + [6] * 7) * 3, "3.00× faster: the mean step fell from 60.0 ms to 20.0 ms."),
        ([20, 26, 26] * 8, ([10] * 7 + [150]) * 3, "1.15× slower: the mean step rose from 24.0 ms"),
        ([46, 46, 6, 46, 46] * 6, [42] * 30, "1.11× slower: the mean step rose from 38.0 ms to 42.0 ms."),
    ],
)
def test_stalls_that_recur_count_though_the_median_hides_them(run, before, after, verdict):
    comparison = compare(*(run([1000 * each for each in lengths]) for lengths in (after, before)))
    assert comparison.verdict.startswith(verdict) and comparison.average == "mean"
    assert "The median went from" in comparison.explanation and "compute" not in comparison.explanation


@pytest.mark.parametrize("stalls", [[0], [0, 1, 2], [0, 1, 7], range(7)])
def test_a_warm_up_does_not_decide(run, stalls):
    after = [200_000 if number in stalls else 6000 for number in range(40)]
    comparison = compare(run(after), run([9000] * 10))
    assert (comparison.outcome, comparison.average, comparison.current_seconds) == ("faster", "median", 0.006)
    assert "The mean of all steps went from 9.00 ms" in comparison.explanation


def test_a_single_stall_that_would_reverse_the_outcome_leaves_it_unknown(run):
    uneven, even = run(stalled(10, 10, {5: 170})), run([20_000] * 10)
    for comparison in compare(even, uneven), compare(uneven, even):
        assert (comparison.outcome, comparison.speedup_ratio) == ("unknown", None)
    assert compare(even, uneven).explanation.startswith(
        "The median step went from 10.0 ms to 20.0 ms. The mean after any warm-up went from 26.0 ms to "
        "20.0 ms, and without one-off steps from 10.0 ms to 20.0 ms."
    )


def test_a_single_stall_does_not_excuse_the_stalls_that_recur_in_the_other_trace(run):
    checkpoint, loader = run(stalled(40, 20, {20: 2000})), run(([10_000] * 7 + [170_000]) * 5)
    assert compare(loader, checkpoint).outcome == compare(checkpoint, loader).outcome == "unknown"


def test_kernels_are_compared_by_the_step_though_the_outcome_is_unknown(run):
    gemm = [("gemm", 2000)]
    comparison = compare(run(stalled(10, 10, {5: 170}), gemm * 3), run([20_000] * 20, gemm * 4))
    assert (comparison.outcome, comparison.average) == ("unknown", "median")
    assert comparison.kernels[0].change_seconds == pytest.approx(-0.002)


def test_a_checkpoint_in_both_traces_does_not_hide_a_mended_loader(run):
    before = stalled(100, 10, {**dict.fromkeys(range(8, 101, 8), 170), 50: 1000})
    assert compare(run(stalled(100, 10, {50: 1000})), run(before)).verdict.startswith("2.94× faster")


@pytest.mark.parametrize("count", [10, 12, 16, 20])
def test_a_mended_loader_is_never_called_slower_wherever_the_window_begins(run, count):
    job, mended = ([10_000] * 7 + [170_000]) * 4, run([20_000] * count)
    outcomes = {compare(mended, run(job[first : first + count])).outcome for first in range(8)}
    assert outcomes <= {"faster", "unknown"} and "faster" in outcomes


def test_shorter_steps_are_not_called_slower_because_their_window_holds_a_second_stall(run):
    before, after = stalled(12, 20, {6: 180}), stalled(12, 10, {3: 170, 11: 170})
    assert compare(run(after), run(before)).outcome == "unknown"


@pytest.mark.parametrize(
    "lengths",
    [
        ([20] * 19 + [30]) * 3,
        [6, 20, 20, 20],
        [20] * 20 + [2000, 25] + [20] * 18,
        [30, 900, 300, 100, 60, 40] + [20] * 34,
        [20, 900, 300] + [20] * 37,
        [60] * 15 + [20] * 25,
        [3000, *([20] * 8 + [300]) * 2] + [20] * 21,
        [900, 20, 400] + [20] * 27 + [400] + [20] * 9,
    ],
    ids=[
        "small stalls",
        "a short step",
        "a stall and jitter",
        "a warm-up",
        "a late one",
        "a long one",
        "recompiles",
        "a warm-up and a stall",
    ],
)
def test_the_median_stays_where_the_mean_is_no_better(run, lengths):
    uneven, even = run([1000 * each for each in lengths]), run([10_000] * 40)
    for comparison, speedup in (compare(even, uneven), 2), (compare(uneven, even), 0.5):
        assert (comparison.average, comparison.speedup_ratio) == ("median", pytest.approx(speedup))


@pytest.mark.parametrize("lengths", [[54, 6, 6, 54], [54, 54, 6, 6, 6, 54]])
def test_half_of_the_steps_are_never_taken_for_a_warm_up_and_a_stall(run, lengths):
    comparison = compare(run([1000 * each for each in lengths]), run([300_000] * 10))
    assert comparison.verdict == "10.00× faster: the step fell from 300 ms to 30.0 ms."


def test_steps_that_take_the_gpu_no_time_can_be_compared(run, tmp_path):
    """The host runs ahead, and skips the two steps in the middle."""
    trace = Writer(tmp_path / "skipped.gpumon")
    for step in range(4):
        trace.range(100 * step, 100, "step")
    for number, (launch, start) in enumerate([(10, 20), (310, 5000)], 1):
        trace.call(launch, 5, "cudaLaunchKernel", number)
        trace.kernel(start, 4980, "gemm", correlation=number)
    comparison = compare(report(trace.load(end=10_000)), run([25_000] * 10))
    assert comparison.speedup_ratio == pytest.approx(10, rel=0.01)


def stalled(count, usual, stalls):
    """`stalls` has the milliseconds of some steps, by their numbers."""
    return [1000 * stalls.get(number, usual) for number in range(1, count + 1)]


@pytest.mark.parametrize(
    "stalls", [{8: 150, 16: 150, 24: 200}, {4: 170, 12: 130, 20: 180}, {2: 220, 15: 260}]
)
def test_stalls_that_recur_need_not_be_equally_long(run, stalls):
    lengths = stalled(25, 10, stalls)
    comparison = compare(run([24_000] * 25), run(lengths))
    assert (comparison.outcome, comparison.average) == ("faster", "mean")
    assert comparison.speedup_ratio == pytest.approx(sum(lengths) / 25 / 24_000)


def test_a_loader_whose_stalls_vary_is_measured_by_its_mean(run):
    random, even = Random(0), run([25_000] * 32)
    for _ in range(20):
        numbers = range(random.randint(1, 8), 33, 8)
        lengths = stalled(32, 10, {each: random.randint(110, 230) for each in numbers})
        assert compare(even, run(lengths)).baseline_seconds == pytest.approx(sum(lengths) / 32e6)


def test_checkpoints_that_recur_in_only_one_trace_do_not_swell_the_speed_up(run):
    before, after = stalled(100, 50, {30: 1050, 80: 1050}), stalled(100, 40, {1: 1040, 51: 1040})
    comparison = compare(run(after), run(before))
    assert (comparison.average, comparison.speedup_ratio) == ("median", pytest.approx(1.25))


def test_a_window_that_holds_one_stall_more_is_no_change(run):
    job = ([10_000] * 7 + [90_000]) * 4
    for first in range(8):
        assert compare(run(job[first : first + 20]), run(job[:20])).outcome == "same"


def test_shorter_steps_between_the_same_stalls_are_a_change(run):
    before, after = ([50_000] * 7 + [450_000]) * 4, ([35_000] * 7 + [435_000]) * 4
    assert compare(run(after), run(before)).verdict.startswith("1.18× faster: the mean step fell")


def test_fewer_stalls_are_a_change_in_a_long_trace(run):
    before, after = ([10_000] * 3 + [90_000]) * 60, ([10_000] * 15 + [90_000]) * 15
    assert compare(run(after), run(before)).verdict.startswith("2.00× faster: the mean step fell")


def test_the_same_stalls_at_other_places_are_no_change(run):
    early, late = ([100_000] + [10_000] * 9) * 2, ([10_000] * 9 + [100_000]) * 2
    assert compare(run(late), run(early)).outcome == compare(run(early), run(late)).outcome == "same"


def test_the_parts_of_a_mean_step_leave_out_the_warm_up_too(run):
    comparison = compare(run([6000] * 10), run([900_000, *([6000] * 7 + [118_000]) * 3]))
    parts = comparison.baseline_steps.breakdown_by(comparison.average)
    assert parts.compute_seconds + parts.idle_seconds == pytest.approx(comparison.baseline_seconds)
    assert comparison.baseline_seconds == pytest.approx(0.02)
    assert "The mean of all steps went from 55.2 ms to 6.00 ms." in comparison.explanation


def test_one_stall_among_steps_that_jitter_never_sets_the_speed_up(run):
    random = Random(0)
    baseline = run([20_000] * 40)
    for _ in range(20):
        lengths = [round(10_000 * random.lognormvariate(0, 0.1)) for _ in range(40)]
        lengths[random.randrange(40)] = 300_000
        assert compare(run(lengths), baseline).speedup_ratio == pytest.approx(2, rel=0.1)


def test_any_two_runs_compare_alike_in_both_directions(run):
    random = Random(0)
    runs = [run(random.choices([6000, 7000, 20_000, 90_000], k=random.randint(2, 12))) for _ in range(20)]
    for one, other in combinations(runs, 2):
        forwards, backwards = compare(one, other), compare(other, one)
        assert {forwards.outcome, backwards.outcome} in ({"same"}, {"unknown"}, {"faster", "slower"})
        if forwards.outcome != "unknown":
            assert forwards.speedup_ratio * backwards.speedup_ratio == pytest.approx(1)


def test_a_step_with_fewer_micro_batches_is_doubted(run):
    comparison = compare(run([6000] * 8), run([24_000] * 8, STEP * 4))
    assert "calls most kernels 0.25 times as often" in comparison.explanation


def test_a_step_with_a_smaller_batch_is_doubted(tmp_path):
    def run(batch):
        trace = Writer(tmp_path / f"{batch}.gpumon")
        for at in range(0, 800 * batch, 100 * batch):
            trace.range(at, 100 * batch, "step")
            trace.copy(at + 1, batch, size=batch * 2**20)
            trace.kernel(at + 2 * batch, 90 * batch)
        return report(trace.load(end=800 * batch))

    assert "uploads went from 64.0 MiB to 32.0 MiB" in compare(run(32), run(64)).explanation


def test_traces_of_different_profilers_are_doubted(run):
    own = run([6000] * 3)
    other = own._replace(summary=replace(own.summary, source="pytorch"))
    assert "different profilers" in compare(own, other).explanation


def test_findings_that_came_and_went_have_their_stakes_a_step(run):
    slow, fast = run([20_000] * 10), run([5020] * 10)
    gone, new = compare(fast, slow).findings[0], compare(slow, fast).findings[0]
    assert (gone.rule, gone.change, gone.current_saving_seconds) == ("gpu-gaps", "gone", None)
    assert (new.change, new.current_saving_seconds) == ("new", pytest.approx(0.015, rel=0.1))
    assert compare(slow, slow).findings[0].change == "remains"


def test_a_finding_that_one_trace_could_not_have_is_not_gone(tmp_path):
    def run(name, recorded):
        trace = Writer(tmp_path / name, recorded=recorded)
        for at in range(0, 50_000, 5000):
            trace.kernel(at, 2000)
            if "copies" in recorded:
                trace.copy(at + 2000, 2990, memory="pageable")
        return report(trace.load())

    comparison = compare(run("after", "kernels"), run("before", "kernels,copies"))
    assert {each.rule: each.change for each in comparison.findings}["pageable-copies"] == "unchecked"


def test_with_no_steps_the_work_is_compared():
    comparison = compare(recorded("launch-bound-fixed"), recorded("launch-bound"))
    assert (comparison.current_name, comparison.baseline_name) == ("launch-bound-fixed", "launch-bound")
    assert comparison.verdict == "4.34× faster: the work fell from 12.4 ms to 2.86 ms."
    assert (comparison.findings[0].rule, comparison.findings[0].change) == ("launch-bound", "gone")
    assert "grew" not in changes(comparison).values()


def test_windows_that_hold_different_amounts_of_work_are_scaled(run):
    tiny = [("tiny", 2)]
    comparison = compare(run([5] * 800, tiny, mark=None), run([10] * 400, tiny, mark=None))
    assert (comparison.basis, comparison.speedup_ratio) == ("work", pytest.approx(2, rel=0.01))
    assert changes(comparison) == {"tiny": "same"} and "2 times the baseline's work" in comparison.explanation


@pytest.mark.parametrize(("calls", "speedup"), [(400, 1), (200, 2)], ids=["as much each", "shared out"])
def test_the_work_of_several_devices_is_compared_with_that_of_one(tmp_path, calls, speedup):
    def run(devices, calls):
        trace = Writer(tmp_path / f"{devices}.gpumon")
        for device in range(devices):
            for number in range(calls):
                trace.kernel(5 * number, 2, device=device)
        return report(trace.load())

    comparison = compare(run(2, calls), run(1, 400))
    assert (comparison.basis, comparison.speedup_ratio) == ("work", pytest.approx(speedup, rel=0.01))


@pytest.mark.parametrize(("file", "end"), [("gpu-gaps.gpumon", 0.33), ("pytorch.json.gz", 0.07)])
def test_a_short_part_of_a_run_is_not_faster_than_the_whole(file, end):
    whole = load(REAL / file)
    part = select(whole, to_seconds=end)
    assert len(part.gpu) and compare(report(part), report(whole)).outcome == "unknown"
    assert compare(report(whole), report(part)).outcome == "unknown"


def test_steps_that_hold_different_work_are_not_compared(run):
    comparison = compare(run([6000] * 12, mark=None), run([24_000] * 3, STEP * 4, mark="ProfilerStep#1"))
    assert (comparison.basis, comparison.speedup_ratio) == ("work", pytest.approx(1, rel=0.06))


def test_traces_with_no_steps_and_other_kernels_cannot_be_compared(run):
    comparison = compare(run([9000], [("fused", 900)], mark=None), run([9000], mark=None))
    assert (comparison.outcome, comparison.basis, comparison.speedup_ratio) == ("unknown", None, None)
    assert comparison.verdict.startswith("The traces can't be compared: neither has steps")
    assert {row.change_seconds for row in comparison.kernels} == {None}


def test_a_trace_with_no_kernels_cannot_be_compared(run):
    comparison = compare(run([9000], [], mark=None), run([9000] * 5))
    assert comparison.verdict == "The traces' speed can't be compared: this trace has no kernels."
    assert comparison.speedup_ratio is None


def test_steps_with_no_kernel_in_common_are_doubted(run):
    comparison = compare(run([6000] * 3, [("other", 900)]), run([9000] * 3))
    assert comparison.speedup_ratio == pytest.approx(1.5) and "of one job" in comparison.explanation


def test_different_jobs_cannot_be_compared(run):
    one, other = (run([9000] * 3, [(f"{job}_{number}", 100) for number in range(20)]) for job in "ab")
    comparison = compare(one, other)
    assert comparison.speedup_ratio is None and "different jobs" in comparison.verdict
