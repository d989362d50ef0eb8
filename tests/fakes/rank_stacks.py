"""The Python stacks of the made-up job in ranks.py, by what a thread is doing."""

from typing import NamedTuple

from gpumon.traces.sampled import Frame

_TORCH, _PYTHON = "/venv/lib/python3.12/site-packages/torch", "/usr/lib/python3.12"
_LAYER_LINES = 24


class Line(NamedTuple):
    file: str
    function: str
    line: int
    synchronises: bool = False
    text: str | None = None


PLANTED = {
    "loader": Line("/job/data.py", "read_shard", 31, text="shard = bucket.read(name)"),
    "forward": Line("/job/model.py", "Model.forward", 58, text="mask = build_mask(lengths)"),
    "backward": Line("/job/model.py", "Clip.backward", 17, text="limit = search_limit(history)"),
    "checkpoint": Line("/job/train.py", "train", 52, text="torch.save(model.state_dict(), path)"),
    "stuck": Line("/job/data.py", "read_shard", 29, text="lock.acquire()"),
    "other_collective": Line("/job/train.py", "train", 55, text="dist.barrier()"),
}
WAITING = Line("/job/train.py", "train", 49, synchronises=True, text="total += loss.item()")


def _train(line):
    return Line("/job/train.py", "<module>", 80), Line("/job/train.py", "main", 74), line


def _at(number):
    return _train(Line("/job/train.py", "train", number))


def _torch(file, function, line):
    return Line(f"{_TORCH}/{file}", function, line)


def _python(file, function, line):
    return Line(f"{_PYTHON}/{file}", function, line)


_CALL = (
    _torch("nn/modules/module.py", "Module._wrapped_call_impl", 1779),
    _torch("nn/modules/module.py", "Module._call_impl", 1790),
)
_MODEL = (
    *_at(45),
    *_CALL,
    _torch("nn/parallel/distributed.py", "DistributedDataParallel.forward", 1699),
    _torch("nn/parallel/distributed.py", "DistributedDataParallel._run_ddp_forward", 1524),
    *_CALL,
)
_BLOCK = (*_MODEL, Line("/job/model.py", "Model.forward", 61), *_CALL)
_NEXT = (*_at(43), _torch("utils/data/dataloader.py", "_BaseDataLoaderIter.__next__", 741))
_DATASET = (
    _torch("utils/data/_utils/fetch.py", "_MapDatasetFetcher.fetch", 54),
    Line("/job/data.py", "Shards.__getitem__", 44),
)
_THREAD = (
    _python("threading.py", "Thread._bootstrap", 1030),
    _python("threading.py", "Thread._bootstrap_inner", 1073),
    _python("threading.py", "Thread.run", 1010),
)
_FORKED = (
    *_at(43),
    _torch("utils/data/dataloader.py", "DataLoader.__iter__", 495),
    _torch("utils/data/dataloader.py", "_MultiProcessingDataLoaderIter.__init__", 1192),
    _python("multiprocessing/process.py", "BaseProcess.start", 121),
    _python("multiprocessing/popen_fork.py", "Popen._launch", 71),
    _python("multiprocessing/process.py", "BaseProcess._bootstrap", 314),
    _python("multiprocessing/process.py", "BaseProcess.run", 108),
)
_STACKS = {
    "load": [(*_NEXT, _torch("utils/data/_utils/collate.py", "collate_tensor_fn", 275))],
    "slow_loader": [(*_NEXT, *_DATASET, PLANTED["loader"])],
    "stuck": [(*_NEXT, *_DATASET, PLANTED["stuck"])],
    "forward": [
        (
            *_BLOCK,
            Line("/job/model.py", "Block.forward", 25 + number),
            *_CALL,
            _torch("nn/modules/linear.py", "Linear.forward", 134),
        )
        for number in range(_LAYER_LINES)
    ],
    "slow_forward": [(*_MODEL, PLANTED["forward"])],
    "backward": [
        (
            *_at(46),
            _torch("_tensor.py", "Tensor.backward", 631),
            _torch("autograd/__init__.py", "backward", 381),
            _torch("autograd/graph.py", "_engine_run_backward", 869),
        )
    ],
    "slow_backward": [(_torch("autograd/function.py", "BackwardCFunction.apply", 317), PLANTED["backward"])],
    "optimizer": [
        (
            *_at(47),
            _torch("optim/optimizer.py", "wrapper", 533),
            _torch("optim/adam.py", "Adam.step", 248),
            _torch("optim/adam.py", "_multi_tensor_adam", line),
        )
        for line in range(700, 708)
    ],
    "item": [_train(WAITING)],
    "checkpoint": [
        (
            *_train(PLANTED["checkpoint"]),
            _torch("serialization.py", "save", 1003),
            _torch("serialization.py", "_save", 1313),
        )
    ],
    "other_collective": [
        (
            *_train(PLANTED["other_collective"]),
            _torch("distributed/c10d_logger.py", "wrapper", 83),
            _torch("distributed/distributed_c10d.py", "barrier", 5030),
        )
    ],
    "feeder": [
        (
            *_THREAD,
            _python("multiprocessing/queues.py", "Queue._feed", 251),
            _python("threading.py", "Condition.wait", 355),
        )
    ],
    "worker": [
        (
            *_FORKED,
            _torch("utils/data/_utils/worker.py", "_worker_loop", 315),
            _python("multiprocessing/queues.py", "Queue.get", 113),
            _python("multiprocessing/connection.py", "wait", 1136),
            _python("selectors.py", "_PollLikeSelector.select", 415),
        )
    ],
    "decode": [
        (
            *_FORKED,
            _torch("utils/data/_utils/worker.py", "_worker_loop", 358),
            *_DATASET,
            Line("/job/data.py", "decode", line),
        )
        for line in range(10, 15)
    ],
}


def choose(what, draw):
    """One of the stacks of a thread that does that, by a number from 0 up to 1."""
    return what, int(draw * len(_STACKS[what]))


class FrameTable:
    """A file's frames. As in a recording, processes share those that are equal."""

    def __init__(self):
        self.rows, self._ids, self._innermost = [], {}, {}

    def id_of(self, chosen):
        if chosen not in self._innermost:
            parent = 0
            for line in _STACKS[chosen[0]][chosen[1]]:
                if (parent, line) not in self._ids:
                    self._ids[parent, line] = len(self.rows) + 1
                    self.rows.append(Frame(len(self.rows) + 1, parent, **line._asdict()))
                parent = self._ids[parent, line]
            self._innermost[chosen] = parent
        return self._innermost[chosen]
