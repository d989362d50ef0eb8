"""History files as the first release wrote them, and ways to read and to damage one."""

import sqlite3
from contextlib import closing

from gpumon.history import schema
from gpumon.history.series import stream_history

HOUR, DAY = 3600, 86400


def write_version_1(path, usage, step=HOUR, process="python"):
    """`usage` has (time, user, held, busy, idle, unknown) for each row. Each user has one process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as db, db:
        marks = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = 1"
        db.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; {schema.MIGRATIONS[0]}; {marks}")
        ids = {}
        for time, user, *amounts in usage:
            key = ids.setdefault(user, len(ids) + 1)
            db.execute("INSERT OR IGNORE INTO owners VALUES (?, ?, '', '', '', '')", (key, user))
            db.execute("REPLACE INTO processes VALUES (?, ?, 1, ?, ?, ?)", (key, key, key, process, time))
            for table in ("owner_usage", "process_usage"):
                values = (step, time, key, *amounts, 0, 0, 0)[:7]
                db.execute(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?, ?, ?, 0, NULL)", values)
    path.chmod(0o644)
    return path


def hours(end, count, user="alice", held=HOUR):
    """Rows for the whole hours that lead up to `end`."""
    last = int(end) // HOUR
    return [(hour * HOUR, user, held, held) for hour in range(last - count, last)]


def read_history(db, *args, **options):
    history, gpus = stream_history(db, *args, **options)
    return history._replace(gpus=tuple(gpus))


def pages_of(path, table):
    """The offsets of a table's leaf pages, in the order of its rows."""
    with closing(sqlite3.connect(path)) as db:
        (root,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    whole = path.read_bytes()

    def number(offset, size):
        return int.from_bytes(whole[offset : offset + size])

    def leaves(page):
        start = (page - 1) * 4096
        if whole[start] not in (2, 5):  # the kinds of interior page
            return [start]
        cells = [start + number(start + 12 + 2 * cell, 2) for cell in range(number(start + 3, 2))]
        return [leaf for pointer in (*cells, start + 8) for leaf in leaves(number(pointer, 4))]

    return leaves(root)


def zero(path, offset, count=8):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(count))
