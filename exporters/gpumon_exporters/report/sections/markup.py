"""The pieces that the page's sections share."""

import html
import re
from collections.abc import Sequence
from importlib.resources import files

from gpumon_exporters.report.overview import brief_warnings
from gpumon_exporters.text import printable

_OPEN_WARNINGS = 2  # more would push the first finding off the screen


def asset(name: str) -> str:
    return (files("gpumon_exporters.report") / "assets" / name).read_text(encoding="utf-8")


def text(words: str) -> str:
    return html.escape(printable(words))


def prose(words: str) -> str:
    """Our own words, in which backticks mark code."""
    return re.sub("`(.+?)`", r"<code>\1</code>", text(words))


def swatch(colour: str, label: str = "") -> str:
    return f'<i class="{colour}">{label}</i>'


def meter(ratio: float) -> str:
    return f'<span class="meter"><i style="width:{ratio:.1%}"></i></span>'


def folded(heading: str, content: str) -> str:
    return f'<details><summary class="muted">{heading}</summary>{content}</details>'


def warnings(sentences: Sequence[str]) -> str:
    lines = [f'<p class="warning">{prose(each)}</p>' for each in brief_warnings(sentences)]
    if more := lines[_OPEN_WARNINGS:]:
        lines[_OPEN_WARNINGS:] = [folded(f"More warnings: {len(more)}", "".join(more))]
    return "".join(lines)
