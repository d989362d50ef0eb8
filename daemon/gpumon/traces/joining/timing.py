"""Puts the files on one clock, and sorts out those that were recorded at other times."""

from collections.abc import Hashable, Sequence

from gpumon.traces.joining.parts import TracePart, file_names
from gpumon.traces.model import seconds


def put_on_one_clock(parts: Sequence[TracePart], notes: list[str]) -> list[TracePart]:
    """The parts to keep, in the order of their ranks."""
    for part in parts:
        part.shift_ns = -part.input.clock.offset_ns if part.input.clock else 0
    # Hosts that were asked together gave one recording, however late one of them began.
    if not all(part.input.clock for part in parts):
        occasions = _without_earlier_recordings(_occasions(parts), notes)
        _move_together(sorted(occasions, key=len, reverse=True), notes)
        parts = [part for occasion in occasions for part in occasion]
    return sorted(parts, key=lambda part: (part.occasion, part.first_rank, part.input.host or ""))


def _without_earlier_recordings(occasions: list[list[TracePart]], notes: list[str]) -> list[list[TracePart]]:
    """A folder that is used again holds them, and so does that of a profiler with several cycles."""
    kept, superseded, foreign = [], [], []
    jobs: set[Hashable] = set()
    members: set[Hashable] = set()
    for occasion in occasions:
        if not members.isdisjoint(found := _members(occasion)):
            superseded += occasion
        elif jobs and (its_jobs := _jobs(occasion)) and jobs.isdisjoint(its_jobs):
            foreign += occasion
        else:
            members |= found
            jobs |= _jobs(occasion)
            followed = _followed_by_later(occasion)
            superseded += [part for part in occasion if part in followed]
            kept.append([part for part in occasion if part not in followed])
    for left_out, what in (superseded, "the same ranks or processes"), (foreign, "another job"):
        if left_out:
            notes.append(
                f"Left out as earlier recordings of {what}: {file_names(left_out)}. "
                "Report on them apart, or set them against these with --compare."
            )
    return kept


def _followed_by_later(occasion: list[TracePart]) -> set[TracePart]:
    """Recordings that follow each other closely make one occasion, since the ranks never quite keep time."""
    members = {part: _members([part]) for part in occasion}
    latest = {member: part for part in occasion for member in members[part]}
    return {
        part
        for part in occasion
        if members[part] and all(latest[member].start_ns > part.end_ns for member in members[part])
    }


def _move_together(occasions: list[list[TracePart]], notes: list[str]) -> None:
    """A wrong clock can't be told from a late recorder. Either would leave the window mostly empty."""
    main, *others = occasions
    shifts = [main[0].start_ns - occasion[0].start_ns for occasion in others]
    for number, (occasion, shift) in enumerate(zip(others, shifts, strict=True), 1):
        for part in occasion:
            part.shift_ns, part.occasion = part.shift_ns + shift, number
    if others:
        notes.append(
            f"Up to {seconds(max(map(abs, shifts))):,.1f} s from the other files, and with no moment in "
            f"common: {file_names(part for occasion in others for part in occasion)}. Their clocks differ, "
            "or they were recorded apart. All are shown from the same start, so their moments do not match."
        )


def _occasions(parts: Sequence[TracePart]) -> list[list[TracePart]]:
    """Runs of files that overlap, the latest run first, and each in order of start."""
    occasions: list[list[TracePart]] = []
    end = 0
    for part in sorted(parts, key=lambda part: part.start_ns):
        if not occasions or part.start_ns > end:
            occasions.append([])
        occasions[-1].append(part)
        end = max(end, part.end_ns)
    return occasions[::-1]


def _jobs(parts: Sequence[TracePart]) -> set[Hashable]:
    """The nodes of one run may share only their workload and their size, as `name_jobs` allows for."""
    ranks = [each for part in parts for each in part.trace.processes if each.rank is not None]
    return {each.launch for each in ranks if each.launch} | {
        (each.workload, each.world_size) for each in ranks
    }


def _members(parts: Sequence[TracePart]) -> set[Hashable]:
    """A rank that was started again is another process, and still the same member of its job."""
    members: set[Hashable] = set()
    for part in parts:
        for each in part.trace.processes:
            members.add(part.process_key(each))
            if each.rank is not None:
                members |= {(each.workload, each.world_size, each.rank), (each.launch or part, each.rank)}
    return members
