"""gpumon beside nvidia-smi, on a real GPU under load."""

import os
import signal
import statistics
import subprocess
import time
from xml.etree import ElementTree

import pytest

from tests.harness import GPUMON, Daemon, eventually, run_gpumon

pytestmark = pytest.mark.gpu

MIB = 2**20
YES = {"Enabled": True, "Disabled": False, "Yes": True, "No": False, "Active": True, "Not Active": False}
# Ours: nvidia-smi's field, and what its number is multiplied by.
FACTS = {
    "model": "name", "serial": "serial", "pci_bus_id": "pci.bus_id", "compute_capability": "compute_cap",
    "vbios_version": "vbios_version", "persistence_enabled": "persistence_mode",
    "ecc_enabled": "ecc.mode.current", "mig_enabled": "mig.mode.current",
    "clock_max_hertz.graphics": ("clocks.max.graphics", 1e6), "clock_max_hertz.sm": ("clocks.max.sm", 1e6),
    "clock_max_hertz.memory": ("clocks.max.memory", 1e6),
    "power_limit_watts": ("enforced.power.limit", 1), "power_default_limit_watts": ("power.default_limit", 1),
    "power_min_limit_watts": ("power.min_limit", 1), "power_max_limit_watts": ("power.max_limit", 1),
    "pcie_generation": ("pcie.link.gen.current", 1), "pcie_max_generation": ("pcie.link.gen.max", 1),
    "pcie_lanes": ("pcie.link.width.current", 1), "pcie_max_lanes": ("pcie.link.width.max", 1),
    "ecc_errors_total.correctable": ("ecc.errors.corrected.volatile.total", 1),
    "ecc_errors_total.uncorrectable": ("ecc.errors.uncorrected.volatile.total", 1),
    "ecc_lifetime_errors_total.correctable": ("ecc.errors.corrected.aggregate.total", 1),
    "ecc_lifetime_errors_total.uncorrectable": ("ecc.errors.uncorrected.aggregate.total", 1),
    "remapped_rows_total.correctable": ("remapped_rows.correctable", 1),
    "remapped_rows_total.uncorrectable": ("remapped_rows.uncorrectable", 1),
    "row_remap_pending": "remapped_rows.pending", "row_remap_failed": "remapped_rows.failure",
    "retired_pages_total.correctable": ("retired_pages.single_bit_ecc.count", 1),
    "page_retirement_pending": "retired_pages.pending",
    "clock_event_active.hardware_slowdown": "clocks_event_reasons.hw_slowdown",
    "clock_event_active.idle": "clocks_event_reasons.gpu_idle",
}  # fmt: skip
# The same, and how far the two medians may be apart.
MOVING = {
    "utilization_ratio": ("utilization.gpu", 0.01, 0.05),
    "memory_utilization_ratio": ("utilization.memory", 0.01, 0.05),
    "encoder_utilization_ratio": ("utilization.encoder", 0.01, 0),
    "decoder_utilization_ratio": ("utilization.decoder", 0.01, 0),
    "memory_used_bytes": ("memory.used", MIB, MIB), "memory_free_bytes": ("memory.free", MIB, MIB),
    "memory_reserved_bytes": ("memory.reserved", MIB, MIB), "memory_total_bytes": ("memory.total", MIB, MIB),
    "clock_hertz.sm": ("clocks.sm", 1e6, 60e6), "clock_hertz.graphics": ("clocks.gr", 1e6, 60e6),
    "clock_hertz.memory": ("clocks.mem", 1e6, 0), "clock_hertz.video": ("clocks.video", 1e6, 60e6),
    "power_watts": ("power.draw", 1, 20), "temperature_celsius": ("temperature.gpu", 1, 2),
    "memory_temperature_celsius": ("temperature.memory", 1, 2),
    "fan_speed_ratio.0": ("fan.speed", 0.01, 0.03),
}  # fmt: skip


def smi(*args):
    return subprocess.run(["nvidia-smi", "-i", "0", *args], capture_output=True, text=True, check=True).stdout


def query(fields):
    cells = smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits").strip().split(", ")
    return {field: None if "N/A" in cell else cell for field, cell in zip(fields, cells, strict=True)}


def ours(gpu, path):
    name, _, member = path.partition(".")
    value = gpu["readings"][name]
    return value.get(member) if member and value else value


@pytest.fixture(scope="module")
def daemon(training, tmp_path_factory):
    running = Daemon(tmp_path_factory.mktemp("daemon"), "--interval", 0.25, env=os.environ).ready()
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="module")
def loop(training):
    with subprocess.Popen([*GPUMON, "-l", "10"], stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


def test_facts_equal_nvidia_smis(daemon, loop):
    snapshot = daemon.snapshot()
    gpu = snapshot["gpus"][0]
    specs = {path: (spec, None) if isinstance(spec, str) else spec for path, spec in FACTS.items()}
    theirs = query(
        [field for field, _ in specs.values()] + ["uuid", "driver_version", "compute_mode", "pstate"]
    )
    expected = {
        path: theirs[field]
        and (float(theirs[field]) * factor if factor else YES.get(theirs[field], theirs[field]))
        for path, (field, factor) in specs.items()
    }
    assert {path: ours(gpu, path) for path in specs} == expected
    assert (gpu["uuid"], snapshot["driver"]["version"]) == (theirs["uuid"], theirs["driver_version"])
    assert ours(gpu, "compute_mode") == theirs["compute_mode"].lower()
    assert f"P{ours(gpu, 'performance_state')}" == theirs["pstate"]


def test_facts_that_only_the_xml_has_equal_it(daemon):
    snapshot = daemon.snapshot()
    gpu, root = snapshot["gpus"][0], ElementTree.fromstring(smi("-q", "-x"))
    assert snapshot["driver"]["cuda_version"] == root.findtext("cuda_version")
    assert ours(gpu, "architecture") == root.findtext("gpu/product_architecture")
    assert ours(gpu, "device") == "nvidia" + root.findtext("gpu/minor_number")
    assert ours(gpu, "pcie_replays_total") == pytest.approx(
        int(root.findtext("gpu/pci/replay_counter")), abs=5
    )
    assert (
        ours(gpu, "clock_max_hertz.video")
        == int(root.findtext("gpu/max_clocks/video_clock").split()[0]) * 1e6
    )
    for part in ("used", "total"):
        theirs = int(root.findtext(f"gpu/bar1_memory_usage/{part}").split()[0])
        assert ours(gpu, f"bar1_{part}_bytes") / MIB == pytest.approx(theirs, abs=1)


def test_moving_values_agree_within_their_noise(daemon):
    pairs = []
    for _ in range(15):
        pairs.append((daemon.snapshot()["gpus"][0], query([field for field, *_ in MOVING.values()])))
        time.sleep(0.25)
    for path, (field, factor, noise) in MOVING.items():
        if pairs[0][1][field] is None:
            assert ours(pairs[0][0], path) is None, path
            continue
        theirs = statistics.median(float(row[field]) * factor for _, row in pairs)
        mine = statistics.median(ours(gpu, path) for gpu, _ in pairs)
        print(path, mine, theirs)
        assert mine == pytest.approx(theirs, abs=noise), path


def test_counters_agree_over_one_of_their_periods(daemon):
    field = "clocks_event_reasons_counters.sw_power_cap"
    first, powers = daemon.snapshot()["gpus"][0], []
    eventually(
        lambda: (
            ours(daemon.snapshot()["gpus"][0], "energy_joules_total") != ours(first, "energy_joules_total")
        )
    )
    start = daemon.snapshot()["gpus"][0]
    capped = float(query([field])[field]) / 1e6
    assert ours(start, "clock_event_seconds_total.power_cap") == pytest.approx(capped, abs=1.5)

    def next_energy():
        gpu = daemon.snapshot()["gpus"][0]
        powers.append(ours(gpu, "power_watts"))
        return ours(gpu, "energy_joules_total") != ours(start, "energy_joules_total") and gpu

    end = eventually(next_energy)
    seconds = end["last_sample_timestamp_seconds"] - start["last_sample_timestamp_seconds"]
    joules = ours(end, "energy_joules_total") - ours(start, "energy_joules_total")
    assert joules / seconds == pytest.approx(statistics.mean(powers), rel=0.05)


def test_the_job_shows_with_its_use_and_gpumon_does_not(daemon, loop, training):
    gpu = daemon.snapshot()["gpus"][0]
    listed = smi("--query-compute-apps=pid,used_gpu_memory", "--format=csv,noheader,nounits").splitlines()
    assert [f"{job['pid']}, {job['memory_used_bytes'] // MIB}" for job in gpu["processes"]] == listed
    (job,) = gpu["processes"]
    assert job["pid"] == training.pid
    assert job["user"] and job["name"] and job["cpu_cores"] > 0.1
    assert job["utilization_ratio"] == pytest.approx(ours(gpu, "utilization_ratio"), abs=0.1)
    assert not any(error.value for error in daemon.metrics().find("gpumon_read_errors_total"))


def test_gpm_agrees_with_dmon(daemon):
    gpu = daemon.snapshot()["gpus"][0]
    if float(ours(gpu, "compute_capability")) < 9:
        pytest.skip("GPM needs Hopper or newer")
    names = {2: "sm_active", 3: "sm_occupancy", 5: "tensor_active", 10: "dram_active", 12: "fp32_active"}
    last = smi_dmon_row("--gpm-metrics", ",".join(map(str, names)))[-len(names) :]
    for name, theirs in zip(names.values(), last, strict=True):
        print(name, ours(gpu, f"{name}_ratio"), theirs)
        assert ours(gpu, f"{name}_ratio") == pytest.approx(float(theirs) / 100, abs=0.05), name
    assert ours(gpu, "tensor_active_ratio") > 0.05


def test_a_one_shots_short_window_agrees_with_dmon(daemon):
    if float(ours(daemon.snapshot()["gpus"][0], "compute_capability")) < 9:
        pytest.skip("GPM needs Hopper or newer")
    tables = [run_gpumon(env=os.environ).stdout.splitlines() for _ in range(9)]
    for title, theirs in zip((" SM", " Tensor"), smi_dmon_row("--gpm-metrics", "2,5")[-2:], strict=True):
        shown = [cell(header, row, title) for _, _, header, row, *_ in tables]
        print(title, shown, theirs)
        assert statistics.median(shown) == pytest.approx(float(theirs), abs=5)


def cell(header, row, title):
    """The percentage under a title. Which columns fit depends on the GPU's name."""
    return float(row[: header.index(title) + len(title)].split()[-1].removesuffix("%"))


def smi_dmon_row(*args):
    command = ["nvidia-smi", "dmon", "-i", "0", "-c", "3", *args]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()


def test_the_loop_appends_a_frame_every_ten_seconds(loop, training):
    frames = 0
    while frames < 2:
        line = loop.stdout.readline()
        print(line, end="")
        assert line
        frames += str(training.pid) in line.split()
    loop.send_signal(signal.SIGINT)
    assert loop.wait(10) == 0
