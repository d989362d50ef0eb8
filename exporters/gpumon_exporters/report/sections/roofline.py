"""Each measured kernel's tensor activity against its DRAM activity, as a plot beside its table."""

from gpumon.analysis.roofline import SATURATED_RATIO, KernelActivity
from gpumon.analysis.summary import Summary
from gpumon.traces.sampled import COUNTERS
from gpumon_exporters.report import tables
from gpumon_exporters.report.sections import totals
from gpumon_exporters.report.sections.markup import swatch

_MOST_POINTS = 100
_NUMBERED_POINTS = 10
_DIAMETERS = {"least": 8, "numbered": 16, "most": 40}  # in pixels
_TICKS = range(0, 101, 20)
_UNMEASURED = """<section id="roofline"><h2>Kernels' activity</h2><p class="muted">Unknown, since no
sample of the counters can be put down to one kernel: the kernels are shorter than a sample, they overlap, or
the GPU did work that was not recorded.</p></section>"""


def render(summary: Summary) -> str:
    if not (shown := tables.activity_tables(summary, totals.MAX_ROWS)):
        return _UNMEASURED * bool(summary.kernels and COUNTERS.word in summary.record)
    kernels = tables.shown_activity(summary)[: totals.MAX_ROWS]
    known = [
        (row, each)
        for row, each in enumerate(kernels[:_MOST_POINTS])
        if None not in (each.tensor_active_ratio, each.dram_active_ratio)
    ]
    points = "".join(_point(row, each, kernels[0].total_seconds) for row, each in known)
    swatches = [swatch(each.kind, _number(row)) for row, each in enumerate(kernels)]
    kinds = dict.fromkeys(each.kind for _, each in known)
    key = "".join(f"<span>{swatch(kind)}{kind.label}</span>" for kind in kinds)
    covered = sum(each.total_seconds for each in summary.kernel_activity)
    share = covered / (sum(each.total_seconds for each in summary.kernels) or 1)
    left_out = shown[0].total - len(known)
    notes = f"A larger point took more time. These kernels have {share:.0%} of all kernels' time."
    notes += f" Not plotted, for lack of a counter or of room: {left_out:,}." * bool(left_out)
    return f"""<section id="roofline" class="totals"><h2>{shown[0].title}</h2>
<div class="columns">{_plot(points) if known else ""}{totals.table(shown[0], swatches)}</div>
<p class="muted key">{key}<span class="keys">{notes}</span></p></section>"""


def _plot(points: str) -> str:
    ticks = "".join(
        f'<span class="x" style="left:{at}%">{at}</span><span class="y" style="bottom:{at}%">{at}</span>'
        for at in _TICKS
    )
    return f"""<figure style="--roof:{SATURATED_RATIO:.0%}" role="img"
  aria-label="Tensor activity against DRAM activity. The table has the same figures.">
<span class="y-title">Tensor cores, % of peak</span><span class="x-title">DRAM, % of peak</span>
<div class="area">{ticks}<span class="zone tensor">Bound by tensor cores</span>
<span class="zone dram">Bound by memory</span><span class="zone neither">Neither</span>
{points}</div></figure>"""


def _number(row: int) -> str:
    return str(row + 1) if row < _NUMBERED_POINTS else ""


def _point(row: int, kernel: KernelActivity, longest: float) -> str:
    """The costliest come first, so that a smaller point is never hidden under a larger one."""
    least = _DIAMETERS["numbered" if _number(row) else "least"]
    size = max(least, _DIAMETERS["most"] * (kernel.total_seconds / longest) ** 0.5)
    place = f"left:{kernel.dram_active_ratio:.1%};bottom:{kernel.tensor_active_ratio:.1%};--size:{size:.0f}px"
    return f'<i class="point {kernel.kind}" data-row="{row}" style="{place}">{_number(row)}</i>'
