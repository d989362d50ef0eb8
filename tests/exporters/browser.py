from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium(program, *flags):
    """The headless shell, which takes less CPU time than the whole browser and loads no extensions."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program("chromium-headless-shell"),
            args=["--disable-gpu", "--disable-quic", *flags],
        )
