"""A trace's kernels of communication, each with what is known of the call that it carried out."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum
from math import prod
from typing import NamedTuple

import numpy as np

from gpumon.traces.builder import numbering
from gpumon.traces.kernel_names import function_of
from gpumon.traces.model import Integers, Mask, Trace, TraceProcess
from gpumon.traces.operations import Collective, Operation


class CollectiveKind(StrEnum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_TO_ALL = "all_to_all"
    SEND_RECEIVE = "send_recv"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    GATHER = "gather"
    SCATTER = "scatter"
    OTHER = "other"

    @property
    def is_rooted(self) -> bool:
        """A rank may leave such a collective before another has come to it."""
        return self in ("broadcast", "reduce", "gather", "scatter")

    @property
    def is_even(self) -> bool:
        """Whether all ranks give one size for it."""
        return self not in ("all_to_all", "gather", "scatter")

    def bus_factor(self, ranks: int) -> float | None:
        """What nccl-tests multiplies the algorithm's bandwidth by, to give that of a link."""
        if self in ("send_recv", "broadcast", "reduce"):
            return 1
        return None if self == "other" else (1 + (self == "all_reduce")) * (ranks - 1) / ranks


# The first that is found in a name decides. PyTorch's barrier is an all-reduce of one number.
_NAMES = {
    CollectiveKind.ALL_REDUCE: "allreduce|crossdevicereduce|^barrier",
    CollectiveKind.ALL_GATHER: "allgather",
    CollectiveKind.REDUCE_SCATTER: "reducescatter",
    CollectiveKind.ALL_TO_ALL: "alltoall|all2all|a2a",
    CollectiveKind.SEND_RECEIVE: "send|recv|collectivepermute",
    CollectiveKind.BROADCAST: "broadcast",
    CollectiveKind.REDUCE: "(?:^|kernel)reduce",
    CollectiveKind.GATHER: "^gather",
    CollectiveKind.SCATTER: "^scatter",
}


class Signature(NamedTuple):
    """What is equal in all ranks' kernels of one collective."""

    job: str | None
    kind: CollectiveKind
    group: str | None = None
    group_size: int | None = None
    detail: Hashable = None  # the ranks of the group or of the pair, or else the kernel's function
    size: int | None = None  # in bytes; unknown, too, where each rank has its own
    blocks: int | None = None  # of the kernel, where the group is unknown


@dataclass(frozen=True)
class Calls:
    """Columns of equal length, in order of start. A member is a process on one of its devices."""

    start: Integers
    end: Integers
    signature: Integers  # in `signatures`
    kind: Integers  # its place in CollectiveKind, by all that this rank's file says
    member: Integers
    process: Integers
    host: Integers
    lane: Integers
    sequence: Integers  # -1 where it is unknown
    size: Integers  # as nccl-tests counts it; -1 where it is unknown
    is_whole: Mask  # a filter did not cut it
    signatures: list[Signature]

    def __len__(self) -> int:
        return len(self.start)

    @property
    def is_rooted(self) -> Mask:
        return np.array([each.kind.is_rooted for each in self.signatures], bool)[self.signature]


def calls_of(trace: Trace) -> Calls:
    work = trace.gpu[trace.doing(trace.gpu, lambda op: op.communicates)]
    signatures: defaultdict[Signature, int] = numbering()
    members: defaultdict[tuple[int, int | None], int] = numbering()
    pairs, pair = np.unique(work.lane.astype(np.int64) << 32 | work.operation, return_inverse=True)
    rows = []
    for key in pairs.tolist():
        lane, operation = trace.lanes[key >> 32], trace.operations[key & 0xFFFFFFFF]
        process = trace.processes_by_id.get(lane.process) or TraceProcess(lane.process, lane.process)
        signature, call = _signature(operation, process), operation.collective
        # Each rank counts its sends and receives with all its peers together.
        is_numbered = signature.group is not None and signature.kind is not CollectiveKind.SEND_RECEIVE
        sequence = call.sequence if call and is_numbered else None
        size = _size(call) if call else None
        known = (-1 if each is None else each for each in (sequence, size))
        member = members[lane.process, lane.device]
        kind = list(CollectiveKind).index(_kind_of(call.name if call else "", signature.kind))
        rows.append((signatures[signature], kind, member, process.id, process.host, *known))
    table = np.array(rows, np.int64).reshape(-1, 7)[pair].T
    columns = dict(
        zip(("signature", "kind", "member", "process", "host", "sequence", "size"), table, strict=True)
    )
    return Calls(
        start=work.start,
        end=work.end,
        lane=work.lane,
        is_whole=~trace.is_cut(work),
        signatures=list(signatures),
        **columns,
    )


def _kind_named(name: str) -> CollectiveKind:
    letters = re.sub("[_-]", "", name.lower())
    return next((kind for kind, words in _NAMES.items() if re.search(words, letters)), CollectiveKind.OTHER)


def _size(call: Collective) -> int | None:
    """The whole array, which is a gather's output and a scatter's input."""
    # Of several calls that were launched as one, a file may give the size of only one.
    if "coalesced" in call.name or (call.output_bytes is None and "gather" in call.name):
        return None
    return max(call.input_bytes or 0, call.output_bytes or 0) or None


def _kind_of(*names: str) -> CollectiveKind:
    """By the first name that tells. An all-to-all runs the kernel of sends, and some kernels run any kind."""
    return next((kind for kind in map(_kind_named, names) if kind != "other"), CollectiveKind.OTHER)


def _signature(operation: Operation, process: TraceProcess) -> Signature:
    function, call = function_of(operation.name), operation.collective
    if not call or call.group is None:
        kind = _kind_of(function, call.name if call else "")
        # NCCL chooses a collective's grid from its size, alike in all ranks, and a send's from its peers.
        is_alike = operation.grid and kind is not CollectiveKind.SEND_RECEIVE
        return Signature(
            process.job, kind, detail=function, blocks=prod(operation.grid) % 2**62 if is_alike else None
        )
    kind, ranks, count = _kind_of(call.name, function), call.group_ranks, call.group_size
    if kind is CollectiveKind.SEND_RECEIVE:
        if call.peer is None or process.rank is None:
            return Signature(process.job, kind, call.group)
        ranks, count = (process.rank, call.peer)[:: 1 if "send" in call.name else -1], 2
    return Signature(process.job, kind, call.group, count, ranks, _size(call) if kind.is_even else None)


def runs_of(rows: Integers, *keys: Integers) -> list[Integers]:
    """Those rows, divided by their values in the columns, and otherwise in their order."""
    columns = np.array([key[rows] for key in keys])
    order = np.lexsort(columns[::-1])
    changes = np.flatnonzero(np.diff(columns[:, order]).any(axis=0)) + 1
    return np.split(rows[order], changes) if len(rows) else []


def numbered(*keys: Integers) -> Integers:
    """A number from 0 for each distinct row of the columns."""
    order = np.lexsort(keys[::-1])
    numbers = np.zeros(len(order), np.int64)
    numbers[order[1:]] = np.cumsum(np.diff(np.array(keys)[:, order]).any(axis=0))
    return numbers


def nearest(times: Integers, wanted: Integers) -> Integers:
    """The place in `times`, which are in order, of the one nearest to each that is wanted."""
    after = np.searchsorted(times, wanted).clip(max=len(times) - 1)
    before = (after - 1).clip(min=0)
    return np.where(wanted - times[before] < times[after] - wanted, before, after)


def spread(rows: Integers, count: int) -> Integers:
    """That many of the rows, which may repeat. Steps of the golden ratio fall in with no job's period."""
    places: Integers = ((0.5 + 0.618034 * np.arange(count)) % 1 * len(rows)).astype(np.int64)
    return rows[places]
