"""Whether each rank waits, is stuck or moves, by its stacks, its state and its GPU."""

from collections import Counter
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from gpumon.analysis.ranks.answer import RankState
from gpumon.analysis.ranks.culprit import awaited_walks
from gpumon.analysis.ranks.evidence import JobEvidence
from gpumon.analysis.ranks.stands import Stance, Stand, Walk
from gpumon.analysis.sites import Doing

LEAST_STILL_NS = 1_000_000_000
STILL_RATIO = 0.9  # of the time that a rank was seen
_MOST_STUCK_LINES = 4  # of a loop that polls
_SPINNING_RATIO = 0.5
_ASLEEP_RATIO = 0.05


class Standing(NamedTuple):
    state: RankState
    stand: int | None = None
    still_ns: int = 0  # for which its stack had not changed, at the end of its recording
    worker_stand: int | None = None  # of the worker that it waits for, if that is stuck

    def as_waiting(self, walk: Walk | None) -> "Standing":
        return Standing("waiting", int(walk.stand[-1]) if walk else None, self.still_ns)


def still_ns(evidence: JobEvidence, walk: Walk) -> int:
    """Even one sample elsewhere is progress, since the stack of a thread that waits is never torn."""
    stands, last = evidence.stands.all, int(walk.stand[-1])
    same = [last]
    if stands[last].in_collective:
        path = stands[last].path
        same = [
            it
            for it in np.unique(walk.stand).tolist()
            if stands[it].in_collective and stands[it].path == path
        ]
    moved = np.flatnonzero(~np.isin(walk.stand, same) if len(same) > 1 else walk.stand != last)
    return int(walk.end[-1] - walk.start[moved[-1] + 1 if len(moved) else 0])


def is_blocked(evidence: JobEvidence, place: int, stand: Stand) -> bool:
    """Whether a rank that stays there waits. No line waits for long for a GPU that has no work."""
    gpu = evidence.gpus[place]
    if stand.stance is Stance.WAITING:
        return stand.in_collective or stand.in_backward or not (gpu and gpu.is_idle)
    return stand.stance is Stance.LAUNCHING and bool(gpu and gpu.spins)


def sleeps(evidence: JobEvidence, place: int) -> bool:
    """Whether it is known to have no thread that spins, as one that waits for a GPU does."""
    return (on_cpu := evidence.cpu_ratio(place)) is not None and on_cpu < _SPINNING_RATIO


def standings(evidence: JobEvidence, dead: Container[int]) -> list[Standing]:
    found = [
        Standing("died", int(walk.stand[-1]) if walk else None)
        if place in dead
        else _standing(evidence, place)
        for place, walk in enumerate(evidence.walks)
    ]
    for place in _unseen_waiters(evidence, found):
        found[place] = found[place]._replace(state="waiting")
    for place in _preparing(evidence, found):
        found[place] = found[place]._replace(state="working")
    return found


def _preparing(evidence: JobEvidence, found: list[Standing]) -> list[int]:
    """A node's first rank often fetches or prepares data, at one line, while a barrier holds the others."""
    stands = {each.stand for each in found if each.state == "waiting"}
    if not stands or not all(at is not None and evidence.stands.all[at].in_barrier for at in stands):
        return []
    firsts = {rank.process.host: place for place, rank in reversed(list(enumerate(evidence.job.ranks)))}
    return [
        place
        for place in firsts.values()
        if found[place].state == "stuck"
        and (evidence.cpu_ratio(place, with_helpers=True) or 0) >= _ASLEEP_RATIO
    ]


def _standing(evidence: JobEvidence, place: int) -> Standing:
    walk = evidence.walks[place]
    if place in evidence.stopped:
        return Standing("stopped", int(walk.stand[-1]) if walk else None)
    if not walk:
        return _without_stacks(evidence, place)
    still, last = still_ns(evidence, walk), int(walk.stand[-1])
    if still >= STILL_RATIO * walk.seen and is_blocked(evidence, place, evidence.stands.all[last]):
        return Standing("waiting", last, still)
    usual = walk.usual_stand()
    stand = evidence.stands.all[usual]
    is_waiting_mostly = stand.stance is Stance.WAITING and still < STILL_RATIO * walk.seen
    if evidence.chore_at(stand) or is_waiting_mostly or not _is_confined(evidence, walk):
        return Standing("working", usual, still)
    workers = awaited_walks(evidence, place, stand) if stand.site.doing is Doing.PARKED else []
    working = [it for it in workers if evidence.stands.all[it.usual_stand()].site.doing is not Doing.PARKED]
    stuck = next((it.usual_stand() for it in working if _is_confined(evidence, it)), None)
    return Standing("working" if working and stuck is None else "stuck", usual, still, stuck)


def _is_confined(evidence: JobEvidence, walk: Walk) -> bool:
    """A stuck thread may poll, so it may move among a few lines, but it never waits for the GPU."""
    times: Counter[int] = Counter()
    totals = np.bincount(walk.stand, walk.lengths)
    for at in np.flatnonzero(totals).tolist():
        times[evidence.stands.all[at].place] += totals[at]
    with_gpu = {
        it.place for at in np.flatnonzero(totals) if (it := evidence.stands.all[at]).stance > Stance.PLAIN
    }
    if with_gpu and len(times) > 1:
        return False
    return sum(time for _, time in times.most_common(_MOST_STUCK_LINES)) >= 0.98 * walk.seen


def _without_stacks(evidence: JobEvidence, place: int) -> Standing:
    gpu, on_cpu = evidence.own_gpu(place), evidence.cpu_ratio(place)
    if gpu and gpu.spins:
        return Standing("waiting", still_ns=evidence.trace.end - evidence.trace.start)
    if gpu and gpu.is_idle and on_cpu is not None:
        return Standing("stuck" if on_cpu < _ASLEEP_RATIO else "working")
    return Standing("working" if gpu and gpu.works else "unread")


def _unseen_waiters(evidence: JobEvidence, found: list[Standing]) -> list[int]:
    """Any line may read a tensor, as `if loss > limit` does. Its GPU then spins, and so does its thread."""
    has_waiters = any(each.state == "waiting" for each in found)
    spinning = [
        place
        for place, each in enumerate(found)
        if each.state == "stuck"
        and (walk := evidence.walks[place])
        and each.still_ns >= STILL_RATIO * walk.seen
        and evidence.stands.all[walk.stand[-1]].stance is Stance.PLAIN
        and (gpu := evidence.gpus[place])
        and gpu.spins
        and not (has_waiters and sleeps(evidence, place))
    ]
    if any(
        each.state == "stuck" and (it := evidence.own_gpu(at)) and it.is_idle for at, each in enumerate(found)
    ):
        return spinning
    stand, count = (Counter(found[place].stand for place in spinning).most_common(1) or [(None, 0)])[0]
    alive = sum(each.state not in ("died", "stopped") for each in found)
    # A rank that the others wait for has no collective left unfinished, so a GPU of its own would be idle.
    return [
        place
        for place in spinning
        if (2 * count > alive and found[place].stand == stand) or (has_waiters and evidence.own_gpu(place))
    ]
