"""The map of ranks by time, and the groups of a hung job."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from gpumon.traces.joining import TraceInput, join
from tests.exporters.report.canvas import GUTTER, in_view, press
from tests.fakes.ranks import SyntheticJob
from tests.gpumon.analysis.collective_jobs import data_parallel
from tests.gpumon.analysis.traces import HOSTILE, training

AXIS, ROW = 24, 22
WORK, WAITING, ALERT = [0x2F, 0x6F, 0xDD], [0xF6, 0xDF, 0xA4], [0xC9, 0x40, 0x0A]


def joined(folder, **job):
    return join(map(TraceInput, SyntheticJob(**job).write(folder))).trace


def place(page, milliseconds, y):
    (start, end), box = in_view(page), page.locator("#rank-map").bounding_box()
    return {"x": GUTTER + (milliseconds - start) / (end - start) * (box["width"] - GUTTER), "y": y}


def column_at(page, milliseconds):
    """The colour of each of its pixels, from the top."""
    read = """(map, { x }) => [...map.getContext("2d").getImageData(x, 0, 1, map.height).data]"""
    values = page.locator("#rank-map").evaluate(read, place(page, milliseconds, 0))
    return [values[at : at + 3] for at in range(0, len(values), 4)]


def rows_at(page, milliseconds, count):
    return column_at(page, milliseconds)[AXIS + ROW // 2 :: ROW][:count]


def test_the_map_shows_who_works_while_the_others_wait_and_leads_to_that_rank(visit, tmp_path):
    page = visit(joined(tmp_path, hosts=2, fault="loader", culprit=2, seconds=1.5), width=1280, height=800)
    rank_map, detail = page.locator("#rank-map"), page.locator("#rank-detail")
    expect(rank_map).to_be_in_viewport(ratio=0.99)
    assert rows_at(page, 100, 4) == [WAITING, WAITING, WORK, WAITING]
    assert rows_at(page, 210, 4) == [WORK] * 4
    expect(detail).to_contain_text("Rank 2FindingstragglerStateslowHostnode001PID5000Device2")
    expect(detail.locator("pre b").last).to_contain_text("data.py:31 in read_shard")
    rank_map.hover(position=place(page, 100, AXIS + 1.5 * ROW))
    expect(page.locator("#tooltip")).to_contain_text("Rank 1StatewaitingHostnode000PID5100")
    expect(page.locator("#tooltip dd").last).to_have_text("waiting")

    rank_map.click(position=place(page, 100, AXIS + 0.5 * ROW))
    expect(detail.locator("pre b").last).to_contain_text("train.py:49 in train")
    for key, rank in ("ArrowDown", 1), ("PageDown", 2), ("PageUp", 0), ("End", 3), ("ArrowUp", 2):
        press(page, key)
        expect(detail.locator(".name")).to_have_text(f"Rank {rank}")
    expect(rank_map).to_have_attribute("aria-valuetext", "Rank 2, node001, straggler, slow")
    press(page, "w", "w", "w", "Home", "a", "a", "a", "a", "a", "a", "a", "a", "a")
    assert in_view(page)[1] < 600
    assert rows_at(page, 100, 4) == [WAITING, WAITING, WORK, WAITING]

    page.locator("td button", has_text="Rank 3 on node001").click()
    expect(rank_map).to_be_in_viewport(ratio=0.99)
    press(page, "ArrowUp", "Enter", "ArrowDown")
    expect(page.locator("#plot")).to_be_focused()
    expect(page.locator("#selection")).to_contain_text("MainThread of 5000 on node001")


def test_a_hung_job_shows_its_groups_and_names_stay_text(visit, tmp_path):
    trace = joined(tmp_path, hosts=2, fault="stuck", culprit=3, seconds=3, counters=False)
    page = visit(replace(trace, hosts={0: "node000", 1: HOSTILE}), width=640, height=800)
    expect(page.locator("#advice .badge")).to_have_text("Hung")
    expect(page.locator("#advice")).not_to_contain_text("could save")
    expect(page.locator("#rank-groups li")).to_have_text(
        [
            f"Rank 3Stuckat data.py:29 in read_shardlock.acquire(){HOSTILE}",
            f"Ranks 0-2Waitingat train.py:49 in traintotal += loss.item()node000, {HOSTILE}",
        ]
    )
    assert rows_at(page, 1500, 4) == [WAITING, WAITING, WAITING, ALERT]
    expect(page.locator("#rank-detail")).to_contain_text(f"Host{HOSTILE}")
    page.locator("#rank-groups button").last.press("Enter")
    expect(page.locator("#rank-detail .name")).to_have_text("Rank 0")
    expect(page.locator("#privacy")).to_contain_text("the text of the blamed lines")
    assert page.evaluate("document.documentElement.scrollWidth") == 640


def test_a_rank_that_was_not_recorded_has_a_row_of_unknown_time(visit, tmp_path):
    page = visit(joined(tmp_path, fault="killed", culprit=1, seconds=3, counters=False))
    colours = rows_at(page, 1500, 4)
    assert colours.pop(1) not in (WORK, WAITING)
    assert colours == [WAITING] * 3
    page.locator("#rank-groups button", has_text="Rank 1").click()
    expect(page.locator("#rank-detail")).to_contain_text("WorkunknownWaitingunknown")
    expect(page.locator("#rank-detail button")).to_have_count(0)


@pytest.mark.slow
def test_one_rank_of_a_thousand_stands_out_on_a_small_page(visit):
    trace = data_parallel(ranks=1024, steps=6, culprit=517, per_host=8).trace()
    page = visit(trace, width=1280, height=800)
    rank_map, detail = page.locator("#rank-map"), page.locator("#rank-detail")
    assert len(page.content()) < 1_000_000
    top = AXIS + 2 * ROW + 10
    middle = round(top + 517.5 / 1024 * 320)
    column = column_at(page, 60)
    assert [column[AXIS + ROW // 2], column[AXIS + ROW + ROW // 2]] == [WORK, WAITING]
    assert [column[middle + below] for below in (-30, -5, 0, 4, 30)] == [WAITING, ALERT, WORK, ALERT, WAITING]
    rank_map.hover(position=place(page, 60, middle + 3))
    expect(page.locator("#tooltip .name")).to_have_text("Rank 517")
    expect(detail.locator("button")).to_have_text("Show its lanes")
    rank_map.press("PageDown")
    expect(detail).to_contain_text("Rank 520")
    expect(detail).to_contain_text("make a page with --device 520")
    expect(page.locator("#notes")).to_contain_text("only a few ranks have lanes")
    expect(page.locator("main > section > .device h3").first).to_have_text("Mean of 1,024 devices")


def test_one_process_has_no_map(visit, tmp_path):
    page = visit(training(tmp_path / "run.gpumon"))
    expect(page.locator("#ranks, table[aria-label^=Collectives]")).to_have_count(0)
