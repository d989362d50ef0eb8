"""What must hold of traces from a real GPU, whether just recorded or kept in tests/data/traces."""

import json
import re

import pytest

from gpumon.analysis.advice import advise
from gpumon.analysis.occupancy import occupancy
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load
from gpumon.traces.model import seconds

PLANTED = [
    "launch-bound",
    "gpu-gaps",
    "pageable-copies",
    "synchronous-copies",
    "small-copies",
    "no-copy-overlap",
    "blocking-sync",
    "small-grid",
    "occupancy-block-size",
    "occupancy-registers",
    "occupancy-shared-memory",
]


def check_planted(folder, rule, noise_ratio=0):
    planted, fixed = load(folder / f"{rule}.gpumon"), load(folder / f"{rule}-fixed.gpumon")
    first = advise(planted).findings[0]
    before, after = (seconds(trace.gpu.end.max() - trace.gpu.start[0]) for trace in (planted, fixed))
    print(f"{rule}: {before:.4f} s, fixed {after:.4f} s, bound {first.max_saving_seconds:.4f} s")
    assert first.rule == rule
    assert rule not in [finding.rule for finding in advise(fixed).findings]
    assert before - after <= first.max_saving_seconds + noise_ratio * before
    assert after < 0.9 * before


def check_occupancy(folder):
    trace = load(folder / "occupancy.gpumon")
    ours = [occupancy(trace.operations[number], trace.devices[0]) for number in trace.gpu.operation]
    theirs = re.findall(r"blocks per SM: (\d+)", (folder / "occupancy.txt").read_text())
    assert [fit.blocks_per_sm for fit in ours] == list(map(int, theirs))
    assert {fit.limit for fit in ours} == {"warps", "block size", "registers", "shared memory"}


def check_profiler_totals(folder):
    """The file of totals is torch's own table: calls and microseconds for each name."""
    theirs = json.loads((folder / "pytorch-totals.json").read_text())
    summary = summarise(load(folder / "pytorch.json.gz"))
    kernels = {name: row for name, row in theirs.items() if not name.startswith(("Memcpy", "Memset"))}
    assert len(kernels) > 10
    assert {row.name: [row.calls, row.total_seconds * 1e6] for row in summary.kernels} == {
        name: pytest.approx(row, rel=1e-6) for name, row in kernels.items()
    }
    copied = sum(time for name, (_, time) in theirs.items() if name not in kernels)
    assert sum(row.total_seconds for row in summary.copies) * 1e6 == pytest.approx(copied, rel=1e-6)
