import os
import signal

import pytest

from gpumon.model import Driver, Gpu, Snapshot
from gpumon.recording.sources.catalog import KINDS
from gpumon.traces.sink import Sink
from tests.fakes.targets.fixtures import until

UUID = "GPU-00112233-4455-6677-8899-aabbccddeeff"


def feed_of(*gpus):
    times = iter(range(1, 10**9))
    return lambda: Snapshot(next(times), "node", Driver("up"), gpus)


def test_every_record_is_stored_exactly(cuda_process, recorder):
    target = cuda_process()
    session = recorder.start(target, kinds=frozenset(KINDS) - {"graphs"})
    until(lambda: session.progress().processes[0].start_ns)  # stacks refuse it before then
    target.do(
        "launch 5000", "copy 123456789012", "memset 64", "graph", "push step", "mark here", "pop", "sync"
    )
    session.stop()
    until(lambda: target.do("sync") and session.wait(0.01))
    rows = recorder.rows
    shape = "grid_x, grid_y, grid_z, block_x, block_y, block_z, registers, shared_bytes, stream, graph"
    totals = "count(*), sum(end_ns - start_ns)"
    assert rows(f"SELECT text, {totals}, {shape} FROM kernels JOIN names ON name = id GROUP BY 1") == [
        ("node", 3, 6000, 4, 3, 2, 128, 1, 1, 32, 1024, 7, 5),
        ("void saxpy<float>(float*, int)", 5000, 10**7, 4, 3, 2, 128, 1, 1, 32, 1024, 7, 0),
    ]
    assert rows("SELECT bytes, direction, source, destination, asynchronous FROM copies") == [
        (123456789012, 1, 2, 3, 1)
    ]
    assert rows("SELECT bytes, memory FROM memsets") == [(64, 3)]
    assert rows("SELECT text, thread FROM copies JOIN calls USING (correlation) JOIN names ON name = id") == [
        ("cuMemcpyHtoDAsync", target.pid)
    ]
    assert rows("SELECT DISTINCT kind FROM syncs") == [(4,)]
    assert rows("SELECT text, end_ns > start_ns FROM ranges JOIN names ON name = id") == [
        ("here", 0),
        ("step", 1),
    ]
    assert rows("SELECT * FROM devices") == [
        (0, UUID, "Fake H100", 9, 0, 132, 32, 2048, 32, 65536, 233472, 1024, 0, None)
    ]
    assert rows("SELECT 1 FROM kernels k, trace t WHERE k.start_ns < t.start_ns OR k.end_ns > t.end_ns") == []
    assert os.listdir(recorder.folder) == [recorder.path.name]


def test_only_the_chosen_kinds_are_recorded(cuda_process, recorder):
    target = cuda_process("work 1")
    recorder.start(target, kinds=frozenset({"copies"}))
    target.do("launch 1", "copy 5", "memset 5")
    assert recorder.finish().records == 1


def test_several_processes_share_one_file_and_one_refusal_spoils_nothing(cuda_process, recorder):
    targets = [cuda_process("work 1"), cuda_process("work 1"), cuda_process("profile")]
    session = recorder.start(*targets, duration_seconds=0.2)
    session.result()
    assert recorder.rows("SELECT DISTINCT pid FROM kernels ORDER BY 1") == sorted(
        (t.pid,) for t in targets[:2]
    )
    [(why,)] = recorder.rows(f"SELECT cut_short FROM processes WHERE pid = {targets[2].pid}")
    assert "another profiler" in why
    assert recorder.rows("SELECT count(*) FROM devices") == [(1,)]


def test_readings_of_the_traced_gpu_alone_are_stored(cuda_process, recorder):
    readings = {"power_watts": 70.5, "clock_hertz": {"sm": 2e9}, "sm_active_ratio": None}
    feed = feed_of(Gpu(0, "GPU-other", {"power_watts": 1}), Gpu(1, UUID, readings))
    recorder.record(cuda_process("work 1"), feed=feed)
    assert recorder.rows("SELECT DISTINCT device, reading, value FROM readings") == [
        (0, "power_watts", 70.5),
        (0, "clock_hertz.sm", 2e9),
    ]


@pytest.mark.parametrize("killed", [False, True])
def test_a_target_that_ends_leaves_a_trace_marked_as_cut_short(cuda_process, recorder, killed):
    target = cuda_process()
    session = recorder.start(target)
    target.do("launch 10")
    if killed:
        until(lambda: session.progress().records == 10)
        target.process.kill()
    else:
        target.send("exit 3")
    assert target.process.wait(30) == (-signal.SIGKILL if killed else 3)
    session.result()
    assert recorder.rows("SELECT cut_short, count(*) FROM processes, kernels") == [("the process ended", 10)]


def test_the_size_limit_ends_the_trace_and_frees_the_target(cuda_process, recorder):
    target = cuda_process("work 1")
    session = recorder.start(target, max_bytes=1 << 20)
    target.do("launch 50000")
    [traced] = session.result().processes
    assert "limit" in traced.cut_short
    assert traced.finalized
    assert recorder.rows("SELECT count(*) FROM kernels") == [(traced.records,)]
    assert 1 << 19 < recorder.path.stat().st_size <= 1 << 20


def test_a_sink_gets_named_batches_and_is_closed(cuda_process, recorder):
    class Counter(Sink):
        names, closed = set(), None

        def batch(self, batch):
            self.names |= {batch.names[index] for index in batch.columns["name"]}

        def close(self, processes):
            self.closed = processes

    traced = recorder.record(cuda_process("work 1"), sink=(sink := Counter()))
    assert sink.names == {"void saxpy<float>(float*, int)"}
    assert sink.closed == (traced,)
