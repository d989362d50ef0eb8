"""Runs the real command and the real daemon."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

GPUMON = [sys.executable, "-m", "gpumon_cli"]


def eventually(condition, timeout=30):
    """Polls until the condition gives something true, and returns that."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"still {result!r} after {timeout} s"
        # A long wait costs little, and still sees each of a Daemon's samples.
        time.sleep(min(0.02 + waited / 20, 0.15))
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def gpumon_after(code):
    """The command, in a Python that first runs `code`."""
    return [sys.executable, "-c", f"{code}\nfrom gpumon_cli.main import main\nraise SystemExit(main())"]


# A console gives up on its node's daemon after half a second, which a loaded machine can take.
PATIENT_GPUMON = gpumon_after(
    "from gpumon_cli.sources import node\n"
    "node.TIMEOUT_SECONDS, node.LATE_SECONDS, node.RETRY_SECONDS = 30, 30, 0.5"
)


@contextmanager
def reserved_address():
    """A loopback address that no other test is given. It refuses connections until a server takes it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def run_gpumon(*args, env=None, command=GPUMON, **options):
    return subprocess.run(
        [*command, *map(str, args)], env=env, capture_output=True, text=True, timeout=60, **options
    )


def copy_library(folder):
    """Copies the package `gpumon`, without the bytecode and the agent that other tests may be writing."""
    unfinished = shutil.ignore_patterns("*.pyc.*", "partial-*")
    return shutil.copytree(Path(__file__).parents[1] / "daemon/gpumon", folder / "gpumon", ignore=unfinished)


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

    def __init__(self, folder, *args, env, command=GPUMON, verify=False, **options):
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

    def next_sample(self):
        """Waits for a newer snapshot, by which time the present one's events, log and usage are there."""
        present = self.snapshot()["timestamp_seconds"]
        eventually(lambda: self.snapshot()["timestamp_seconds"] > present)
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


def read_json(env, *args, **options):
    """What `gpumon --json` prints."""
    result = run_gpumon("--json", *args, env=env, **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
