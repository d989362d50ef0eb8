"""The whole screen: the title, the page, and the keys or the question at the foot."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from rich.text import Text

from gpumon.model import Snapshot, number
from gpumon_cli.console import cells
from gpumon_cli.top import actions, keys
from gpumon_cli.top.signals import SIGNALS
from gpumon_cli.top.state import Page, State
from gpumon_cli.top.views import pages
from gpumon_cli.top.views.drawing import ACCENT, SELECTED, Line, Spot, blank, fitted, meter, paragraph, rule
from gpumon_cli.top.views.gpus import gpu_table
from gpumon_cli.top.views.graphs import unit_graphs
from gpumon_cli.top.views.processes import process_table
from gpumon_cli.top.views.trace import trace_page

_PAGES: dict[Page, Callable[[State, int, int], list[Line]]] = {
    "process": pages.process_page,
    "gpu": pages.gpu_page,
    "events": pages.events_page,
    "help": pages.help_page,
    "trace": trace_page,
}
# The most useful first: those that don't fit are left out.
_HINTS: dict[Page, str] = {
    "main": "? Help,q Quit,Tab GPU,Enter Open,t Trace,k Signal,/ Filter,> Sort,g Group,"
    "d Details,e Events,c Compact,- Zoom",
    "process": "Esc Back,t Trace,k Signal,+ Zoom in,- Zoom out",
    "gpu": "Esc Back,Tab Next GPU,e Events,+ Zoom in,- Zoom out",
    "events": "Esc Back",
    "help": "Esc Back",
    "trace": "Esc Back,t Trace again,w Write to a file",
}
_KEY_NAMES = {"Esc": "escape", "Tab": "tab", "Enter": "enter"}
_ROOMY = 28  # lines under the GPUs, from which a blank one parts the panes
_LEAST_PROCESS_LINES = 7
_LEAST_GRAPH_LINES, _MOST_GRAPH_LINES = 4, 17


def screen(state: State, width: int, height: int) -> list[Line]:
    """Exactly `height` lines."""
    head, foot = [_title(state, width)], _foot(state, width)
    stale = state.stale_seconds
    if stale is not None:
        why = state.trouble or "no answer"
        head.append(
            Line(fitted(Text(f" STALE for {stale:.0f} s, still trying: {why}", "bold reverse red"), width))
        )
    room = max(1, height - len(head) - 1)
    if state.read_at is None:
        body = [Line(Text("Waiting for the first reading…", "dim"))]
    elif state.page == "main":
        body = _main(state, width, room)
    else:
        body = _scrolled(state, _PAGES[state.page](state, width, room), room)
    if stale is not None and state.page in ("main", "process", "gpu"):
        for line in body:
            line.text.stylize("dim")
    # A question covers the page's last lines rather than moving them all.
    above = max(0, height - len(foot))
    return [*[*head, *body, *(blank() for _ in range(above - len(body)))][:above], *foot][:height]


def _scrolled(state: State, lines: list[Line], room: int) -> list[Line]:
    if len(lines) <= room:
        state.first_line = 0
        return lines
    state.page_size = room = max(1, room - 1)
    first = state.first_line = max(0, min(state.first_line, len(lines) - room))
    where = Text(f"lines {first + 1}–{first + room} of {len(lines)}; ↑ ↓ scroll", "dim")
    return [*lines[first : first + room], Line(where)]


def _main(state: State, width: int, height: int) -> list[Line]:
    """The graphs' height ignores the processes and events, so that their coming and going moves nothing."""
    notes = _notes(state.snapshot, width, max(1, height // 10))
    lines = (
        gpu_table(state, width, max(3, height - len(notes) - max(_LEAST_PROCESS_LINES, height // 3))) + notes
    )
    air = 1 if height - len(lines) >= _ROOMY else 0
    lines += [blank() for _ in range(air)]
    room = height - len(lines) - air
    graph_lines = min(
        _MOST_GRAPH_LINES, room // 2 if len(lines) > 6 else room * 3 // 5, room - _LEAST_PROCESS_LINES
    )
    if state.graphs and state.snapshot.gpus and graph_lines >= _LEAST_GRAPH_LINES:
        graph_lines -= 1 - graph_lines % 2 if graph_lines > 6 else 0
        graphs = unit_graphs(state, width, graph_lines, with_host=True)
        lines += graphs + [blank() for _ in range(graph_lines + air - len(graphs))]
    room = height - len(lines)
    events = _events(state, width, min(3, (room - _LEAST_PROCESS_LINES) // 2))
    processes = process_table(state, width, room - len(events))
    return [*lines, *processes, *(blank() for _ in range(room - len(events) - len(processes))), *events]


def _events(state: State, width: int, count: int) -> list[Line]:
    if count < 1 or not state.events:
        return []
    lines = [
        rule("Events", width),
        *(pages.event_line(event, width) for event in state.events[: -count - 1 : -1]),
    ]
    return [Line(line.text, [Spot(0, width, partial(actions.show, page="events"))]) for line in lines]


def _notes(snapshot: Snapshot, width: int, most: int) -> list[Line]:
    """What is wrong, the worst first, a line each. The GPU page has them in full."""
    notes = [] if snapshot.driver.state == "up" else [("failed", f"No readings: {snapshot.driver.error}.")]
    notes += [(each.status, each.reason) for each in (snapshot.health.problems if snapshot.health else ())]
    for gpu in snapshot.gpus:
        problems = gpu.health.problems if gpu.health else ()
        notes += [(each.status, f"GPU {gpu.index}: {each.reason} {each.action}") for each in problems]
        if gpu.state != "up" and not problems:
            notes.append(("failed", f"GPU {gpu.index} is {gpu.state}: {gpu.error}."))
    notes += [("degraded", warning) for warning in snapshot.allocation_warnings]
    notes.sort(key=lambda note: note[0] != "failed")
    texts = [fitted(Text(words, cells.STATUS_STYLES[status]), width) for status, words in notes[:most]]
    if len(notes) > most:
        more = f" +{len(notes) - most} more: press d"
        texts[-1] = fitted(texts[-1], width - len(more)).append(more)
    return [Line(text, [Spot(0, width, partial(actions.show, page="gpu"))]) for text in texts]


def _title(state: State, width: int) -> Line:
    snapshot, host = state.snapshot, state.host
    left = Text.assemble(("gpumon", f"bold {ACCENT}"), "  ")
    left.append(
        *(("DEMO: a recording of a real GPU", "bold magenta") if snapshot.demo else (snapshot.host, "bold"))
    )
    if state.read_at is None:
        return Line(left)
    right = Text(time.strftime("%H:%M:%S", time.localtime(snapshot.timestamp_seconds)))
    if host:
        cpu, ratio = number(host, "cpu_ratio") or 0, cells.memory_ratio(host)
        used, total = (cells.size(number(host, f"memory_{part}_bytes")) for part in ("used", "total"))
        memory = f"{used:>7}/{total}"
        bars = [(meter(each, 6, ACCENT) or Text()) + " " if width >= 110 else "" for each in (cpu, ratio)]
        load = f"{number(host, 'load'):<5.1f} "
        right = Text.assemble(
            ("CPU ", "dim"), bars[0], f"{cpu:>4.0%}  ", ("RAM ", "dim"), bars[1], f"{memory}  ",
            *((("Load ", "dim"), load) if width >= 100 else ()), right,
        )  # fmt: skip
    for name, version in (("Driver", snapshot.driver.version), ("CUDA", snapshot.driver.cuda_version)):
        if version and left.cell_len + len(name + version) + right.cell_len + 5 <= width:
            left.append(f"  {name} ", "dim").append(version)
    return Line(fitted(left, max(8, width - right.cell_len - 1)) + " " + right)


def _buttons(text: Text, buttons: Iterable[tuple[Text, keys.Action]], width: int) -> Line:
    spots = []
    for label, action in buttons:
        start = text.cell_len
        if start + label.cell_len > width:
            break
        spots.append(Spot(start, start + label.cell_len, action))
        text.append_text(label).append("  ")
    text.truncate(width)
    return Line(text, spots)


def _hints(hints: str, width: int, start: Text | None = None) -> Line:
    pairs = (hint.split(" ", 1) for hint in hints.split(","))
    buttons = (
        (
            Text.assemble((key, f"bold {ACCENT}"), f" {about}"),
            partial(keys.press, key=_KEY_NAMES.get(key, key)),
        )
        for key, about in pairs
    )
    return _buttons(start or Text(), buttons, width)


def _foot(state: State, width: int) -> list[Line]:
    if state.prompt == "filter":
        typed = Text.assemble(
            ("Filter: ", f"bold {ACCENT}"), state.search[-(width // 2) :], (" ", "reverse"), "  "
        )
        return [_hints("Enter Keep,Esc Clear", width, typed)]
    if state.prompt == "signal" and (victim := state.victim):
        who = f"{victim.user}: {state.commands.get(victim.pid) or victim.name}"
        choices = (
            (
                Text(f" {name} ", SELECTED if name == state.signal else ""),
                partial(actions.choose_signal, name=name),
            )
            for name in SIGNALS
        )
        question = Text(f"Send SIG{state.signal} to process {victim.pid}?  ", "bold red")
        return [
            rule("Signal", width, "← → choose"),
            Line(fitted(Text(who), width)),
            _buttons(Text(), choices, width),
            _hints("y Send,Esc Cancel", width, Text.assemble(question)),
        ]
    if state.notice:
        return paragraph(state.notice, width, "bold yellow")
    return [_hints(_HINTS[state.page], width)]
