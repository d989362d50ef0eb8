"""Stalled time, from snapshots to the counters and the reports."""

from contextlib import closing

import pytest

from gpumon.health.symptoms import SymptomDetector
from gpumon.history import schema, writer
from gpumon.history.batches import store
from gpumon.history.compaction import Retention, compact
from gpumon.history.files import open_to_write
from gpumon.history.recorder import Recorder
from gpumon.history.usage import KEYS, read_usage
from tests.fakes.history import DAY, hours, write_version_1
from tests.fakes.symptoms import RANK, WORKING, card, node

START = node(at=0).timestamp_seconds
SOUND = card(**WORKING)


@pytest.fixture
def db(tmp_path):
    with closing(open_to_write(tmp_path / schema.FILE_NAME)) as connection:
        yield connection


def record(submit, *stretches):
    """Each stretch is its seconds and its GPUs. With none it is a gap."""
    detect, recorder, now = SymptomDetector(1), Recorder(1, submit), 0
    for seconds, *gpus in stretches:
        for _ in range(seconds):
            now += 1
            if gpus:
                recorder(detect(node(*gpus, at=now)))
    recorder.close()
    return recorder


def total(db, since=0, until=DAY):
    return read_usage(db, START + since, START + until, "user").total


def test_a_stall_counts_from_its_start_and_stays_busy_time(db):
    stretches = (101, SOUND), (100, card()), (100, SOUND), (301, card()), (99, SOUND)
    recorder = record(lambda batch: store(db, batch), *stretches)
    for by in KEYS:
        (row,) = read_usage(db, 0, START + DAY, by).rows
        assert (row.gpu_seconds, row.busy_seconds, row.stalled_seconds) == (700, 700, 300)
        assert (row.idle_seconds, row.wasted_seconds, row.stall_unknown_seconds) == (0, 0, 0)
    assert [each.amounts.stalled_seconds for each in recorder.workloads.carried()] == [300]
    by_minute = [total(db, start, start + 60).stalled_seconds for start in range(240, 660, 60)]
    assert by_minute == pytest.approx([0, 60, 60, 60, 60, 60, 0], abs=8)
    compact(db, START + 5 * DAY, Retention())
    assert total(db).stalled_seconds == 300


def test_a_gap_is_no_part_of_a_stall_and_drops_one_that_was_not_flagged(db):
    record(lambda batch: store(db, batch), (100, card()), (600,), (131, card()), (600,), (11, card()))
    assert total(db).stalled_seconds == 140


def test_a_stall_is_the_jobs_and_not_its_idle_neighbours_and_comes_first(db):
    neighbour = RANK._replace(pid=9, user="bob", slurm_job="8", utilization_ratio=0.0)
    record(lambda batch: store(db, batch), (201, card()._replace(processes=(RANK, neighbour))))
    rows = read_usage(db, 0, START + DAY, "user").rows
    assert [(row.user, row.stalled_seconds) for row in rows] == [("ada", 200), ("bob", 0)]


def test_where_a_stall_cannot_be_seen_its_time_is_unknown(db):
    on_mig = card(1, RANK._replace(user="bob"), mig_enabled=True)
    record(lambda batch: store(db, batch), (201, SOUND, on_mig))
    usage = read_usage(db, 0, START + DAY, "user")
    found = {row.user: (row.stalled_seconds, row.stall_unknown_seconds) for row in (*usage.rows, usage.total)}
    assert found == {"ada": (0, 0), "bob": (None, 200), None: (0, 200)}


def test_time_from_before_stalls_were_measured_is_unknown(tmp_path):
    path = write_version_1(tmp_path / schema.FILE_NAME, hours(START, 2, "ada"))
    with closing(open_to_write(path)) as db:
        record(lambda batch: store(db, batch), (201, card()))
        before, both = total(db, -DAY, 0), total(db, -DAY)
    assert (before.busy_seconds, before.stalled_seconds, before.stall_unknown_seconds) == (7200, None, 7200)
    assert (both.busy_seconds, both.stalled_seconds, both.stall_unknown_seconds) == (7400, 200, 7200)


def test_a_stall_survives_a_long_wait_for_the_disk(db):
    backlog = writer._Backlog()
    record(backlog.add, (1001, card()))
    for batch in backlog.take():
        store(db, batch)
    assert total(db).stalled_seconds == 1000
