import pytest

from gpumon.model import Driver, Gpu, MigInstance, Process, Snapshot
from gpumon_cli.console.frame import frame, notice

MIB = 2**20
READINGS = {
    "model": "NVIDIA H100 80GB HBM3",
    "temperature_celsius": 53,
    "power_watts": 561.46,
    "power_limit_watts": 700.0,
    "memory_used_bytes": 141000 * MIB - 5,
    "memory_total_bytes": 143771 * MIB,
    "utilization_ratio": 1.0,
    "sm_active_ratio": 1.0,
    "tensor_active_ratio": 0.21,
    "clock_hertz": {"sm": 1.98e9},
    "clock_event_active": {"idle": False, "power_cap": True},
}


def lines(gpus, width):
    return [
        line.plain for line in frame(Snapshot(0, "node", Driver("up", None, "580.1", "13.0"), gpus), width)
    ]


def test_eight_full_gpus_fit_80_columns_with_all_that_matters():
    shown = lines(tuple(Gpu(index, f"GPU-{index}", READINGS) for index in range(8)), 80)
    assert len(shown) <= 14
    assert shown[2].split() == ["GPU", "Name", "Temp", "Power", "Memory", "Util", "SM", "Tensor", "Status"]
    assert shown[10] == "  7 H100 80GB HBM3  53C 561/700W 141000/143771MiB 100% 100%    21% power cap"


def test_a_wide_terminal_shows_more():
    assert "1980MHz" in lines((Gpu(0, "GPU-0", READINGS),), 160)[3]


def test_an_absent_value_is_a_dash_and_never_a_zero():
    assert lines((Gpu(0, "GPU-0", {"model": "NVIDIA GB10"}),), 80)[3].split() == ["0", "GB10", *"----", "ok"]


def test_a_mig_instance_has_its_own_line_without_the_whole_gpus_power():
    own = {"memory_used_bytes": 16 * MIB, "memory_total_bytes": 9984 * MIB, "sm_active_ratio": 0.5}
    shown = lines((Gpu(0, "GPU-0", READINGS, mig=(MigInstance(9, 0, "MIG-1", "1g.10gb", own),)),), 80)
    assert shown[4].split() == ["GI", "9", "1g.10gb", "16/9984MiB", "-", "50%", "-"]


@pytest.mark.parametrize("width", [1, 20, 40, 80, 160])
def test_hostile_names_stay_text_within_the_width(width):
    name = "\x1b[2J[bold]\n\u202e漢字" * 20
    process = Process(1, 0, name=name, user=name, pod=name)
    snapshot = Snapshot(
        0, name, Driver("up"), (Gpu(0, "GPU-0", READINGS | {"model": name}, processes=(process,)),)
    )
    for line in frame(snapshot, width):
        assert line.plain.isprintable()
        assert line.cell_len <= width


def test_a_command_in_a_note_can_be_pasted_from_one_line_whenever_it_fits():
    command = "`gpumon why --pod ml/llama-70b-pretrain-worker-12`."
    for width in range(20, 121):
        shown = [line.plain for line in notice(f"GPUs 1,2 are busy but stalled. Run {command}", "", width)]
        assert max(map(len, shown)) <= width and all(map(str.isprintable, shown))
        assert any(command in line for line in shown) == (width >= len(command) + 2)
