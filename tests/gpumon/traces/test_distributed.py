"""The ranks and the collectives of PyTorch's files."""

import json

import pytest

from gpumon.traces.joining.files import load_together
from gpumon.traces.operations import Collective
from tests.gpumon.traces.profiles import event, loaded, operations

KERNEL = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
DESCRIPTION = {
    "Collective name": "_allgather_base",
    "In msg nelems": 100,
    "Out msg nelems": 200,
    "Group size": 2,
    "dtype": "BFloat16",
    "Process Group Name": "3",
    "Process Group Ranks": "[4, 6]",
    "Seq": 17,
}
DESCRIBED = Collective("_allgather_base", "bfloat16", 200, 400, "3", 2, (4, 6), sequence=17)


def launched(start=10, pid=40, **args):
    return [
        event("cuda_runtime", "cudaLaunchKernel", start, 2, pid=pid, tid=1, correlation=start),
        event("kernel", KERNEL, start + 5, 30, correlation=start, device=0, stream=7, **args),
    ]


def collectives(folder, events):
    trace = loaded(folder, events, baseTimeNanoseconds=10**18)
    return [each.collective for each in operations(trace, trace.gpu)]


def test_a_kernel_has_its_collective(tmp_path):
    assert collectives(tmp_path, launched(**DESCRIPTION) + launched(50)) == [DESCRIBED, None]


def test_an_older_file_describes_it_around_the_launch(tmp_path):
    shapes = {"Input Dims": [[4, 8]], "Input type": ["long"]}
    around = [
        event("cpu_op", "record_param_comms", 8, 6, pid=40, tid=1, **DESCRIPTION),
        event("user_annotation", "nccl:_all_gather_base", 9, 4, pid=40, tid=1, **shapes),
        event("user_annotation", "nccl:all_reduce", 49, 4, pid=40, tid=1, **shapes),
        event("user_annotation", "nccl:broadcast", 89, 4, pid=40, tid=2),
    ]
    found = collectives(tmp_path, around + launched(10) + launched(50) + launched(90))
    assert found == [DESCRIBED, Collective("allreduce", "int64", input_bytes=256), None]


@pytest.mark.parametrize(
    ("written", "size", "ranks"),
    [
        ("[0, 8, 16, ..., 1016]", 128, range(0, 1024, 8)),
        ("[0, 1, 2, ...]", 64, range(64)),
        ("[0, 1, 2, ..., 99]", 64, ()),
        ("[0, 1, 5, ..., 63]", 64, ()),
        ("[0, 1]", 4, ()),
        ("[]", 4, ()),
    ],
)
def test_a_long_group_is_known_only_if_its_ranks_are_evenly_spaced(tmp_path, written, size, ranks):
    args = DESCRIPTION | {"Process Group Ranks": written, "Group size": size}
    assert collectives(tmp_path, launched(**args))[0].group_ranks == ranks


@pytest.mark.parametrize("nonsense", [-1, 10**30, 1.5, None, [], {"a": 1}, "many"])
def test_a_value_that_makes_no_sense_is_unknown(tmp_path, nonsense):
    args = DESCRIPTION | dict.fromkeys(("In msg nelems", "Group size", "Seq", "Dst Rank"), nonsense)
    trace = loaded(tmp_path, launched(**args), distributedInfo={"rank": nonsense, "world_size": nonsense})
    (found,) = operations(trace, trace.gpu)
    assert found.collective == DESCRIBED._replace(input_bytes=None, group_size=None, sequence=None)
    assert [(each.rank, each.job) for each in trace.processes] == [(None, None)]


def profile(path, rank, start=10, **about):
    about["distributedInfo"] = {"rank": rank, "world_size": 4}
    path.write_text(json.dumps({**about, "traceEvents": launched(start + rank)}))


@pytest.mark.parametrize(("about", "hosts"), [({}, [None, None]), ({"host_name": "n"}, ["n"])])
def test_ranks_that_each_call_their_gpu_0_have_a_device_each(tmp_path, about, hosts):
    for name, rank in ("a", 2), ("b", 0), ("copy of b", 0):
        profile(tmp_path / name, rank, **about)
    trace = load_together([tmp_path])
    assert [(each.rank, each.world_size, each.job) for each in trace.processes] == [
        (rank, 4, "PyTorch (4 ranks)") for rank in (0, 2)
    ]
    assert [[user.rank for user in trace.users_of(device)] for device in trace.devices] == [[0], [2]]
    assert (list(trace.hosts.values()), trace.gpu.start.tolist()) == (hosts, [5000, 7000])


@pytest.mark.parametrize("first", [10, 4964], ids=["apart", "one rank's next overlaps another's last"])
def test_of_a_profilers_cycles_the_last_is_taken(tmp_path, first):
    for rank in 0, 2:
        for start in first, 5000:
            profile(tmp_path / f"{rank}.{start}.json", rank, start)
    trace = load_together([tmp_path])
    assert (trace.origin_ns, len(trace.gpu)) == (5_000_000, 2)
    assert f"0.{first}.json" in trace.notes[0] and f"2.{first}.json" in trace.notes[0]
