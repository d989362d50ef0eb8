"""Stock models get their first finding's fix, and the gain is measured. `-s` shows the manual's table.

With REPORT_RECORDINGS set, the traces and the jobs' own figures are kept in that folder. With REPORT_REPLAY
set to such a folder, the same checks run on what it holds, and need no GPU. `-k` chooses the jobs.
"""

import json
import os
import statistics
from contextlib import suppress
from pathlib import Path

import pytest

from tests.gpu.report import stock

REPLAY = os.environ.get("REPORT_REPLAY")
pytestmark = [pytest.mark.timeout(900), *([] if REPLAY else [pytest.mark.gpu])]
every_job = pytest.mark.parametrize("job", stock.FIXES)
# Two processes that run the same job can differ by this much.
NOISE_RATIO = 0.03


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    chosen = (item.callspec.params["job"] for item in request.session.items if item.module is request.module)
    jobs = list(dict.fromkeys(chosen))
    folder = Path(REPLAY or os.environ.get("REPORT_RECORDINGS") or tmp_path_factory.mktemp("stock")).resolve()
    if not REPLAY:
        folder.mkdir(parents=True, exist_ok=True)
        assert not [path for job in jobs for path in folder.glob(f"{job}[.-]*")], "it holds an earlier run"
        stock.record(jobs, folder, caches=tmp_path_factory.mktemp("caches"))
    yield folder
    print(
        "\n\n| Job | First finding | Fix | Step, ms | Fixed, ms | Gain, ms | Bound, ms | Steps | Own count |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for job in jobs:
        with suppress(Exception):  # a test has failed for the same reason
            print(table_row(folder, job))


def table_row(folder, job):
    finding, mended = first_finding(folder, job), mended_form(folder, job)
    before, after = (statistics.median(figures(folder, form)["step_seconds"]) for form in (job, mended))
    times = (before, after, before - after, finding["max_saving_seconds_per_step"])
    counts = (stock.report(folder, job)["steps"]["count"], len(traced_step_ends(folder, job)) - 1)
    cells = (
        job,
        f"`{finding['rule']}`",
        mended.partition("-")[2],
        *(f"{1e3 * t:.1f}" for t in times),
        *counts,
    )
    return f"| {' | '.join(map(str, cells))} |"


def figures(folder, form):
    path = folder / f"{form}.json"
    assert path.exists(), f"{form} was not recorded: see {form}.log"
    return json.loads(path.read_text())


def first_finding(folder, job):
    report = stock.report(folder, job)
    assert report["findings"], report["verdict"]
    return report["findings"][0]


def mended_form(folder, job):
    finding = first_finding(folder, job)
    form = stock.mended_form(job, finding)
    assert form, f"the job has no place for the fix of {finding['rule']}: {finding['fix_pytorch']}"
    return form


def traced_step_ends(folder, form):
    report = stock.report(folder, form)
    start = report["start_timestamp_seconds"]
    return [end for end in figures(folder, form)["step_ends"] if 0 <= end - start <= report["window_seconds"]]


def traced_step_seconds(folder, form):
    """By a fitted line, since a host that seldom waits for the GPU is ahead of it by varying amounts."""
    ends = traced_step_ends(folder, form)
    return statistics.linear_regression(range(len(ends)), ends).slope


def assert_located_in_the_job(job, finding):
    assert finding["location"], finding
    assert Path(finding["location"]["file"]).name == stock.script_of(job).name, finding["location"]


@every_job
def test_the_first_findings_fix_gains_time(folder, job):
    before, after = (figures(folder, form)["step_seconds"] for form in (job, mended_form(folder, job)))
    assert max(after) < min(before)
    assert statistics.median(after) < (1 - NOISE_RATIO) * statistics.median(before)


@every_job
def test_the_gain_is_within_the_bound(folder, job):
    forms = job, mended_form(folder, job)
    before, after = (statistics.median(figures(folder, form)["step_seconds"]) for form in forms)
    assert before - after <= first_finding(folder, job)["max_saving_seconds_per_step"] + NOISE_RATIO * before


@every_job
def test_under_a_tenth_of_that_finding_is_left_in_the_mended_form(folder, job):
    """Mostly it is gone, but on a slow host even taking a ready batch from a loader leaves gaps."""
    first, findings = first_finding(folder, job), stock.report(folder, mended_form(folder, job))["findings"]
    left = [each["max_saving_seconds_per_step"] for each in findings if each["rule"] == first["rule"]]
    assert sum(left) < 0.1 * first["max_saving_seconds_per_step"]


@every_job
def test_the_first_finding_is_at_a_line_of_the_job(folder, job):
    assert_located_in_the_job(job, first_finding(folder, job))


@every_job
def test_no_form_that_is_over_15_percent_idle_is_healthy(folder, job):
    for form in (job, *(path.stem for path in folder.glob(f"{job}-*.gpumon"))):
        report = stock.report(folder, form)
        lost = report["breakdown"]["idle_seconds"] + report["breakdown"]["communication_seconds"]
        assert report["status"] in ("healthy", "improvable"), (form, report["verdict"])
        assert report["status"] != "healthy" or lost <= 0.15 * report["window_seconds"], form


@every_job
def test_the_steps_are_within_2_percent_of_the_jobs_own(folder, job):
    steps, ends = stock.report(folder, job)["steps"], traced_step_ends(folder, job)
    count = len(ends) - 1
    assert steps and steps["source"] == "period"
    # The two cut the loop at different places, so one may fit a whole step more into the window.
    assert abs(steps["count"] - count) <= 0.02 * count + 1
    assert steps["mean_seconds"] == pytest.approx((ends[-1] - ends[0]) / count, rel=0.02)


@every_job
def test_the_comparison_gives_the_jobs_own_speed_up(folder, job):
    """As it was while traced, since tracing slows a job that is bound by its launches."""
    mended = mended_form(folder, job)
    comparison = stock.report(folder, mended)["comparison"]
    own = traced_step_seconds(folder, job) / traced_step_seconds(folder, mended)
    assert comparison["outcome"] == "faster", comparison["verdict"]
    assert comparison["speedup_ratio"] == pytest.approx(own, rel=0.1)


@pytest.mark.parametrize("job", [stock.WHY])
def test_counters_tell_products_from_kernels_that_stream_memory(folder, job):
    report = stock.report(folder, f"{job}.why.gpumon")
    products = [row for row in report["kernel_activity"] if row["kind"] == "matmul"]
    others = [row for row in report["kernel_activity"] if row["kind"] in ("elementwise", "reduction")]
    assert products and others, report["warnings"]
    assert all(row["tensor_active_ratio"] > 0.05 for row in products), products
    assert all(row["tensor_active_ratio"] < 0.05 for row in others), others
    assert "dram" in [row["bound_by"] for row in others], others
    assert report["findings"][0]["rule"] == first_finding(folder, job)["rule"]


@pytest.mark.parametrize("job", stock.PROFILED)
def test_the_frameworks_own_profile_has_the_same_work_in_a_step(folder, job):
    theirs, ours = stock.report(folder, f"{job}.json.gz"), stock.report(folder, job)
    assert theirs["breakdown"]["compute_seconds"] / stock.PROFILED_STEPS == pytest.approx(
        ours["steps"]["breakdown"]["compute_seconds"], rel=0.1
    )
    assert abs(theirs["steps"]["count"] - stock.PROFILED_STEPS) <= 1


@pytest.mark.parametrize("job", ["gpt2"])
def test_pytorchs_stacks_and_shapes_name_the_line_and_the_vocabulary(folder, job):
    report = stock.report(folder, f"{job}.json.gz")
    (finding,) = (each for each in report["findings"] if each["rule"] == "unaligned-gemm")
    assert finding["evidence"]["dimension"] == 50257
    assert_located_in_the_job(job, finding)
    assert any("50257" in each["shapes"] for row in report["operators"] for each in row["shapes"])
