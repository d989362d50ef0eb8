"""The pages that take the whole screen: a process, a GPU, the events and the help."""

import time
from collections.abc import Iterator, Sequence

from rich.text import Text
from textual.binding import Binding

from gpumon.model import Gpu, number, text
from gpumon.model.health import Event, Problem
from gpumon_cli.console import cells
from gpumon_cli.console.frame import stamp
from gpumon_cli.console.processes import age
from gpumon_cli.top.history import process_key
from gpumon_cli.top.state import TopState
from gpumon_cli.top.views.drawing import ACCENT, beside, facts, fitted, paragraph, rule
from gpumon_cli.top.views.gpus import holder
from gpumon_cli.top.views.graphs import device_graphs, process_graphs

_SEVERITY_STYLES = {"info": "", "warning": "yellow", "error": "bold red"}
_LEAST_GRAPHS, _MOST_GRAPHS = 7, 25
_LONGEST_COMMAND = 4000


def _graph_height(room: int) -> int:
    return max(_LEAST_GRAPHS, min(_MOST_GRAPHS, room))


def process_page(state: TopState, width: int, height: int) -> list[Text]:
    process = state.opened_process
    assert process
    running, seconds = state.listed(process), state.snapshot.age(process)
    places = [process_key(each).device.name for each in state.snapshot.processes if each.pid == process.pid]
    here = process_key(process).device.name
    pairs = (
        ("User", process.user),
        ("Slurm job", process.slurm_job),
        ("Pod", process.pod),
        ("Namespace", process.namespace),
        ("Container", process.container),
        ("Type", ", ".join(process.kinds)),
        ("Also on", running and ", ".join(place for place in places if place != here)),
        ("Started", None if seconds is None else stamp(state.snapshot.timestamp_seconds - seconds)),
        ("Running", age(seconds) if seconds is not None and running else None),
        ("CPU time", None if process.cpu_seconds_total is None else age(process.cpu_seconds_total)),
    )
    lines = [
        rule(f"Process {process.pid}", width, f"on {here}" if running else "has ended"),
        *paragraph(state.command(process)[:_LONGEST_COMMAND], width, "bold"),
        *facts(pairs, width),
        Text(),
    ]
    return lines + process_graphs(state, process, width, _graph_height(height - len(lines)))


def _gpu_facts(gpu: Gpu) -> Iterator[tuple[str, str | None]]:
    readings = gpu.readings

    def shown(template: str, *names: str, over: float = 1) -> str | None:
        values = [number(readings, *name.split()) for name in names]
        return None if None in values else template.format(*((value or 0) / over for value in values))

    yield "Bus", text(readings, "pci_bus_id")
    yield "Serial", text(readings, "serial")
    yield "Given to", ", ".join(map(holder, gpu.allocations)) or "unknown" * gpu.allocations_unknown
    yield "State", shown("P{:.0f}", "performance_state")
    yield "SM clock", shown("{:.0f} of {:.0f}MHz", "clock_hertz sm", "clock_max_hertz sm", over=1e6)
    yield "Mem clock", shown("{:.0f}MHz", "clock_hertz memory", over=1e6)
    yield "Mem temp", shown("{:.0f}C", "memory_temperature_celsius")
    yield "Slows at", shown("{:.0f}C", "temperature_threshold_celsius slowdown")
    yield "Occupancy", shown("{:.0%}", "sm_occupancy_ratio")
    yield "DRAM", shown("{:.0%}", "dram_active_ratio")
    yield "Enc, dec", shown("{:.0%}, {:.0%}", "encoder_utilization_ratio", "decoder_utilization_ratio")
    yield "PCIe", shown("gen {:.0f} x{:.0f}", "pcie_generation", "pcie_lanes")
    for direction in ("rx", "tx"):
        rate = number(readings, "pcie_throughput_bytes_per_second", direction)
        yield f"PCIe {direction.upper()}", cells.size(rate, "/s")
    errors = ("ecc_errors_total correctable", "ecc_errors_total uncorrectable")
    yield "ECC errors", shown("{:.0f} fixed, {:.0f} not", *errors)
    yield "Xids", ", ".join(f"{xid.code} ({xid.total})" for xid in gpu.xids)


def _labelled(label: str, words: str | None, width: int, style: str = "") -> list[Text]:
    return paragraph(words or "", width, style, label=f"{label:<12}")


def _problem(problem: Problem, width: int) -> list[Text]:
    reason = _labelled(problem.status.title(), problem.reason, width, cells.STATUS_STYLES[problem.status])
    return reason + _labelled("To do", problem.action, width)


def _gpu_health(gpu: Gpu, width: int) -> list[Text]:
    about = " · ".join(filter(None, (text(gpu.readings, "model"), cells.status(gpu).plain)))
    lines = [rule(f"GPU {gpu.index}", width, about)]
    problems = gpu.health.problems if gpu.health else ()
    explained = any(gpu.error and gpu.error in problem.reason for problem in problems)
    lines += _labelled(gpu.state.title(), None if explained else gpu.error, width, "bold red")
    lines += _labelled("Throttled", ", ".join(map(str, cells.throttles(gpu.readings))), width, "yellow")
    lines += _labelled("Flags", ", ".join(gpu.flags).replace("_", " "), width, "yellow")
    for symptom in gpu.symptoms:
        label = cells.SYMPTOM_WORDS.get(symptom.flag, "").title()
        lines += _labelled(label, symptom.reason, width, cells.SYMPTOM_STYLE)
        lines += _labelled("To do", symptom.action, width)
    return lines + [line for problem in problems for line in _problem(problem, width)]


def gpu_page(state: TopState, width: int, height: int) -> list[Text]:
    """With no GPU chosen, the node's problems and those of every GPU."""
    snapshot, lines = state.snapshot, []
    if snapshot.health and snapshot.health.problems:
        lines.append(rule("Node", width))
        lines += [line for problem in snapshot.health.problems for line in _problem(problem, width)]
    for gpu in snapshot.gpus:
        if gpu.index == state.graphed_device.gpu:
            lines += _gpu_health(gpu, width) + _labelled("UUID", gpu.uuid, width)
            lines += facts(_gpu_facts(gpu), width)
        elif state.graphed_device.gpu is None and len(health := _gpu_health(gpu, width)) > 1:
            lines += health
    return lines + device_graphs(state, width, _graph_height(height - len(lines)))


def _event_words(event: Event) -> str:
    names_its_gpu = event.gpu is None or f"GPU {event.gpu}" in event.message
    return event.message if names_its_gpu else f"GPU {event.gpu}: {event.message}"


def event_line(event: Event, width: int) -> Text:
    when = time.strftime("%b %d %H:%M:%S ", time.localtime(event.timestamp_seconds))
    words = (_event_words(event), _SEVERITY_STYLES[event.severity])
    return fitted(Text.assemble((when, "dim"), words), width)


def events_page(state: TopState, width: int, height: int) -> list[Text]:
    lines = [rule("Events", width, "the newest first" if state.events else "none so far")]
    for event in reversed(state.events):
        label = f"{stamp(event.timestamp_seconds)} {event.severity:<8}"
        lines += paragraph(_event_words(event), width, _SEVERITY_STYLES[event.severity], label)
        lines += paragraph(event.action or "", width, label=" " * len(label))
    return lines


def _help_lines(title: str, bindings: Sequence[Binding]) -> list[Text]:
    keys = (Text.assemble((f"{key.key_display:<10}", ACCENT), key.tooltip) for key in bindings if key.tooltip)
    return [Text(title, "bold"), *keys, Text()]


def help_page(common_keys: Sequence[Binding], main_keys: Sequence[Binding], width: int) -> list[Text]:
    left, right = _help_lines("On every page", common_keys), _help_lines("On the main page", main_keys)
    sides = [left, right] if width >= 78 else [left + right]
    about = (
        "Click a GPU, a process, a column's title or a key below; the wheel scrolls. "
        "Util is the share of time that any kernel ran, however small. SM is how much of the GPU had work, "
        "and Tensor how busy its tensor cores were. A dash is a reading that the driver doesn't give."
    )
    return [
        rule("Keys", width),
        *beside(sides, min(48, (width + 1) // len(sides) - 1), 1),
        *paragraph(about, min(width, 97)),
    ]
