"""Results that several parts of the analysis need, and that are worked out once."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import TypeVar, TypeVarTuple, cast
from weakref import WeakKeyDictionary

from gpumon.traces.model import Trace

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


def once_per_trace(
    function: Callable[[Trace, *_Arguments], _Result],
) -> Callable[[Trace, *_Arguments], _Result]:
    """Remembers each result for as long as its trace lives, so a result must not refer to the trace."""
    results: WeakKeyDictionary[Trace, dict[Hashable, _Result]] = WeakKeyDictionary()

    @wraps(function)
    def remembering(trace: Trace, /, *arguments: *_Arguments) -> _Result:
        known = results.setdefault(trace, {})
        if arguments not in known:
            known[arguments] = function(trace, *arguments)
        return known[arguments]

    return cast("Callable[[Trace, *_Arguments], _Result]", remembering)
