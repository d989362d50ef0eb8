"""A process whose GPU's counters are recorded, by the real sampler on a fake of CUPTI."""

import time

from gpumon.model import Driver, Gpu, Process, Snapshot
from tests.fakes.targets.fixtures import until

VALUES = "engine_ppm, sm_ppm, tensor_ppm, dram_read_ppm, dram_write_ppm, pcie_read_bytes, pcie_write_bytes"
BUSY_ROW = (1000000, 900000, 600000, 200000, 100000, 4096, 512)


class Node:
    """A feed whose GPUs a test sets. Unless it is `frozen`, each snapshot is fresh."""

    def __init__(self):
        self.gpus, self.frozen, self.version, self.latest = [], False, "580.65.06", None

    def place(self, *processes, index=0, **fields):
        listed = tuple(Process(each.pid, index, uid=each.uid) for each in processes)
        gpu = Gpu(index, f"GPU-{index}", {"model": "Fake"}, processes=listed)._replace(**fields)
        self.gpus = [*(each for each in self.gpus if each.index != index), gpu]

    def __call__(self):
        if not self.frozen:
            now = time.time()
            gpus = tuple(gpu._replace(last_sample_timestamp_seconds=now) for gpu in self.gpus)
            self.latest = Snapshot(now, "node", Driver("up", version=self.version), gpus)
        return self.latest


class CountedJob:
    """A process on GPU 0, and its recording."""

    def __init__(self, process, recorder):
        self.process, self.recorder, self.node = process, recorder, Node()
        self.node.place(process)

    def start(self, also=(), **settings):
        kinds = frozenset({"counters", "ticks", *also})
        self.session = self.recorder.start(self.process, kinds=kinds, feed=self.node, **settings)
        return self

    def wait_for_samples(self, where="1"):
        until(lambda: self.session.wait(0.02) or self.note() or self.values(where))
        return self

    def note(self):
        return self.session.progress().processes[0].note

    def values(self, where="1"):
        if not self.recorder.rows("SELECT 1 FROM sqlite_master WHERE name = 'counters'"):
            return []
        return self.recorder.rows(f"SELECT DISTINCT {VALUES} FROM counters WHERE {where}")

    def finish(self):
        """Returns the note. Whatever became of the counters, the other source went on."""
        process = self.recorder.finish()
        assert process.cut_short is None and self.recorder.rows("SELECT 1 FROM ticks")
        return process.note

    def record(self, **settings):
        return self.start(**settings).wait_for_samples().finish()
