"""Real NCCL ranks that share one GPU, from tests/data/ranks."""

import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from gpumon.analysis.advice import advise, blamed_frames
from gpumon.traces.loading import load, select
from gpumon.traces.sampled import COUNTERS

RECORDINGS = Path(__file__).parents[2] / "data/ranks/recordings.tar.xz"
# The rule, the rank and its planted line.
FAULTS = {
    "loader-1": ("straggler", 1, 44),
    "forward-2": ("straggler", 2, 61),
    "backward-3": ("straggler", 3, 50),
    "forward-1-kernels": ("straggler", 1, 61),
    "stuck-2": ("hung", 2, 100),
    "mismatch-1": ("hung", 1, 102),
}
SOUND = ("balanced", "balanced-kernels", "checkpoint-0", "pipeline", "pipeline-kernels")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with tarfile.open(RECORDINGS) as archive:
        archive.extractall(folder)
    return cache(lambda name: select(load(folder / f"{name}.gpumon")))


def culprits(trace):
    findings = (each for each in advise(trace).findings if each.rule in ("straggler", "hung"))
    return [(each.rule, *each.ranks, each.location and each.location.line) for each in findings]


def without_counters(trace):
    tables = {name: table for name, table in trace.samples.tables.items() if name != COUNTERS.table}
    return replace(trace, samples=replace(trace.samples, tables=tables))


def renumbered(trace, numbers):
    """Only the ranks in `numbers` stay, each under its new number, with their workers."""
    pids = [each.pid for each in trace.processes if each.rank in numbers and not each.parent_pid]
    kept = {each.id for each in trace.family_of([each for each in trace.processes if each.pid in pids])}
    processes = [each._replace(rank=numbers[each.rank]) for each in trace.processes if each.id in kept]
    return replace(trace, processes=processes, samples=trace.samples.narrowed(kept, [0]))


@pytest.mark.parametrize("name", FAULTS)
def test_the_planted_rank_and_line_are_named_with_counters_or_without(recorded, name):
    advice = advise(recorded(name))
    assert advice.status == ("hung" if FAULTS[name][0] == "hung" else "improvable")
    assert [each.rule for each in advice.findings] == [FAULTS[name][0]]
    assert culprits(recorded(name)) == culprits(without_counters(recorded(name))) == [FAULTS[name]]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_job_has_no_culprit_and_is_not_called_healthy_while_it_mostly_communicates(recorded, name):
    for trace in (recorded(name), without_counters(recorded(name))):
        assert culprits(trace) == [] and advise(trace).status in ("improvable", "unknown")


@pytest.mark.parametrize("name", [each for each in FAULTS if "kernels" not in each])
@pytest.mark.parametrize(("size", "place"), [(2, 0), (2, 1), (3, 0), (3, 1), (4, 0), (4, 3)])
def test_the_culprit_is_named_at_any_rank_of_any_size_of_job(recorded, name, size, place):
    rule, culprit, line = FAULTS[name]
    order = [rank for rank in range(4) if rank != culprit][: size - 1]
    order.insert(place, culprit)
    found = culprits(renumbered(recorded(name), {old: new for new, old in enumerate(order)}))
    # Of two ranks that both wait, neither is the odd one.
    assert found == [("hung", None) if (name, size) == ("mismatch-1", 2) else (rule, place, line)]


@pytest.mark.parametrize("name", [each for each in FAULTS if "kernels" not in each])
def test_the_ranks_that_wait_get_no_culprit_among_them(recorded, name):
    others = {rank: rank for rank in range(4) if rank != FAULTS[name][1]}
    assert culprits(renumbered(recorded(name), others)) in ([], [("hung", None)])


@pytest.mark.parametrize("start", [0.1, 0.8, 1.4])
@pytest.mark.parametrize("name", ["loader-1", "forward-2", "backward-3", "stuck-2", "balanced", "pipeline"])
def test_half_of_the_window_gives_the_same_answer(recorded, name, start):
    half = select(recorded(name), from_seconds=start, to_seconds=start + 1.6)
    assert culprits(half) == ([FAULTS[name]] if name in FAULTS else [])


def test_a_delay_costs_each_step_what_was_planted(recorded):
    """The job ran 24 steps in 3.74 s, each with a sleep of 0.12 s."""
    (finding,) = advise(recorded("backward-3")).findings
    assert finding.max_saving_seconds_per_step == pytest.approx(0.12, rel=0.1)
    assert finding.evidence["step_seconds"] == pytest.approx(3.74 / 24, rel=0.1)


def test_a_step_that_the_samples_cannot_tell_from_the_next_is_not_guessed(recorded):
    assert advise(recorded("loader-1")).findings[0].max_saving_seconds_per_step is None


def test_a_rank_that_saves_is_told_so(recorded):
    assert advise(recorded("checkpoint-0")).verdict.startswith("Rank 0 was saving a checkpoint at job.py:69")


@pytest.mark.parametrize(
    ("name", "culprit", "words"),
    [
        ("drawn/killed-3", 3, "died before the window"),
        ("drawn/killed-meanwhile-0", 0, "died 875 ms into the window"),
        ("drawn/killed-meanwhile-1", 1, "died 958 ms into the window"),
        ("drawn/mismatch-0", 0, "where the others do not"),
        ("drawn/stopped-2", 2, "is stopped"),
    ],
)
def test_a_rank_that_died_was_stopped_or_went_astray_is_named_so(recorded, name, culprit, words):
    advice = advise(recorded(name))
    assert (advice.status, advice.findings[0].ranks) == ("hung", [culprit])
    assert words in advice.verdict


def test_a_rank_that_gave_up_waiting_for_a_dead_one_is_not_blamed(recorded):
    """Rank 0 ended with an error of NCCL's, 4.8 s into the window."""
    trace = recorded("killed-3")
    asked = trace.processes[0]._replace(id=99, pid=1014, rank=None, window=None, ended=0)
    processes = [
        each._replace(world_size=4, ended=each.window[1] if each.pid == 1011 else None)
        for each in trace.processes
    ]
    assert culprits(replace(trace, processes=processes)) == [("hung", None)]
    assert culprits(replace(trace, processes=[*processes, asked])) == [("hung", 3, None)]
    counted = [each._replace(local_ranks=3) for each in processes]
    assert culprits(replace(trace, processes=counted)) == [("hung", 3, None)]


@pytest.mark.parametrize("name", FAULTS)
def test_the_recorder_is_told_to_keep_the_text_of_the_lines_that_are_shown(recorded, name):
    trace = recorded(name)
    assert {trace.samples.frames[each].line for each in blamed_frames(trace)} == {FAULTS[name][2], 107}
