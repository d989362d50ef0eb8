"""A process's launches as a sequence of names, with what each name tells about its place in a step."""

import re
from enum import IntEnum

import numpy as np

from gpumon.analysis.kernel_kinds import KernelKind, kind_of
from gpumon.traces.model import Integers, RecordArrays, Trace
from gpumon.traces.operations import Operation

_OPTIMIZER = re.compile(
    r"multi_tensor_apply|triton_for_|adam|sgd|adagrad|adafactor|rmsprop|optimizer|(?<![a-z])lamb(?!d)", re.I
)
_SAMPLER = re.compile(r"argmax|multinomial|(?<![a-z])(?<!grid_)(?<!up_)sampl(?:e|ing)|(?-i:Sampling)", re.I)
_LOSS = re.compile(r"loss|cross_?entropy", re.I)
_PRODUCTS = (KernelKind.MATMUL, KernelKind.CONVOLUTION, KernelKind.ATTENTION)


class Ending(IntEnum):
    """Work that is done once in a step, and in no layer."""

    NONE = 0
    SAMPLER = 1
    OPTIMIZER = 2


class LaunchSequence:
    """One process's work in the order of its launches, which is steadier than that of its streams."""

    def __init__(self, trace: Trace, work: RecordArrays) -> None:
        order = np.argsort(work.correlation, kind="stable") if work.correlation.all() else slice(None)
        used = np.flatnonzero(np.bincount(work.operation)).tolist()
        examples = {trace.operations[at].name: trace.operations[at] for at in used}
        numbers = {name: number for number, name in enumerate(examples)}
        small = np.min_scalar_type(len(examples))  # which numpy sorts in linear time
        self.name = trace.by_operation(work, lambda op: numbers.get(op.name, 0), small)[order]
        # These are by name.
        self.kind = np.array([kind_of(op) or "" for op in examples.values()])
        self.is_kernel = self.kind != ""
        self.is_product = np.isin(self.kind, _PRODUCTS)
        self.crosses_bus = np.array([op.crosses_bus for op in examples.values()])
        self.is_softmax = np.array(["softmax" in name.lower() for name in examples])
        # A loss, or a result that goes to the host.
        self.closes_pass = np.array(
            [op.direction == "DtoH" or bool(_LOSS.search(op.name)) for op in examples.values()]
        )
        self.ending = np.array([_ending(op) for op in examples.values()], np.int8)
        # A library picks its kernel by the shapes, so all products of a kind count under one name.
        self._stands_for = np.arange(len(examples))
        for kind in _PRODUCTS:
            self._stands_for[self.kind == kind] = np.argmax(self.kind == kind)
        # Before each launch and after the last: when the earlier work is done, and when the later begins.
        self.done = np.maximum.accumulate(np.append(work.start[0], work.end[order]))
        self.resumed = np.minimum.accumulate(np.append(work.start[order], self.done[-1])[::-1])[::-1]
        self.gap = np.maximum(self.resumed - self.done, 0)
        correlation = work.correlation[order]
        self.begins_graph = trace.doing(work, lambda op: op.in_graph)[order]
        self.begins_graph[1:] &= correlation[1:] != correlation[:-1]

    def __len__(self) -> int:
        return len(self.name)

    def counts(self, first: int, last: int) -> Integers:
        """Of each name."""
        return np.bincount(self._stands_for[self.name[first:last]], minlength=len(self.kind))


def _ending(operation: Operation) -> Ending:
    if _OPTIMIZER.search(operation.name):
        return Ending.OPTIMIZER
    return Ending.SAMPLER if _SAMPLER.search(operation.name) else Ending.NONE
