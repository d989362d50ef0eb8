"""A job's page in a real browser."""

import pytest
from playwright.sync_api import expect

from gpumon.jobs.model import JobGpu, JobNode
from gpumon_exporters.job.page import render
from tests.exporters.browser import chromium
from tests.fakes.job_documents import SECONDS, START, hostile, job, troubled

expect.set_options(timeout=30_000)
PAINTED = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.some((red, at) => at % 4 == 0 && red == 0xa8 && data[at + 1] == 0x55 && data[at + 2] == 0xf7);
}"""  # in the sixth row's colour


@pytest.fixture(scope="module")
def browser(program):
    with chromium(program) as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """The test then fails on a console error, or a request for anything but the page."""
    tab, path = browser.new_page(timezone_id="Asia/Tokyo", device_scale_factor=2), tmp_path / "job.html"
    errors, requests = [], []
    tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))

    def open_page(document, width=1300):
        path.write_text(render(document), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield open_page
    tab.close()
    assert (errors, requests) == ([], [path.as_uri()])


def test_the_page_has_the_notes_the_tables_and_charts_that_answer_to_the_pointer(visit):
    document = troubled()
    tab = visit(document)
    assert tab.locator("#notes li .badge").all_inner_texts() == [note.rule for note in document.notes]
    hot = tab.locator("#gpus tbody tr", has_text="gpu002:1")
    assert hot.locator("td").all_inner_texts()[1:6] == ["95%", "81%", "38%", "60 of 80 GiB", "1h 10m"]
    assert "On GPU gpu002:2, job 1240 of bob held 10 GiB" in tab.inner_text("#ending")
    assert "fallen off the bus" in tab.inner_text("#events") and "gpu007" in tab.inner_text("#missing")
    throttled = tab.locator("figure", has_text="Throttled")
    assert throttled.locator("canvas").evaluate(PAINTED)
    plot = throttled.locator(".u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] - 1, "y": 20})
    expect(tab.locator("#tooltip dl div", has_text="gpu002:1")).to_contain_text("100%")
    expect(tab.locator("#tooltip")).to_contain_text("gpu002:3: Xid 79")
    # The charts keep the zone of the text, whatever the browser's.
    assert tab.inner_text("#tooltip b")[11:] in tab.inner_text(".facts")


def test_a_large_job_has_few_rows_and_fits_a_phone(visit):
    tab = visit(troubled(8, 8), width=390)
    names = tab.locator("#gpus > .wide .name").all_inner_texts()
    assert names[0] == "60 GPUs" and sorted(names[1:]) == [f"gpu002:{index}" for index in range(4)]
    assert tab.locator("#gpus details tbody tr").count() == 64
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_names_stay_text(visit):
    tab = visit(hostile())
    tab.locator(".u-over").first.hover()
    expect(tab.locator("#tooltip")).to_contain_text("<img src=x")
    assert tab.locator("img").count() == 0 and "<img src=x" in tab.title()


def test_what_is_not_known_is_neither_zero_nor_drawn(visit):
    tab = visit(job(JobNode("old", (JobGpu(0, "GPU-0", START, START + SECONDS, SECONDS),))))
    assert set(tab.locator(":is(#gpus, #nodes) td:not(:first-child)").all_inner_texts()) == {"–"}
    assert tab.locator("canvas").count() == 0 and "Energy" not in tab.inner_text("#notes")
