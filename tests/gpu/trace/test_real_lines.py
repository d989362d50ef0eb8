"""A job runs one known line at a time, so the time of each record says which line it must be given."""

import sys
from collections import Counter
from contextlib import closing

import pytest

from gpumon.recording.options import DEFAULT_KINDS
from gpumon.traces.loading import load
from tests.fakes.targets.build import fresh_agent
from tests.fakes.targets.fixtures import Program
from tests.gpu.trace.workloads import HERE

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

JOB = HERE / "known_lines.py"
WAITS = {"stream wait": "Sync: stream", "event wait": "Sync: event", "context wait": "Sync: context"}


@pytest.fixture(scope="module")
def job():
    fresh_agent()
    with closing(Program([sys.executable, JOB])) as program:
        program.answer()
        yield program


def during(trace, records, stretch):
    start_ns = records.start + trace.origin_ns
    return records[(stretch["start_ns"] <= start_ns) & (start_ns < stretch["end_ns"])]


def names_and_lines(trace, records):
    """Each record's name, and its line in the job's function that has the known lines."""
    for operation, frame in zip(records.operation.tolist(), records.frame.tolist(), strict=True):
        own = [each for each in trace.samples.stack(frame) if each.file == str(JOB)]
        lines = [each.line for each in own if each.function in ("run", "on_another_thread")]
        yield trace.operations[operation].name, lines[-1] if lines else None


# With `api`, CUPTI numbers the runtime's calls too.
@pytest.mark.parametrize("kinds", [DEFAULT_KINDS, DEFAULT_KINDS | {"api"}], ids=["default", "api"])
def test_every_launch_and_wait_is_given_to_its_line(job, recorder, kinds):
    recorder.start(job, kinds=kinds)
    stretches = job.do("run")
    traced = recorder.finish()
    trace, counts, wrong = load(recorder.path), {}, Counter()
    for stretch in stretches:
        label, work = stretch["label"], during(trace, trace.gpu, stretch)
        counts[label] = len(work)
        wrong.update((label, *each) for each in names_and_lines(trace, work) if each[1] != stretch["line"])
        is_timed = (work.queued >= 0) & (work.start - work.queued + trace.origin_ns >= stretch["start_ns"])
        wrong[label, "launch time"] = int((~is_timed).sum())
        if label in WAITS:
            waits = set(names_and_lines(trace, during(trace, trace.cpu, stretch)))
            wrong[label, "wait"] = int((WAITS[label], stretch["line"]) not in waits)
    print(f"{sum(counts.values())} launches: {counts}")
    assert not +wrong
    assert all(counts.values()) and sum(counts.values()) == len(trace.gpu)
    assert counts["eager"] == 1000 and counts["capture"] < 50
    assert trace.doing(trace.gpu, lambda operation: operation.in_graph).sum() == 50
    assert (traced.dropped, traced.note, traced.finalized) == (0, None, True)


def test_waits_are_recorded_and_queries_are_not_without_launches_too(job, recorder):
    for kinds in DEFAULT_KINDS, DEFAULT_KINDS - {"launches"}, DEFAULT_KINDS | {"api"}:
        recorder.start(job, kinds=kinds)
        stretches = {each["label"]: each for each in job.do("run")}
        recorder.finish()
        trace = load(recorder.path)
        waits = {
            label: {name for name, _ in names_and_lines(trace, during(trace, trace.cpu, stretches[label]))}
            & set(WAITS.values())
            for label in (*WAITS, "queries")
        }
        assert all(WAITS[label] in waits[label] for label in WAITS), (kinds, waits)
        streams = "SELECT DISTINCT stream FROM syncs WHERE kind = 3 INTERSECT SELECT stream FROM copies"
        assert recorder.rows(streams) and recorder.rows("SELECT 1 FROM syncs WHERE kind = 2 AND stream > 0")
        assert waits["queries"] == {"Sync: context"}, kinds  # each stretch ends with that wait


@pytest.mark.parametrize("name", ["native work 2", "native replay 2"])
def test_a_program_that_is_not_python_has_all_its_launches_timed(workload, recorder, name):
    recorder.record(workload(name))
    assert recorder.rows("SELECT DISTINCT frame, launch_ns > 0 FROM kernels") == [(0, 1)]
