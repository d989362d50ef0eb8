import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.exporters.browser import chromium
from tests.exporters.web import nodes
from tests.fakes.pythons import job_folder, python_job  # noqa: F401
from tests.fakes.starved import starved_job  # noqa: F401
from tests.fakes.targets.fixtures import cuda_fakes, cuda_process  # noqa: F401

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser(program):
    with chromium(program, f"--host-resolver-rules=MAP {nodes.NAME} 127.0.0.1") as browser:
        yield browser


@pytest.fixture(scope="package")
def context(browser):
    return browser.new_context(timezone_id="UTC")


@pytest.fixture(scope="package")
def tab(context):
    return context.new_page()


@pytest.fixture
def visit(tab):
    """Loads a view afresh. The test then fails on a console error, or on a request to another host.

    A browser logs each refused or broken request as an error: `tolerate` is a pattern for those meant.
    """
    faults, allowed = [], SimpleNamespace(url=None, errors=None)

    def on_console(message):
        said = f"{message.text} {message.location['url']}"
        if message.type in ("error", "warning") and not (allowed.errors and re.search(allowed.errors, said)):
            faults.append(said)

    def on_request(request):
        tab.requests.append(request)
        if not request.url.removeprefix("blob:").startswith(f"{allowed.url}/"):
            faults.append(request.url)

    def open_view(daemon, view="", tolerate=None):
        tab.goto("about:blank")
        allowed.url, allowed.errors = daemon.url, tolerate
        tab.goto(f"{daemon.url}/#/{view}")
        return tab

    listeners = {
        "console": on_console,
        "request": on_request,
        "pageerror": lambda it: faults.append(it.stack),
    }
    tab.requests = []
    tab.set_viewport_size({"width": 1200, "height": 800})
    tab.emulate_media(color_scheme="light")
    tab.mouse.move(0, 0)
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_view
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.evaluate("origin === 'null' || sessionStorage.clear()")
    tab.goto("about:blank")
    assert faults == []


@pytest.fixture(scope="package")
def cluster_node(tmp_path_factory):
    yield from nodes.cluster_node(tmp_path_factory.mktemp("cluster"))


@pytest.fixture(scope="package")
def guarded_node():
    yield from nodes.guarded_node()
