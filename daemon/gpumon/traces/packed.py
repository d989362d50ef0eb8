"""A finished file's second copy of its large tables, as whole columns, which are far quicker to read.

The rows are the record. Triggers remove a table's copy once any tool changes its rows.
"""

import sqlite3
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]

FEWEST_ROWS = 1000  # a smaller table is quick to read as it is
MOST_ROWS = 20_000_000  # SQLite holds a gigabyte in one value
_DEFINITION = """CREATE TABLE IF NOT EXISTS packed (  -- a copy of large tables, which a reader may ignore
    source TEXT,  -- the table
    name TEXT,  -- the column
    type TEXT,  -- of the values in `data`, as numpy writes it
    base INTEGER,  -- to be added to each value
    data BLOB
)"""
_WHOLE_TYPES = ("|u1", "<u2", "<u4", "<i8")
_TYPES = (*_WHOLE_TYPES, "<f8")


def pack(database: sqlite3.Connection, table: str, columns: Mapping[str, NDArray[Any]]) -> None:
    database.execute(_DEFINITION)
    for name, column in columns.items():
        base, dtype = 0, "<f8"
        if column.dtype.kind != "f":
            least, most = int(column.min()), int(column.max())
            dtype = next((each for each in _WHOLE_TYPES if most - least <= np.iinfo(each).max), "<i8")
            base = 0 if dtype == "<i8" else least
        data = np.subtract(column, base, dtype=np.result_type(column, np.int64)).astype(dtype).tobytes()
        database.execute("INSERT INTO packed VALUES (?, ?, ?, ?, ?)", (table, name, dtype, base, data))
    for change in "INSERT", "UPDATE", "DELETE":
        database.execute(
            f"CREATE TRIGGER unpack_{table}_on_{change.lower()} AFTER {change} ON {table} "
            f"BEGIN DELETE FROM packed WHERE source = '{table}'; END"
        )


def unpack(database: sqlite3.Connection, table: str) -> Columns:
    """Empty for a table that has no copy. Raises ValueError for a copy that is damaged."""
    columns: Columns = {}
    query = "SELECT name, type, base, data FROM packed WHERE source = ?"
    for name, dtype, base, data in database.execute(query, [table]):
        if dtype not in _TYPES or not isinstance(base, int):
            raise ValueError(f"the copy of {table} has an unknown type")
        stored = np.frombuffer(data, dtype)
        # A thousand GPUs' counters take half the memory in 32 bits.
        is_small = dtype != "<f8" and dtype != "<i8" and abs(base) + int(stored.max(initial=0)) < 2**30
        wide = (
            np.float64 if dtype == "<f8" else np.int32 if is_small and not name.endswith("_ns") else np.int64
        )
        columns[name] = np.add(stored, base, dtype=wide, casting="unsafe")
    return columns
