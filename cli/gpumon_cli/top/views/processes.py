"""The table of processes."""

from collections.abc import Callable, Sequence
from functools import partial

from rich.text import Text

from gpumon.model import Process
from gpumon_cli.console import cells
from gpumon_cli.console.layout import Cell, Column, table
from gpumon_cli.console.processes import age, cpu, gpu_memory, kinds, workload
from gpumon_cli.top import actions
from gpumon_cli.top.history import ALL
from gpumon_cli.top.listing import ORDERS, Entry
from gpumon_cli.top.state import State
from gpumon_cli.top.views.drawing import ACCENT, SELECTED, Line, Spot, fitted, rule
from gpumon_cli.top.views.graphs import unit_name

# What makes a column wide, or makes it appear.
_WIDENING: tuple[Callable[[Process], int], ...] = (
    lambda process: len(process.user or ""),
    lambda process: len(workload(process) or ""),
    lambda process: process.gpu_instance or 0,
    lambda process: bool(process.encoder_utilization_ratio),
    lambda process: bool(process.decoder_utilization_ratio),
)


def counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _own(cell: Callable[[Process], Cell]) -> Callable[[Entry], Cell]:
    """For what a group has no total of."""
    return lambda entry: cell(entry.process) and "" if entry.members else cell(entry.process)


def _gpu(process: Process) -> str:
    return str(process.gpu) + ("" if process.gpu_instance is None else f":{process.gpu_instance}")


def _columns(state: State) -> list[Column[Entry]]:
    def running(entry: Entry) -> Cell:
        seconds = state.snapshot.age(entry.process)
        if seconds is None:
            return None
        # Ticking seconds would redraw every line at every reading.
        return "<1m" if seconds < 60 else f"{seconds // 60:.0f}m" if seconds < 3600 else age(seconds)

    def command(entry: Entry) -> Cell:
        if not entry.members:
            return (
                "  " * bool(state.group) + (entry.command or "(unresolved)")[state.shift : state.shift + 300]
            )
        processes = counted(len({member.pid for member in entry.members}), "process", "processes")
        gpus = counted(len({member.gpu for member in entry.members}), "GPU", "GPUs")
        return f"{'▸' if entry.key in state.folded else '▾'} {entry.key}: {processes} on {gpus}"

    # The titles' spaces hold each column at the width of its longest usual value, with room for the arrow.
    return [
        Column(" GPU", _own(_gpu)),
        Column("    PID", _own(lambda process: str(process.pid))),
        Column("Type", _own(kinds), 6, left=True),
        Column("User ", lambda entry: entry.process.user, left=True, least=8, most=16),
        Column("Workload ", lambda entry: workload(entry.process), 1, left=True, least=12, most=32),
        Column(" GPU Mem", lambda entry: gpu_memory(entry.process)),
        Column(" Util", lambda entry: cells.percent(entry.process.utilization_ratio)),
        Column(" Enc", lambda entry: cells.percent(entry.process.encoder_utilization_ratio or None), 5),
        Column(" Dec", lambda entry: cells.percent(entry.process.decoder_utilization_ratio or None), 5),
        Column("  CPU", lambda entry: cpu(entry.process), 2),
        Column("    RAM", lambda entry: cells.size(entry.process.resident_memory_bytes), 3),
        Column("  Time", running, 4),
        Column("Command ", command, left=True, least=22, most=300),
    ]


def _marked(column: Column[Entry], state: State) -> Column[Entry]:
    """The column that sorts is always shown, with an arrow."""
    title = column.title.strip()
    if title != state.sort:
        return column
    arrow = "▼" if ORDERS[title].descending != state.inverted else "▲"
    return column._replace(
        title=title + arrow if column.left else (arrow + title).rjust(len(column.title)), rank=0
    )


def _heading(text: Text, state: State) -> Line:
    spots, start = [], 0
    for title in ORDERS:
        if (found := text.plain.find(title, start)) >= 0:
            start = found + len(title)
            spots.append(Spot(found - 1, start + 1, partial(actions.sort_by, column=title)))
            if title == state.sort:
                text.stylize(ACCENT, max(0, found - 1), start + 1)
    return Line(text, spots)


def _about(state: State, entries: Sequence[Entry], room: int) -> str:
    members = (each for entry in entries for each in entry.members or [entry.process])
    listed, total = len({each.pid for each in members}), len({each.pid for each in state.snapshot.processes})
    parts = (
        str(total) if listed == total else f"{listed} of {total}",
        state.unit != ALL and f"on {unit_name(state.unit)}",
        state.search and f"matching '{state.search}'",
        state.group and f"by {state.group}",
        len(entries) > room and f"lines {state.first_row + 1}–{state.first_row + room} of {len(entries)}",
    )
    return " · ".join(part for part in parts if part)


def _why_none(state: State) -> str:
    if state.search:
        return "No process matches. Esc clears the filter."
    known = any(
        gpu.state == "up" and "processes" not in gpu.absent
        for gpu in state.snapshot.gpus
        if state.unit.gpu in (None, gpu.index)
    )
    return "No processes." if known else "The processes can't be listed."


def process_table(state: State, width: int, height: int) -> list[Line]:
    entries = state.entries()
    place = state.place(entries)
    state.page_size = room = max(1, height - 2)
    if place is not None:
        state.first_row = max(place - room + 1, min(state.first_row, place))
    state.first_row = max(0, min(state.first_row, len(entries) - room))
    title = rule("Processes", width, _about(state, entries, room))
    if not entries:
        return [title, Line(Text(_why_none(state), "dim"))]
    shown = entries[state.first_row : state.first_row + room]
    # Only the lines in sight are drawn, but with the widest of the rest, so that scrolling moves no column.
    widest = {max(entries, key=lambda entry: size(entry.process)) for size in _WIDENING}
    columns = [_marked(column, state) for column in _columns(state)]
    heading, *texts = table(columns, [*shown, *widest.difference(shown)], width)
    lines = [title, _heading(heading, state)]
    for entry, text in zip(shown, texts, strict=False):
        text.style = "bold" if entry.members else ""
        drawn = fitted(Text(text.plain, SELECTED), width) if entry.key == state.selected else text
        lines.append(Line(drawn, [Spot(0, width, partial(actions.select, key=entry.key))]))
    return lines
