"""What keeps the analysis of very many GPUs quick must not change its answers."""

import gc
import weakref

import numpy as np
import pytest

from gpumon.analysis.advice import advise
from gpumon.analysis.sites import site_of
from gpumon.analysis.starvation.timeline import StackTimeline
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load
from gpumon.traces.model import TraceProcess
from gpumon.traces.sampled import Frame
from gpumon.traces.samples import Samples, SampleTable
from tests.fakes.ranks import SyntheticJob


@pytest.mark.parametrize("seed", range(20))
def test_a_bin_has_the_stack_of_the_latest_row_that_began_by_its_middle_and_still_lasts(seed):
    random = np.random.default_rng(seed)
    start = np.sort(random.integers(-50, 1050, 40))
    rows = {"start_ns": start, "end_ns": start + random.integers(0, 200, 40), "name": start * 0}
    rows |= {name: random.integers(1, 4, 40) for name in ("process", "thread", "frame")}
    frames = {number: Frame(number, 0, "/job/train.py", "main", number) for number in (1, 2, 3)}
    samples = Samples({"stacks": SampleTable(rows)}, frames)
    timeline = StackTimeline(samples, np.arange(0, 1001, 20), lambda frame: site_of(samples.stack(frame)))
    for process in 1, 2, 3:
        expected = []
        for thread in np.unique(rows["thread"][rows["process"] == process]):
            own = np.flatnonzero((rows["process"] == process) & (rows["thread"] == thread))
            latest = [(middle, own[start[own] <= middle][-1:]) for middle in range(10, 1000, 20)]
            expected.append([sum(rows["frame"][at] * (rows["end_ns"][at] > time)) for time, at in latest])
        assert [each.frames.tolist() for each in timeline.threads([TraceProcess(process, 0)])] == expected


@pytest.mark.parametrize("counter_seconds", [0.001, 0.02])
def test_a_gap_that_is_shorter_than_a_sample_of_the_counters_is_still_the_loaders(tmp_path, counter_seconds):
    job = SyntheticJob(ranks=1, fault="loader", delay_seconds=0.015, counter_seconds=counter_seconds)
    first = advise(load(*job.write(tmp_path))).findings[0]
    assert (first.rule, first.location.line) == ("gpu-gaps", job.planted.line)


def test_what_is_remembered_of_a_trace_does_not_keep_it_in_memory(tmp_path):
    trace = load(*SyntheticJob(ranks=2, kernels=True, seconds=1).write(tmp_path))
    summarise(trace), advise(trace)
    remaining = weakref.ref(trace)
    del trace
    gc.collect()
    assert remaining() is None
