"""Gives the ranks that belong together one name, which no other process in the trace has."""

from collections import defaultdict
from collections.abc import Collection

from gpumon.traces.model import TraceProcess

MOST_RANKS = 10**7  # a larger number is nobody's rank or world size


def name_jobs(processes: Collection[TraceProcess]) -> list[TraceProcess]:
    """The name is their Slurm job's or their pod's, unless that is too wide or too narrow for them.

    Then it is their launch's: one job may run two steps, and one torchrun may span many pods.
    """
    members: defaultdict[str, list[TraceProcess]] = defaultdict(list)
    for each in processes:
        if each.launch:
            members[each.launch].append(each)
    # Any process may have been started with others. Only a number or a peer shows that it was.
    sets = {launch: found for launch, found in members.items() if _are_ranks(found)}
    launches: defaultdict[str | None, set[str | None]] = defaultdict(set)
    for each in processes:
        if each.launch in sets or not each.parent_pid:
            launches[each.workload].add(each.launch if each.launch in sets else None)
    names: dict[str | None, str] = {}
    for launch, found in sets.items():
        workload, *others = {each.workload for each in found}
        names[launch] = workload if workload and not others and len(launches[workload]) == 1 else launch
    return [each._replace(job=names.get(each.launch, each.workload or each.job)) for each in processes]


def _are_ranks(members: list[TraceProcess]) -> bool:
    return any(each.rank is not None for each in members) or sum(not each.parent_pid for each in members) > 1
