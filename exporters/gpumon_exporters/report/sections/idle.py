"""The frame of the flame graph, which the page's script fills, and what must be said of its figures."""

from string import Template

from gpumon.analysis.advice import Analysis
from gpumon.analysis.starvation.causes import NORMAL_IDLE_RATIO
from gpumon.traces.model import Trace
from gpumon.traces.sampled import STACKS
from gpumon_exporters.report.sections.markup import asset

_MEASURED_RATIO = 0.98  # of the window; with less, the flame graph's total is visibly short


def render(trace: Trace, analysis: Analysis, shown_devices: int) -> str:
    # Another profiler's file may have stacks that nobody sampled.
    has_stacks = STACKS.word in trace.recorded or len(trace.samples[STACKS])
    if not has_stacks and (len(trace.gpu) or not trace.is_sampled):
        return ""
    loads = [each.load for each in analysis.starvations]
    if not any(load.idle.sum() > 0 for load in loads):
        why = "The GPU was never seen idle." if loads else "The GPU's idle time is unknown."
        return f'<section id="idle"><h2>Idle time by stack</h2><p class="muted">{why}</p></section>'
    is_estimate = any(load.is_estimate for load in loads)
    notes = {
        "NVML tells how long the GPU was idle but not when, so each share is an estimate.": is_estimate,
        "No Python stacks were recorded, so no line can be named.": not len(trace.samples[STACKS]),
        "A sound job is this idle too.": all(load.summary.idle_ratio < NORMAL_IDLE_RATIO for load in loads),
        "These times include the job's waits for a CPU core.": any(
            finding.rule == "cpu-starved" for finding in analysis.advice.findings
        ),
        "Time in which the GPU's load was not measured is left out.": any(
            load.seen.sum() < _MEASURED_RATIO * (trace.end - trace.start) for load in loads
        ),
        "Devices whose load is unknown are left out.": len(loads) < len(trace.devices),
        "Only the devices that are on the timeline are shown.": shown_devices < len(trace.devices),
    }
    return Template(asset("flame.html")).substitute(
        badge='<span class="badge estimate">Estimate</span>' * is_estimate,
        notes=" ".join(note for note, applies in notes.items() if applies),
    )
