"""What the page holds of the job's own, for whoever is about to pass it on."""

from gpumon.analysis.advice import Advice
from gpumon.analysis.comparison import Comparison
from gpumon.traces.model import Trace
from gpumon.traces.operations import OperationKind


def render(trace: Trace, advice: Advice, comparison: Comparison | None) -> str:
    has_code = bool(trace.samples.frames) or any(
        each.location for each in (comparison.findings if comparison else ())
    )
    places = [it.location for it in advice.findings] + [it.location for it in advice.rank_groups]
    contents = {
        "the job's file, function and thread names": has_code,
        "the text of the blamed lines": any(each and each.text for each in places),
        "the shapes of operators' inputs": any(each.shapes for each in trace.operations),
    }
    if not (held := [words for words, is_held in contents.items() if is_held]):
        return ""
    listed = ", and ".join(filter(None, (", ".join(held[:-1]), held[-1])))
    has_labels = any(op.kind is OperationKind.RANGE and not op.is_operator for op in trace.operations)
    unless = ", unless the job wrote one into a range's label" * has_labels
    return f"""<p id="privacy" class="muted">Besides the names of hosts, processes and kernels,
this page holds {listed}. It holds no variable's value{unless}.</p>"""
