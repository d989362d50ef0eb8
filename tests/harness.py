"""Runs the real command and the real daemon."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

GPUMON = [sys.executable, "-m", "gpumon_cli"]


def eventually(condition, timeout=30):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result


def run_gpumon(*args, env=None, command=GPUMON, **options):
    return subprocess.run(
        [*command, *map(str, args)], env=env, capture_output=True, text=True, timeout=60, **options
    )


def fill_disk(folder):
    with open(folder / "filler", "ab", buffering=0) as filler, suppress(OSError):
        while filler.write(bytes(4096)):
            pass


def contents(folder):
    """Every file in a folder, hidden or not."""
    return {name: (folder / name).read_bytes() for name in os.listdir(folder)}


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def find(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [sample for sample in self.samples if sample.name == name and wanted <= sample.labels.items()]

    def value(self, name, **labels):
        """The value of the one series that matches, or None."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


class Daemon:
    """`gpumon serve` on a free loopback port, with its state and its log in `folder`."""

    def __init__(self, folder, *args, env, command=GPUMON, verify=True, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._log = folder / "daemon.log"
        defaults = {
            "GPUMON_LISTEN": "127.0.0.1:0",
            "GPUMON_INTERVAL": "0.2",
            "GPUMON_STATE_DIR": str(folder / "state"),
            "GPUMON_SOCKET": "none",
            "GPUMON_KUBELET_SOCKET": "none",
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *map(str, args)],
                env=defaults | dict(env),
                stdout=log,
                stderr=log,
                **options,
            )
        try:
            self.url = eventually(self._announced_url)
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30, verify=verify)

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        eventually(lambda: self.http.get("/readyz").is_success)
        return self

    def snapshot(self):
        return self.http.get("/api/v1/snapshot").raise_for_status().json()

    def metrics(self):
        return Metrics(self.http.get("/metrics").raise_for_status().text)

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"listening on (https?://\S+)", self.log)
        return match and match[1]


def read_json(env, *args):
    """What `gpumon --json` prints."""
    result = run_gpumon("--json", *args, env=env)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
