"""Carries the workloads' counters across a restart, so that what no scraper had fetched is not lost."""

import json
import logging
from dataclasses import fields
from pathlib import Path

from gpumon.accounting.ledger import Amounts
from gpumon.accounting.workloads import Carried, Workload, WorkloadTotals
from gpumon.draft import write_whole
from gpumon.errors import GpumonError

FILE_NAME = "counters.json"
_AMOUNTS = [each.name for each in fields(Amounts) if each.name != "peak_memory_bytes"]  # which is no counter

log = logging.getLogger("gpumon")


def save(workloads: WorkloadTotals, folder: Path) -> None:
    rows = [
        {
            "workload": each.workload,
            "amounts": {name: getattr(each.amounts, name) for name in _AMOUNTS},
            "seconds_since_seen": each.seconds_since_seen,
            "published": each.published,
        }
        for each in workloads.carried()
    ]
    try:
        if rows:
            with write_whole(folder / FILE_NAME, replace=True, private=True) as file:
                file.write(json.dumps(rows).encode())
    except GpumonError as error:
        log.warning("the workloads' counters will start from zero: %s", error)


def restore(workloads: WorkloadTotals, folder: Path) -> None:
    """The file is used once. After a crash it would set the counters back, which looks like a reset."""
    path = folder / FILE_NAME
    try:
        content = path.read_bytes()
        path.unlink()
        workloads.resume([_carried(**row) for row in json.loads(content)])
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, TypeError, KeyError) as error:
        log.warning("the workloads' counters start from zero: can't use %s: %s", path, error)


def _carried(
    workload: list[str | None], amounts: dict[str, float], seconds_since_seen: float, published: bool
) -> Carried:
    totals = Amounts()
    for name in _AMOUNTS:
        setattr(totals, name, float(amounts[name]))
    names = Workload._make(None if name is None else str(name) for name in workload)
    return Carried(names, totals, float(seconds_since_seen), published)
