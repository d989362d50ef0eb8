"""Books the time between snapshots to accounts."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpumon.accounting.energy import EnergyMeter
from gpumon.accounting.shares import Account, shares_of
from gpumon.model import Snapshot, number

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

    def add_energy(self, joules: Mapping[Account, float]) -> None:
        for account, amount in joules.items():
            self[account].energy_joules += amount


class Ledger:
    def __init__(self, interval: float) -> None:
        self._longest = 2 * interval + LATE_SECONDS
        self._last = 0.0
        self._meters: dict[str, EnergyMeter] = {}  # of the GPUs that were up in the last snapshot
        self.counters_moved = False  # whether the last booking has energy that was held back

    def book(self, snapshot: Snapshot, now: float) -> Entries:
        """`now` is monotonic, so that setting the clock adds and removes nothing."""
        seconds, self._last = now - self._last, now
        entries = Entries() if 0 < seconds <= self._longest else self.close()
        meters, self._meters, self.counters_moved = self._meters, {}, False
        for gpu in snapshot.gpus:
            if gpu.state != "up" or gpu.uuid is None:
                continue
            counter = number(gpu.readings, "energy_joules_total")
            meter = meters.pop(gpu.uuid, None)
            self._meters[gpu.uuid] = meter or EnergyMeter(counter)
            if meter is None:
                continue
            energy_shares = []
            for account, (held, busy, idle, energy, memory) in shares_of(gpu):
                amounts = entries[account]
                amounts.gpu_seconds += held * seconds
                if busy is None:
                    amounts.unknown_seconds += held * seconds
                elif idle:
                    amounts.idle_seconds += held * seconds
                    amounts.wasted_seconds += held * seconds
                else:
                    amounts.busy_seconds += busy * seconds
                    if (
                        account is not None
                    ):  # beside an idle neighbour it can be busy for longer than it holds
                        amounts.wasted_seconds += max(0.0, held - busy) * seconds
                if memory is not None:
                    amounts.peak_memory_bytes = (amounts.peak_memory_bytes or 0) + memory
                energy_shares.append((account, energy))
            joules = meter.add(seconds, number(gpu.readings, "power_watts"), counter, energy_shares)
            entries.add_energy(joules)
            self.counters_moved |= bool(joules) and meter.follows_counter
        for meter in meters.values():
            entries.add_energy(meter.settle())
        return entries

    def close(self) -> Entries:
        """The energy not yet booked. What follows is a gap."""
        entries = Entries()
        while self._meters:
            entries.add_energy(self._meters.popitem()[1].settle())
        return entries
