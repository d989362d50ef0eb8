"""When a GPU is pointed out as slower than the others of its job."""

import random

import pytest

from gpumon.health.jobs import jobs_of
from gpumon.health.symptoms import SymptomDetector
from tests.fakes.symptoms import HUNG, RANK, WORKING, card, node

BARE = RANK._replace(slurm_job=None)


def worker(index, sm=1980, memory=2619, reason=None, process=RANK, **readings):
    clocks = {"clock_hertz": {"sm": sm * 1e6, "memory": memory * 1e6}, "clock_event_active": {reason: True}}
    return card(index, process, **WORKING | clocks | readings)


def symptoms_over(seconds, gpus_at):
    detect = SymptomDetector(1)
    for now in range(1000, 1000 + seconds):
        gpus = detect(node(*gpus_at(now - 1000), at=now)).gpus
        yield {gpu.index: it for gpu in gpus for it in gpu.symptoms if it.flag == "slower_than_peers"}


def among(first, peers=None):
    *_, last = symptoms_over(125, lambda _: [first, *(peers or map(worker, (1, 2, 3)))])
    return last


@pytest.mark.parametrize(
    ("slow", "reading", "words"),
    [
        (worker(0, 1200), "clock_hertz", "SM clock 1200 MHz against 1980 MHz."),
        (worker(0, memory=1593), "clock_hertz", "memory clock 1593 MHz against 2619 MHz."),
        (
            worker(0, 1750, power_watts=398, power_limit_watts=400),
            "power_limit_watts",
            "400 W against 700 W.",
        ),
        (
            worker(0, 1700, reason="software_thermal", temperature_celsius=88, power_watts=660),
            "temperature_celsius",
            "1700 MHz against 1980 MHz, at 88 C against 55 C.",
        ),
        (worker(0, 495, reason="power_brake"), "clock_event_active", "the server's power brake."),
    ],
)
def test_a_slow_gpu_is_named_with_the_reading_that_shows_why(slow, reading, words):
    for peers in (None, [worker(1)], [card(1), card(2)]):
        found = among(slow, peers)
        assert (list(found), found[0].reading, found[0].command) == ([0], reading, "gpumon why --job 7")
        assert found[0].reason.endswith(words)


@pytest.mark.parametrize(
    ("first", "peers"),
    [
        (worker(0, 1800), None),
        (worker(0, 1900, reason="software_thermal"), None),
        (worker(0, power_limit_watts=600), None),
        (worker(0, 345, utilization_ratio=0.0), None),
        (worker(0, 900, utilization_ratio=0.4), None),
        (worker(0, 1200), [worker(1, utilization_ratio=0.0)]),
        (worker(0, 1400, reason="power_cap", power_watts=698), None),
        (worker(0, 1400, power_watts=698), [worker(1, power_watts=698)]),
        (worker(0, 1600, reason="power_cap", power_watts=600), [card(1, **HUNG)]),
        (worker(0, 1400, model="NVIDIA H100 PCIe"), None),
        (worker(0, 1200, process=RANK._replace(slurm_job="8")), None),
        (worker(0, 1200, process=RANK._replace(name=None)), None),
        (worker(0, clock_hertz=None), None),
        (worker(0, 1200, utilization_ratio=None), None),
    ],
)
def test_spread_rest_harder_work_and_other_models_and_jobs_raise_no_alarm(first, peers):
    assert among(first, peers) == {}


@pytest.mark.parametrize("seed", range(3))
def test_clocks_that_jump_about_name_the_slow_gpu_steadily_and_no_other(seed):
    rng = random.Random(seed)

    def gpus(_):
        sound = [worker(index, rng.uniform(1500, 1980), reason="power_cap") for index in range(1, 8)]
        return [worker(0, rng.uniform(1000, 1520)), *sound]

    found = [list(each) for each in symptoms_over(600, gpus)]
    assert found[:120] == [[]] * 120
    assert found[300:] == [[0]] * 300


@pytest.mark.parametrize(("afterwards", "seconds"), [(worker(0), 40), (worker(0, utilization_ratio=0), 120)])
def test_the_flag_goes_when_the_gpu_has_kept_up_or_rested_for_a_while(afterwards, seconds):
    found = symptoms_over(400, lambda now: [worker(0, 1200) if now < 200 else afterwards, worker(1)])
    assert [now for now, each in enumerate(found) if each] == list(range(120, 199 + seconds))


def test_a_job_is_a_slurm_job_a_pod_or_processes_that_began_together():
    processes = [
        RANK,
        RANK._replace(start_uptime_seconds=900, name="other"),
        BARE._replace(pod="train", namespace="ml"),
        BARE,
        BARE._replace(start_uptime_seconds=5),
        BARE._replace(start_uptime_seconds=900),
        BARE._replace(user="bob"),
        BARE._replace(slurm_job="7; reboot"),
    ]
    jobs = jobs_of(card(index, process) for index, process in enumerate(processes))
    assert {job.command.removeprefix("gpumon why "): [gpu.index for gpu in job.gpus] for job in jobs} == {
        "--job 7": [0, 1],
        "--pod ml/train": [2],
        "-i 3,4": [3, 4],
        "-i 5": [5],
        "-i 6": [6],
        "--job '7; reboot'": [7],
    }
