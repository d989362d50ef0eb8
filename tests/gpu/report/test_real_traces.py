"""Records programs on a real GPU. With `--basetemp DIR`, DIR/traces gets what tests/data/traces keeps."""

import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gpumon.analysis import recorded

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("traces", numbered=False)


@pytest.fixture(scope="module")
def planted(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("build") / "planted"
    subprocess.run([program("nvcc"), "-O2", "-arch=native", "-o", path, HERE / "planted.cu"], check=True)
    return path


def trace(path, *command):
    gpumon = [
        sys.executable,
        "-m",
        "gpumon_cli",
        "trace",
        "-o",
        path,
        "--record",
        "kernels,copies,memsets,sync",
    ]
    return subprocess.run(
        [*gpumon, "--", *command], check=True, stdout=subprocess.PIPE, text=True, timeout=40
    ).stdout


@cache
def trace_both_forms(folder, planted, rule):
    paths = folder / f"{rule}.gpumon", folder / f"{rule}-fixed.gpumon"
    trace(paths[0], planted, rule)
    trace(paths[1], planted, rule, "fixed")
    return paths


@pytest.mark.parametrize("rule", recorded.PLANTED)
def test_a_planted_problem_ranks_first_and_its_fix_gains_no_more_than_the_bound(folder, planted, rule):
    trace_both_forms(folder, planted, rule)
    recorded.check_planted(folder, rule, noise_ratio=0.02)


def test_occupancy_equals_cudas(folder, planted):
    lines = trace(folder / "occupancy.gpumon", planted, "occupancy").splitlines(keepends=True)
    (folder / "occupancy.txt").write_text("".join(line for line in lines if line.startswith("blocks per SM")))
    recorded.check_occupancy(folder)


@needs_torch
def test_kernel_totals_equal_the_pytorch_profilers(folder):
    subprocess.run(
        [sys.executable, HERE / "training.py", folder / "pytorch.json.gz", folder / "pytorch-totals.json"],
        check=True,
    )
    recorded.check_profiler_totals(folder)
