import pytest

from gpumon.errors import NotFoundError
from gpumon.model import Driver, Gpu, MigInstance, Process, Snapshot

NODE = Snapshot(
    0,
    "node",
    Driver("up"),
    (
        Gpu(0, "GPU-aa", {"pci_bus_id": "00000000:3B:00.0", "serial": "77"}),
        Gpu(1, "GPU-bb", {"pci_bus_id": "0000000F:01:00.0", "serial": "77"}),
        Gpu(2, None, {}, "lost"),
    ),
)


@pytest.mark.parametrize(
    ("identifiers", "indexes"),
    [
        (["2", "0", "0"], [0, 2]),
        (["gpu-BB"], [1]),
        (["77"], [0, 1]),
        (["0000:3b:00.0"], [0]),
        (["3b:00.0"], [0]),
        (["f:01:00.0"], [1]),
    ],
)
def test_gpus_are_chosen_by_any_of_their_names_and_come_in_index_order(identifiers, indexes):
    assert [gpu.index for gpu in NODE.select(identifiers).gpus] == indexes


@pytest.mark.parametrize("identifier", ["3", "", "-1", "01:00.0", ":", "None", "GPU-"])
def test_an_unknown_gpu_is_named(identifier):
    with pytest.raises(NotFoundError, match=f"no GPU '{identifier}'"):
        NODE.gpu(identifier)


def test_gpus_may_be_chosen_by_integers_and_a_string_is_one_name():
    assert NODE.select([1, 0]) == NODE.select(["0", "1"])
    assert NODE.select(1) == NODE.select("1") == NODE.select(["1"])
    with pytest.raises(NotFoundError, match="no GPU '01'"):
        NODE.select("01")


FIRST_RELEASE = {
    Snapshot: "timestamp_seconds host driver gpus health demo",
    Driver: "state error version cuda_version",
    Gpu: "index uuid readings state error last_sample_timestamp_seconds absent processes mig xids health "
    "allocations flags",
    MigInstance: "gpu_instance compute_instance uuid profile readings",
    Process: "pid gpu kinds gpu_instance compute_instance memory_used_bytes utilization_ratio "
    "memory_utilization_ratio encoder_utilization_ratio decoder_utilization_ratio name "
    "start_timestamp_seconds cpu_seconds_total cpu_cores resident_memory_bytes uid user container pod "
    "namespace slurm_job",
}


@pytest.mark.parametrize("record", FIRST_RELEASE)
def test_a_public_records_new_fields_come_last(record):
    released = tuple(FIRST_RELEASE[record].split())
    assert record._fields[: len(released)] == released
