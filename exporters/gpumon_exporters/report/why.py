"""The one screen of `gpumon why`: the verdict, then each cause with its line and its fix."""

from collections.abc import Iterator

from gpumon.analysis.advice import Advice
from gpumon.analysis.findings import Finding
from gpumon.analysis.ranks.hung import HUNG
from gpumon.analysis.ranks.straggler import STRAGGLER
from gpumon.analysis.summary import Summary
from gpumon_exporters.report import rank_tables, tables
from gpumon_exporters.report.terminal import group_lines, join_lines, location_lines, wrap

MOST_CAUSES = 3
_MOST_NOTES = 3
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
        about += rank_tables.how_measured(advice)
    elif not advice.rank_groups:
        about += (f"Idle time is {each}." for each in measures)
    lines += ["", *wrap(" ".join(about), width)]
    absences = len({each.error for each in summary.hosts if each.error})  # their notes come first
    shown = max(_MOST_NOTES, absences) if len(advice.ranks) > 1 else len(summary.warnings)
    for warning in summary.warnings[:shown]:
        lines += wrap(warning, width, "Note: ")
    if hidden := len(summary.warnings[shown:]):
        lines += wrap(f"More notes: {hidden:,}. --json and --html have them.", width)
    return join_lines(lines)


def _cause(number: int, finding: Finding, summary: Summary, width: int) -> Iterator[str]:
    heading = f"{finding.title} [{finding.rule}]"
    if (share := finding.evidence.get("lost_time_ratio")) is not None:
        heading = f"{share:.0%} of the lost time: {heading}"
    elif finding.rule not in (STRAGGLER, HUNG):  # whose cost is in the verdict
        heading = f"Could save {tables.stake(finding, summary)}: {heading}"
    yield from wrap(heading, width, f"{number}. ")
    yield from location_lines(finding, width)
    yield from wrap(finding.explanation, width, "   ")
