"""Stock models on a real GPU, from tests/data/traces/stock.tar.xz."""

import json
import statistics
import tarfile

import pytest

from gpumon.analysis.advice import advise
from gpumon.analysis.summary import summarise
from gpumon.traces.loading import load
from tests.gpumon.analysis.traces import REAL


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with tarfile.open(REAL / "stock.tar.xz") as archive:
        archive.extractall(folder)
    return folder


def own_step_seconds(folder, form):
    return statistics.median(json.loads((folder / f"{form}.json").read_text())["step_seconds"])


def test_compiling_a_resnet_gains_within_the_bound_and_the_finding_goes(folder):
    first = advise(load(folder / "resnet18.gpumon")).findings[0]
    gain = own_step_seconds(folder, "resnet18") - own_step_seconds(folder, "resnet18-compiled")
    assert (first.rule, first.location.function) == ("unfused-kernels", "loss_of")
    assert first.max_saving_seconds_per_step / 2 < gain <= first.max_saving_seconds_per_step
    assert first.rule not in [
        each.rule for each in advise(load(folder / "resnet18-compiled.gpumon")).findings
    ]


def test_the_step_with_no_marks_is_the_jobs_own(folder):
    trace, ends = (
        load(folder / "resnet18.gpumon"),
        json.loads((folder / "resnet18.json").read_text())["step_ends"],
    )
    ends = [end for end in ends if trace.start <= end * 1e9 - trace.origin_ns <= trace.end]
    own = (ends[-1] - ends[0]) / (len(ends) - 1)
    assert summarise(trace).steps.mean_seconds == pytest.approx(own, rel=0.02)


def test_counters_tell_gpt2s_unaligned_products_from_its_softmax(folder):
    trace = load(folder / "gpt2.why.gpumon")
    bounds = {(row.kind, row.bound_by) for row in summarise(trace).kernel_activity}
    assert ("reduction", "dram") in bounds and ("matmul", "dram") not in bounds
    assert [each.rule for each in advise(trace).findings] == ["unfused-kernels", "unaligned-gemm"]


def test_jaxs_own_profile_has_its_steps_and_blames_no_line_of_jax(folder):
    trace = load(folder / "jax.json.gz")
    first = advise(trace).findings[0]
    assert summarise(trace).steps.count == 8
    assert (first.rule, first.location) == ("blocking-sync", None)
    assert "float()" in first.fix_pytorch
