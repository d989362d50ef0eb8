"""Starts and ends worker processes, and bounds the number that won't die."""

import time

from gpumon.sampling.head_start import HeadStart
from gpumon.sampling.link import Link
from gpumon.sampling.schedule import Plan

ABANDONED_SECONDS = 4.0
MOST_ABANDONED = 4


class Workers:
    def __init__(self, plan: Plan) -> None:
        self.starts = 0
        self._plan = plan
        self._dismissed: list[tuple[Link, float]] = []

    @property
    def abandoned(self) -> int:
        """Workers that outlived SIGKILL, stuck inside the driver."""
        now = time.monotonic()
        return sum(link.alive and now - when > ABANDONED_SECONDS for link, when in self._dismissed)

    def spawn(self, head_start: HeadStart | None = None) -> Link | None:
        """None while too many are stuck: each one more would only get stuck too."""
        self._dismissed = [(link, when) for link, when in self._dismissed if link.alive]
        if self.abandoned >= MOST_ABANDONED:
            return None
        self.starts += 1
        return Link(self._plan, head_start)

    def dismiss(self, link: Link) -> None:
        link.kill()
        self._dismissed.append((link, time.monotonic()))

    def await_exits(self) -> None:
        """Gives each dismissed worker a second to let go of the driver."""
        for link, when in self._dismissed:
            link.join(max(0, when + 1 - time.monotonic()))
