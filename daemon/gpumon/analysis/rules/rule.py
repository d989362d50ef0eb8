"""What a rule is, what it looks at and what it answers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpumon.analysis.intervals import Spans, busy, merge, union
from gpumon.analysis.load import window_of
from gpumon.traces.model import Integers, Mask, RecordArrays, Trace
from gpumon.traces.operations import Operation, OperationKind
from gpumon.traces.schema import Device

# A gap this long is the host doing something else, and no longer the cost of a call.
LONG_GAP_NS = 1_000_000
# Even on an idle GPU, work starts 5 to 15 µs after the call that launches it begins.
_LAUNCH_LATENCY_NS = 15_000
# A wait that begins later than this after the GPU ran dry held nothing up. CUPTI records polls as waits.
_IDLE_BEFORE_WAIT_NS = 100_000
_XLA = re.compile(r"^(?:(?:loop|input)_\w*fusion|gemm_fusion|wrapped_)")
_BLOCKING_CALL = re.compile(r"cu(da)?(\w+Synchronize|Free|MemFree)(_\w+)?")


class Activity:
    """One device's work. Gap `i` is the idle time between record `i` and the next."""

    def __init__(self, trace: Trace, device: Device, work: RecordArrays) -> None:
        self.trace, self.device, self.work = trace, device, work
        self.gap_start = np.maximum.accumulate(work.end)[:-1]
        self.gap: Integers = np.maximum(work.start[1:] - self.gap_start, 0)
        self.window = window_of(trace, device, work)
        self.span = self.window.total
        # Nothing was recorded between one process's window and another's, so that time is no gap.
        self.gap[self.window.covered(self.gap_start, self.gap_start + self.gap) < self.gap] = 0

    def doing(self, test: Callable[[Operation], bool]) -> Mask:
        return self.trace.doing(self.work, test)

    @cached_property
    def is_jax(self) -> bool:
        return self.trace.source == "jax" or bool(self.doing(lambda op: bool(_XLA.search(op.name))).any())

    @cached_property
    def computing(self) -> Spans:
        return busy(self.work, self.doing(lambda op: op.computes))

    @cached_property
    def cpu(self) -> RecordArrays:
        """The calls and ranges of the processes that use this device."""
        return self.trace.cpu_of(self.trace.users_of(self.device))

    @cached_property
    def waits(self) -> RecordArrays:
        """The calls that wait for the GPU or, where calls were not recorded, CUPTI's records of waits."""
        doing, cpu = self.trace.doing, self.cpu
        if not doing(cpu, lambda op: op.kind is OperationKind.CALL).any():
            return cpu[doing(cpu, lambda op: op.kind is OperationKind.SYNC and op.synchronous)]
        return cpu[
            doing(cpu, lambda op: op.kind is OperationKind.CALL and bool(_BLOCKING_CALL.fullmatch(op.name)))
        ]

    @cached_property
    def gap_of_wait(self) -> Integers:
        """For each wait, the gap in which it returned, or -1 if the GPU had more to do."""
        if not len(self.gap):
            return np.full(len(self.waits), -1)
        index = (np.searchsorted(self.work.start, self.waits.end) - 1).clip(0, len(self.gap) - 1)
        into = self.waits.end - self.gap_start[index]
        drained = (into >= 0) & (into <= self.gap[index]) & (self.gap[index] > 0)
        return np.where(drained & (into - self.waits.duration <= _IDLE_BEFORE_WAIT_NS), index, -1)

    @cached_property
    def blocking_reads(self) -> Mask:
        """The copies to the host that are waits themselves, and after which the GPU had nothing to do.

        One into pageable memory blocks despite its `Async`, and JAX awaits any through a callback.
        """
        reads = self.doing(
            lambda op: op.direction == "DtoH" and not op.synchronous and (op.pageable or self.is_jax)
        )
        reads &= np.append(self.gap > 0, False)
        return reads

    @cached_property
    def after_wait(self) -> Mask:
        gaps = self.blocking_reads[:-1].copy()
        gaps[self.gap_of_wait[self.gap_of_wait >= 0]] = True
        return gaps

    @cached_property
    def idle(self) -> Spans:
        return self.window.without(busy(self.work))

    @cached_property
    def queued(self) -> Integers:
        return self.trace.queued(self.work)

    @cached_property
    def launched_ahead(self) -> Mask:
        """The gaps that are not the host's doing, since the next work had already been launched."""
        queued, work = self.queued[1:], self.work
        # With the calls recorded, `queued` counts from a call's return, and otherwise from its beginning.
        latency = 0 if "api" in self.trace.recorded else _LAUNCH_LATENCY_NS
        # The host stages a pageable copy inside the call.
        held = (queued > self.gap / 2) & ~self.doing(lambda op: op.pageable)[1:]
        ahead = np.where(self.gap < LONG_GAP_NS, queued >= self.gap + latency, held)
        in_graph = self.doing(lambda op: op.in_graph)
        same_launch = work.correlation[1:] == work.correlation[:-1]
        ahead |= in_graph[1:] & in_graph[:-1] & same_launch & (self.gap < LONG_GAP_NS)
        return ahead

    @cached_property
    def launched_late(self) -> Mask:
        """Where launches were not timed, a gap is neither this nor `launched_ahead`."""
        late: Mask = (self.gap > 0) & (self.queued[1:] >= 0) & ~self.launched_ahead
        return late

    @cached_property
    def lead(self) -> Integers:
        """For each gap, how far ahead of the GPU the host could have been, had it not been blocked.

        It was ahead since its last launch, or the one before if the last was itself the blocking copy.
        It could have got ahead at most since the last long gap, whether or not launches were timed.
        """
        resumed = np.maximum.accumulate(
            np.where(np.append(True, self.gap >= LONG_GAP_NS), self.work.start, 0)
        )
        launched = np.where(self.queued >= 0, self.work.start - self.queued, resumed)[:-1]
        since = np.minimum(launched, np.append(launched[:1], launched[:-1]))
        lead: Integers = self.gap_start - np.maximum(since, resumed[:-1])
        return lead

    def next_frames(self, times: Integers) -> Integers:
        """The stack of the first launch after each time. JAX copies on threads that have no stack."""
        launches = np.flatnonzero((self.work.frame > 0) | ~self.doing(lambda op: op.moves_memory))
        frames = np.append(self.work.frame[launches], 0)
        return frames[np.searchsorted(self.work.start[launches], times)]

    def time_before_frames(self, chosen: Mask) -> dict[int, float]:
        """The chosen gaps' time, by the stack of the launch that ends each."""
        return time_by_frame(self.work.frame[1:][chosen], self.gap[chosen])

    def gaps(self, chosen: Mask, lengths: Integers | None = None) -> Spans:
        start = self.gap_start[chosen]
        return merge(start, start + (self.gap if lengths is None else lengths)[chosen])

    def stalls(self, chosen: Mask) -> Spans:
        """The part of each gap that would close if the host had not been blocked just before it."""
        return self.gaps(chosen, np.minimum(self.gap, np.maximum(self.lead, LONG_GAP_NS)))

    @cached_property
    def catching_up(self) -> Integers:
        """The part of each late launch's gap that the lead lost in the last wait would have covered."""
        late = np.where(self.launched_late, self.gap, 0)
        last_wait = np.maximum.accumulate(np.where(self.after_wait, np.arange(len(late)), -1))
        before = np.cumsum(late) - late
        left = self.lead[last_wait] - (before - before[last_wait])
        return np.where(last_wait >= 0, left.clip(0, late), 0)

    def cost(self, chosen: Mask, *, blocking: bool = False, among: Mask | bool = True) -> "Hit":
        """The time that the chosen records and the gaps beside them add to the rest, and where it is.

        A gap that follows a wait is not the doing of the record that ends it. `among` limits the gaps.
        """
        beside = self.gaps((chosen[:-1] | (chosen[1:] & ~self.after_wait)) & (self.gap < LONG_GAP_NS) & among)
        places = union(busy(self.work, chosen), beside, *([self.stalls(chosen[:-1])] if blocking else []))
        return Hit(places.outside(busy(self.work, ~chosen)), places, evidence={}, culprits=chosen)


class Hit(NamedTuple):
    saving_ns: float  # an upper bound
    places: Spans
    evidence: dict[str, float]
    subject: str = ""  # the kernel, call or cause that the sentence names
    culprits: Mask | None = None  # the work at fault, whose launches give the finding its line
    frames: Mapping[int, float] | None = None  # or else the stacks at fault, each with its time
    cure: str | None = None  # a fix that fits this evidence better than the rule's `fix_pytorch`
    remark: str = ""  # sentences that follow the rule's, each after a space
    line_remark: str = ""  # one more, if a line is found and it is not itself at fault


def time_by_frame(frames: Integers, times: Integers) -> dict[int, float]:
    known, places = np.unique(frames, return_inverse=True)
    return dict(zip(known.tolist(), np.bincount(places, times).tolist(), strict=True))


@dataclass(frozen=True, kw_only=True)
class Rule:
    id: str
    title: str
    check: Callable[[Activity], Hit | None]
    sentence: str  # a template over the evidence and `subject`
    fix_cuda: str
    fix_pytorch: str
    section: str  # of the Best Practices Guide
    needs: tuple[str, ...] = ("kernels",)
    proven: bool = True  # its fix has been seen to gain time on a real GPU; the others rank below
