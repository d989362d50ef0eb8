"""Finds the kernels, one a rank, that carried out one collective.

A file seldom says which they are. But no rank can leave an all-reduce before the last has come to it, so its
kernels overlap, and they end at nearly one moment.
"""

from collections.abc import Iterator
from enum import StrEnum
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from gpumon.analysis.collectives.calls import Calls, CollectiveKind, nearest, numbered, runs_of, spread
from gpumon.analysis.collectives.clocks import SLACK_NS, skews_of
from gpumon.traces.model import Integers, Mask, Trace

_PROBES = 16
_FITTING_RATIO = 0.9  # of two ranks' calls, which leaves room for a few lost records
_LIKELY_RATIO = 0.75  # of a few of them, which spare most ranks the full test
_MISSED_RATIO = 0.005
_TOGETHER_RATIO = 0.02  # of a kernel's length; ends that must prove a match alone are this near
_FEWEST_REPEATS = 3
_REPEATED_RATIO = 0.25  # of a rank's calls; fewer may end with another's by chance


class MatchedBy(StrEnum):
    SEQUENCE = "sequence"
    ORDER = "order"
    TIME = "time"


class Matches(NamedTuple):
    """Columns beside those of the calls."""

    collective: Integers  # a number from 0 that a collective's calls share; -1 for one that is not matched
    way: Integers  # its place in MatchedBy


def match(trace: Trace, calls: Calls) -> Matches:
    matcher = _Matcher(calls)
    matcher.by_sequence()
    if matcher.open.any():
        skews = skews_of(trace, calls)
        start, end = calls.start - skews, calls.end - skews
        matcher.by_order(start, end)
        matcher.by_time(start, end)
        matcher.after_neighbours()
    collective, matched = matcher.collective, matcher.collective >= 0
    collective[matched] = numbered(collective[matched])
    return Matches(collective, matcher.way)


class _Matcher:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.collective = np.full(len(calls), -1)  # the row of one of its calls
        self.way = np.zeros(len(calls), np.int8)
        self.open = calls.is_whole.copy()  # those whose group of ranks is not yet known
        groups = {(each.job, each.group, each.group and each.detail): None for each in calls.signatures}
        numbers = {group: number for number, group in enumerate(groups)}
        self._group = np.array(
            [numbers[each.job, each.group, each.group and each.detail] for each in calls.signatures], np.int64
        )[calls.signature]

    def _keep(self, rows: Integers, number: Integers, members: Integers | int, way: MatchedBy) -> None:
        """Rows with one number are a collective, if it has all its members: a missing one may be the last."""
        _, first, number, count = np.unique(
            number, return_index=True, return_inverse=True, return_counts=True
        )
        distinct = np.bincount(number[np.unique(numbered(number, self._calls.member[rows]), True)[1]])
        whole = (count[number] == members) & (count == distinct)[number] & (count[number] > 1)
        self.collective[rows[whole]] = rows[first][number[whole]]
        self.way[rows[whole]] = list(MatchedBy).index(way)

    def by_sequence(self) -> None:
        calls = self._calls
        if not len(rows := np.flatnonzero(self.open & (calls.sequence >= 0))):
            return
        group, member = self._group[rows], calls.member[rows]
        members = np.bincount(group[np.unique(numbered(group, member), True)[1]])[group]
        call = numbered(calls.signature[rows], calls.sequence[rows])
        # One call may take several kernels.
        self._keep(rows, numbered(call, _ordinals(numbered(call, member))), members, MatchedBy.SEQUENCE)
        self.open[rows] = False

    def by_order(self, start: Integers, end: Integers) -> None:
        """Ranks are in one group if their streams run the same collectives, one after another, together."""
        calls = self._calls
        for alike in runs_of(np.flatnonzero(self.open & ~calls.is_rooted), calls.signature):
            for group in _Streams(calls, alike, start, end).groups():
                rows, partners = np.concatenate(group, axis=1)
                self._keep(rows[partners >= 0], partners[partners >= 0], len(group), MatchedBy.ORDER)
                self.open[rows] = False

    def by_time(self, start: Integers, end: Integers) -> None:
        """For a stream that serves several groups or peers: calls that end at one moment, again and again."""
        calls = self._calls
        if not len(rows := np.flatnonzero(self.open & ~calls.is_rooted)):
            return
        rows = rows[np.lexsort((end[rows], calls.signature[rows]))]
        signature, member, length = calls.signature[rows], calls.member[rows], end[rows] - start[rows]
        near = np.diff(end[rows]) <= SLACK_NS + _TOGETHER_RATIO * np.minimum(length[1:], length[:-1])
        is_first = np.append(True, ~near | (np.diff(signature) != 0))
        number, first = np.cumsum(is_first) - 1, np.flatnonzero(is_first)
        overlap = np.maximum.reduceat(start[rows], first) <= end[rows][first] + SLACK_NS
        # A sum of random numbers, one for each member, stands for a set of members.
        marks = np.random.default_rng(0).integers(2**40, size=member.max() + 1)
        party = numbered(signature[first], np.add.reduceat(marks[member], first))
        own = numbered(signature, member)
        fewest = np.minimum.reduceat(np.bincount(own)[own], first)
        repeats = np.bincount(party, overlap)[party]
        kept = (overlap & (repeats >= np.maximum(_FEWEST_REPEATS, _REPEATED_RATIO * fewest)))[number]
        self._keep(rows[kept], number[kept], np.bincount(number)[number[kept]], MatchedBy.TIME)

    def after_neighbours(self) -> None:
        """A broadcast's kernels need not overlap, so they go by their order after a matched collective."""
        calls, rooted = self._calls, self._calls.is_rooted
        if not (self.open & rooted).any():
            return
        own = numbered(calls.member, self._group)
        order = np.argsort(own, kind="stable")
        before = order[np.maximum.accumulate(np.where(rooted[order], 0, np.arange(len(order))))]
        wanted = (self.open & rooted)[order] & (own[before] == own[order]) & (self.collective[before] >= 0)
        rows, neighbour = order[wanted], self.collective[before[wanted]]
        call = numbered(neighbour, calls.signature[rows])
        members = np.bincount(self.collective[self.collective >= 0])[neighbour]
        number = numbered(call, _ordinals(numbered(call, calls.member[rows])))
        self._keep(rows, number, members, MatchedBy.ORDER)


def _ordinals(numbers: Integers) -> Integers:
    """How many earlier rows have each row's number."""
    order = np.argsort(numbers, kind="stable")
    ordinals = np.empty_like(order)
    ordinals[order] = np.arange(len(order)) - np.searchsorted(numbers[order], numbers[order])
    return ordinals


class _Streams:
    """The calls of one signature, stream by stream, with their times on one clock."""

    def __init__(self, calls: Calls, alike: Integers, start: Integers, end: Integers) -> None:
        self._calls, self._start, self._end = calls, start, end
        self._by_end = alike[np.argsort(end[alike], kind="stable")]
        # The rank that waits least leads, since its short kernels overlap the fewest of another group's.
        self._streams = sorted(
            runs_of(self._by_end, calls.lane), key=lambda rows: float((end[rows] - start[rows]).mean())
        )
        self._probes = np.array([spread(rows, _PROBES) for rows in self._streams])
        self._signature = calls.signatures[calls.signature[alike[0]]]

    def groups(self) -> Iterator[list[Integers]]:
        """For each member, two rows: its calls, and for each the leader's call that it goes with, or -1."""
        free, cores = np.ones(len(self._streams), bool), self._cores()
        for place, leader in enumerate(self._streams):
            if not free[place]:
                continue
            free[place] = False
            others = np.flatnonzero(free)
            _, overlap, inside = self._partners(leader, self._probes[others])
            is_likely = overlap.sum(axis=1) >= _LIKELY_RATIO * inside.sum(axis=1).clip(min=1)
            is_likely &= ~np.isin(cores[others], cores[others[~is_likely]]) | (cores[others] == cores[place])
            group = {self._calls.member[leader[0]]: np.array([leader, leader])}
            for core in runs_of(others[is_likely], cores):
                # Groups that do the same work keep step, and must not take single ranks from each other.
                tested = ((other, self._in_step(leader, self._streams[other])) for other in core.tolist())
                is_own = cores[core[0]] == cores[place]
                fitting = list((filter if is_own else takewhile)(lambda each: each[1] is not None, tested))
                for other, found in fitting if is_own or len(fitting) == len(core) else ():
                    rows = self._streams[other]
                    if (member := self._calls.member[rows[0]]) not in group:
                        group[member], free[other] = np.array([rows, found]), False
            if len(group) > 1 and not self._has_nearer_peers(list(group.values())):
                yield list(group.values())

    def _cores(self) -> Integers:
        """A number for each stream, which those share whose calls end at the very same moments."""
        cores = np.full(len(self._streams), -1)
        for place, leader in enumerate(self._streams):
            if cores[place] < 0:
                others = np.flatnonzero(cores < 0)
                ends, own = self._end[self._probes[others]], self._end[leader]
                is_same = np.abs(own[nearest(own, ends)] - ends) <= SLACK_NS // 2
                cores[others[is_same.mean(axis=1) >= _LIKELY_RATIO]] = place
        return cores

    def _partners(self, leader: Integers, rows: Integers) -> tuple[Integers, Mask, Mask]:
        """For each row: the leader's nearest call, whether they overlap, and whether both were recording."""
        start, end = self._start[rows], self._end[rows]
        partners = leader[nearest(self._end[leader], end)]
        overlap = np.maximum(start, self._start[partners]) <= np.minimum(end, self._end[partners]) + SLACK_NS
        inside = (start >= self._start[leader[0]]) & (end <= self._end[leader[-1]])
        return partners, overlap, inside | overlap

    def _in_step(self, leader: Integers, rows: Integers) -> Integers | None:
        partners, overlap, inside = self._partners(leader, rows)
        expected = max(inside.sum(), self._partners(rows, leader)[2].sum(), 1)
        # A record may be lost, but two that should be partners and miss each other are of different groups.
        missed = inside & ~overlap & ~np.isin(partners, partners[overlap])
        if len(np.unique(partners[overlap])) < _FITTING_RATIO * expected:
            return None
        if not self._signature.group_size:  # where the file names the group, overlap is proof enough
            pairs = np.array([rows[overlap], partners[overlap]])
            shorter = (self._end[pairs] - self._start[pairs]).min(axis=0)
            apart = np.abs(np.diff(self._end[pairs], axis=0)[0])
            together = apart <= SLACK_NS + shorter
            misses = missed.sum() > _MISSED_RATIO * expected and np.median(apart) > SLACK_NS
            if misses or 2 * together.sum() <= len(together):
                return None
            # Two stages that both wait for a third overlap too.
            if self._signature.kind is CollectiveKind.SEND_RECEIVE and together.sum() < _FEWEST_REPEATS:
                return None
        return np.where(overlap, partners, -1)

    def _has_nearer_peers(self, group: list[Integers]) -> bool:
        """A pipeline's stages and its replicas keep step with each other, though they exchange nothing."""
        if self._signature.kind is not CollectiveKind.SEND_RECEIVE or self._signature.group_size:
            return False
        rows, partners = np.concatenate(group[1:], axis=1)
        own, theirs = self._end[rows[partners >= 0]], self._end[partners[partners >= 0]]
        members = self._calls.member[[each[0, 0] for each in group]]
        others = self._end[self._by_end[~np.isin(self._calls.member[self._by_end], members)]]
        if not len(others):
            return False
        outside = np.median(np.abs(others[nearest(others, own)] - own))
        return bool(np.median(np.abs(own - theirs)) > 2 * outside + SLACK_NS)
