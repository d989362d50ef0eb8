"""Gives the ranks that belong together one name, which no other process in the trace has."""

from collections import defaultdict
from collections.abc import Collection

from gpumon.traces.model import TraceProcess


def name_jobs(processes: Collection[TraceProcess]) -> list[TraceProcess]:
    """The name is their Slurm job's or their pod's, unless that is too wide or too narrow for them.

    Then it is their launch's: one job may run two steps, and one torchrun may span many pods.
    """
    sets = _sets_of_ranks(processes)
    set_of = {each.launch: name for name, members in sets.items() for each in members}
    held: defaultdict[str | None, set[str | None]] = defaultdict(set)  # by workload; None is anything else
    for each in processes:
        if each.launch in set_of or not each.parent_pid:
            held[each.workload].add(set_of.get(each.launch))
    names: dict[str | None, str] = {}
    for name, members in sets.items():
        workload, *others = {each.workload for each in members}
        names[name] = workload if workload and not others and len(held[workload]) == 1 else name
    return [
        each._replace(job=names.get(set_of.get(each.launch), each.workload or each.job)) for each in processes
    ]


def _sets_of_ranks(processes: Collection[TraceProcess]) -> dict[str, list[TraceProcess]]:
    by_launch: defaultdict[str, list[TraceProcess]] = defaultdict(list)
    for each in processes:
        if each.launch:
            by_launch[each.launch].append(each)
    sets = {launch: members for launch, members in by_launch.items() if _are_ranks(members)}
    # MPICH tells its ranks nothing that all nodes share, and a first node may call itself by another address.
    alike: defaultdict[tuple[str | None, int], list[str]] = defaultdict(list)
    for launch, members in sets.items():
        (workload, size), *others = {(each.workload, each.world_size) for each in members}
        if size and not others:
            alike[workload, size].append(launch)
    for launches in alike.values():
        if _complete_each_other([sets[launch] for launch in launches]):
            launches.sort(key=lambda launch: min(each.rank or 0 for each in sets[launch]))
            sets[launches[0]] = [each for launch in launches for each in sets.pop(launch)]
    return sets


def _are_ranks(members: list[TraceProcess]) -> bool:
    """Any process may have been started with others. Only a number or a peer shows that it was."""
    return any(each.rank is not None for each in members) or sum(not each.parent_pid for each in members) > 1


def _complete_each_other(sets: list[list[TraceProcess]]) -> bool:
    """Whether no two of them share a host or a number."""
    taken = [
        {(side, number) for each in members for side, number in enumerate((each.host, each.rank))}
        for members in sets
    ]
    return sum(map(len, taken)) == len(set().union(*taken))
