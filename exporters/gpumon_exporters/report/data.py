"""The report for programs and spreadsheets: JSON and CSV, in base units."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import asdict, fields

from gpumon.analysis.advice import Advice
from gpumon.analysis.comparison import Comparison, WorkRate
from gpumon.analysis.summary import Summary, Totals
from gpumon_exporters.report.rank_tables import rank_label
from gpumon_exporters.text import spreadsheet_text

_Row = tuple[str, dict[str, object]]
_SIDES = ("baseline", "current")
_RATES = [field.name for field in fields(WorkRate)]
# A new column goes last, for the sake of scripts that count columns.
_SUMMARY_COLUMNS = [
    *(field.name for field in fields(Totals)),
    *("self_seconds", "shapes", "kind", "device", "measured_seconds"),
    *("tensor_active_ratio", "dram_active_ratio", "sm_active_ratio", "bound_by"),
    *("file", "line", "function", "gpu_seconds", "host_seconds"),
    *("source", "start_seconds", "median_seconds", "p10_seconds", "p90_seconds", "spread_seconds"),
    *("compute_seconds", "communication_seconds", "copy_seconds", "idle_seconds"),
    *("size_bytes", "group_size", "recorded_ranks", "blocks", "waiting_seconds", "transfer_seconds"),
    *("algorithm_bytes_per_second", "bus_bytes_per_second", "matched_by"),
    *("rank", "host", "pid", "job", "work_seconds", "measured_by"),
]
_COMPARISON_COLUMNS = [
    *("name", "short_name", "change", "window_change_ratio"),
    *(f"{side}_{name}" for side in _SIDES for name in ("window_ratio", "calls_per_second", "mean_seconds")),
    "change_seconds",
    *(f"{side}_{name}" for side in _SIDES for name in ("normalised_seconds", "normalised_calls")),
    *("baseline_seconds", "current_seconds", "speedup_ratio", "baseline_name", "current_name", "average"),
]


def render_json(summary: Summary, advice: Advice, comparison: Comparison | None) -> str:
    document = asdict(summary) | asdict(advice) | ({"comparison": asdict(comparison)} if comparison else {})
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def render_csv(summary: Summary, advice: Advice, comparison: Comparison | None) -> str:
    """One sheet, whose first column names each row's table. A row leaves empty the columns that it lacks."""
    output = io.StringIO()
    columns = _COMPARISON_COLUMNS if comparison else _SUMMARY_COLUMNS
    writer = csv.DictWriter(output, ["table", *columns], extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    for table, row in _comparison_rows(comparison) if comparison else _summary_rows(summary, advice):
        cells = {
            name: spreadsheet_text(cell) if isinstance(cell, str) else cell for name, cell in row.items()
        }
        writer.writerow({"table": table, **cells})
    return output.getvalue()


def _summary_rows(summary: Summary, advice: Advice) -> Iterator[_Row]:
    for table in ("kernels", "copies", "api_calls", "ranges", "kernel_activity"):
        yield from ((table, vars(row)) for row in getattr(summary, table))
    for kind in summary.kernel_kinds:
        yield "kernel_kinds", {**vars(kind), "name": kind.kind, "short_name": kind.kind.label}
    for operator in summary.operators:
        yield "operators", {**vars(operator), "shapes": None}
        yield from (("operator_shapes", {"name": operator.name, **vars(each)}) for each in operator.shapes)
    yield from (("collectives", {**vars(row), "name": row.kind}) for row in summary.collectives)
    yield from (("ranks", {**vars(rank), "name": rank_label(rank)}) for rank in advice.ranks)
    for line in advice.lines:
        yield "lines", {"name": f"{line.file}:{line.line}", **vars(line)}
    if steps := summary.steps:
        yield "steps", {**vars(steps), **vars(steps.breakdown), "calls": steps.count}
        for step in steps.slowest:
            own = {"name": step.name or f"step {step.number}", "total_seconds": step.duration_seconds}
            yield "slowest_steps", {**vars(step), **vars(step.breakdown), "device": steps.device, **own}


def _comparison_rows(comparison: Comparison) -> Iterator[_Row]:
    for table in ("kernels", "copies"):
        for row in getattr(comparison, table):
            sides = {
                f"{side}_{name}": getattr(getattr(row, side), name, None)
                for side in _SIDES
                for name in _RATES
            }
            yield table, {**vars(row), **sides}
    for finding in comparison.findings:
        stakes = {f"{side}_seconds": getattr(finding, f"{side}_saving_seconds") for side in _SIDES}
        yield (
            "findings",
            {"name": finding.rule, "short_name": finding.title, "change": finding.change, **stakes},
        )
    yield "comparison", {**vars(comparison), "name": comparison.basis, "change": comparison.outcome}
