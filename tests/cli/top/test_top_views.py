"""To accept a changed screen, delete its file under screens/, run the tests and read the new one."""

import random
import time
from pathlib import Path

import pytest
from rich.segment import Segment
from textual.binding import Binding

from gpumon.model import Driver, Gpu, Process
from gpumon_cli.top.screens import MainScreen, PageScreen
from gpumon_cli.top.views.drawing import area
from tests.cli.top.scenes import EVENTS, FAILED, HOST, SHARED, WAITING, gpu, many, node, process, split

SCREENS = {
    "one-gpu": (node(gpu(0, process(11))), (80, 24), ()),
    "eight-gpus": (many(8), (140, 40), ()),
    "sixteen-gpus": (many(16), (80, 24), ()),
    "mig": (node(split(0), gpu(1)), (100, 24), ("tab", "tab", "tab")),
    "failed-gpu": (FAILED, (100, 30), ()),
    "failed-gpu-page": (FAILED, (80, 12), ("tab", "tab", "d")),
    "stalled": (WAITING, (100, 24), ("g",)),
    "stalled-page": (WAITING, (80, 16), ("d",)),
    "groups": (SHARED, (120, 16), ("c", "g", "M")),
    "process": (SHARED, (80, 16), ("down", "enter")),
    "help": (SHARED, (80, 24), ("?",)),
}


@pytest.fixture
def utc():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("name", SCREENS)
def test_the_screen_looks_as_it_did(open_desk, name, utc):
    snapshot, size, presses = SCREENS[name]
    desk = open_desk(snapshot, size, seconds=12, host=HOST, events=EVENTS if snapshot is FAILED else ())
    text, path = desk.press(*presses).text + "\n", Path(__file__).parent / "screens" / f"{name}.txt"
    if not path.exists():
        path.write_text(text, "utf-8")
        pytest.fail(f"wrote {path}: read it")
    assert text == path.read_text("utf-8")


def test_tab_reaches_every_instance_of_a_fully_split_node_at_80_by_24(open_desk):
    desk = open_desk(node(*(split(index, 7) for index in range(8))), (80, 24))
    for index in range(8):
        desk.press("tab")
        for instance in range(1, 8):
            assert f"{index}:{instance}  90%" in desk.press("tab").text


def test_columns_stand_still_as_values_change_and_the_list_scrolls(open_desk):
    def busy(ratio):
        others = (process(pid, utilization_ratio=ratio, cpu_cores=12 * ratio) for pid in range(20, 29))
        return node(gpu(0, *others, process(4000, user="a-long-name", slurm_job="12"), busy=ratio))

    def headings():
        return [line for line in desk.lines() if "Status" in line or "Command" in line]

    desk = open_desk(busy(0.01), (120, 10))
    before = headings()
    desk.read(busy(1))
    assert "a-long-name" not in desk.text and "a-long-name" in desk.press("end").text
    assert headings() == before and len(before) == 2


def test_a_slow_gpus_command_stays_whole_beside_the_count_of_further_notes(open_desk):
    (note,) = (line for line in open_desk(WAITING, (80, 20)).lines() if "It is slower" in line)
    assert note.endswith("… Run `gpumon why --job 77`. +1 more: press d")


def test_a_graph_tells_zero_from_no_reading():
    assert area([None, None, 0, 0, 0.5, 1], 1, 2) == ["  ⢸", " ⣀⣿"]


def test_processes_that_cannot_be_listed_are_not_called_none(open_desk):
    assert "No processes." in open_desk(node(gpu(0))).text
    assert "can't be listed" in open_desk(node(gpu(0, absent={"processes": "forbidden"}))).text


def test_the_page_of_a_gpu_that_never_answered_gives_the_cause_once(open_desk):
    lost = FAILED.gpus[1]._replace(readings={}, error="fallen off the bus")
    text = open_desk(node(lost)).press("d").text
    assert "── GPU 1  LOST ─" in text and text.count("fallen off the bus") == 1


def test_the_host_is_shown_only_when_it_is_this_machine(open_desk):
    assert "96GiB/512GiB" in open_desk(SHARED, host=HOST).lines()[0]
    assert "RAM" not in open_desk(SHARED).lines()[0]


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_any_keys_and_clicks_at_any_size_over_changing_nodes_fill_the_screen(open_desk):
    chance = random.Random(7)
    bare = node(Gpu(0, None, {}, processes=(Process(5, 0),)))
    nodes = [
        SHARED,
        FAILED,
        many(16),
        node(split(0, 7)),
        node(),
        bare,
        node()._replace(driver=Driver("error", "x")),
    ]
    desk = open_desk(SHARED)
    keys = sorted(each.key for each in Binding.make_bindings(PageScreen.BINDINGS + MainScreen.BINDINGS))
    desk.state.why_no_signals = desk.state.why_no_traces = "off"
    for _ in range(200):
        if chance.random() < 0.3:
            desk.read(chance.choice([*nodes, None]), chance.choice([0, 1, 9]), host=HOST, events=EVENTS)
        if chance.random() < 0.3:
            desk.resize(*chance.choice([(80, 24), (1, 1), (20, 5), (40, 12), (200, 60)]))
        width, height = desk.app.size
        assert [Segment.get_line_length(line) for line in desk.segments()] == [width] * height
        key = chance.choice(keys)
        if chance.random() < 0.3 and height > 1:  # not on the footer, which can quit
            desk.run(desk.pilot.click(offset=(chance.randrange(width), chance.randrange(height - 1))))
        else:
            desk.type_ahead("escape" if key in ("q", "Q", "f10") else key)


def test_drawing_changes_no_state(open_desk):
    desk = open_desk(SHARED, (80, 12), host=HOST, events=EVENTS)
    for key in ("end", "enter", "d", "e", "?"):
        before = repr(desk.press(key).state)
        assert repr(desk.resize(40, 6).resize(200, 60).state) == before
