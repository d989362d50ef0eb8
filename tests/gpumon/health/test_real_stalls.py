"""The flag over the readings of a real H100, with GPM and with it hidden."""

import gzip
import json
from itertools import cycle, islice
from pathlib import Path

import pytest

from gpumon.health.symptoms import SymptomDetector
from gpumon.model import Snapshot
from gpumon_exporters.decoding import from_json
from tests.fakes.symptoms import without_gpm

LINES = gzip.decompress((Path(__file__).parents[2] / "data/stalls/h100.jsonl.gz").read_bytes()).splitlines()
RECORDED = [(json.loads(line), from_json(Snapshot, line)) for line in LINES]
HUNG = ("ranks stuck", "ranks mismatch", "ranks killed")
SLOW = ("ranks loader", "ranks forward", "ranks backward")
SOUND = (
    "training",
    "inference",
    "memory",
    "compute",
    "launches",
    "graph",
    "ranks balanced",
    "ranks pipeline",
)
VIEWS = pytest.mark.parametrize("view", [lambda each: each, without_gpm], ids=["gpm", "no-gpm"])


def flagged_seconds(load, view):
    """Of three minutes, over which its settled readings repeat."""
    settled = [each for mark, each in RECORDED if mark["load"] == load and mark["load_seconds"] > 1]
    assert len(settled) >= 2
    detect, repeated = SymptomDetector(1), enumerate(islice(cycle(settled), 180))
    return [now for now, each in repeated if detect(view(each._replace(uptime_seconds=now))).gpus[0].flags]


@VIEWS
@pytest.mark.parametrize("load", HUNG)
def test_a_hung_job_is_flagged_after_two_minutes(load, view):
    assert flagged_seconds(load, view) == list(range(120, 180))


@VIEWS
@pytest.mark.parametrize("load", SOUND)
def test_a_sound_load_is_never_flagged(load, view):
    assert flagged_seconds(load, view) == []


@pytest.mark.parametrize("load", SLOW)
def test_with_gpm_ranks_that_do_little_but_wait_for_a_slow_one_are_flagged(load):
    assert flagged_seconds(load, lambda each: each) == list(range(120, 180))


@VIEWS
def test_the_changes_from_load_to_load_fool_not_even_a_short_wait(view):
    detect = SymptomDetector(1, stalled_after=1.5)
    flagged = {mark["load"] for mark, each in RECORDED if detect(view(each)).gpus[0].flags}
    assert flagged >= set(HUNG)
    assert flagged.isdisjoint(SOUND)
