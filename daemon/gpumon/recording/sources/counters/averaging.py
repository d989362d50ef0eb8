"""Longer samples of the counters for a large job, whose nodes' traces are fetched and read together."""

from collections.abc import Sequence

from gpumon.traces.sampled import UNKNOWN
from gpumon.traces.sink import Traced

Row = dict[str, int]

MOST_GPUS_IN_FULL = 100
LONG_SAMPLE_NS = 10_000_000
_ADJACENT_NS = 10_000  # samples that are further apart have lost some time between them


def is_large_job(processes: Sequence[Traced], gpus: int) -> bool:
    """`processes` use `gpus` here, and the job's other ranks are taken to use as many each."""
    sizes = [each.world_size for each in processes if each.world_size and not each.parent_pid]
    return bool(sizes) and max(sizes) * gpus / len(sizes) > MOST_GPUS_IN_FULL


def averaged(rows: Sequence[Row]) -> list[Row]:
    """Joins adjacent samples of one GPU, until each lasts about LONG_SAMPLE_NS."""
    runs: list[list[Row]] = []
    for row in rows:
        is_adjacent = bool(runs) and abs(row["start_ns"] - runs[-1][-1]["end_ns"]) <= _ADJACENT_NS
        if is_adjacent and (row["start_ns"] + row["end_ns"]) // 2 - runs[-1][0]["start_ns"] <= LONG_SAMPLE_NS:
            runs[-1].append(row)
        else:
            runs.append([row])
    return list(map(_mean, runs))


def _mean(run: Sequence[Row]) -> Row:
    mean = run[0] | {"end_ns": run[-1]["end_ns"]}
    lengths = [row["end_ns"] - row["start_ns"] for row in run]
    for name in mean:
        values = [row[name] for row in run]
        if UNKNOWN in values:
            mean[name] = UNKNOWN
        elif name.endswith("_ppm"):
            mean[name] = round(sum(map(int.__mul__, values, lengths)) / sum(lengths))
        elif name.endswith("_bytes"):
            mean[name] = sum(values)
    return mean
