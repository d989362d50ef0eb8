"""Every source. The words of `--record`, the REST body and a trace's tables follow from this list."""

from gpumon.errors import InvalidInputError
from gpumon.recording.sources.counters.source import CounterSource
from gpumon.recording.sources.cupti.source import CuptiSource
from gpumon.recording.sources.host import HostSource
from gpumon.recording.sources.nvml import NvmlSource
from gpumon.recording.sources.source import RecordSource
from gpumon.recording.sources.stacks.source import StackSource
from gpumon.recording.sources.states import StateSource

SOURCES: list[type[RecordSource]] = [
    CuptiSource,
    StackSource,
    HostSource,
    CounterSource,
    StateSource,
    NvmlSource,
]
KINDS = tuple(dict.fromkeys(word for source in SOURCES for word in source.words()))


def sources_for(words: frozenset[str]) -> list[type[RecordSource]]:
    choose = f"choose from {', '.join(KINDS)}"
    if unknown := words.difference(word for source in SOURCES for word in source.words()):
        raise InvalidInputError(f"can't record {min(unknown)!r}", choose)
    if not words:
        raise InvalidInputError("nothing to record", choose)
    return [each for each in SOURCES if not each.kinds or any(kind.word in words for kind in each.kinds)]
