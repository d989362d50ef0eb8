import pytest
from playwright.sync_api import expect

from gpumon.analysis.advice import analyse
from gpumon.analysis.comparison import NamedReport, compare
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load
from gpumon.traces.model import Trace
from gpumon_exporters.report import page, report_of
from tests.exporters.browser import chromium
from tests.fakes.pythons import job_folder, python_job  # noqa: F401
from tests.fakes.targets.fixtures import recorder  # noqa: F401
from tests.gpumon.analysis.traces import HOSTILE

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def tab(program):
    with chromium(program) as browser:
        yield browser.new_page()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a trace's page. The test then fails on a console error, or a request for anything else."""
    errors, requests, opened = [], [], []
    listeners = {
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "pageerror": lambda error: errors.append(error),
        "request": lambda request: requests.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(file, width=1300, height=1000, baseline=None):
        path, trace = tmp_path / f"page{len(opened)}.html", file if isinstance(file, Trace) else load(file)
        summary, analysis = summarise(trace), analyse(trace)
        comparison = baseline and compare(
            NamedReport(file.name, summary, analysis.advice), NamedReport(baseline.name, *report_of(baseline))
        )
        html = page.render(trace, f"title {HOSTILE}", comparison, summary=summary, analysis=analysis)
        path.write_text(html, encoding="utf-8")
        opened.append(path.as_uri())
        tab.mouse.move(0, 0)
        tab.set_viewport_size({"width": width, "height": height})
        tab.goto(path.as_uri())
        tab.wait_for_selector("body[data-ready]")
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (errors, requests) == ([], opened)
