import json
import random
import tarfile
from pathlib import Path

import pytest

from gpumon.analysis.advice import advise, analyse
from gpumon.analysis.sites import Doing, is_users, site_of
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load, select
from gpumon.traces.sampled import COUNTERS, CPU_LIMITS, PLACEMENTS, THREADS, UNKNOWN, Frame
from gpumon_exporters.report import data, report_of, tables, why
from tests.exporters.report.sampled import FETCH, FORKED, MAIN, NEXT_BATCH, PARKED, TORCH, SampledWriter
from tests.gpu.why import SLOW, SOUND, assert_named
from tests.gpumon.analysis.traces import nanoseconds

RECORDINGS = Path(__file__).parents[2] / "data/why/recordings.tar.xz"
FORWARD = [MAIN, ("/job/train.py", "train", 33), (f"{TORCH}/nn/modules/module.py", "Module._call_impl", 1)]
WAIT = [MAIN, ("/job/train.py", "train", 36), (f"{TORCH}/cuda/streams.py", "Stream.synchronize", 9)]
PREPARE = [MAIN, ("/job/train.py", "prepare", 20)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("why")
    with tarfile.open(RECORDINGS) as archive:
        archive.extractall(folder)
    return lambda name: folder / f"{name}.gpumon"


@pytest.mark.parametrize("measure", ["counters", "nvml"])
@pytest.mark.parametrize("name", SLOW + SOUND)
def test_a_real_jobs_first_finding_is_its_planted_cause(recorded, name, measure):
    summary, advice = report_of(recorded(f"{name}-{measure}"))
    report = json.loads(data.render_json(summary, advice, None))
    assert_named(name, report)
    assert report["devices"][0]["load"]["measured_by"] == measure
    assert ("estimate" in " ".join(why.render(summary, advice, 100).split())) == (measure == "nvml")
    assert sum(each.evidence.get("lost_time_ratio", 0) for each in advice.findings) <= 1.001


@pytest.mark.parametrize("measure", ["counters", "nvml"])
@pytest.mark.parametrize(
    ("name", "rule", "fix"),
    [
        ("dataset_in_main", "gpu-gaps", "runs in the training thread"),
        ("dataset_in_workers", "gpu-gaps", "more `num_workers`"),
        ("tokenizing", "gpu-gaps", "Tokenize ahead"),
        ("logging", "gpu-gaps", "Log less"),
        ("checkpoints", "gpu-gaps", "async_save"),
        ("network", "gpu-gaps", "only waits"),
        ("item_in_a_loop", "blocking-sync", ".item()"),
        ("launches", "launch-bound", "torch.cuda.graph"),
        ("one_core", "cpu-starved", "--cpus-per-task"),
        ("quota", "cpu-starved", "limits.cpu"),
    ],
)
def test_a_real_job_gets_the_rule_and_the_fix_that_suit_it(recorded, name, measure, rule, fix):
    first = advise(load(recorded(f"{name}-{measure}"))).findings[0]
    assert first.rule == rule and fix in first.fix_pytorch


def test_a_slow_loader_is_followed_into_its_workers_and_narrowing_keeps_them(recorded):
    trace = load(recorded("dataset_in_workers-counters"))
    (main,) = (each.pid for each in trace.processes if not each.parent_pid)
    for narrowed in (trace, select(trace, pids=[main], from_seconds=1, to_seconds=3)):
        first = advise(narrowed).findings[0]
        assert len(first.pids) == 4 and main not in first.pids and "jobs.py:57 waits" in first.explanation


def steps(tmp_path, *phases, utilization=None, more=lambda writer: None, recorded="stacks,counters"):
    """Twenty steps, each of phases (milliseconds, stack, the GPU's busy share)."""
    writer, now = SampledWriter(tmp_path / "steps.gpumon", recorded), 0
    for length, stack, busy in phases * 20:
        if stack:
            writer.stack(now, now + length, stack)
        if utilization is None:
            writer.counters(now, now + length, busy)
        now += length
    if utilization:
        writer.file.readings(nanoseconds(1000), 0, {"utilization_ratio": utilization})
    more(writer)
    return load(writer.close(now))


def blamed(trace):
    return [(each.rule, each.location and each.location.line) for each in advise(trace).findings]


@pytest.mark.parametrize("utilization", [None, 0.8])
def test_the_line_that_waits_longest_for_the_gpu_is_innocent(tmp_path, utilization):
    trace = steps(tmp_path, (20, PREPARE, 0), (10, FORWARD, 1), (70, WAIT, 1), utilization=utilization)
    assert blamed(trace) == [("gpu-gaps", 20)]
    advice = advise(trace)
    assert advice.findings[0].max_saving_seconds == pytest.approx(0.4, rel=0.02)
    assert {line.line: round(line.idle_seconds, 2) for line in advice.lines} == {20: 0.4, 33: 0, 36: 0}


def test_work_on_the_host_that_the_gpu_hides_is_innocent(tmp_path):
    trace = steps(tmp_path, (80, PREPARE, 1), (20, FORWARD, 0.9))
    assert (blamed(trace), advise(trace).status) == ([], "healthy")


def test_idle_time_after_a_wait_is_the_waits_and_with_no_wait_it_is_the_launches(tmp_path):
    assert blamed(steps(tmp_path, (60, WAIT, 1), (40, FORWARD, 0.4))) == [("blocking-sync", 36)]
    (tmp_path / "steps.gpumon").unlink()
    assert blamed(steps(tmp_path, (1, WAIT, 0.4), (99, FORWARD, 0.4))) == [("launch-bound", 33)]


def test_many_small_lines_are_blamed_on_their_caller(tmp_path):
    small = [(4, [*PREPARE, ("/job/data.py", "clean", line)], 0) for line in range(100, 115)]
    assert blamed(steps(tmp_path, *small, (140, FORWARD, 1))) == [("gpu-gaps", 20)]


def test_a_heartbeat_that_sleeps_takes_no_blame_from_a_slow_thread(tmp_path):
    def threads(writer):
        writer.stack(0, 2000, [("/job/beat.py", "beat", 5)], thread=2, name="heartbeat")
        for start in range(0, 2000, 100):
            writer.stack(start, start + 99, [("/job/data.py", "produce", 7)], thread=3, name="producer")
            writer.stack(start + 99, start + 100, [("/job/data.py", "produce", 8)], thread=3, name="producer")

    assert blamed(steps(tmp_path, (50, [*PREPARE, PARKED], 0), (50, FORWARD, 1), more=threads)) == [
        ("gpu-gaps", 7)
    ]


def test_a_wait_with_nobody_at_work_is_blamed_itself(tmp_path):
    def idle_worker(writer):
        writer.stack(0, 2000, [*NEXT_BATCH, *FORKED, PARKED], pid=101)

    trace = steps(tmp_path, (50, [*NEXT_BATCH, PARKED], 0), (50, FORWARD, 1), more=idle_worker)
    assert blamed(trace) == [("gpu-gaps", 31)]


@pytest.mark.parametrize(("cpu", "wait", "first"), [(1000, 5000, "cpu-starved"), (10, 50, "gpu-gaps")])
def test_only_a_job_that_waited_long_for_a_core_is_starved(tmp_path, cpu, wait, first):
    def host(writer):
        writer.add(
            100, THREADS, 0, 2000, name="python", cpu_ns=cpu * 10**6, wait_ns=wait * 10**6, io_ns=UNKNOWN
        )
        writer.add(100, CPU_LIMITS, 0, 2000, cores=8, host_cores=8, quota_millicores=UNKNOWN)

    finding = advise(steps(tmp_path, (50, PREPARE, 0), (50, FORWARD, 1), more=host)).findings[0]
    assert finding.rule == first and (first == "gpu-gaps" or "other programs" in finding.explanation)


def test_a_program_that_is_not_python_gets_everything_but_lines(tmp_path):
    trace = steps(tmp_path, (50, None, 0), (50, None, 0.5))
    assert blamed(trace) == [("gpu-gaps", None), ("launch-bound", None)]
    assert "NVTX" in why.render(summarise(trace), advise(trace), 100)
    (tmp_path / "steps.gpumon").unlink()
    assert blamed(steps(tmp_path, (50, None, 0), utilization=0.5)) == [("unexplained-idle", None)]


@pytest.mark.parametrize("utilization", [None, 0.2])
def test_stacks_that_cover_little_of_the_window_are_said_to_be_missing(tmp_path, utilization):
    trace = steps(
        tmp_path, (50, None, 0), utilization=utilization, more=lambda writer: writer.stack(980, 1000, PREPARE)
    )
    (finding,), (warning,) = advise(trace).findings, summarise(trace).warnings
    assert "stacks cover only 20.0 ms of the 1.00 s" in warning
    assert f"stacks are missing for {784 if utilization else 980} ms" in finding.explanation
    assert "longer `-d`" in finding.fix_pytorch
    assert list(tables.fixes(finding, summarise(trace))) == ["Fix"]


def test_a_gpu_that_does_nothing_names_the_line_where_the_job_stands(tmp_path):
    advice = advise(steps(tmp_path, (100, PREPARE, 0)))
    assert advice.status == "idle" and "did no work, mostly because of train.py:20" in advice.verdict


def test_a_kernel_that_only_waits_is_not_healthy(tmp_path):
    def spinning(writer):
        writer.rows.pop((0, COUNTERS))
        writer.add(0, COUNTERS, 0, 2000, engine_ppm=10**6, sm_ppm=10**4)

    advice = advise(steps(tmp_path, (100, WAIT, 1), more=spinning))
    assert (advice.status, advice.findings) == ("unknown", [])
    assert "next to nothing" in advice.verdict and "train.py:36" in advice.verdict


def test_what_was_not_measured_is_unknown_and_never_healthy_or_idle(tmp_path):
    trace = steps(tmp_path, (100, PREPARE, 0), utilization=0)
    advice, summary = advise(trace), summarise(trace)
    assert (advice.status, advice.lines[0].idle_seconds, summary.breakdown.idle_seconds) == (
        "unknown",
        None,
        None,
    )
    (tmp_path / "steps.gpumon").unlink()
    assert advise(steps(tmp_path, (100, WAIT, 1), utilization=1)).status == "unknown"


def test_a_counter_that_the_gpu_lacks_is_unknown(tmp_path):
    def lacking(writer):
        for row in writer.rows[0, COUNTERS]:
            row |= dict.fromkeys(("tensor_ppm", "pcie_read_bytes", "pcie_write_bytes"), UNKNOWN)

    trace = steps(tmp_path, (100, WAIT, 1), more=lacking)
    found = summarise(trace).devices[0].load
    assert (found.tensor_active_ratio, found.pcie_bytes_per_second) == (None, None)
    assert "tensor" not in advise(trace).verdict


def test_a_neighbours_work_is_not_taken_for_the_jobs(tmp_path):
    trace = steps(
        tmp_path, (100, PREPARE, 1), more=lambda writer: writer.add(100, PLACEMENTS, 0, 1, others=2)
    )
    assert advise(trace).status == "unknown" and "not recorded: 2" in summarise(trace).warnings[0]


@pytest.mark.parametrize("seed", range(10))
def test_the_shares_add_up_to_the_idle_time(tmp_path, seed):
    chance = random.Random(seed)
    stacks = [None, PREPARE, FORWARD, WAIT, [*NEXT_BATCH, FETCH], [*NEXT_BATCH, PARKED]]
    phases = [(chance.randint(1, 30), chance.choice(stacks), chance.choice([0, 0.3, 1])) for _ in range(8)]
    (found,) = analyse(steps(tmp_path, *phases, utilization=chance.choice([None, 0.2, 0.7]))).starvations
    assert sum(share.total for share in found.shares) == pytest.approx(found.load.idle.sum())


@pytest.mark.parametrize(
    ("file", "own"),
    [
        ("/home/ada/train.py", True),
        ("train.py", True),
        ("<stdin>", True),
        ("/opt/torch/work/train.py", True),
        ("/usr/lib/python3.12/json/encoder.py", False),
        ("/opt/conda/lib/python3.14t/threading.py", False),
        ("/opt/conda/lib/python3.9/site-packages/PIL/Image.py", False),
        ("/usr/lib/python3/dist-packages/yaml/reader.py", False),
        ("<frozen runpy>", False),
        ("<eval_with_key>.3", False),
        ("/tmp/torchinductor_ada/cx/cxyz.py", False),
        ("/venv/bin/vllm", False),
    ],
)
def test_the_users_files_are_told_from_libraries(file, own):
    assert is_users(Frame(1, 0, file, "<module>", 1)) == own


def test_a_program_that_is_a_package_is_blamed_at_its_own_line_and_not_the_frameworks():
    lines = [
        ("/venv/bin/serve", "<module>", 8),
        ("/venv/lib/python3.12/site-packages/serve/run.py", "step", 4),
        FORWARD[-1],
    ]
    site = site_of([Frame(place + 1, place, *line) for place, line in enumerate(lines)])
    assert (site.own[-1].function, site.doing) == ("step", Doing.LAUNCHING)
