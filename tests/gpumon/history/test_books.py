"""From snapshots, through the file and its compaction, to the reports."""

import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from gpumon.accounting.ledger import Amounts
from gpumon.accounting.shares import Owner, Run
from gpumon.errors import InvalidInputError
from gpumon.history import schema
from gpumon.history.batches import Batch, recent_events, sample_of, store
from gpumon.history.compaction import Retention, compact
from gpumon.history.files import open_to_read, open_to_write
from gpumon.history.recorder import Recorder
from gpumon.history.usage import KEYS, read_usage
from gpumon.model import Allocation, Process
from tests.fakes.history import read_history
from tests.fakes.host import gpu, instance, snapshot

START = 1_800_000_000
DAY = 86400
RELEASED = sorted((Path(__file__).parents[2] / "data" / "history").glob("*.sqlite"))


@pytest.fixture
def db(tmp_path):
    with closing(open_to_write(tmp_path / schema.FILE_NAME)) as connection:
        yield connection


class Node:
    """A whole GPU and a partitioned one, with few PIDs, and counters that are read every 10 s."""

    def __init__(self, rng):
        self.rng, self.processes, self.joules, self.shown = rng, {}, 0.0, 0.0

    def second(self, now):
        rng = self.rng
        pid = rng.randrange(6)
        if rng.random() < 0.3 and not self.processes.pop(pid, None):
            owner = {"user": rng.choice("abc"), "slurm_job": rng.choice([None, "1", "2"])}
            known = {"name": "python", "start_timestamp_seconds": now, **owner} if rng.random() < 0.9 else {}
            self.processes[pid] = Process(
                pid, 0, gpu_instance=rng.choice([1, 2]), memory_used_bytes=1, **known
            )
        self.watts, self.activity = rng.uniform(50, 700), rng.choice([0, rng.random(), 1])
        self.joules += self.watts
        if now % 10 == 0:
            self.shown = self.joules = 0.0 if rng.random() < 0.05 else self.joules
        works = [None, 0.0, rng.random(), 1.0]
        listed = [each._replace(utilization_ratio=rng.choice(works)) for each in self.processes.values()]
        common = {
            "readings": {"power_watts": self.watts, "energy_joules_total": self.shown},
            "allocations": (Allocation(slurm_job="1"),) * (now // 40 % 2),
        }
        slices = (instance(1, "4g.40gb", self.activity), instance(2, "2g.20gb", self.activity))
        whole = gpu(*listed, utilization=self.activity, **common)
        return whole, gpu(*listed[1:], index=1, utilization=None, mig=slices, **common)


@pytest.mark.parametrize("seed", range(12))
def test_shares_add_up_under_churn_pid_reuse_gaps_and_restarts(db, seed):
    rng = random.Random(seed)
    node, recorder = Node(rng), Recorder(1, lambda batch: store(db, batch))
    watched = busy = joules = clock = 0
    last, asleep_until = None, 0
    for now in range(1, 500):
        gpus = node.second(now)
        if now < asleep_until:
            continue
        recorder.record(snapshot(*gpus, at=START + now + clock), now)
        if last == now - 1:
            watched, busy, joules = watched + 2, busy + node.activity * 13 / 7, joules + 2 * node.watts
        last, chance = now, rng.random()
        if chance < 0.01:
            asleep_until = now + rng.randrange(9, 40)
        elif chance < 0.02:
            recorder.close()
            recorder, last = Recorder(1, lambda batch: store(db, batch)), None
        elif chance < 0.03:
            clock += rng.randrange(-DAY, DAY)
    recorder.close()
    compact(db, START + clock + rng.randrange(5 * DAY), Retention())
    for by in KEYS:
        usage = read_usage(db, 0, 2 * START, by)
        assert (usage.total.gpu_seconds, usage.total.energy_joules) == pytest.approx((watched, joules))
        assert 0 < usage.total.busy_seconds <= busy + 1e-6
        for amount in ("gpu_seconds", "busy_seconds", "energy_joules"):
            shared = sum(getattr(row, amount) for row in (*usage.rows, usage.unheld))
            if by == "process":  # an allocation with no process has no row
                assert 0 < shared <= getattr(usage.total, amount) + 1e-6
            else:
                assert shared == pytest.approx(getattr(usage.total, amount))
        for row in usage.rows:
            assert min(row[9:14]) >= 0
            assert row.idle_seconds + row.unknown_seconds <= row.gpu_seconds + 1e-6
            assert row.idle_seconds - 1e-6 <= (row.wasted_seconds or 0) <= row.gpu_seconds + 1e-6


def test_an_hour_that_was_partly_recorded_is_shared_out_over_that_part(db):
    recorder = Recorder(5, lambda batch: store(db, batch))
    for now in (*range(0, 601, 5), *range(3000, 3596, 5)):
        recorder.record(snapshot(gpu(Process(7, 0, user="a")), at=START + now), now)
    compact(db, START + 5 * DAY, Retention())
    usage = read_usage(db, START + 300, START + 3100, "user")
    assert usage.total.gpu_seconds == pytest.approx(400)
    assert (usage.covered_seconds, usage.resolution_seconds) == (400, 3600)
    assert usage.gaps == ((START + 600, START + 3000, "not_recorded"),)


def test_the_longest_gaps_are_given_and_the_rest_are_counted(db):
    for count in range(150):
        store(db, Batch(START + count**2 + count, usage={None: Amounts(1)}))
    usage = read_usage(db, START, START + 149 * 150, "user")
    assert [gap.seconds for gap in usage.gaps] == list(range(99, 299, 2))
    assert (usage.covered_seconds, usage.gaps_left_out) == (149, 49)


def test_part_of_an_old_hour_has_that_hours_readings(db):
    store(db, Batch(START, [sample_of(gpu(readings={"power_watts": 100}), START + 2000)]))
    compact(db, START + 5 * DAY, Retention())
    assert [each.power_watts for each in read_history(db, START + 1200, START + 3600).gpus[0].points] == [100]


def test_a_reused_pid_is_another_process(db):
    runs = [Run(Owner("a"), 7, 100.0, "one"), Run(Owner("a"), 7, 200.0, "two")]
    store(db, Batch(START, usage={run: Amounts(idle, 0, idle) for idle, run in enumerate(runs, 1)}))
    usage = read_usage(db, 0, 2 * START, "process")
    assert [(row.process, row.idle_seconds) for row in usage.rows] == [("two", 2), ("one", 1)]
    assert read_usage(db, 0, 2 * START, "process", limit=1).rows_left_out == 1


def test_aged_readings_keep_their_means_peaks_and_gaps(db):
    for time, watts in ((0, 100), (1, 100), (2, None), (400, 400), (7200, 50)):
        store(db, Batch(START, [sample_of(gpu(readings={"power_watts": watts}), START + time)]))
    for age in (0, 3 * 3600, DAY, 5 * DAY):
        compact(db, START + age, Retention())
        points = read_history(db, START, START + DAY, 3600).gpus[0].points
        assert [
            (each.timestamp_seconds - START, each.power_watts, each.peak_power_watts) for each in points
        ] == [
            (0, 200, 400),
            (7200, 50, 50),
        ]
        assert points[0].sm_active_ratio is None
    assert db.execute("SELECT count(*) FROM readings").fetchone() == (2,)


def test_too_many_points_are_refused_with_a_step_that_fits(db):
    with pytest.raises(InvalidInputError, match="a step of 8s"):
        read_history(db, START, START + DAY, 1)


@pytest.mark.parametrize("limits", [Retention(seconds=10 * DAY), Retention(size_bytes=200_000)])
def test_the_oldest_goes_first_with_its_processes_and_the_file_shrinks(db, tmp_path, limits):
    for hour in range(2000):
        owner = Owner(slurm_job=str(hour))
        store(db, Batch(START + hour * 3600, usage={owner: Amounts(1), Run(owner, 7, hour, "x"): Amounts(1)}))
    compact(db, START + 2000 * 3600, limits)
    jobs = sorted(int(row.slurm_job) for row in read_usage(db, 0, 2 * START, "job").rows)
    assert len(jobs) >= 240
    assert jobs == list(range(2000 - len(jobs), 2000))
    for table in ("owners", "processes"):
        assert db.execute(f"SELECT count(*) FROM {table}").fetchone() == (len(jobs),)
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert (tmp_path / schema.FILE_NAME).stat().st_size <= 200_000


@pytest.mark.parametrize("later", [(), ("ALTER TABLE gpus ADD COLUMN note TEXT",)])
@pytest.mark.parametrize("released", RELEASED, ids=lambda path: path.name)
def test_the_file_of_each_released_version_opens(tmp_path, monkeypatch, released, later):
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS + later)
    path = Path(shutil.copyfile(released, tmp_path / schema.FILE_NAME))
    open_to_write(path).close()
    with open_to_read(path) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (len(schema.MIGRATIONS),)
        rows = read_usage(db, 0, 2 * START, "process").rows
        assert [(row.user, row.gpu_seconds, row.busy_seconds, row.energy_joules) for row in rows] == [
            ("bob", 30, 0, 0),
            ("alice", 30, 60, 6000),
        ]
        assert {(row.stalled_seconds, row.stall_unknown_seconds) for row in rows} == {(None, 30)}
        assert read_history(db, START, START + 60, 60).gpus[0].points[0].power_watts == 100
        assert [event.cause for event in recent_events(db, 10)] == ["xid-79"]


def test_every_version_has_left_a_file():
    assert {path.stem for path in RELEASED} == {f"version-{n + 1}" for n in range(len(schema.MIGRATIONS))}


def test_no_sample_waits_over_five_seconds_to_be_written():
    batches = []
    recorder, node = Recorder(1, batches.append), Node(random.Random(1))
    for now in range(1, 100):
        recorder.record(snapshot(*node.second(now), at=START + now), now)
        assert START + now - batches[-1].samples[-1].time < 5
