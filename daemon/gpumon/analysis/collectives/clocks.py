"""Sets hosts' clocks against each other by the collectives that they leave together."""

from typing import NamedTuple

import numpy as np

from gpumon.analysis.collectives.calls import Calls, nearest, runs_of, spread
from gpumon.traces.model import Integers, Trace

SLACK_NS = 25_000  # by which two GPUs' times may differ though they mean one moment
_PROBES = 24
_ANCHORS = 6  # the probes whose possible partners give the offsets to try
_FEWEST_TOGETHER = 4  # ends, since some offset brings any one or two together
_AS_GOOD = 0.2  # in the logarithm of the distance between ends
_LONGEST_PITCH_NS = 2**46  # which allows a window of hours, and keeps the sums within 64 bits
_FAR_NS = 20_000_000  # two ends that are further apart say nothing of each other


class _Fit(NamedTuple):
    cost: float
    skew: int


def skews_of(trace: Trace, calls: Calls) -> Integers:
    """For each call, how far its host's clock is still ahead. Even a measured offset has an error."""
    ids, places = np.unique(calls.host, return_inverse=True)
    skews = dict.fromkeys(ids.tolist(), 0)
    ranks = {each.id: each.rank or 0 for each in trace.processes}
    runs = runs_of(np.flatnonzero(calls.is_whole & ~calls.is_rooted), calls.host)
    runs.sort(key=lambda rows: ranks.get(int(calls.process[rows[0]]), 0))
    hosts = [int(calls.host[rows[0]]) for rows in runs]
    for place, host in enumerate(hosts[1:], 1):
        fits = []
        # A host shares a data-parallel group with the first one, or else a pipeline with the one before it.
        for other in {0, place - 1}:
            own, theirs = trace.clocks.get(host), trace.clocks.get(hosts[other])
            most = own.error_ns + theirs.error_ns + _FAR_NS if own and theirs else None
            if fit := _best_fit(calls, runs[place], runs[other], most):
                fits.append(fit._replace(skew=fit.skew + skews[hosts[other]]))
        skews[host] = min(fits).skew if fits else 0
    return np.array(list(skews.values()), np.int64)[places]


def _best_fit(calls: Calls, rows: Integers, others: Integers, most: int | None) -> _Fit | None:
    """The offset that brings the ends of one host's calls nearest to those of another's, if any does.

    A job repeats itself, so a whole step more or less fits nearly as well. Its jitter tells them apart.
    """
    shared = runs_of(rows[np.isin(calls.signature[rows], calls.signature[others])], calls.signature)
    if not shared:
        return None
    # Each signature has an equal say, or the many collectives within a host would drown those between hosts.
    each = -(-_PROBES // len(shared))
    probes = np.unique(spread(np.concatenate([spread(run, each) for run in shared]), _PROBES))
    # One line holds every signature's ends, each in a stretch of its own. The clocks may be years apart.
    own, theirs = (calls.end[each] - calls.end[each].min() for each in (probes, others))
    given = int(calls.end[probes].min() - calls.end[others].min())
    pitch = 4 * int(max(own.max(), theirs.max()) + _FAR_NS)
    if pitch > _LONGEST_PITCH_NS:
        return None
    _, stretch = np.unique(calls.signature[np.append(probes, others)], return_inverse=True)
    own, theirs = own + pitch * stretch[: len(probes)], np.sort(theirs + pitch * stretch[len(probes) :])
    moves = np.concatenate(
        [theirs[theirs // pitch == anchor // pitch] - anchor for anchor in spread(own, _ANCHORS).tolist()]
    )
    moves = np.append(moves[np.unique(moves // SLACK_NS, return_index=True)[1]], given)
    moves = moves if most is None else moves[np.abs(given - moves) <= most]
    moved = own + moves[:, None]
    misses = theirs[nearest(theirs, moved)] - moved
    costs = np.log(SLACK_NS + np.abs(misses).clip(max=_FAR_NS)).mean(axis=1)
    # Of the offsets that fit as well as the best, the least is the likeliest.
    near_best = np.flatnonzero(costs <= costs.min() + _AS_GOOD)
    best = near_best[np.abs(given - moves[near_best]).argmin()]
    together = np.abs(misses[best]) <= 2 * SLACK_NS + (calls.end[probes] - calls.start[probes]) // 2
    if together.sum() < _FEWEST_TOGETHER:
        return None
    return _Fit(costs[best], given - int(moves[best] + np.median(misses[best][together])))
