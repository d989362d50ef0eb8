"""Two real daemons, of which one sees no GPM, watch sound loads and then a hung NCCL job."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpu.ranks import Ranks
from tests.harness import eventually, run_gpumon

pytestmark = pytest.mark.gpu

LOADS = Path(__file__).parent / "jobs" / "loads.py"
AFTER_SECONDS = 3
# Only GPM's averages tell the graph from a wait, and a whole window of them takes up to 10 s to come.
LOAD_SECONDS = {"training": 4, "inference": 4, "memory": 4, "compute": 4, "launches": 4, "graph": 11}
HIDE_GPM = """
import pynvml, types
pynvml.nvmlGpmQueryDeviceSupport = lambda _: types.SimpleNamespace(isSupportedDevice=0)
"""
SHOWN = ("utilization", "memory_utilization", "sm_active", "fp32_active", "dram_active")


def look(daemons, what):
    """Each daemon's first GPU. Its readings are printed, to explain a failure."""
    gpus = {view: daemon.snapshot()["gpus"][0] for view, daemon in daemons.items()}
    for view, gpu in gpus.items():
        readings = gpu["readings"]
        ratios = {name: (ratio := readings[f"{name}_ratio"]) and round(ratio, 5) for name in SHOWN}
        print(what, view, ratios, readings["power_watts"], "W", gpu["stalled_seconds"], gpu["flags"])
    return gpus


def flagged(daemons):
    return [view for view, it in daemons.items() if "busy_but_stalled" in it.snapshot()["gpus"][0]["flags"]]


def stall_events(daemon):
    return [each for each in daemon.http.get("/api/v1/events").json() if each["cause"] == "busy-but-stalled"]


def run_sound_loads(loads, daemons):
    """Gives the faults, so that one does not hide the others."""
    faults = []
    for name, seconds in LOAD_SECONDS.items():
        print(name, file=loads.stdin, flush=True)
        assert loads.stdout.readline(), f"{name} did not start"
        time.sleep(seconds)
        for view, gpu in look(daemons, name).items():
            if not gpu["readings"]["utilization_ratio"] or gpu["stalled_seconds"] is None:
                faults.append(f"{view}: {name} was not judged under load")
    loads.stdin.close()
    loads.wait(30)
    return faults + [f"{view}: {event}" for view, daemon in daemons.items() for event in stall_events(daemon)]


@pytest.mark.timeout(150)
def test_a_hung_job_is_flagged_and_billed_and_no_sound_load_is_with_gpm_or_without(serve, tmp_path):
    if not find_spec("torch"):
        pytest.skip("needs PyTorch")
    (tmp_path / "sitecustomize.py").write_text(HIDE_GPM)
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    with (
        closing(Ranks(tmp_path, timeout_seconds=45)) as ranks,
        subprocess.Popen([sys.executable, LOADS], stdin=-1, stdout=-1, text=True) as loads,
    ):
        daemons = {
            view: serve("--interval", 0.5, "--stalled-after", f"{AFTER_SECONDS}s", env=env).ready()
            for view, env in (("gpm", os.environ), ("no-gpm", os.environ | {"PYTHONPATH": path}))
        }
        faults = run_sound_loads(loads, daemons)

        ranks.begin()
        ranks.plant("stuck", culprit=2)
        stuck_at = time.monotonic()
        eventually(lambda: len(flagged(daemons)) == 2 or time.monotonic() > stuck_at + 18)
        hung, stuck_seconds = look(daemons, "hung"), time.monotonic() - stuck_at
        ranks.plant("none")
        ranks.await_step(ranks.step + 3)
    assert [process.returncode for process in ranks.processes] == [0] * 4
    eventually(lambda: not flagged(daemons))

    for daemon in daemons.values():
        daemon.next_sample()
    print(f"stuck for {stuck_seconds:.1f} s", {view: stall_events(it) for view, it in daemons.items()})
    assert faults == []
    assert hung["no-gpm"]["readings"]["sm_active_ratio"] is None
    for view, daemon in daemons.items():
        assert [each["command"] for each in hung[view]["symptoms"]] == ["gpumon why -i 0"], view
        assert stall_events(daemon)[-1]["severity"] == "info"
        assert daemon.stop() == 0
        result = run_gpumon("usage", "--json", "--state-dir", daemon.folder / "state")
        total = json.loads(result.stdout)["total"]
        print(view, total)
        # On a shared GPU even sound ranks mostly wait, so the start is only as sharp as two windows of GPM.
        assert max(AFTER_SECONDS, stuck_seconds - 10) <= total["stalled_seconds"] <= stuck_seconds + 10
        assert total["stalled_seconds"] < total["busy_seconds"]
