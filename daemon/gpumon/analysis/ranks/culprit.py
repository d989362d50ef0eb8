"""The line at which a rank spends more time than its peers, followed into the workers that it waits for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpumon.analysis.load import Floats
from gpumon.analysis.locations import heavy_lines
from gpumon.analysis.ranks.answer import Spot, spot_at
from gpumon.analysis.ranks.evidence import JobEvidence
from gpumon.analysis.ranks.stands import Chore, Stand, Walk
from gpumon.analysis.sites import Doing, Site
from gpumon.traces.model import Mask

_LINE_RATIO = 0.4  # of the excess, for a line to answer for it


class _Excess(NamedTuple):
    site: Site
    total: float
    stand: int


class SlowLine(NamedTuple):
    spot: Spot
    stand: Stand
    is_spread: bool  # over the lines that it calls
    waiter: Spot | None = None  # the rank's own line, if this one runs in a worker or another thread


def slow_line(
    evidence: JobEvidence, slow: int, peer: int | None, waits: Mask, least_ratio: float
) -> SlowLine | None:
    """`waits` is by stand. The excess must be `least_ratio` of the rank's time."""
    own, theirs = evidence.walks[slow], None if peer is None else evidence.walks[peer]
    if not own or (peer is not None and not theirs):
        return None
    # Reading workers and other jobs has added stands, at which these ranks never stood.
    works = np.append(~waits, np.ones(len(evidence.stands.all) - len(waits), bool))
    its, their = (_shares(evidence, walk) * works for walk in (own, theirs))
    line = _heaviest(evidence, its, their, least=least_ratio)
    if not line or line.stand.site.doing is not Doing.PARKED:
        return line
    helpers = [[] if place is None else awaited_walks(evidence, place, line.stand) for place in (slow, peer)]
    works = np.array([each.site.doing is not Doing.PARKED for each in evidence.stands.all])
    its, their = (_times(evidence, walks) * works / own.seen for walks in helpers)
    inner = _heaviest(evidence, its, their, least=least_ratio / 2)
    # A library's dataset has no line of the user's but the one that waits for it.
    if not inner or (line.stand.site.has_users_code and not inner.stand.site.has_users_code):
        return line
    return inner._replace(waiter=line.spot)


def awaited_walks(evidence: JobEvidence, place: int, waiter: Stand) -> list[Walk]:
    """A loader waits for its workers alone. Anything else may wait for any thread of the job's own."""
    walks = evidence.stands.helper_walks(evidence.job.ranks[place])
    return [
        walk
        for walk in walks
        if evidence.stands.all[walk.usual_stand()].site.is_loader_worker == waiter.in_loader
    ]


def _times(evidence: JobEvidence, walks: Sequence[Walk]) -> Floats:
    times = np.zeros(len(evidence.stands.all))
    for walk in walks:
        np.add.at(times, walk.stand, walk.lengths)
    return times


def _shares(evidence: JobEvidence, walk: Walk | None) -> Floats:
    return _times(evidence, [walk]) / walk.seen if walk else _times(evidence, [])


def _heaviest(evidence: JobEvidence, own: Floats, theirs: Floats, *, least: float) -> SlowLine | None:
    """Times are by stand, and are compared by place, since samples of one line differ in what it calls."""
    stands, place = evidence.stands.all, evidence.stands.column("place")
    its, their = np.bincount(place, own), np.bincount(place, theirs)
    excess = own * ((its - their).clip(0) / np.maximum(its, 1e-12))[place]
    if (total := float(excess.sum())) < least:
        return None
    parts = [_Excess(stands[at].site, float(excess[at]), at) for at in np.flatnonzero(excess).tolist()]
    found = list(heavy_lines(parts, _LINE_RATIO * total))
    if not found:
        return None
    depth, group = max(found, key=lambda line: (-line[0], sum(part.total for part in line[1])))
    largest = max(group, key=lambda part: part.total)
    if depth and depth == len(largest.site.own) - 1:  # the line that starts the program says nothing
        return None
    spot = spot_at(evidence, largest.stand, largest.site.own[-1 - depth])
    return SlowLine(spot, stands[largest.stand], is_spread=spot.frame.line != largest.site.own[-1].line)


def chore_of(evidence: JobEvidence, slow: int, peer: int) -> tuple[Chore, float, Spot] | None:
    """The chore that takes most of a rank's time beyond its peer's, with that share and its line."""
    own, theirs = evidence.walks[slow], evidence.walks[peer]
    if not own or not theirs:
        return None
    stands = evidence.stands.all
    times, shares = _shares(evidence, own), Counter[Chore]()
    # The ranks that wait for a save often do so inside the function that saves.
    excess = times - _shares(evidence, theirs) * ~evidence.plain_waits()
    for at in np.flatnonzero(excess).tolist():
        if (chore := evidence.chore_at(stands[at])) and not stands[at].in_collective:
            shares[chore] += excess[at]
    if not +shares:
        return None
    chore, share = shares.most_common(1)[0]
    return chore, share, spot_at(evidence, int((times * [each.chore is chore for each in stands]).argmax()))
