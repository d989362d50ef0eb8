"""Keeps the other rules from blaming the waiting ranks for time that another rank costs them."""

from collections.abc import Callable

import numpy as np

from gpumon.analysis.findings import RuleHit
from gpumon.analysis.ranks.answer import Outcome
from gpumon.analysis.ranks.report import JobReport

# A GPU that waits for another rank is idle or in a collective, and these rules are about such time.
_ABOUT_WAITING = {
    *("gpu-gaps", "blocking-sync", "launch-bound", "work-held-back"),
    *("exposed-communication", "unexplained-idle"),
}


def explained_by(report: JobReport) -> Callable[[RuleHit], bool]:
    """The test of whether a hit is about time that the job's answer accounts for."""
    evidence, answer, timelines = report
    ranks, finding = evidence.job.ranks, answer.finding
    blamed = finding.location if finding else None
    devices = {rank.device.id: place for place, rank in enumerate(ranks) if rank.device}
    awaited = {device.id for place in answer.awaited if (device := ranks[place].device)}
    waits = evidence.plain_waits() if answer.waits is None else answer.waits
    lines = (evidence.stands.all[at].site.own[-1] for at in np.flatnonzero(waits).tolist())
    waiting_lines = {(each.file, each.line) for each in lines}

    def is_explained(each: RuleHit) -> bool:
        if each.device not in devices:
            return False
        if answer.outcome is Outcome.HUNG:
            return True
        rule, place = each.rule.id, each.located.location
        if each.device in awaited:
            if finding and rule in answer.rules:
                return True
            if place and blamed and (place.file, place.line) == (blamed.file, blamed.line):
                return True
            if ranks[devices[each.device]].has_own_gpu:
                return rule == "unexplained-idle" and blamed is not None
        if rule not in _ABOUT_WAITING:
            return False
        if not place or rule == "exposed-communication" or (place.file, place.line) in waiting_lines:
            return each.hit.saving_ns <= 2 * answer.lost_ratio * each.span
        stretches = timelines[devices[each.device]].stretches
        return (
            stretches is not None and each.hit.places.outside(stretches.waiting) < each.hit.places.total / 2
        )

    return is_explained
