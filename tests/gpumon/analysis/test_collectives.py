"""Collectives are matched across ranks, or said not to be."""

import tarfile

import numpy as np
import pytest

from gpumon.analysis.collectives import collectives_of
from gpumon.analysis.intervals import busy
from gpumon.traces.loading import load, select
from tests.fakes.ranks import SyntheticJob
from tests.gpumon.analysis.collective_jobs import PlayedJob, data_parallel
from tests.gpumon.analysis.test_ranks_recorded import RECORDINGS

YEAR = 3.15e13  # microseconds
SAYS = [None, "group", "sequence"]


def waits_in(trace):
    return {
        process - 1: each.waiting.total / 1e9 for process, each in collectives_of(trace).by_process.items()
    }


def expect_true_waits(job, trace, within=0.002):
    assert waits_in(trace) == pytest.approx(job.waits, abs=within)


def ways_in(trace):
    return {row.matched_by for row in collectives_of(trace).totals}


@pytest.mark.parametrize("says", SAYS)
@pytest.mark.parametrize("skews", [(), (0, 700, -2_500_000, 46_000), (0, YEAR, -YEAR, 1)])
def test_the_waiting_is_the_true_one_whatever_the_clocks_say(says, skews):
    job = data_parallel(says=says)
    trace = job.trace(skews=skews)
    expect_true_waits(job, trace)
    found = collectives_of(trace)
    assert ways_in(trace) == {"sequence" if says == "sequence" else "order"}
    assert found.warnings == []
    assert max(found.by_process, key=lambda process: found.by_process[process].came_last) == 3
    for process, time in found.by_process.items():
        own = trace.gpu[trace.running_on(trace.gpu, lambda lane, process=process: lane.process == process)]
        assert (time.waiting.total + time.transfer.total, time.matched) == (own.duration.sum(), 90)


@pytest.mark.parametrize("says", SAYS)
@pytest.mark.parametrize("seed", range(5))
def test_only_collectives_that_all_ranks_recorded_count_when_windows_begin_apart(says, seed):
    random = np.random.default_rng(seed)
    job = data_parallel(says=says, seed=seed)
    begins = random.uniform(0, 400_000, 4)
    found = collectives_of(job.trace(skews=random.uniform(-5e6, 5e6, 4), begins=begins))
    job.trace(begins=[begins.max()] * 4)
    for process, time in found.by_process.items():
        # The one collective that the last window cuts may count or not.
        assert time.waiting.total / 1e9 == pytest.approx(job.waits[process - 1], abs=0.018)
        assert time.transfer.total / time.matched == pytest.approx(2e6, rel=0.02)
    assert found.by_process[begins.argmin() + 1].unmatched.total > 0


@pytest.mark.parametrize(
    ("name", "sizes", "kind", "factor"),
    [
        ("allreduce", (8e6, 8e6), "all_reduce", 1.5),
        ("_allgather_base", (2e6, 8e6), "all_gather", 0.75),
        ("_reduce_scatter_base", (8e6, 2e6), "reduce_scatter", 0.75),
        ("all_to_allv", (8e6, 8e6), "all_to_all", 0.75),
        ("broadcast", (8e6, 8e6), "broadcast", 1),
    ],
)
def test_bandwidth_is_as_nccl_tests_define_it_and_leaves_out_the_waiting(name, sizes, kind, factor):
    job = PlayedJob(4, says="sequence")
    for _ in range(5):
        job.compute(5000, slow={0: 30_000})
        job.meet(job.ranks, 2000, name, sizes=tuple(map(int, sizes)))
    (row,) = collectives_of(job.trace()).totals
    assert (row.kind, row.size_bytes, row.group_size, row.calls) == (kind, 8e6, 4, 5)
    assert row.algorithm_bytes_per_second == pytest.approx(4e9, rel=0.002)
    assert row.bus_bytes_per_second == pytest.approx(4e9 * factor, rel=0.002)
    assert row.waiting_seconds + row.transfer_seconds == pytest.approx(row.total_seconds)


def test_without_sizes_there_is_no_bandwidth():
    (row,) = collectives_of(data_parallel().trace()).totals
    assert (row.size_bytes, row.algorithm_bytes_per_second, row.bus_bytes_per_second) == (None,) * 3
    assert (row.blocks, row.transfer_seconds) == (8, pytest.approx(0.18, rel=0.01))


@pytest.mark.parametrize("says", SAYS)
@pytest.mark.parametrize("stream", [20, 21])
@pytest.mark.parametrize("skews", [(), (0, 3e6, -81_000, 555)])
def test_ranks_in_a_tensor_group_and_a_data_group_wait_in_each(says, stream, skews):
    job = PlayedJob(16, per_host=4, says=says)
    for _ in range(20):
        for _ in range(4):
            job.compute(3000, slow={6: 2000})
            for host in range(4):
                job.meet(range(4 * host, 4 * host + 4), 200, grid=4)
        job.compute(2000, slow={9: 1000})
        for place in range(4):
            job.meet(range(place, 16, 4), 3000, stream=stream, grid=16, sizes=(2**26, 2**26))
    trace = job.trace(skews=skews)
    expect_true_waits(job, trace)
    assert None not in ways_in(trace)


@pytest.mark.parametrize("says", SAYS)
@pytest.mark.parametrize("has_a_stream_for_each_peer", [True, False])
@pytest.mark.parametrize("skews", [(), (0, 3e6, -81_000, 555)])
def test_a_send_is_matched_with_its_receive(says, has_a_stream_for_each_peer, skews):
    job = PlayedJob(4, says=says)
    for _ in range(40):
        for stage in range(3):
            job.compute(2000, slow={2: 1500})
            job.meet((stage, stage + 1), 300, "send", stream=30 + stage * has_a_stream_for_each_peer)
    trace = job.trace(skews=skews)
    expect_true_waits(job, trace)
    (row,) = collectives_of(trace).totals
    assert (row.kind, row.recorded_ranks) == ("send_recv", says and 2)
    assert row.bus_bytes_per_second == (says and pytest.approx(2**20 / 300e-6, rel=0.01))


@pytest.mark.parametrize("says", SAYS)
def test_a_broadcast_is_matched_though_its_root_leaves_before_the_slow_rank_comes(says):
    job = PlayedJob(4, says=says)
    job.meet(job.ranks, 1000)
    for _ in range(20):
        job.compute(2000, slow={2: 30_000})
        job.meet(job.ranks, 20, "broadcast")
        job.compute(10_000)
        job.meet(job.ranks, 1000)
    trace = job.trace(skews=(0, 1e6))
    expect_true_waits(job, trace)
    assert None not in ways_in(trace)


def test_groups_that_keep_step_without_a_name_take_no_ranks_from_each_other():
    job = PlayedJob(64, per_host=8)
    for _ in range(10):
        for _ in range(10):
            job.compute(3000)
            for host in range(8):
                job.meet(range(8 * host, 8 * host + 8), 200, grid=4)
        job.meet(job.ranks, 3000, grid=16)
    trace = job.trace()
    expect_true_waits(job, trace, within=0.0005)
    assert [(row.blocks, row.calls) for row in collectives_of(trace).totals] == [(16, 10), (4, 100)]


def test_a_few_lost_records_shift_no_other_collective():
    trace = data_parallel(steps=60).trace(lost_ratio=0.02, skews=(0, 5e5))
    waits = waits_in(trace)
    assert waits[2] < 0.03
    assert min(waits[rank] for rank in (0, 1, 3)) > 0.75


def test_ranks_that_never_met_get_no_figure():
    job = PlayedJob(4, per_host=4)
    for _ in range(50):
        job.compute(5000, slow={0: 2345})
        job.meet((0, 1), 300)
        job.meet((2, 3), 300)
    found = collectives_of(job.trace(only=(0, 2)))
    (row,) = found.totals
    assert (row.waiting_seconds, row.transfer_seconds, row.matched_by, row.calls) == (None, None, None, 50)
    assert all(each.unmatched.total and not each.waiting.total for each in found.by_process.values())
    assert found.warnings[0].startswith("No collective could be matched")


def test_two_jobs_are_never_matched_with_each_other():
    trace = data_parallel(ranks=2, culprit=0).trace()
    trace.processes[0] = trace.processes[0]._replace(job="another")
    assert ways_in(trace) == {None}


def test_a_part_of_a_group_is_said_to_be_one_and_one_rank_alone_has_no_table():
    job = data_parallel(says="sequence")
    found = collectives_of(job.trace(only=(0, 1)))
    assert {(row.recorded_ranks, row.group_size) for row in found.totals} == {(2, 4)}
    assert "Waiting for those counts as transfer" in found.warnings[0]
    assert collectives_of(job.trace(only=(1,))) == ([], {}, [])


def test_a_kernel_that_a_filter_cuts_is_not_taken_for_the_transfer():
    trace = select(data_parallel(says="sequence").trace(), from_seconds=0.005, to_seconds=0.0155)
    assert ways_in(trace) == {None}


@pytest.mark.parametrize("seed", range(30))
def test_any_job_has_its_time_in_collectives_divided_without_loss(seed):
    random = np.random.default_rng(seed)
    job = PlayedJob(6, per_host=int(random.choice([1, 3, 6])), says=SAYS[seed % 3], seed=seed)
    for _ in range(random.integers(2, 60)):
        job.compute(random.choice([0, 10, 5000, 1e12]))
        name = str(random.choice(["allreduce", "broadcast", "send", "all_to_allv", "coalesced", "?"]))
        group = sorted(random.permutation(6)[: 2 if name == "send" else random.integers(2, 7)].tolist())
        job.meet(group, random.choice([0, 300]), name, stream=int(random.integers(2)))
    trace = job.trace(skews=random.choice([0, 1e3, YEAR], 6), lost_ratio=random.choice([0, 0.3]))
    found = collectives_of(trace)
    for process, time in found.by_process.items():
        whole = busy(trace.gpu, trace.lane_processes[trace.gpu.lane] == process).total
        assert time.waiting.total + time.transfer.total + time.unmatched.total == whole
    assert all(0 <= (row.transfer_seconds or 0) <= row.total_seconds for row in found.totals)


def test_a_recording_of_our_own_gives_the_planted_delay(tmp_path):
    (path,) = SyntheticJob(fault="loader", culprit=1, seconds=1, kernels=True, counters=False).write(tmp_path)
    trace = load(path)
    times = {each.rank: collectives_of(trace).by_process[each.id] for each in trace.processes}
    per_step = {rank: each.waiting.total / each.matched / 1e9 for rank, each in times.items()}
    assert per_step == pytest.approx({0: 0.1, 1: 0, 2: 0.1, 3: 0.1}, abs=0.003)


def test_real_ranks_that_take_turns_on_one_gpu_are_matched(tmp_path):
    """Their kernels end milliseconds apart. The pipeline's window holds too few sends to be sure of any."""
    with tarfile.open(RECORDINGS) as archive:
        archive.extractall(tmp_path, [each for each in archive if "-kernels" in each.name])
    balanced, slow, pipeline = (
        load(tmp_path / f"{name}-kernels.gpumon") for name in ("balanced", "forward-1", "pipeline")
    )
    (row,) = collectives_of(balanced).totals
    assert (row.calls, round(row.waiting_seconds / row.total_seconds, 2)) == (34, 0.06)
    times = collectives_of(slow).by_process
    waits = {each.rank: times[each.id].waiting.total / 1e9 for each in slow.processes if each.id in times}
    assert waits == pytest.approx({0: 0.97, 1: 0.03, 2: 0.98, 3: 0.97}, abs=0.01)
    assert ways_in(pipeline) == {None}
