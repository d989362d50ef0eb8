import math
import random
import sqlite3
from contextlib import closing

import pytest

from gpumon.accounting.ledger import Amounts
from gpumon.accounting.shares import Owner
from gpumon.history.batches import Batch, store
from gpumon.history.eras import Moment
from gpumon.history.files import DamagedError, open_to_read, open_to_write, repair
from gpumon.history.usage import read_usage
from tests.fakes.history import HOUR, hours, pages_of, read_history, write_version_1, zero

NOW = Moment(1_800_000_000)
ROWS = sorted(hours(NOW.time, 300, "alice") + hours(NOW.time, 300, "bob"))


@pytest.fixture(params=["version 1", "today's"])
def path(request, tmp_path):
    path = write_version_1(tmp_path / "history.sqlite", ROWS)
    if request.param == "today's":
        open_to_write(path).close()
    return path


def report(path, by="user"):
    with open_to_read(path) as db:
        return read_usage(db, 0, math.inf, by, now=NOW)


def assert_losses_are_named(path, table="owner_usage", by="user"):
    damaged = [gap for gap in report(path, by).gaps if gap.cause == "damaged"]
    with open_to_read(path) as db:
        whole = {
            time for (time,) in db.execute(f"SELECT time FROM {table} GROUP BY time HAVING count(*) = 2")
        }
    lost = {row[0] for row in ROWS} - whole
    assert lost
    assert [time for time in lost if not any(gap[0] <= time < gap[1] for gap in damaged)] == []
    assert sum(gap.seconds for gap in damaged) <= (len(lost) + 2 * len(damaged)) * HOUR
    return lost


@pytest.mark.parametrize("leaves", [[0], [2], [-1], [1, 3]], ids=str)
@pytest.mark.parametrize(("table", "by"), [("owner_usage", "user"), ("process_usage", "process")])
def test_only_the_bad_pages_are_lost_and_their_times_are_a_gap(path, table, by, leaves):
    pages, whole = pages_of(path, table), path.read_bytes()
    cells = sum(int.from_bytes(whole[pages[leaf] + 3 : pages[leaf] + 5]) for leaf in leaves)
    for leaf in leaves:
        zero(path, pages[leaf])
    assert repair(path, NOW)[1] == [table]
    assert sum(row.gpu_seconds for row in report(path, by).rows) == (len(ROWS) - cells) * HOUR
    assert_losses_are_named(path, table, by)


def test_a_damaged_index_costs_nothing(path):
    before = report(path)
    zero(path, pages_of(path, "owner_usage_by_time")[1])
    assert repair(path, NOW)[1] == []
    assert report(path) == before


def test_the_use_of_a_lost_owner_is_billed_to_nobody_else(path):
    zero(path, pages_of(path, "owners")[0])
    repair(path, NOW)
    with closing(open_to_write(path)) as db, db:
        store(db, Batch(NOW.time - 1, usage={Owner("carol"): Amounts(1)}))
    assert [(row.user, row.gpu_seconds) for row in report(path).rows] == [(None, 600 * HOUR), ("carol", 1)]


def test_a_file_with_nothing_readable_leaves_a_gap_that_says_so(path):
    path.write_bytes(b"not a database" * 100)
    repair(path, NOW)
    assert report(path).gaps == ((0, NOW.time, "damaged"),)


def test_a_lock_is_not_taken_for_damage(tmp_path, monkeypatch):
    monkeypatch.setattr("gpumon.history.files.BUSY_SECONDS", 0)
    path = write_version_1(tmp_path / "history.sqlite", ROWS)
    with closing(sqlite3.connect(path)) as other, pytest.raises(sqlite3.OperationalError, match="locked"):
        other.execute("BEGIN EXCLUSIVE")
        repair(path, NOW)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("seed", range(20))
def test_any_damage_leaves_a_file_that_works(path, seed):
    rng, whole = random.Random(seed), bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(whole) // 4096) * 4096 + rng.choice([0, 3, 8, rng.randrange(100, 4088)])
        whole[place : place + 8] = rng.choice([bytes(8), rng.randbytes(8)])
    path.write_bytes(whole[: rng.randrange(len(whole))] if seed % 5 == 0 else whole)
    try:
        open_to_write(path).close()
    except DamagedError:
        repair(path, NOW)
    with closing(open_to_write(path)) as db:
        store(db, Batch(NOW.time - 1, usage={Owner("carol"): Amounts(1)}))
        usage = read_usage(db, 0, math.inf, "user", now=NOW)
        assert usage.gaps
        assert "carol" in [row.user for row in usage.rows]
        read_usage(db, 0, math.inf, "process", now=NOW)
        read_history(db, 0, NOW.time, now=NOW)
