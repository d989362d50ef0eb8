"""The copy of a file's large tables says what their rows say."""

import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from gpumon.traces import packed
from gpumon.traces.errors import InvalidTraceError
from gpumon.traces.loading import load
from gpumon.traces.sampled import COUNTERS
from tests.fakes.ranks import SyntheticJob
from tests.gpumon.traces.test_joining import contents, edit


@pytest.fixture
def path(tmp_path):
    return SyntheticJob(ranks=4, seconds=1).write(tmp_path)[0]


def copied_tables(path):
    with closing(sqlite3.connect(path)) as database:
        return {table for (table,) in database.execute("SELECT source FROM packed")}


def test_a_finished_file_reads_the_same_with_its_copy_and_without(path):
    assert copied_tables(path) >= {"counters", "readings"}
    assert contents(load(path)) == contents(load(edit(path, "DROP TABLE packed")))


@pytest.mark.parametrize(
    ("change", "least"),
    [
        ("UPDATE counters SET device = device + 1", 1),
        ("DELETE FROM counters WHERE device = 0", 1),
        ("INSERT INTO counters (start_ns, end_ns, device) SELECT start_ns, end_ns, -4 FROM trace", -4),
    ],
)
def test_a_change_to_the_rows_is_never_hidden_by_the_copy(path, change, least):
    assert load(edit(path, change)).samples[COUNTERS]["device"].min() == least
    assert "readings" in copied_tables(path)


@pytest.mark.parametrize("table", ["counters", "readings"])
@pytest.mark.parametrize(
    "damage", ["data = substr(data, 9)", "data = NULL", "type = 'O'", "name = 'other'", "base = 'x'"]
)
def test_a_damaged_copy_is_called_damage(path, table, damage):
    edit(path, f"UPDATE packed SET {damage} WHERE source = '{table}' AND name = 'device'")
    with pytest.raises(InvalidTraceError, match="damaged"):
        load(path)


def test_any_whole_numbers_come_back_as_they_were():
    draw = random.Random(5)
    columns = {}
    for number in range(300):
        least = draw.choice([0, -1, 2**30 - 9, -(2**31), 2**60, -(2**63)])
        most = min(least + 2 ** draw.choice([0, 8, 16, 32, 64]) - draw.randrange(2), 2**63 - 1)
        columns[f"c{number}"] = np.array([least, draw.randint(least, most), most])
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE rows (a)")
        packed.pack(database, "rows", columns)
        back = packed.unpack(database, "rows")
    assert all(back[name].tolist() == column.tolist() for name, column in columns.items())
