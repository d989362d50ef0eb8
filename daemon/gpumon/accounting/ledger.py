"""Books the time between snapshots to accounts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpumon.accounting.energy import EnergyMeter
from gpumon.accounting.shares import Account, Share, shares_of
from gpumon.model import Gpu, Process, Snapshot, number
from gpumon.owners.activity import work_of

LATE_SECONDS = 5.0  # past two intervals, the time between snapshots is a gap


@dataclass(slots=True)
class Amounts:
    gpu_seconds: float = 0.0
    busy_seconds: float = 0.0
    idle_seconds: float = 0.0
    unknown_seconds: float = 0.0
    energy_joules: float = 0.0
    peak_memory_bytes: int | None = None
    wasted_seconds: float = 0.0

    def add(self, later: "Amounts") -> None:
        self.gpu_seconds += later.gpu_seconds
        self.busy_seconds += later.busy_seconds
        self.idle_seconds += later.idle_seconds
        self.unknown_seconds += later.unknown_seconds
        self.wasted_seconds += later.wasted_seconds
        self.energy_joules += later.energy_joules
        if later.peak_memory_bytes is not None:
            self.peak_memory_bytes = max(self.peak_memory_bytes or 0, later.peak_memory_bytes)


class Entries(dict[Account, Amounts]):
    def __missing__(self, account: Account) -> Amounts:
        amounts = self[account] = Amounts()
        return amounts

    def add(self, later: Mapping[Account, Amounts]) -> None:
        for account, amounts in later.items():
            self[account].add(amounts)

    def add_time(self, shares: Iterable[tuple[Account, Share]], seconds: float) -> None:
        for account, (held, busy, idle, _, _) in shares:
            amounts = self[account]
            amounts.gpu_seconds += held * seconds
            if busy is None:
                amounts.unknown_seconds += held * seconds
            elif idle:
                amounts.idle_seconds += held * seconds
                amounts.wasted_seconds += held * seconds
            else:
                amounts.busy_seconds += busy * seconds
                if account is not None:  # beside an idle neighbour it can be busy for longer than it holds
                    amounts.wasted_seconds += max(0.0, held - busy) * seconds

    def add_energy(self, joules: Mapping[Account, float]) -> None:
        for account, amount in joules.items():
            self[account].energy_joules += amount


class Ledger:
    def __init__(self, interval: float) -> None:
        self._longest = 2 * interval + LATE_SECONDS
        self._last = 0.0
        self._meters: dict[str, EnergyMeter] = {}  # of the GPUs that were up in the last snapshot
        self._listed: dict[str | None, Sequence[Process]] = {}
        self._undecided: dict[str, tuple[Gpu, float]] = {}  # moments that the next sample explains
        self.covered = False  # whether the last booking accounts for the time since the one before
        self.counters_moved = False  # whether the last booking has energy that was held back

    def book(self, snapshot: Snapshot, now: float) -> Entries:
        """`now` is monotonic, so that setting the clock adds and removes nothing."""
        seconds, self._last = now - self._last, now
        entries = Entries() if 0 < seconds <= self._longest else self.close()
        self._decide(entries, snapshot.gpus)
        self.covered = False
        listed, self._listed = self._listed, {gpu.uuid: gpu.processes for gpu in snapshot.gpus}
        meters, self._meters, self.counters_moved = self._meters, {}, False
        for gpu in snapshot.gpus:
            if gpu.state != "up" or gpu.uuid is None:
                continue
            counter = number(gpu.readings, "energy_joules_total")
            meter = meters.pop(gpu.uuid, None)
            self._meters[gpu.uuid] = meter or EnergyMeter(counter)
            if meter is None:
                continue
            shares = list(shares_of(gpu))
            self.covered |= bool(shares)
            if _may_show_departed_work(gpu, listed[gpu.uuid]):
                self._undecided[gpu.uuid] = (gpu, seconds)
            else:
                entries.add_time(shares, seconds)
            for account, share in shares:
                amounts = entries[account]
                if share.memory_bytes is not None:
                    amounts.peak_memory_bytes = (amounts.peak_memory_bytes or 0) + share.memory_bytes
            energy_shares = [(account, share.energy) for account, share in shares]
            joules = meter.add(seconds, number(gpu.readings, "power_watts"), counter, energy_shares)
            entries.add_energy(joules)
            self.counters_moved |= bool(joules) and meter.follows_counter
        for meter in meters.values():
            entries.add_energy(meter.settle())
        return entries

    def close(self) -> Entries:
        """What is not yet booked. What follows is a gap."""
        entries = Entries()
        self._decide(entries, ())
        while self._meters:
            entries.add_energy(self._meters.popitem()[1].settle())
        return entries

    def _decide(self, entries: Entries, gpus: Iterable[Gpu]) -> None:
        """Books the moments that waited. Their work was an ended process's, unless it goes on."""
        resting = {gpu.uuid for gpu in gpus if number(gpu.readings, "utilization_ratio") == 0}
        while self._undecided:
            uuid, (gpu, seconds) = self._undecided.popitem()
            if uuid in resting or not gpu.processes:
                gpu = gpu._replace(readings={**gpu.readings, "utilization_ratio": 0.0})
            entries.add_time(shares_of(gpu), seconds)


def _may_show_departed_work(gpu: Gpu, listed_before: Sequence[Process]) -> bool:
    """Utilization is a mean over the last moments, and so outlasts a process that has just ended."""
    return (
        bool(number(gpu.readings, "utilization_ratio"))
        and all(work_of(process) == 0 for process in gpu.processes)
        and bool({each.pid for each in listed_before} - {each.pid for each in gpu.processes})
    )
