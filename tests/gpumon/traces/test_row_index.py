"""An index must find what a mask would."""

import numpy as np
import pytest

from gpumon.traces.loading import load
from gpumon.traces.row_index import RowIndex
from gpumon.traces.sampled import COUNTERS, STACKS
from tests.fakes.ranks import SyntheticJob

KEYS = [[], [7], [0, 1, 2], [-1, 255], [5, 70_000, 2**40], [-(2**63), 0, 2**63 - 1], list(range(300))]


@pytest.mark.parametrize("keys", KEYS)
def test_an_index_finds_the_rows_that_a_mask_does_in_the_same_order(keys):
    random = np.random.default_rng(len(keys))
    column = random.choice(np.array(keys, np.int64), 500 * bool(keys))
    index, rows = RowIndex(column), np.arange(len(column))
    for size in 0, 1, 1, 1, 2, 2, 3, 5, 2000:
        wanted = random.choice(np.array([*keys, 999], np.int64), size)
        assert rows[index.rows(wanted.tolist())].tolist() == rows[np.isin(column, wanted)].tolist()


def test_each_device_and_process_has_its_own_part_of_a_trace(tmp_path):
    job = SyntheticJob(ranks=3, workers=2, kernels=True, seconds=0.5)
    trace = load(*job.write(tmp_path))
    assert len(trace.devices) == 3
    for rank, device in enumerate(trace.devices):
        (process,) = trace.users_of(device)
        assert (process.rank, trace.devices_of(process)) == (rank, [device])
        assert [each.pid - job.pid_of(rank) for each in trace.family_of([process])] == [0, 1, 2]
        work = trace.gpu[trace.running_on(trace.gpu, lambda lane, own=device.id: lane.device == own)]
        assert trace.work_on(device).start.tolist() == work.start.tolist() != []
        cpu = trace.cpu[trace.lane_processes[trace.cpu.lane] == process.id]
        assert trace.cpu_of([process]).start.tolist() == cpu.start.tolist() != []
        assert trace.readings_of(device)["power_watts"] is trace.readings[device.id, "power_watts"]
        assert set(trace.samples[COUNTERS].where("device", device.id)["device"]) == {device.id}
        assert set(trace.samples[STACKS].where("process", process.id)["process"]) == {process.id}
