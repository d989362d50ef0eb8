"""The advice for a GPU that is busy. Times here are microseconds."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumon.analysis.advice import advise
from gpumon.analysis.rules import fusion, products
from gpumon.analysis.rules import kernels as launch_rules
from gpumon.analysis.rules.rule import Activity
from gpumon.traces.loading import load
from tests.gpumon.analysis.kernels import (
    ADD,
    BATCH_NORM,
    FLASH,
    FLOAT32,
    FLOAT32_CONVOLUTION,
    LAYOUT,
    LOG_SOFTMAX,
    MEAN,
    PRODUCT,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    TF32,
    TF32_CONVOLUTION,
    UNALIGNED,
    foreach,
)
from tests.gpumon.analysis.traces import Writer

ATTENTION = [(PRODUCT, 100), (ADD, 100), (SOFTMAX, 200), (ADD, 50), (PRODUCT, 100)]
ADAM = [(foreach("BinaryOpScalarFunctor"), 100), (foreach("PointwiseOpScalarFunctor"), 100)]
VOLTA = {"compute_major": 7}


@pytest.fixture
def trace(tmp_path):
    return Writer(tmp_path / "run.gpumon")


def run(trace, step, device=None, **launch):
    """The kernels of one step, back to back, on an H100 or on the device whose columns are given."""
    for name, length in step:
        trace.kernel(trace.last, length, name, **launch)
    for column, value in (device or {}).items():
        trace.database.execute(f"UPDATE devices SET {column} = ?", (value,))
    return advise(trace.load()).findings


def savings(findings):
    return [(found.rule, round(found.max_saving_seconds * 1e6)) for found in findings]


def profile(path, launches):
    """A PyTorch profile in which each kernel is launched by an operator with these input shapes."""
    events = []
    for number, (operator, shapes, kernel, length) in enumerate(launches, 1):
        host = {"ph": "X", "pid": 100, "tid": 100}
        start = 100 + sum(each[-1] for each in launches[: number - 1])
        inputs = {"Input Dims": shapes, "Input type": ["c10::BFloat16"] * len(shapes)}
        link = {"correlation": number, "device": 0, "stream": 7}
        category = "cpu_op" if shapes else "user_annotation"
        events += [
            host | {"cat": category, "name": operator, "ts": number * 10, "dur": 8, "args": inputs},
            host
            | {
                "cat": "cuda_runtime",
                "name": "cudaLaunchKernel",
                "ts": number * 10 + 2,
                "dur": 4,
                "args": link,
            },
            host | {"cat": "kernel", "name": kernel, "ts": start, "dur": length, "args": link},
        ]
    path.write_text(json.dumps({"traceEvents": events}))
    return advise(load(path)).findings


def test_unaligned_products_are_bounded_by_their_time(trace):
    (finding,) = run(trace, [(PRODUCT, 600), (UNALIGNED, 300), (FLASH, 100)])
    assert savings([finding]) == [("unaligned-gemm", 300)]
    assert "align1" in finding.explanation and "dimension" not in finding.evidence


def test_the_vocabulary_is_named_though_the_count_of_tokens_is_unaligned_too(tmp_path):
    shapes = [[[4092, 768], [768, 50257]], [[4092, 50257], [50257, 768]], [[50257, 4092], [4092, 768]]]
    (finding,) = profile(tmp_path / "run.json", [("aten::mm", each, UNALIGNED, 1000) for each in shapes])
    assert finding.evidence["dimension"] == 50257
    assert finding.fix_pytorch.startswith("Pad the dimension of 50,257 to 50,304")


def test_attentions_unaligned_products_are_not_told_to_pad_a_vocabulary(tmp_path):
    unfused, unaligned = profile(
        tmp_path / "run.json",
        [
            ("aten::bmm", [[96, 197, 64], [96, 64, 197]], UNALIGNED, 1000),
            ("aten::_softmax", [[96, 197, 197]], SOFTMAX, 1000),
            ("aten::bmm", [[96, 197, 197], [96, 197, 64]], UNALIGNED, 1000),
        ],
    )
    assert savings([unfused, unaligned]) == [("unfused-kernels", 3000), ("unaligned-gemm", 2000)]
    assert "length, 197," in unaligned.fix_pytorch and "vocabulary" not in unaligned.fix_pytorch


@pytest.mark.parametrize(
    ("step", "device", "saving", "fix"),
    [
        ([(FLOAT32, 600), (ADD, 400)], {}, 600, "set_float32_matmul_precision"),
        ([(FLOAT32, 600), (PRODUCT, 200), (PRODUCT, 200)], {}, 600, "set_float32_matmul_precision"),
        ([(FLOAT32, 600), (ADD, 400)], {"compute_major": None}, 600, "set_float32_matmul_precision"),
        ([(FLOAT32_CONVOLUTION, 600), (ADD, 400)], {}, 600, "cudnn.allow_tf32"),
        ([(FLOAT32, 600), ("loop_add_fusion", 400)], {}, 600, "jax_default_matmul_precision"),
        ([("volta_sgemm_128x64_nt", 600), (ADD, 400)], VOLTA, 800, "torch.float16"),
        ([("volta_sgemm_128x64_nt", 600), ("loop_add_fusion", 400)], VOLTA, 800, "jnp.float16"),
        ([("volta_dgemm_128x64_nn", 600), (ADD, 400)], {}, 800, "These are float64"),
    ],
)
def test_the_way_to_the_tensor_cores_fits_the_gpu_the_type_and_the_framework(
    trace, step, device, saving, fix
):
    (finding,) = run(trace, step, device)
    assert savings([finding]) == [("no-tensor-cores", saving)]
    assert fix in finding.fix_pytorch


@pytest.mark.parametrize(
    ("step", "device"),
    [
        ([(TF32, 600), (ADD, 400)], {}),
        ([(FLOAT32_CONVOLUTION, 600), (TF32_CONVOLUTION, 100), (TF32_CONVOLUTION, 100)], {}),
        ([("void gemv2T_kernel_val<int, int, float, float, float, 128>(int)", 1000)], {}),
        ([(FLOAT32, 10)] * 10, {}),
        ([("maxwell_sgemm_128x64_nn", 1000)], {"compute_major": 6}),
        ([("volta_sgemm_128x64_nt", 1000)], VOLTA | {"model": "NVIDIA GeForce GTX 1660"}),
    ],
)
def test_tensor_cores_are_not_advised_where_they_are_used_absent_or_useless(trace, step, device):
    assert run(trace, step, device) == []


@pytest.mark.parametrize("waits", [False, True])
def test_faster_kernels_save_nothing_while_the_host_sets_the_pace(trace, waits):
    for launch in range(500):
        trace.call(launch * 100, 4, "cudaLaunchKernel", correlation=launch + 1)
        trace.kernel(launch * 100 + 5, 60, FLOAT32, correlation=launch + 1)
        if waits:
            trace.call(launch * 100 + 10, 60, "cudaStreamSynchronize")
    assert dict(savings(advise(trace.load()).findings)).get("no-tensor-cores") == (30_000 if waits else None)


@pytest.mark.parametrize(("launch", "saving"), [(99, 0), (5, 57_000)])
def test_kernels_between_a_loaders_gaps_count_only_as_far_as_the_host_was_ahead(trace, launch, saving):
    """A step has 200 kernels of 100 µs, which are launched `launch` µs apart."""
    for step in range(3):
        for number in range(200):
            correlation = step * 200 + number + 1
            trace.call(step * 40_000 + number * launch, 4, "cudaLaunchKernel", correlation=correlation)
            trace.kernel(step * 40_000 + 5 + number * 100, 100, FLOAT32, correlation=correlation)
    found = dict(savings(advise(trace.load()).findings))
    assert found.get("no-tensor-cores", 0) == pytest.approx(saving, rel=0.06)


def test_a_slow_product_counts_if_the_host_waits_only_for_the_kernels_that_queued_behind_it(trace):
    """The host is slow for 10 ms, launches a product and then a kernel, and waits for that kernel."""
    launches = [(n * 100, n * 100 + 5, 10, FLASH) for n in range(100)]
    launches += [
        (10_000, 10_005, 6000, UNALIGNED),
        (16_000, 16_005, 10, FLASH),
        (16_005, 16_015, 7000, FLASH),
    ]
    for step in range(3):
        at = step * 23_100
        for number, (called, start, length, name) in enumerate(launches, 1 + step * len(launches)):
            trace.call(at + called, 4, "cudaLaunchKernel", correlation=number)
            trace.kernel(at + start, length, name, correlation=number)
        trace.call(at + 16_010, 7010, "cudaStreamSynchronize")
    assert dict(savings(advise(trace.load()).findings))["unaligned-gemm"] == 18_000


def test_a_kernel_that_another_stream_hides_saves_only_the_rest(trace):
    trace.kernel(0, 1000, FLOAT32)
    trace.kernel(0, 700, FLASH, stream=8)
    (finding,) = advise(trace.load()).findings
    assert savings([finding]) == [("no-tensor-cores", 300)]
    assert "ran for 1.00 ms" in finding.explanation and "The bound is less" in finding.explanation


@pytest.mark.parametrize(
    ("step", "saving", "fixes"),
    [
        ([(PRODUCT, 600), (ADD, 100), (MEAN, 100), (ADD, 100), (PRODUCT, 100), (ADD, 50)], 300, ["compile"]),
        ([(LAYOUT, 100), (TF32_CONVOLUTION, 600), (BATCH_NORM, 200), (ADD, 100)], 400, ["compile"]),
        ([("triton_poi_fused_add_0", 50), (PRODUCT, 600), (LOG_SOFTMAX, 200), (ADD, 100)], 300, ["breaks"]),
        ([(PRODUCT, 450), *ATTENTION, (PRODUCT, 450)], 550, ["sdpa"]),
        (
            [(PRODUCT, 450), *[(PRODUCT, 50)] * 2, (SOFTMAX_BACKWARD, 200), *[(PRODUCT, 50)] * 2],
            400,
            ["sdpa"],
        ),
        ([(PRODUCT, 800), *ADAM], 200, ["fused=True"]),
        ([*ATTENTION, (ADD, 30), (ADD, 30), (PRODUCT, 500), *ADAM], 810, ["sdpa", "fused=True", "compile"]),
    ],
)
def test_unfused_kernels_get_the_fixes_that_fit_them(trace, step, saving, fixes):
    (finding,) = run(trace, step)
    assert savings([finding]) == [("unfused-kernels", saving)]
    markers = {
        "compile": "`torch.compile`",
        "breaks": "graph_breaks",
        "sdpa": "sdpa",
        "fused=True": "fused=True",
    }
    places = {fix: finding.fix_pytorch.find(marker) for fix, marker in markers.items()}
    assert sorted((fix for fix in places if places[fix] >= 0), key=places.get) == fixes


@pytest.mark.parametrize(
    "step",
    [
        [(PRODUCT, 300), (ADD, 200), (FLASH, 300), (ADD, 200)],
        [(PRODUCT, 950), (ADD, 30), (ADD, 30)],
        [
            (PRODUCT, 100),
            ("triton_per_fused__softmax_1", 300),
            ("triton_poi_fused_mul_2", 300),
            (PRODUCT, 100),
        ],
        [("triton_poi_fused_add_0", 500), (PRODUCT, 300), (MEAN, 100), (ADD, 100)],
        [("gemm_fusion_dot", 100), ("input_reduce_fusion", 300), ("loop_add_fusion", 300), (PRODUCT, 100)],
        [(PRODUCT, 300), (LOG_SOFTMAX, 300), (PRODUCT, 300)],
        [(PRODUCT, 500), (SOFTMAX, 5), (PRODUCT, 500)],
        [(PRODUCT, 300), (SOFTMAX, 300), ("gatherTopK", 10), (PRODUCT, 300)],
        [(PRODUCT, 500), *ADAM, (foreach("FusedAdamMathFunctor"), 300)],
        [(PRODUCT, 500), *[(foreach("BinaryOpListAlphaFunctor"), 100)] * 5],
    ],
)
def test_kernels_that_are_fused_already_or_have_no_neighbour_are_left_alone(trace, step):
    assert run(trace, step) == []


def test_kernels_on_different_streams_are_no_chain(trace):
    for stream, (name, length) in enumerate(ATTENTION):
        trace.kernel(trace.last, length, name, stream=stream)
    assert advise(trace.load()).findings == []


def test_an_optimizers_eager_kernels_need_a_fused_optimizer_and_no_compiled_model(tmp_path):
    launches = [("aten::mm", [[8, 8]], PRODUCT, 600), *[("Optimizer.step#Adam.step", [], ADD, 200)] * 2]
    (finding,) = profile(tmp_path / "run.json", launches)
    assert finding.fix_pytorch.startswith("Pass `fused=True`") and "torch.compile" not in finding.fix_pytorch


@pytest.mark.parametrize(
    ("unaligned", "expected"),
    [
        (300, [("unfused-kernels", 700), ("unaligned-gemm", 300)]),
        (500, [("unaligned-gemm", 500), ("unfused-kernels", 400)]),
    ],
)
def test_the_compilers_bound_allows_for_the_products_that_it_pads(trace, unaligned, expected):
    assert savings(run(trace, [(UNALIGNED, unaligned), (ADD, 200), (ADD, 200), (FLASH, 300)])) == expected


def test_whenever_compiling_ranks_first_its_bound_has_the_products_and_says_so(trace):
    first, _ = run(trace, [(UNALIGNED, 450), (ADD, 200), (ADD, 200), (LAYOUT, 100)])
    assert savings([first]) == [("unfused-kernels", 950)]
    assert "The bound adds 550 µs of layout conversions and unaligned products." in first.explanation


@pytest.mark.parametrize(
    ("name", "expected"),
    [("mine", [("small-grid", 969)]), (PRODUCT, [("small-grid", 750)]), (BATCH_NORM, [])],
)
def test_a_small_grid_counts_only_as_far_as_a_larger_one_could_help(trace, name, expected):
    assert savings(run(trace, [(name, 1000)], grid=33)) == expected


@pytest.mark.parametrize(
    ("rule", "launch"),
    [
        (products.UNALIGNED_GEMM, {"name": UNALIGNED}),
        (products.NO_TENSOR_CORES, {"name": FLOAT32}),
        (fusion.UNFUSED_KERNELS, {"name": ADD}),
        (launch_rules.SMALL_GRID, {"grid": 4}),
        (launch_rules.OCCUPANCY_REGISTERS, {"registers": 128}),
    ],
)
def test_a_rule_points_at_the_launches_at_fault(trace, rule, launch):
    for number, row in enumerate([{}, launch, launch, {}]):
        trace.kernel(number * 100, 100, **row)
    loaded = trace.load()
    hit = rule.check(Activity(loaded, loaded.devices[0], loaded.gpu))
    assert hit.culprits.tolist() == [False, True, True, False]


def test_throttling_ranks_below_a_smaller_finding_whose_fix_is_proven(trace):
    trace.kernel(0, 9000)
    for sample in range(10):
        trace.reading(sample * 1000, "clock_event_active.power_cap", True)
    assert savings(run(trace, [(FLOAT32, 1000)])) == [("no-tensor-cores", 1000), ("throttling", 10_000)]


names = st.sampled_from([ADD, PRODUCT, UNALIGNED, FLOAT32, SOFTMAX, SOFTMAX_BACKWARD, LAYOUT, *dict(ADAM)])
launches = st.tuples(st.integers(0, 3000), st.sampled_from([0, 1, 30, 700]), names, st.integers(7, 8))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(launches, max_size=12), st.sampled_from([{}, VOLTA]))
def test_no_bound_exceeds_the_time_there_was(tmp_path_factory, drawn, device):
    trace = Writer(tmp_path_factory.mktemp("any") / "run.gpumon")
    for *launch, stream in drawn:
        trace.kernel(*launch, stream=stream)
    for finding in run(trace, [], device):
        assert 0 < finding.max_saving_ratio <= 1
        assert finding.start_seconds < finding.end_seconds
