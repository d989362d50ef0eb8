"""The few ranks of a large job that get lanes on the page. Nobody scrolls through a thousand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gpumon.analysis.advice import Analysis
from gpumon.analysis.summary import Summary
from gpumon.traces.model import Trace
from gpumon_exporters.report.rank_map import MapRow
from gpumon_exporters.report.rank_tables import waiting_ratio

MOST_WHOLE = 32  # devices or ranks
FEW = 12
_MOST_OF_A_SORT = 4


def excerpt_of(trace: Trace, summary: Summary, analysis: Analysis, rows: Sequence[MapRow]) -> Trace:
    if max(len(trace.devices), len(analysis.ranks)) <= MOST_WHOLE:
        return trace
    ranks = [row.timeline.rank for row in _telling(rows) if row.timeline]
    named = [each.devices[0] for each in analysis.advice.findings[:_MOST_OF_A_SORT] if each.devices]
    wanted = [*named, *([summary.steps.device] if summary.steps else ())]
    wanted += [*(rank.device.id for rank in ranks if rank.device), *(each.id for each in trace.devices)]
    ids = set(islice(dict.fromkeys(wanted), FEW))
    devices = [each for each in trace.devices if each.id in ids]
    owners = {process for device in devices for process in trace.users_of(device)}
    owners.update([rank.process for rank in ranks if not rank.device][:FEW])
    kept = {each.id for each in trace.family_of(list(owners))}
    shown = np.array([it.process in kept and it.device in (None, *ids) for it in trace.lanes], bool)
    return replace(
        trace,
        processes=[each for each in trace.processes if each.id in kept],
        devices=devices,
        gpu=trace.gpu.only(shown[trace.gpu.lane]),
        cpu=trace.cpu.only(shown[trace.cpu.lane]),
        readings={key: each for key, each in trace.readings.items() if key[0] in ids},
    )


def _telling(rows: Sequence[MapRow]) -> Iterator[MapRow]:
    """The culprits, the median rank, the first of each group, and those that wait least and most."""
    yield from islice((row for row in rows if row.blame), _MOST_OF_A_SORT)
    ratios = ((row.time and waiting_ratio([row.time]), row) for row in rows if not row.blame)
    peers = [row for _, row in sorted((it for it in ratios if it[0] is not None), key=lambda it: it[0] or 0)]
    yield from peers[len(peers) // 2 :][:1]
    firsts = {id(row.group): row for row in reversed(rows) if row.group}
    yield from islice(firsts.values(), _MOST_OF_A_SORT)
    yield from (*peers[:1], *peers[-1:])


def excerpt_notes(whole: Trace, shown: Trace) -> list[str]:
    if shown is whole:
        return []
    return [
        "To keep this page small, only a few ranks have lanes: those that findings name, and typical ones. "
        "For others, narrow it with --device or --pid."
    ]
