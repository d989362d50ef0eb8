"""The one screen of `gpumon why`: the verdict, then each cause with its line and its fix."""

from collections.abc import Iterator
from itertools import repeat

from gpumon.analysis.advice import Advice
from gpumon.analysis.findings import Finding, short_place
from gpumon.analysis.ranks.answer import capitalised
from gpumon.analysis.ranks.hung import HUNG
from gpumon.analysis.ranks.straggler import STRAGGLER
from gpumon.analysis.summary import Summary
from gpumon_exporters.report import tables
from gpumon_exporters.report.terminal import join_lines, location_lines, wrap

MOST_CAUSES = 3
_MOST_GROUPS, _MOST_NOTES = 5, 3
_STATES = {
    "slow": "slow",
    "stuck": "stuck",
    "stopped": "stopped",
    "died": "died",
    "failed": "with a failed GPU",
    "elsewhere": "waiting elsewhere",
    "working": "at work",
    "waiting": "waiting",
    "unread": "with no stacks",
    "missing": "not recorded",
}
_WAITS = {
    "kernels": "from the collectives' kernels",
    "counters": "from hardware counters",
    "stacks": "from stacks, so it includes a rank's waits for its own GPU",
}
_MEASURES = {
    "kernels": "from its kernels",
    "counters": "from hardware counters",
    "nvml": "from NVML alone, so each line's share is an estimate",
}


def render(summary: Summary, advice: Advice, width: int) -> str:
    lines = wrap(advice.verdict, width)
    # The groups of ranks take the room of a cause.
    most = MOST_CAUSES - bool(advice.rank_groups)
    for number, finding in enumerate(advice.findings[:most], 1):
        fix = tables.own_fix(finding, advice) if advice.lines else finding.fix_cuda
        lines += ["", *_cause(number, finding, summary, width), *wrap(fix, width, "   Fix: ")]
    if smaller := len(advice.findings[most:]):
        lines += ["", f"Smaller causes: {smaller}. --json and --html have them."]
    if advice.rank_groups:
        lines += ["", *group_lines(advice, width)]
    measures = dict.fromkeys(_MEASURES[each.load.measured_by] for each in summary.devices if each.load)
    about = [f"Recorded {', '.join(tables.facts(summary))}."]
    if advice.rank_groups and advice.status != "hung":
        waits = dict.fromkeys(each.measured_by for each in advice.ranks if each.measured_by)
        about += (f"Waiting is {_WAITS[each]}." for each in waits)
    elif not advice.rank_groups:
        about += (f"Idle time is {each}." for each in measures)
    lines += ["", *wrap(" ".join(about), width)]
    shown = _MOST_NOTES if len(advice.ranks) > 1 else len(summary.warnings)
    for warning in summary.warnings[:shown]:
        lines += wrap(warning, width, "Note: ")
    if hidden := len(summary.warnings[shown:]):
        lines += wrap(f"More notes: {hidden:,}. --json and --html have them.", width)
    return join_lines(lines)


def group_lines(advice: Advice, width: int) -> Iterator[str]:
    """The ranks by where they stand. The first groups differ most, and the last is that of most ranks."""
    groups = advice.rank_groups
    largest = max(groups, key=lambda group: len(group.pids))
    first = groups[: _MOST_GROUPS - 1]
    shown = groups if len(groups) <= _MOST_GROUPS else first if largest in first else [*first, largest]
    times = {(each.job, each.rank, each.pid): each for each in advice.ranks}
    labels = [capitalised(group.name) for group in shown]
    for group, label in zip(shown, labels, strict=True):
        place = group.location
        words = _STATES[group.state] + (f" at {short_place(place)}" if place else "")
        if len(group.hosts) == 1 and any(each.hosts != group.hosts for each in shown if each.hosts):
            words += f", on {group.hosts[0]}"
        members = zip(group.ranks or repeat(None), group.pids, strict=False)
        own = [each for key in members if (each := times.get((group.job, *key)))]
        waiting = sum(each.waiting_seconds or 0 for each in own)
        if advice.status != "hung" and (seen := waiting + sum(each.work_seconds or 0 for each in own)):
            words += f"; {waiting / seen:.0%} of the time in waits"
        yield from wrap(words, width, f"{label:<{max(map(len, labels))}}  ")
    if hidden := len(groups) - len(shown):
        yield f"More groups of ranks: {hidden:,}. --json has them."


def _cause(number: int, finding: Finding, summary: Summary, width: int) -> Iterator[str]:
    heading = f"{finding.title} [{finding.rule}]"
    if (share := finding.evidence.get("lost_time_ratio")) is not None:
        heading = f"{share:.0%} of the lost time: {heading}"
    elif finding.rule not in (STRAGGLER, HUNG):  # whose cost is in the verdict
        heading = f"Could save {tables.stake(finding, summary)}: {heading}"
    yield from wrap(heading, width, f"{number}. ")
    yield from location_lines(finding, width)
    yield from wrap(finding.explanation, width, "   ")
