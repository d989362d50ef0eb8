"""Reports from history, as JSON and as CSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

from gpumon.history.series import GpuHistory, History
from gpumon.history.usage import Usage, UsageRow
from gpumon_exporters.documents import to_document
from gpumon_exporters.text import spreadsheet_text

_CHUNK_ROWS = 500


def usage_json(usage: Usage) -> str:
    return "".join(usage_pieces(usage, usage.rows))


def usage_pieces(usage: Usage, rows: Iterable[UsageRow]) -> Iterator[str]:
    """Rows are flat and may be many, so they skip the general walk and are never all in memory."""
    rows = iter(rows)
    chunks = iter(lambda: [row._asdict() for row in islice(rows, _CHUNK_ROWS)], [])
    return _pieces(usage._replace(rows=()), "rows", chunks)


def history_pieces(history: History, gpus: Iterable[GpuHistory]) -> Iterator[str]:
    chunks = ([gpu._asdict() | {"points": [point._asdict() for point in gpu.points]}] for gpu in gpus)
    return _pieces(history._replace(gpus=()), "gpus", chunks)


def _pieces(report: Usage | History, name: str, chunks: Iterable[list[Any]]) -> Iterator[str]:
    """The report's JSON, in which the list called `name` is filled from `chunks`."""
    before, _, after = _json(to_document(report)).partition(f'"{name}":[]')
    yield f'{before}"{name}":['
    for number, chunk in enumerate(chunks):
        yield ("," if number else "") + _json(chunk)[1:-1]
    yield f"]{after}"


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def write_usage_csv(usage: Usage, output: TextIO) -> None:
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(UsageRow._fields)
    writer.writerows(map(_cell, row) for row in usage.rows)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.3f}"
    return spreadsheet_text(value) if isinstance(value, str) else value
